"""Change frames as an `Augmentation` says, on their device. A frame's result never depends on its chunk."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torchvision.transforms.v2 import functional as transforms

from vidllm.types import Augmentation


def augmented(frames: torch.Tensor, changes: Sequence[Augmentation | None]) -> torch.Tensor:
    """Take uint8 [frames, height, width, 3] and what is drawn for each. Return them as floats, from 0 to 255."""
    runs = [(change, len(list(run))) for change, run in groupby(changes)]
    parts = frames.split([length for _, length in runs])
    each = zip(parts, runs, strict=True)
    return torch.cat([_changed(part, change) if change else part.float() for part, (change, _) in each])


def _changed(frames: torch.Tensor, change: Augmentation) -> torch.Tensor:
    pixels = frames.permute(0, 3, 1, 2) / 255
    size = list(pixels.shape[2:])
    if change.side < 1:
        height, width = (max(round(edge * change.side), 1) for edge in size)
        top = round((size[0] - height) * change.top)
        left = round((size[1] - width) * change.left)
        pixels = transforms.resized_crop(pixels, top, left, height, width, size, antialias=False)
    if change.flip:
        pixels = transforms.horizontal_flip(pixels)
    if (change.brightness, change.contrast, change.saturation) != (1, 1, 1):
        pixels = transforms.adjust_brightness(pixels, change.brightness)
        pixels = transforms.adjust_contrast(pixels, change.contrast)
        pixels = transforms.adjust_saturation(pixels, change.saturation)
    return (pixels * 255).permute(0, 2, 3, 1)
