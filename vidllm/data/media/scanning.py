"""Decode a long video in consecutive blocks of frames, each frame once. Damage costs only the frames near it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from typing import IO, NamedTuple

import av
import numpy as np
from av.container import InputContainer

from vidllm.data.media.packet_index import PacketIndex, open_video
from vidllm.data.media.planning import MediaInfo
from vidllm.data.media.pyav_reader import Frames, seek_frames, seek_in_stream, shifted_packets
from vidllm.data.storage import open_file
from vidllm.types import FileRef, FramePlan

_LONGEST_GROUP = 1000
"""With more frames between two key frames, a block from one to the next could not be held."""
Block = list[dict[int, np.ndarray]]
"""For each of some plans, those of its frames that could be decoded, by their indices."""


class Survey(NamedTuple):
    """What scanning needs to know of a video."""

    info: MediaInfo
    """Of the whole file, with the size that decoding gives."""
    entries: np.ndarray | None
    """The indices of the frames at which decoding can begin. None if one decoder must go through them in order."""


def entries_of(file: IO[bytes], packets: PacketIndex) -> np.ndarray | None:
    """Return `Survey.entries`. A container's word that it can seek is tried at its start and in its middle."""
    entries = np.flatnonzero(np.isin(packets.shown, packets.keys))
    if not packets.seekable or np.diff([*entries, len(packets.shown)]).max() > _LONGEST_GROUP:
        return None
    tried = {int(entries[0]), int(entries[len(entries) // 2])}
    with suppress(av.FFmpegError):
        if {index for index, _ in seek_frames(file, packets, tried)} == tried:
            return entries
    return None


class Scanner:
    """Keeps one video open from block to block. Opening a long one takes longer than decoding a block."""

    def __init__(self, ref: FileRef, packets: PacketIndex, in_order: bool) -> None:
        self._opened = ref, in_order
        self._packets = packets
        self._files = ExitStack()
        container, self._stream = open_video(self._files.enter_context(open_file(ref)))
        self._files.enter_context(container)
        self._frames = self._numbered_frames(container) if in_order else None
        self._position = 0
        self._ahead: list[tuple[int, av.VideoFrame]] = []

    def can_give(self, ref: FileRef, in_order: bool, plans: Sequence[FramePlan]) -> bool:
        """Say whether it has this video open in this way, and has not passed the plans' frames."""
        return (ref, in_order) == self._opened and min(plan.indices[0] for plan in plans) >= self._position

    def block(self, plans: Sequence[FramePlan]) -> Block:
        """Return the plans' frames."""
        collectors = [Frames(plan, self._packets.size.pixel_aspect) for plan in plans]
        wanted = sorted({index for plan in plans for index in plan.indices})
        for index, frame in self._up_to(wanted[-1]) if self._frames else self._seek(wanted):
            for collector in collectors:
                collector.offer(index, frame)
        return [
            {index: frames.frames[place] for place, index in enumerate(plan.indices) if index not in frames.missing}
            for plan, frames in zip(plans, collectors, strict=True)
        ]

    def close(self) -> None:
        """Close the video."""
        self._files.close()

    def _seek(self, wanted: list[int]) -> Iterator[tuple[int, av.VideoFrame]]:
        """Yield these frames. After an error it goes on from the next key frame."""
        packets = self._packets
        while wanted:
            missing = set(wanted)
            try:
                for index, frame in seek_in_stream(self._stream, packets, wanted):
                    missing.discard(index)
                    yield index, frame
            except av.FFmpegError:
                self._stream.codec_context.flush_buffers()
            lost = sorted(missing)
            groups = np.searchsorted(packets.keys, packets.shown[lost], side="right").tolist()
            wanted = [index for index, group in zip(lost, groups, strict=True) if group > groups[0]]

    def _up_to(self, last: int) -> Iterator[tuple[int, av.VideoFrame]]:
        """Yield all frames from where the block before has ended."""
        frames = chain(self._ahead, self._frames or ())
        self._position = last + 1
        self._ahead = []
        for index, frame in frames:
            if index > last:
                self._ahead = [(index, frame)]
                return
            yield index, frame

    def _numbered_frames(self, container: InputContainer) -> Iterator[tuple[int, av.VideoFrame]]:
        """Yield each frame with its index. Timestamps give that where they can, so damage shifts no later frame."""
        packets = self._packets
        times = packets.pts[packets.shown]
        count = 0
        for packet in shifted_packets(container, self._stream, packets):
            with suppress(av.FFmpegError):
                for frame in self._stream.decode(packet):
                    is_timed = packets.timed and frame.pts is not None
                    yield int(np.searchsorted(times, frame.pts or 0)) if is_timed else count, frame
                    count += 1
