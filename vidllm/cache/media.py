"""Prepare samples from the cache where it has their frames or features, and add those that it lacks."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch

from vidllm.cache import keys
from vidllm.cache.folder import CacheFolder
from vidllm.config import Config
from vidllm.data.media.frame_sampling import Sampling
from vidllm.data.media.read import Video, VideoPart, blank_frames
from vidllm.data.media.resizing import ResizeRule
from vidllm.data.processing.processor import MediaReader, Processor
from vidllm.types import Example, Media, Resize, Sample, SequenceGroup, VisualInput
from vidllm.vision.features import FeatureSource, Inputs
from vidllm.vision.tower import Tower

T = TypeVar("T")

_NO_BYTES = np.empty(0, np.uint8)
_MOST_UNWRITTEN_BYTES = 2 << 30


class MediaCache:
    """The cache of one run. Two kinds of entry serve a medium.

    The first is small, and says what one read gave: the frames' times and size. The processor needs no more to make
    an example. The second has the frames or the features in the end, and is shared by all records that arrive at those.
    """

    def __init__(self, config: Config, tower: Tower, tower_trains: bool, ranks: SequenceGroup | None = None) -> None:
        assert config.data.cache is not None
        self._folder, self._decoder = (
            CacheFolder(config.data.cache, config.data.cache_gib * 2**30),
            config.video.decoder + (f", part {ranks.rank} of {ranks.size}" if ranks else ""),
        )
        self.holds_features = config.data.cache_features and not tower_trains
        self._tower = keys.tower_identity(tower) if self.holds_features else None
        weight = next(tower.parameters())
        self._device, self._dtype = weight.device, weight.dtype
        self._writer = ThreadPoolExecutor(1, "vidllm-cache")
        self._in_use: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._unwritten: deque[tuple[Future[None], int]] = deque()

    def prepare(self, processor: Processor, sample: Sample, read: MediaReader) -> Example:
        """Return what `processor(sample, read)` does. An input whose features are cached has those, and no pixels."""
        reader = _Reader(self._folder, self._decoder, sample.media, read)
        while True:
            example, inputs = processor(sample, reader), []
            for media, visual in zip(sample.media, example.visual_inputs, strict=True):
                if filled := self._filled(visual, reader.contents.get(media), media in reader.undecoded):
                    inputs.append(filled)
                else:
                    reader.must_decode.add(media)
            if len(inputs) == len(sample.media):
                return replace(example, visual_inputs=tuple(inputs))

    def around(self, source: FeatureSource) -> FeatureSource:
        """Return a source that takes cached features where an input has them, and stores those that `source` makes."""
        return _CachedFeatures(self, source, self._device) if self.holds_features else source

    def store_features(self, key: str, features: torch.Tensor) -> None:
        """Write features in the background. It waits only if the disk has fallen far behind."""
        on_host = features.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(features.device).record_event() if features.is_cuda else None

        def write() -> None:
            if copied:
                copied.synchronize()
            self._folder.write(key, list(on_host.shape), _as_bytes(on_host.contiguous()))

        self._unwritten.append((self._writer.submit(write), features.nbytes))
        while self._unwritten and (
            self._unwritten[0][0].done() or sum(size for _, size in self._unwritten) > _MOST_UNWRITTEN_BYTES
        ):
            self._unwritten.popleft()[0].result()

    def close(self) -> None:
        """Finish the writes, and end the thread."""
        self._writer.shutdown()

    def _filled(self, visual: VisualInput, content: str | None, is_blank: bool) -> VisualInput | None:
        """Return the input with what the cache has for it, or None if its medium must be decoded after all."""
        if content is None or not len(visual.pixels):
            return visual
        if visual.part:
            part = self._filled(visual.part, content, is_blank)
            return replace(visual, part=part) if part else None
        key = keys.key_of(content, visual.pixels.shape, visual.tiles, visual.normalization, self._tower)
        if self.holds_features:
            if (features := self._entry(key, self._empty_features)) is not None:
                blank = blank_frames(*visual.pixels.shape[:3])
                return replace(visual, pixels=blank, gpu_pixels=None, features=features, is_cached=True)
            return None if is_blank else replace(visual, cache_key=key)
        if (pixels := self._entry(key, _empty_pixels)) is not None:
            return replace(visual, pixels=pixels, gpu_pixels=None, is_cached=True)
        if is_blank:
            return None
        pixels = np.ascontiguousarray(visual.pixels) if visual.gpu_pixels is None else visual.gpu_pixels.cpu().numpy()
        self._folder.write(key, pixels.shape, pixels.reshape(-1))
        return visual

    def _entry(self, key: str, allocate: Callable[[list[int]], tuple[T, np.ndarray]]) -> T | None:
        """Return an entry's content. The questions on one video all ask for it, and only the first reads the disk."""
        if (content := self._in_use.get(key)) is None and (content := self._folder.read(key, allocate)) is not None:
            self._in_use[key] = content
        return content

    def _empty_features(self, shape: list[int]) -> tuple[torch.Tensor, np.ndarray]:
        on_gpu = self._device.type == "cuda"
        with torch.cuda.device(self._device) if on_gpu else nullcontext():  # A new thread would start on the first GPU.
            features = torch.empty(shape, dtype=self._dtype, pin_memory=on_gpu)
        return features, _as_bytes(features)


