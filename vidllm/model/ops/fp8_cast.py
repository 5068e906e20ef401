"""Scale a matrix and cast it to FP8 in one pass, transposed or not. Needs Triton, and so a GPU.

`torch.compile` would tune such kernels for the first size that it sees, and keep them on disk for every later run.
"""

import torch
import triton
import triton.language as tl

_TILE = 128


def cast(matrix: torch.Tensor, scale: torch.Tensor, target: torch.Tensor, transposed: bool) -> None:
    """Fill `target` with `matrix * scale`. Both are contiguous, and a transposed target may be wider: it gets zeros."""
    rows, columns = matrix.shape
    grid = triton.cdiv(columns, _TILE), triton.cdiv(rows, _TILE)
    _cast[grid](matrix, scale, target, rows, columns, target.shape[1], transposed, _TILE, num_warps=8)


@triton.jit(do_not_specialize=["rows"])
def _cast(
    matrix: tl.tensor,
    scale: tl.tensor,
    target: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    target_width: tl.tensor,
    transposed: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    column = (tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile))[None, :]
    row = (tl.program_id(1).to(tl.int64) * tile + tl.arange(0, tile))[:, None]
    inside = (row < rows) & (column < columns)
    values = tl.load(matrix + row * columns + column, inside, other=0).to(tl.float32) * tl.load(scale)
    values = values.to(target.dtype.element_ty)  # This saturates, and keeps a NaN.
    if transposed:
        tl.store(target + column * target_width + row, values, (row < target_width) & (column < columns))
    else:
        tl.store(target + row * target_width + column, values, inside)
