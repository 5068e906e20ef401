"""The identity of a video or an image: a number that follows from its content, whatever its name and place.

A copy, a link and a member of a shard have that of their original. It takes at most four small reads of a file, and is
then remembered until the file changes. Checkpoints record identities, so the rule must never change.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from vidllm.artifacts.atomic import atomic_file
from vidllm.artifacts.places import cache_folder
from vidllm.data.media.file_names import frame_files, with_suffixes
from vidllm.data.media.planning import evenly
from vidllm.data.storage import is_url, stamp_of
from vidllm.errors import BadSample, without_secrets
from vidllm.types import FileRef, Media, Sample

_BLOCK_BYTES = 1 << 15
_BLOCKS = 4
_MOST_FRAMES = 8
_THREADS = 16
_CHUNK = 256


def digest_of(value: object) -> int:
    """Return a signed 64-bit hash of plain values."""
    return _number(ascii(value).encode())


def media_of(sample: Sample) -> tuple[Media, ...]:
    """Return all the media of a sample, and of its rejected conversation."""
    return sample.media + (sample.rejected.media if sample.rejected else ())


def files_of(media: Media) -> tuple[FileRef, ...]:
    """Return the files that a medium is read from, which for a folder are its frames."""
    with suppress(BadSample, OSError):
        return frame_files(media) or with_suffixes(media).files
    return with_suffixes(media).files


class Identities:
    """Gives the identities of media. Under a `name`, what it has read is kept in the cache folder for later jobs."""

    def __init__(self, name: object = None) -> None:
        self._file = None if name is None else cache_folder() / "identities" / f"{digest_of(name) % 2**64:016x}.npy"
        self._by_stamp: dict[int, int] = {}
        if self._file:
            with suppress(OSError, ValueError, EOFError):
                self._by_stamp = dict(zip(*np.load(self._file, allow_pickle=False).tolist(), strict=True))

    def of_media(self, media: Media) -> int:
        """Return the identity of a medium's files, whichever part of them it takes."""
        if media.origin is not None:
            return media.origin
        files = files_of(media)
        if len(files) == 1:
            return self._of_file(files[0])
        chosen = evenly(len(files), min(len(files), _MOST_FRAMES))
        return digest_of([len(files), *(self._of_file(files[index]) for index in chosen)])

    def of_samples(self, samples: Iterable[Sample]) -> Iterator[list[int]]:
        """Yield the identities of each sample's media. A sample without media has that of its text."""
        known = len(self._by_stamp)
        remaining = iter(samples)
        with ThreadPoolExecutor(_THREADS) as pool:
            while batch := list(islice(remaining, _THREADS * _CHUNK)):
                chunks = [batch[start : start + _CHUNK] for start in range(0, len(batch), _CHUNK)]
                for identities in pool.map(self._of_chunk, chunks):
                    yield from identities
        if self._file and len(self._by_stamp) > known:
            self._save(self._file)

    def of_tracks(self, sample: Sample) -> list[int]:
        """Return the identities of the sound files that go with a sample's videos. They do not decide any split."""
        return [self.of_media(media.sound) for media in media_of(sample) if media.track]

    def _of_chunk(self, samples: Sequence[Sample]) -> list[list[int]]:
        return [list(map(self.of_media, media_of(sample))) or [_of_text(sample)] for sample in samples]

    def _of_file(self, ref: FileRef) -> int:
        """Return a file's identity. A remote one is known by its URL, and a missing or empty one by its name."""
        if is_url(ref.path):
            return digest_of((without_secrets(ref.path), ref.offset))
        with suppress(OSError, ValueError):
            stamp = stamp_of(ref)
            key = digest_of((ref.path, stamp))
            if key not in self._by_stamp and stamp[0]:
                self._by_stamp[key] = _of_content(ref.path, ref.offset, ref.size if ref.offset else stamp[0])
            if stamp[0]:
                return self._by_stamp[key]
        return digest_of(ref.name or ref.path)

    def _save(self, file: Path) -> None:
        with suppress(OSError):  # Without the file, only time is lost.
            file.parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(file, shared=True) as partial, partial.open("wb") as stream:
                np.save(stream, np.array([list(self._by_stamp), list(self._by_stamp.values())], np.int64))


def _of_content(path: str, offset: int, size: int) -> int:
    if size <= _BLOCKS * _BLOCK_BYTES:
        spans = [(0, size)]
    else:
        spans = [((size - _BLOCK_BYTES) * number // (_BLOCKS - 1), _BLOCK_BYTES) for number in range(_BLOCKS)]
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # The system would read far ahead.
        blocks = [os.pread(descriptor, length, offset + start) for start, length in spans]
    finally:
        os.close(descriptor)
    return _number(b"".join([size.to_bytes(8), *blocks]))


def _of_text(sample: Sample) -> int:
    return digest_of([(message.role, message.content) for message in sample.messages] or sample.id)


def _number(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)
