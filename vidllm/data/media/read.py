"""Read the frames of a video, an image or a folder of frames. Runs in the calling process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from PIL import Image

from vidllm.data.media import animations, decord_reader, frame_archive, images, pyav_reader
from vidllm.data.media.file_names import FRAME_ARCHIVE_SUFFIX, in_frame_order, is_image, with_suffixes
from vidllm.data.media.frame_sampling import Sampling, Timeline
from vidllm.data.media.packet_index import open_video, stated_duration
from vidllm.data.media.resizing import AnyResize, FrameResizer, resize_still
from vidllm.data.storage import is_url, open_file
from vidllm.errors import BadSample, VidllmError
from vidllm.types import FileRef, Media, Resize, VisualInput

if TYPE_CHECKING:
    import torch

# What NVDEC does not take is read as by default.
_DECODERS = {"pyav": pyav_reader.read, "nvdec": pyav_reader.read, "decord": decord_reader.read}
_HDR_TRANSFERS = (16, 18)  # PQ and HLG.


class VideoPart(NamedTuple):
    """The frames of a video that one rank of a sequence group has."""

    shares: tuple[tuple[int, int], ...]
    """Where each rank's frames begin and end."""
    frames: np.ndarray
    gpu_frames: "torch.Tensor | None" = None


@dataclass(frozen=True)
class Video:
    """The sampled frames of a video, with their times. An image is one frame with a duration of 0."""

    frames: np.ndarray
    """uint8 [n, height, width, 3], upright RGB."""
    times: np.ndarray
    """When each frame appears, in seconds from the first shown frame."""
    duration: float
    gpu_frames: "torch.Tensor | None" = None
    """The frames, if NVDEC has left them on the GPU. `frames` then has only their shape."""
    part: VideoPart | None = None
    """This rank's frames, if it has decoded only those. `frames` then has only the shape of all."""

    def as_input(self, clip_seconds: float = 0) -> VisualInput:
        """Return the video or image as the tower takes it."""
        kind: Literal["video", "image"] = "video" if self.duration else "image"
        whole = VisualInput(kind, self.frames, self.times, self.duration, clip_seconds, gpu_pixels=self.gpu_frames)
        if not (part := self.part):
            return whole
        return replace(whole, shares=part.shares, part=replace(whole, pixels=part.frames, gpu_pixels=part.gpu_frames))


class Header(NamedTuple):
    """What a file says of itself, as far as it does, before anything is decoded."""

    duration: float | None = None
    """0 for a still image."""
    size: tuple[int, int] | None = None
    """The height and the width."""
    rate: float | None = None
    """Frames a second."""
    is_hdr: bool = False


def read_video(
    path: str | Path,
    fps: float = 1.0,
    max_frames: int = 32,
    start: float | None = None,
    end: float | None = None,
    size: tuple[int, int] | None = None,
) -> Video:
    """Cut the video, or its part from `start` to `end` seconds, into equal parts and take the middle frame of each.

    There are `round(duration * fps)` parts, at least 1 and at most `max_frames`. `size` is (height, width).
    """
    if not fps > 0 or max_frames < 1 or (start or 0) < 0 or (size is not None and min(size) < 1):
        raise VidllmError("read_video needs fps, max_frames and size above 0, and a start of 0 or more.")
    media = Media("video", (FileRef(str(path)),), start, end)
    return read_media(media, Sampling(fps, max_frames), Resize(*size) if size else None)


def read_media(media: Media, sampling: Sampling, resize: AnyResize, decoder: str = "pyav") -> Video:
    """Return the sampled and resized frames of a video, an image, a folder of frames or a frame archive."""
    media = with_suffixes(media)
    ref = media.files[0]
    if media.kind != "image" and len(media.files) == 1 and str(ref).lower().endswith(animations.SUFFIXES):
        with _naming(ref), open_file(ref) as file:
            if animation := animations.read(file, sampling, media.start, media.end, resize):
                return Video(*animation)
            if media.kind == "video":
                return Video(resize_still(images.read_image(file), resize), np.zeros(1), 0.0)
    if media.kind == "frames":
        return _read_frames(media, sampling, resize)
    if _is_still(media):
        return Video(resize_still(_read_image(ref), resize), np.zeros(1), 0.0)
    with _naming(ref):
        if not is_url(ref.path) and Path(ref.path).is_dir():
            return _read_frames(media._replace(files=list_frames(Path(ref.path))), sampling, resize)
        with open_file(ref) as file:
            read = frame_archive.read if str(ref).endswith(FRAME_ARCHIVE_SUFFIX) else _DECODERS[decoder]
            return Video(*read(file, sampling, media.start, media.end, resize))


