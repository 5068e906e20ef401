"""Convert a decoded frame to RGB, turn it upright and resize it, in torch, as FFmpeg and Pillow do on the CPU."""

from functools import lru_cache

import numpy as np
import torch
from PIL import Image

from vidllm.data.media.resizing import placement
from vidllm.types import Resize, TorchResize

# The shares of red and blue in brightness, by FFmpeg's number for the matrix. Any other counts as BT.601.
_LUMA = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}
_BT_601 = 0.299, 0.114
# Whether rows and columns swap, and then which axes are reversed.
_TURNS = {
    Image.Transpose.FLIP_LEFT_RIGHT: (False, [2]),
    Image.Transpose.FLIP_TOP_BOTTOM: (False, [1]),
    Image.Transpose.ROTATE_180: (False, [1, 2]),
    Image.Transpose.ROTATE_90: (True, [1]),
    Image.Transpose.ROTATE_270: (True, [2]),
    Image.Transpose.TRANSPOSE: (True, []),
    Image.Transpose.TRANSVERSE: (True, [1, 2]),
}


def to_rgb(luma: torch.Tensor, chroma: torch.Tensor, matrix: int, is_full_range: bool) -> torch.Tensor:
    """Return fp32 [3, height, width] of whole numbers to 255, from [height, width] and [height / 2, width / 2, 2]."""
    red, blue = _LUMA.get(matrix, _BT_601)
    step = 256 ** (1 - luma.itemsize)  # Deeper samples fill 16 bits from the top.
    black, luma_gain, gain = (0, 1, 1) if is_full_range else (16, 255 / 219, 255 / 224)
    chroma = chroma.float()
    if luma.itemsize > 1:  # Only for these does FFmpeg interpolate between the rows of colour, and not repeat them.
        rows = _filter(len(chroma), len(luma), Image.Resampling.BICUBIC, luma.device).T
        chroma = (rows @ chroma.flatten(1)).unflatten(1, (-1, 2))
    u, v = (chroma * (2 * gain * step) - 2 * gain * 128).unbind(-1)
    of_red = v * (1 - red)
    of_blue = u * (1 - blue)
    colour = torch.stack([of_red, (of_red * red + of_blue * blue) / (red + blue - 1), of_blue]) - black * luma_gain
    blocks = luma.float().view(len(u), -1, u.shape[1], 2)
    return _as_bytes(colour[:, :, None, :, None].add(blocks, alpha=luma_gain * step)).view(3, *luma.shape)


def upright(frame: torch.Tensor, turn: Image.Transpose | None) -> torch.Tensor:
    """Return [3, height, width] as Pillow's `transpose` turns it."""
    if turn is None:
        return frame
    swaps, reversed_axes = _TURNS[turn]
    return (frame.mT if swaps else frame).flip(reversed_axes)


def resized(frame: torch.Tensor, resize: Resize | TorchResize, shown_width: int) -> torch.Tensor:
    """Return uint8 [height, width, 3], from what `to_rgb` gives."""
    if isinstance(resize, TorchResize):
        for height, width in resize.sizes:
            frame = _scaled(frame, height, width, resize.resample)
    else:
        (width, height), (left, top) = placement(resize, shown_width, frame.shape[1])
        margins = left, resize.width - width - left, top, resize.height - height - top
        frame = torch.nn.functional.pad(_scaled(frame, height, width, resize.resample), margins, value=resize.fill)
    return frame.permute(1, 2, 0).to(torch.uint8)


def _scaled(frame: torch.Tensor, height: int, width: int, resample: int) -> torch.Tensor:
    """Scale a frame as Pillow does: the rows, and after rounding to bytes the columns."""
    if width != frame.shape[2]:
        frame = _as_bytes(frame @ _filter(frame.shape[2], width, resample, frame.device))
    if height != frame.shape[1]:
        frame = _as_bytes(_filter(frame.shape[1], height, resample, frame.device).T @ frame)
    return frame


@lru_cache(maxsize=16)
def _filter(before: int, after: int, resample: int, device: torch.device) -> torch.Tensor:
    """Return Pillow's own weights [before, after], which are what it makes of the identity matrix."""
    weights = Image.fromarray(np.eye(before, dtype=np.float32)).resize((after, before), resample)
    return torch.tensor(np.asarray(weights), device=device)


def _as_bytes(values: torch.Tensor) -> torch.Tensor:
    return values.round_().clamp_(0, 255)
