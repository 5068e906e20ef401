"""Take pixels and their normalisation from transformers' image and video processors."""

from typing import Any

import numpy as np
from PIL import Image

from vidllm.types import Normalization


def normalization_of(stock: Any) -> Normalization:
    """Return how one of transformers' image or video processors normalises pixels."""
    mean, std = (stock.image_mean, stock.image_std) if stock.do_normalize else ((0,) * 3, (1,) * 3)
    return Normalization(tuple(mean), tuple(std), stock.rescale_factor if stock.do_rescale else 1)


def process_image(stock: Any, pixels: np.ndarray, **options: Any) -> dict[str, Any]:
    """Return what transformers' image processor makes of an image, with the pixels left as bytes."""
    raw = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
    return stock([Image.fromarray(pixels)], **raw, **options)


def as_frames(pixel_values: Any) -> np.ndarray:
    """Return torch's [..., 3, height, width] as uint8 [frames, height, width, 3]."""
    return pixel_values.flatten(0, -4).permute(0, 2, 3, 1).byte().numpy()