def read_header(media: Media, fps: float, with_size: bool = False) -> Header:
    """Return what is known without decoding or downloading. An image is opened only `with_size`."""
    media = media if media.kind == "frames" else with_suffixes(media)
    ref = media.files[0]
    if media.kind == "frames":
        rate = media.frame_rate or fps
        return Header(len(media.files) / rate, _image_size(ref) if with_size else None, rate)
    if _is_still(media):
        return Header(0, _image_size(ref) if with_size else None)
    if is_url(ref.path) or str(ref).endswith(FRAME_ARCHIVE_SUFFIX):
        return Header()
    if Path(ref.path).is_dir():
        return read_header(media._replace(kind="frames", files=list_frames(Path(ref.path))), fps, with_size)
    with open_file(ref) as file:
        container, stream = open_video(file)
        with container:
            size = stream.codec_context.height, stream.codec_context.width
            is_hdr = stream.codec_context.color_trc in _HDR_TRANSFERS
            return Header(stated_duration(container, stream), size, float(stream.average_rate or 0) or None, is_hdr)


def is_video_file(media: Media) -> bool:
    """Say whether `read_media` would hand this medium to a video decoder."""
    ref = media.files[0]
    if (
        media.kind != "video"
        or _is_still(media)
        or str(ref).lower().endswith((*animations.SUFFIXES, FRAME_ARCHIVE_SUFFIX))
    ):
        return False
    return is_url(ref.path) or not Path(ref.path).is_dir()


def lacks_times(media: Media) -> bool:
    """Say whether a medium is a list or a folder of frames whose rate is not given."""
    if media.kind == "image" or media.frame_rate:
        return False
    path = with_suffixes(media).files[0].path
    return media.kind == "frames" or (not is_url(path) and os.path.isdir(path))  # noqa: PTH112


def list_frames(folder: Path) -> tuple[FileRef, ...]:
    """Return the images in a folder, in the order of their numbers."""
    names = [path.name for path in folder.iterdir() if is_image(path.name) and not path.name.startswith(".")]
    if not names:
        raise BadSample("it is a folder, and holds no images that could be a video's frames.")
    return tuple(FileRef(str(folder / name), name) for name in in_frame_order(names))


def _is_still(media: Media) -> bool:
    return media.kind == "image" or is_image(str(media.files[0]))


def _read_frames(media: Media, sampling: Sampling, resize: AnyResize) -> Video:
    rate = media.frame_rate or sampling.fps
    timeline = Timeline(np.arange(len(media.files)) / rate, len(media.files) / rate)
    chosen = sampling.choose(timeline, media.start, media.end)
    resized = FrameResizer(resize, len(chosen))
    frames = [resized(_read_image(media.files[index])) for index in chosen]
    if len({frame.shape for frame in frames}) > 1:
        raise BadSample("its frames differ in size. Give a size to bring them to.")
    return Video(np.stack(frames), timeline.starts[chosen], timeline.duration)


def _read_image(ref: FileRef) -> Image.Image:
    with _naming(ref), open_file(ref) as file:
        return images.read_image(file)


def _image_size(ref: FileRef) -> tuple[int, int] | None:
    if is_url(ref.path):
        return None
    with suppress(BadSample), open_file(ref) as file, images.opened_image(file) as image:
        return image.height, image.width
    return None


@contextmanager
def _naming(ref: FileRef) -> Iterator[None]:
    try:
        yield
    except BadSample as error:
        raise BadSample(f"{ref}: {error}") from None


def blank_frames(frames: int, height: int = 1, width: int = 1) -> np.ndarray:
    """Return frames that take no memory, where only their shape matters."""
    return np.broadcast_to(np.uint8(0), (frames, height, width, 3))
