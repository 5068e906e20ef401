"""Scan each local video once. A long one's packets are kept in the cache folder, for all its clips and every job."""

import hashlib
import json
import os
import zipfile
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import av
import numpy as np

from vidllm.artifacts.atomic import atomic_file
from vidllm.artifacts.places import cache_folder
from vidllm.data.media.packet_index import REORDER_SECONDS, PacketIndex, scan
from vidllm.data.media.planning import Timeline
from vidllm.data.storage import is_url, open_file, stamp_of
from vidllm.errors import BadSample
from vidllm.types import FileRef, PictureSize

_VERSION = 2
_LEAST_KEPT_PACKETS = 4096
_ARRAYS = ("pts", "dts", "position", "keys", "shown", "shifts")


def packets_of(ref: FileRef, file: IO[bytes], end: float | None) -> PacketIndex:
    """Return the packets that a clip up to `end` seconds needs. Damage well after that does not affect it."""
    if end is not None:
        with suppress(BadSample, av.FFmpegError):
            packets = _whole(ref, file)
            if packets.seekable and not packets.is_cut_off:
                return _as_far_as(packets, end)
    packets = _whole(ref, file) if end is None else scan(file, end)
    if packets.is_cut_off:
        raise BadSample(f"the file is cut off after {packets.timeline.duration:.1f} s. Get a complete copy.")
    return packets


def _as_far_as(packets: PacketIndex, end: float) -> PacketIndex:
    """Give a clip well before the end the header's duration, which some prompts state, as `scan` does."""
    if end + REORDER_SECONDS < min(packets.timeline.starts[-1], packets.stated_duration):
        return replace(packets, timeline=packets.timeline._replace(duration=packets.stated_duration))
    return packets


def _whole(ref: FileRef, file: IO[bytes]) -> PacketIndex:
    return scan(file) if is_url(ref.path) else _of_local_file(ref, stamp_of(ref))


@lru_cache(maxsize=8)
def _of_local_file(ref: FileRef, stamp: tuple[int, ...]) -> PacketIndex:
    name = hashlib.sha256(ascii((_VERSION, av.__version__, os.path.realpath(ref.path), stamp)).encode()).hexdigest()
    path = cache_folder() / "packets" / f"{name[:32]}.npz"
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        return _read(path)
    with open_file(ref) as file:
        packets = scan(file)
    if len(packets.pts) >= _LEAST_KEPT_PACKETS:
        with suppress(OSError):  # Without the file, only time is lost.
            _write(path, packets)
    return packets


def _write(path: Path, packets: PacketIndex) -> None:
    """Store each array as its steps, which compress to a few bytes for each frame."""
    arrays = {name: getattr(packets, name) for name in _ARRAYS} | {"starts": packets.timeline.starts.view(np.int64)}
    steps: dict[str, Any] = {name: np.diff(array, prepend=0) for name, array in arrays.items()}
    facts = {name: value for name, value in vars(packets).items() if name not in _ARRAYS}
    facts["timeline"] = packets.timeline.duration
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path, shared=True) as partial, partial.open("wb") as stream:
        np.savez_compressed(stream, facts=json.dumps(facts, default=bool), **steps)


def _read(path: Path) -> PacketIndex:
    with np.load(path, allow_pickle=False) as stored:
        facts = json.loads(stored["facts"].item())
        facts["timeline"] = Timeline(stored["starts"].cumsum().view(np.float64), facts["timeline"])
        facts["size"] = PictureSize(*facts["size"])
        return PacketIndex(**facts, **{name: stored[name].cumsum() for name in _ARRAYS})
