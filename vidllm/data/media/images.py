"""Read still images, and animated WebP, PNG and AVIF images."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from vidllm.data.media.planning import FrameCollector, MediaInfo, Timeline
from vidllm.data.media.resizing import MAX_PIXELS, check_size
from vidllm.errors import BadSample
from vidllm.types import FramePlan, PictureSize

# Pillow also knows formats, such as EPS, that it reads by running a program on them.
_FORMATS = ["JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "GIF", "AVIF", "JPEG2000", "ICO", "PCX", "QOI", "DDS", "TGA"]
_NEARLY_WHITE = 240
_ANIMATION_FORMATS = ("WEBP", "PNG", "AVIF")  # The further images in a JPEG or TIFF are previews or pages.
_USUAL_MILLISECONDS = 100  # What browsers give a frame that has no length.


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


def probe(file: IO[bytes], may_move: bool) -> MediaInfo:
    """Return the info of an image. With `may_move`, an animated one is a video."""
    with opened_image(file) as image:
        size = PictureSize(image.height, image.width)
        if not may_move or image.format not in _ANIMATION_FORMATS or getattr(image, "n_frames", 1) < 2:
            return MediaInfo("image", size)
        first = _first_frame(image)
        lengths = []
        for frame in ImageSequence.Iterator(image):
            frame.load()
            lengths.append(frame.info.get("duration") or _USUAL_MILLISECONDS)
    ends = np.cumsum(lengths[first:]) / 1000
    return MediaInfo("video", size, Timeline(np.append(0, ends[:-1]), float(ends[-1])))


def decode(file: IO[bytes], plan: FramePlan) -> np.ndarray:
    """Return a still image as one frame, or the planned frames of an animated one."""
    collector = FrameCollector(plan)
    with opened_image(file) as image:
        first = _first_frame(image)
        for index in sorted(collector.missing):
            if plan.duration:
                image.seek(first + index)
            collector.add(index, to_rgb(image))
    return collector.frames


def _first_frame(image: Image.Image) -> int:
    """Return the index at which an animation starts. A PNG may begin with an image for other readers."""
    return int(bool(image.info.get("default_image")))
