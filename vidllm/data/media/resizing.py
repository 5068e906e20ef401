"""Resize images and frames as a model's own preprocessing would."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from vidllm.data.media.images import check_size
from vidllm.types import Resize

_TORCH_MODES = {0: "nearest-exact", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


class TorchResize(NamedTuple):
    """Resizing by torch, which transformers' video processors use. It rounds a little differently from Pillow."""

    sizes: tuple[tuple[int, int], ...]
    """Each height and width that a frame is brought to, in turn."""
    resample: int
    """Pillow's number for the filter."""


@dataclass(frozen=True)
class ResizeRule:
    """A model's own way to size a video's frames. Still images keep their size, for its image processor."""

    rule: Callable[[int, int, int], Resize | TorchResize]
    """Takes the number of frames, and their height and width."""
    description: str
    """Tells apart the settings that give other frames."""
    token_limit: int | None = None
    """The tokens that one sample leaves for the video, if `rule` depends on that too."""
    takes_coded_width: bool = False
    """Whether pixels count as square whatever the file says, as they do in transformers and the servers."""

    def for_frames(self, frames: int, height: int, coded_width: int, shown_width: int) -> Resize | TorchResize:
        """Return how to resize a video's frames."""
        width = coded_width if self.takes_coded_width else shown_width
        check_size(width, height)
        return self.rule(frames, height, width)


AnyResize = Resize | ResizeRule | None


class FrameResizer:
    """Resizes the frames of one video. Under a `ResizeRule`, the first frame decides the size of all."""

    def __init__(self, resize: AnyResize, frames: int) -> None:
        self._resize: AnyResize | TorchResize = resize
        self._frames = frames

    def __call__(self, image: Image.Image, pixel_aspect: float = 1) -> np.ndarray:
        """Return uint8 [height, width, 3]."""
        if isinstance(self._resize, ResizeRule):
            shown = shown_width(image.width, pixel_aspect)
            self._resize = self._resize.for_frames(self._frames, image.height, image.width, shown)
        if isinstance(self._resize, TorchResize):
            return resize_with_torch(np.asarray(image), self._resize)
        return resize_image(image, self._resize, pixel_aspect)


def resize_still(image: Image.Image, resize: AnyResize) -> np.ndarray:
    """Return a still image as a video of one frame."""
    return resize_image(image, resize if isinstance(resize, Resize) else None)[None]


def resize_image(image: Image.Image, resize: Resize | None, pixel_aspect: float = 1) -> np.ndarray:
    """Return uint8 [height, width, 3]. `pixel_aspect` is a stored pixel's width over its height, as it is shown."""
    if resize is None:
        return np.asarray(image)
    size, corner = placement(resize, shown_width(image.width, pixel_aspect), image.height)
    image = image.resize(size, resize.resample)
    if size == (resize.width, resize.height):
        return np.asarray(image)
    canvas = Image.new("RGB", (resize.width, resize.height), (resize.fill,) * 3)
    canvas.paste(image, corner)
    return np.asarray(canvas)


def shown_width(width: int, pixel_aspect: float) -> int:
    """Return a frame's width in square pixels."""
    return max(round(width * pixel_aspect), 1)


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

    frame, mode = torch.tensor(pixels)[None].permute(0, 3, 1, 2), _TORCH_MODES[resize.resample]
    for size in resize.sizes:
        if frame.shape[2:] != size:
            frame = torch.nn.functional.interpolate(frame, size, mode=mode, antialias=resize.resample > 0)
    return frame[0].permute(1, 2, 0).numpy()
