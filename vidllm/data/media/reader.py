"""Probe and decode any medium, in the calling process: a video, an image, a sound, frames or their archive."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple, Protocol

import av
import numpy as np

from vidllm.data.media import decord_reader, frame_archive, images, pyav_reader, sound
from vidllm.data.media.file_names import FRAME_ARCHIVE_SUFFIX, frame_files, is_video_file, with_suffixes
from vidllm.data.media.packet_cache import packets_of
from vidllm.data.media.packet_index import open_video, stated_duration, stated_size
from vidllm.data.media.planning import (
    USUAL_SIZE,
    Correction,
    FrameCollector,
    MediaInfo,
    Probe,
    Sampling,
    Timeline,
    with_corrections,
)
from vidllm.data.media.scanning import Block, Scanner, Survey, entries_of
from vidllm.data.storage import is_url, open_file
from vidllm.errors import BadSample, VidllmError
from vidllm.types import FileRef, FramePlan, Media, Pixels, Resize

_HDR_TRANSFERS = (16, 18)  # PQ and HLG.
_MOST_DOWNLOADS = 8


class Reader(Protocol):
    """Reads media for one thread, wherever the decoding runs. Each method raises `BadSample` for a bad medium."""

    def estimate(self, media: Media) -> MediaInfo | None:
        """Return about what `probe` would, from the header alone. None if that would take a download."""

    def probe(self, media: Media) -> MediaInfo:
        """Return what a plan needs to know, without decoding a video."""

    def decode(self, media: Media, plan: FramePlan) -> Pixels:
        """Return the planned frames, or the bytes of the planned samples. It may raise a `Correction`."""

    def survey(self, media: Media) -> Survey:
        """Return what scanning needs to know of a medium's whole video."""

    def scan(self, media: Media, plans: Sequence[FramePlan], in_order: bool) -> Block:
        """Return a block of a surveyed video's frames. With `in_order` it goes on from this reader's last block."""


