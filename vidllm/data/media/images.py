"""Read still images."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from vidllm.errors import BadSample

MAX_PIXELS = 8192 * 8192
MAX_ASPECT = 200
# Pillow also knows formats, such as EPS, that it reads by running a program on them.
_FORMATS = ["JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "GIF", "AVIF", "JPEG2000", "ICO", "PCX", "QOI", "DDS", "TGA"]
_NEARLY_WHITE = 240


def check_size(width: int, height: int) -> None:
    """Raise `BadSample` for a size that is too large or too narrow to decode safely."""
    if width * height > MAX_PIXELS or max(width, height) > MAX_ASPECT * min(width, height):
        raise BadSample(
            f"its image is {width}x{height}, past the limit of {MAX_PIXELS:,} pixels and {MAX_ASPECT}:1. Scale it down."
        )


def read_image(stream: IO[bytes]) -> Image.Image:
    """Return an upright RGB image."""
    with opened_image(stream) as image:
        return to_rgb(image)


@contextmanager
def opened_image(stream: IO[bytes]) -> Iterator[Image.Image]:
    """Open an image, and turn Pillow's errors while it is read into the reason to drop the sample."""
    try:
        stream.seek(0)
        image = Image.open(stream, formats=_FORMATS)
        check_size(*image.size)
        yield image
    except Image.DecompressionBombError:
        raise BadSample(f"its image is past the limit of {MAX_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise BadSample(f"it is not an image in one of the formats {', '.join(_FORMATS)}.") from None
    except (OSError, SyntaxError, EOFError) as error:
        raise BadSample(f"the image is damaged or cut off ({error}).") from None


def to_rgb(stored: Image.Image) -> Image.Image:
    """Return the image as a viewer shows it: upright, in 8 bits, and with no transparency."""
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # convert() would clip these to white or black.
        values = np.nan_to_num(np.asarray(image))
        is_16_bit = image.mode.startswith("I;16") or (stored.format, image.mode) == ("PPM", "I")
        if image.mode == "F" and values.max() < 2:
            values = np.rint(values * 255)
        elif is_16_bit or (image.mode == "I" and 256 <= values.max() < 1 << 16):
            values = values // 256
        elif values.max() >= 256:  # Nothing says what white is.
            values = np.rint(values / values.max() * 255)
        return Image.fromarray(values.clip(0, 255).astype(np.uint8)).convert("RGB")
    return on_background(image.convert("RGBA")) if image.has_transparency_data else image.convert("RGB")


def on_background(image: Image.Image) -> Image.Image:
    """Lay an RGBA image on white, or on black if all that it shows is white."""
    if not image.getchannel("A").getbbox():  # Some writers leave an unused alpha channel at zero.
        return image.convert("RGB")
    on_white, on_black = (Image.new("RGBA", image.size, colour) for colour in ("white", "black"))
    shown = Image.alpha_composite(on_white, image).convert("RGB")
    if np.asarray(shown).min() >= _NEARLY_WHITE:
        return Image.alpha_composite(on_black, image).convert("RGB")
    return shown
