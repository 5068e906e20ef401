"""Resize images and frames as a model's own preprocessing would."""

import numpy as np
from PIL import Image

from vidllm.errors import BadSample
from vidllm.types import PictureSize, Resize, TorchResize

_TORCH_MODES = {0: "nearest-exact", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
MAX_PIXELS = 8192 * 8192
MAX_ASPECT = 200


def resize_image(image: Image.Image, resize: Resize | TorchResize | None, pixel_aspect: float = 1) -> np.ndarray:
    """Return uint8 [height, width, 3]. `pixel_aspect` is a stored pixel's width over its height, as it is shown."""
    if resize is None:
        return np.asarray(image)
    if isinstance(resize, TorchResize):
        return resize_with_torch(np.asarray(image), resize)
    size, corner = placement(resize, PictureSize(image.height, image.width, pixel_aspect).shown_width, image.height)
    image = image.resize(size, resize.resample)
    if size == (resize.width, resize.height):
        return np.asarray(image)
    canvas = Image.new("RGB", (resize.width, resize.height), (resize.fill,) * 3)
    canvas.paste(image, corner)
    return np.asarray(canvas)


def placement(resize: Resize, width: int, height: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the width and height that a frame is scaled to, and its left and top in the result. Below 0 they crop."""
    if resize.mode == "squash":
        size = resize.width, resize.height
    elif resize.mode == "shortest":
        check_size(width, height)
        edge = resize.edge or resize.height
        size = (edge, int(edge * height / width)) if width <= height else (int(edge * width / height), edge)
    else:
        ratio = max(width / resize.width, height / resize.height)
        size = max(round(width / ratio), 1), max(round(height / ratio), 1)

    def offset(margin: int) -> int:
        if margin < 0:
            return -margin // 2
        return -(round(margin / 2) if resize.round_crop else margin // 2)

    return size, (offset(size[0] - resize.width), offset(size[1] - resize.height))


def resize_with_torch(pixels: np.ndarray, resize: TorchResize) -> np.ndarray:
    """Return uint8 [height, width, 3], from the same."""
    import torch  # Slow to import, and only some models' decoder processes need it.

    frame = torch.tensor(pixels)[None].permute(0, 3, 1, 2)
    mode = _TORCH_MODES[resize.resample]
    for size in resize.sizes:
        if frame.shape[2:] != size:
            frame = torch.nn.functional.interpolate(frame, size, mode=mode, antialias=resize.resample > 0)
    return frame[0].permute(1, 2, 0).numpy()


def check_size(width: int, height: int) -> None:
    """Raise `BadSample` for a size that is too large or too narrow to decode safely."""
    if width * height > MAX_PIXELS or max(width, height) > MAX_ASPECT * min(width, height):
        raise BadSample(
            f"its image is {width}x{height}, past the limit of {MAX_PIXELS:,} pixels and {MAX_ASPECT}:1. Scale it down."
        )