class LocalReader(Reader):
    """The reader that does the work itself. A decoder process has one."""

    def __init__(self, backend: str = "pyav") -> None:
        self._backend = backend
        self._downloads: dict[FileRef, IO[bytes]] = {}
        """Remote files that were probed, so that decoding does not fetch them again."""
        self._scanner: Scanner | None = None

    def estimate(self, media: Media) -> MediaInfo | None:
        ref = with_suffixes(media).files[0]
        if is_url(ref.path) or str(ref).endswith(FRAME_ARCHIVE_SUFFIX):
            return None
        if not is_video_file(media):
            return self.probe(media)
        with self._open(ref) as file:
            container, stream = open_video(file)
            with container:
                duration = stated_duration(container, stream) or media.duration or media.end
                if not duration:
                    return None
                info = MediaInfo.guess(duration, media.start, float(stream.average_rate or 0), stated_size(stream))
                is_hdr = stream.codec_context.color_trc in _HDR_TRANSFERS
                has_sound = bool(container.streams.audio)
                return replace(
                    info, timeline=info.timeline.around(media.start, media.end), is_hdr=is_hdr, has_sound=has_sound
                )

    def probe(self, media: Media) -> MediaInfo:
        ref = with_suffixes(media).files[0]
        self._downloads.pop(ref, None)
        frames = self._frames(media)
        if frames:
            size = USUAL_SIZE
            with suppress(BadSample), self._open(frames[0]) as file:  # That frame may never be taken.
                size = images.probe(file, may_move=False).size
            return MediaInfo("frames", size, Timeline.even(len(frames), 1))
        with self._open(ref) as file:
            if media.kind == "sound":
                return sound.probe(ref, file, media.end)
            if is_video_file(media):
                packets = packets_of(ref, file, media.end)
                timeline = packets.timeline.around(media.start, media.end)
                return MediaInfo("video", packets.size, timeline, has_sound=packets.has_sound)
            if str(ref).endswith(FRAME_ARCHIVE_SUFFIX):
                return frame_archive.probe(file)
            return images.probe(file, may_move=media.kind != "image")

    def decode(self, media: Media, plan: FramePlan) -> np.ndarray:
        try:
            return self._decode(media, plan)
        except Correction as correction:
            raise Correction(correction.size, correction.timeline, media) from None

    def survey(self, media: Media) -> Survey:
        whole = media._replace(start=None, end=None)
        info = self.probe(whole)
        if info.kind in ("image", "archive", "sound"):
            advice = " For a folder of frames, name the folder that holds it." * (info.kind == "image")
            raise BadSample(f"{media.files[0]}: it is no video that could be cut into windows.{advice}")
        entries: np.ndarray | None = np.arange(len(info.timeline.starts))
        if is_video_file(media):
            ref = with_suffixes(media).files[0]
            with self._open(ref) as file:
                entries = entries_of(file, packets_of(ref, file, None))
        try:
            self.scan(whole, [info.plan_image(whole)], entries is None)
        except Correction as correction:
            info = correction.applied_to(info)
        return Survey(replace(info, is_size_decoded=True), entries)

    def scan(self, media: Media, plans: Sequence[FramePlan], in_order: bool) -> Block:
        if not is_video_file(media):
            return [dict(zip(plan.indices, self.decode(media, plan), strict=True)) for plan in plans]
        ref = with_suffixes(media).files[0]
        if not self._scanner or not self._scanner.can_give(ref, in_order, plans):
            if self._scanner:
                self._scanner.close()
                self._scanner = None
            with self._open(ref) as file:
                self._scanner = Scanner(ref, packets_of(ref, file, None), in_order)
        with _naming(ref):
            return self._scanner.block(plans)

    def _decode(self, media: Media, plan: FramePlan) -> np.ndarray:
        frames = self._frames(media)
        if frames:
            collector = FrameCollector(plan)
            for index in sorted(collector.missing):
                with self._open(frames[index]) as file, images.opened_image(file) as image:
                    collector.add(index, images.to_rgb(image))
            return collector.frames
        ref = with_suffixes(media).files[0]
        with self._open(ref) as file:
            if str(ref).endswith(FRAME_ARCHIVE_SUFFIX):
                return frame_archive.decode(file, plan)
            if plan.sound:
                return sound.decode(ref, file, plan.sound).view(np.uint8)
            if not is_video_file(media):
                return images.decode(file, plan)
            if self._backend == "decord":
                return decord_reader.decode(file, packets_of(ref, file, None), plan)
            return pyav_reader.decode(file, packets_of(ref, file, media.end), plan)

    def _frames(self, media: Media) -> tuple[FileRef, ...]:
        """Return the files of a list or a folder of frames. A list of one animated image is that animation."""
        with _naming(media.files[0]):
            frames = frame_files(media)
        if media.kind == "frames" and len(frames) == 1:
            with self._open(frames[0]) as file:
                return () if images.probe(file, may_move=True).kind == "video" else frames
        return frames

    @contextmanager
    def _open(self, ref: FileRef) -> Iterator[IO[bytes]]:
        with _naming(ref):
            if not is_url(ref.path):
                with open_file(ref) as file:
                    yield file
                return
            self._downloads[ref] = self._downloads.pop(ref) if ref in self._downloads else open_file(ref)
            if len(self._downloads) > _MOST_DOWNLOADS:
                self._downloads.pop(next(iter(self._downloads))).close()
            yield self._downloads[ref]


@contextmanager
def _naming(ref: FileRef) -> Iterator[None]:
    """Put the file's name before the reason to drop it."""
    try:
        yield
    except av.FFmpegError as error:
        raise BadSample(f"{ref}: the video is damaged ({error.strerror}).") from None
    except BadSample as error:
        raise BadSample(f"{ref}: {error}") from None


class Video(NamedTuple):
    """The sampled frames of a video, with their times. An image is one frame with a duration of 0."""

    frames: np.ndarray
    """uint8 [n, height, width, 3], upright RGB."""
    times: np.ndarray
    """When each frame appears, in seconds from the first shown frame."""
    duration: float


def read_planned(reader: Reader, media: Media, make_plan: Callable[[MediaInfo], FramePlan]) -> Video:
    """Probe one medium, plan its frames and decode them."""

    def plan_and_decode(probe: Probe) -> Video:
        plan = make_plan(probe(media))
        return Video(np.asarray(reader.decode(media, plan)), np.array(plan.times), plan.duration)

    return with_corrections(plan_and_decode, reader.probe)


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
    sampling = Sampling(fps, max_frames)
    resize = Resize(*size) if size else None

    def make_plan(info: MediaInfo) -> FramePlan:
        frame_archive.require_enough(info, sampling, resize)
        return info.plan_evenly(media, sampling, resize)

    return read_planned(LocalReader(), media, make_plan)
