"""Still pictures: read one, and bring one to a tower's size as the tower's own preprocessing would."""

from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from vidllm.errors import BadSample
from vidllm.types import Resize

MAX_PIXELS = 8192 * 8192
MAX_ASPECT = 200
SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}
# Pillow also knows formats, such as EPS, that it reads by running a program on them.
_FORMATS = ["JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "GIF", "AVIF"]


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_ASPECT * min(width, height):
        raise BadSample(
            f"its picture is {width}x{height}, past the limit of {MAX_PIXELS:,} pixels and {MAX_ASPECT}:1. "
            "Scale it down."
        )


def read_picture(stream: IO[bytes]) -> Image.Image:
    """Return an upright RGB picture."""
    try:
        stored = Image.open(stream, formats=_FORMATS)
        check_size(*stored.size)
        picture = ImageOps.exif_transpose(stored)
        if picture.mode == "I;16":  # convert() would clip these to white.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        return picture.convert("RGB")
    except Image.DecompressionBombError:
        raise BadSample(f"its picture is past the limit of {MAX_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise BadSample("it is not an image.") from None
    except (OSError, SyntaxError) as error:
        raise BadSample(f"the image is damaged or cut off ({error}).") from None


def fit(picture: Image.Image, resize: Resize | None) -> np.ndarray:
    """Return uint8 [height, width, 3]."""
    if resize is None:
        return np.asarray(picture)
    width, height = picture.size
    if resize.mode == "squash":
        size = resize.width, resize.height
    elif resize.mode == "shortest":
        edge = resize.edge or resize.height
        size = (edge, int(edge * height / width)) if width <= height else (int(edge * width / height), edge)
    else:
        ratio = max(width / resize.width, height / resize.height)
        size = max(round(width / ratio), 1), max(round(height / ratio), 1)
    picture = picture.resize(size, resize.resample)
    if size == (resize.width, resize.height):
        return np.asarray(picture)

    def offset(margin: int) -> int:
        if margin < 0:
            return -margin // 2
        return -(round(margin / 2) if resize.round_crop else margin // 2)

    canvas = Image.new("RGB", (resize.width, resize.height), (resize.fill,) * 3)
    canvas.paste(picture, (offset(size[0] - resize.width), offset(size[1] - resize.height)))
    return np.asarray(canvas)
