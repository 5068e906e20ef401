"""Decode a long video in consecutive blocks of frames, each frame once. Damage costs only the frames near it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import IO, NamedTuple

import av
import numpy as np

from vidllm.data.media.packet_index import PacketIndex, open_video
from vidllm.data.media.planning import MediaInfo
from vidllm.data.media.pyav_reader import Frames, seek_frames, shifted_packets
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


def seek_block(file: IO[bytes], packets: PacketIndex, plans: Sequence[FramePlan]) -> Block:
    """Return the plans' frames. After an error it goes on from the next key frame."""
    collectors = [Frames(plan, packets.size.pixel_aspect) for plan in plans]
    wanted = sorted({index for plan in plans for index in plan.indices})
    while wanted:
        with suppress(av.FFmpegError):
            for index, frame in seek_frames(file, packets, wanted):
                for collector in collectors:
                    collector.offer(index, frame)
        lost = [index for index in wanted if any(index in collector.missing for collector in collectors)]
        groups = np.searchsorted(packets.keys, packets.shown[lost], side="right").tolist()
        wanted = [index for index, group in zip(lost, groups, strict=True) if group > groups[0]]
    return _as_block(plans, collectors)


class InOrder:
    """Decodes a video that cannot seek, and stays where the last block has ended."""

    def __init__(self, ref: FileRef, packets: PacketIndex) -> None:
        self.ref = ref
        self.position = 0
        """The index of the first frame that it can still give."""
        self._aspect = packets.size.pixel_aspect
        self._frames = _numbered_frames(ref, packets)
        self._ahead: list[tuple[int, av.VideoFrame]] = []

    def block(self, plans: Sequence[FramePlan]) -> Block:
        """Return the plans' frames, which must not lie before `position`."""
        collectors = [Frames(plan, self._aspect) for plan in plans]
        self.position = max(index for plan in plans for index in plan.indices) + 1
        frames = chain(self._ahead, self._frames)
        self._ahead = []
        for index, frame in frames:
            if index >= self.position:
                self._ahead = [(index, frame)]
                break
            for collector in collectors:
                collector.offer(index, frame)
        return _as_block(plans, collectors)


def _numbered_frames(ref: FileRef, packets: PacketIndex) -> Iterator[tuple[int, av.VideoFrame]]:
    """Yield each frame with its index. Timestamps give that where they can, so that damage shifts no later frame."""
    times = packets.pts[packets.shown]
    count = 0
    with open_file(ref) as file:
        container, stream = open_video(file)
        with container:
            for packet in shifted_packets(container, stream, packets):
                with suppress(av.FFmpegError):
                    for frame in stream.decode(packet):
                        is_timed = packets.timed and frame.pts is not None
                        yield int(np.searchsorted(times, frame.pts or 0)) if is_timed else count, frame
                        count += 1


def _as_block(plans: Sequence[FramePlan], collectors: Sequence[Frames]) -> Block:
    return [
        {index: frames.frames[place] for place, index in enumerate(plan.indices) if index not in frames.missing}
        for plan, frames in zip(plans, collectors, strict=True)
    ]
