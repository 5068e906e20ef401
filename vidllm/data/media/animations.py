"""Read an animated WebP, PNG or AVIF image as a video."""

from typing import IO

import numpy as np
from PIL import ImageSequence

from vidllm.data.media.frame_sampling import Sampling, Timeline
from vidllm.data.media.images import opened_image, to_rgb
from vidllm.data.media.resizing import AnyResize, FrameResizer

SUFFIXES = (".webp", ".png", ".avif")
_FORMATS = ("WEBP", "PNG", "AVIF")  # The further images in a JPEG or TIFF are previews or pages.
_USUAL_MILLISECONDS = 100  # What browsers give a frame that has no length.


def read(
    file: IO[bytes], sampling: Sampling, start: float | None, end: float | None, resize: AnyResize
) -> tuple[np.ndarray, np.ndarray, float] | None:
    """Return the frames, their times and the duration, or None if the image is a still one."""
    with opened_image(file) as image:
        if image.format not in _FORMATS or getattr(image, "n_frames", 1) < 2:
            return None
        first = int(bool(image.info.get("default_image")))  # A PNG may begin with an image for other readers.
        lengths = []
        for frame in ImageSequence.Iterator(image):
            frame.load()
            lengths.append(frame.info.get("duration") or _USUAL_MILLISECONDS)
        ends = np.cumsum(lengths[first:]) / 1000
        timeline = Timeline(np.append(0, ends[:-1]), float(ends[-1]))
        chosen, frames = sampling.choose(timeline, start, end), {}
    resized = FrameResizer(resize, len(chosen))
    with opened_image(file) as image:
        for index in np.unique(chosen).tolist():
            image.seek(first + index)
            frames[index] = resized(to_rgb(image))
    return (
        np.stack([frames[index] for index in chosen]),
        sampling.times(timeline, chosen, start, end),
        timeline.duration,
    )