class _Reader:
    """Reads one sample's media. Where the cache knows what a read gives, it returns blank frames of that shape."""

    def __init__(self, folder: CacheFolder, decoder: str, media: Sequence[Media], read: MediaReader) -> None:
        self._folder, self._decoder, self._read = folder, decoder, read
        self._identities = {own: keys.media_identity(own) for own in media}
        self.must_decode: set[Media] = set()
        self.undecoded: set[Media] = set()
        self.contents: dict[Media, str] = {}
        """For each medium that can be cached, what identifies the frames of its last read."""

    def __call__(self, media: Media, sampling: Sampling, resize: Resize | ResizeRule) -> Video:
        source = self._identities[media], self._decoder, keys.resize_identity(resize)
        key = keys.key_of(source, keys.request_identity(media, sampling, resize))
        known = self._folder.read(key, lambda description: (description, _NO_BYTES)) if source[0] else None
        self.undecoded.discard(media)
        if known and media not in self.must_decode:
            self.undecoded.add(media)
            video = Video(blank_frames(*known["shape"]), np.array(known["times"]), known["duration"])
            if shares := known.get("shares"):
                part = VideoPart(tuple(map(tuple, shares)), blank_frames(known["own"], *known["shape"][1:]))
                video = replace(video, part=part)
        else:
            video = self._read(media, sampling, resize)
            if not source[0] or keys.media_identity(media) != source[0]:  # It may have changed while it was read.
                self._identities[media] = None
                self.contents.pop(media, None)
                return video
        description: dict[str, Any] = {"shape": list(video.frames.shape[:3]), "times": video.times.tolist()}
        description["duration"] = float(video.duration)
        if video.part:
            description |= {"shares": list(map(list, video.part.shares)), "own": len(video.part.frames)}
        if description != known:
            self._folder.write(key, description, _NO_BYTES)
        self.contents[media] = keys.key_of(source, description)
        return video


class _CachedFeatures(FeatureSource):
    def __init__(self, cache: MediaCache, source: FeatureSource, device: torch.device) -> None:
        self._cache, self._source, self._device = cache, source, device

    def features(self, inputs: Inputs) -> list[torch.Tensor]:
        missing = tuple(visual for visual in inputs if visual.features is None)
        made = dict(zip(missing, self._source.features(missing), strict=True))
        for visual, features in made.items():
            if visual.cache_key:
                self._cache.store_features(visual.cache_key, features)
        return [made[v] if v.features is None else v.features.to(self._device, non_blocking=True) for v in inputs]

    def backward(self, features: Sequence[torch.Tensor], inputs: Inputs) -> None:
        """Do nothing, since the tower is frozen."""


def _empty_pixels(shape: list[int]) -> tuple[np.ndarray, np.ndarray]:
    pixels = np.empty(shape, np.uint8)
    return pixels, pixels.reshape(-1)


def _as_bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(-1).view(torch.uint8).numpy()
