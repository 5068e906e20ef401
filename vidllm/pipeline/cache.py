"""`data.cache`: keep frames or a frozen tower's features on disk, so that they are made only once."""

import hashlib
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, lru_cache
from importlib.metadata import version
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from transformers import PreTrainedModel

from vidllm.audio.tower import AudioTower
from vidllm.config import DataConfig
from vidllm.data.identity import Identities, files_of
from vidllm.data.media.planning import USUAL_SIZE, Correction, MediaInfo, Timeline
from vidllm.data.media.reader import Reader
from vidllm.data.storage import is_url, remote_version, stamp_of
from vidllm.errors import BadSample
from vidllm.pipeline.cache_folder import CacheFolder
from vidllm.types import (
    FileRef,
    FramePlan,
    Media,
    PictureSize,
    Pixels,
    VisualInput,
)
from vidllm.vision.features import FeatureSource, Inputs
from vidllm.vision.tower import Tower

T = TypeVar("T")

_MOST_UNWRITTEN_BYTES = 2 << 30
CACHE_VERSION = 4
"""Raise this whenever the same file and settings would give other frames or features."""
_remote_version = lru_cache(maxsize=1 << 14)(remote_version)  # A shard is asked about once, and not for each member.


class MediaCache:
    """The cache of one run. A key covers all that decides its entry, so a stale one is never found.

    A medium has an entry for its probe, and one for each plan: the frames, the features, or the plan's correction.
    """

    def __init__(
        self, data: DataConfig, decoder: str, tower: Tower, tower_trains: bool, audio_tower: AudioTower | None = None
    ) -> None:
        assert data.cache is not None
        self._folder = CacheFolder(data.cache, data.cache_gib * 2**30)
        self._decoder = decoder
        self.holds_features = data.cache_features and not tower_trains
        self._tower = tower_identity(tower) if self.holds_features else None
        self._audio_tower = _module_identity(audio_tower) if self.holds_features and audio_tower else None
        weight = next(tower.parameters())
        self._device = weight.device
        self._dtype = weight.dtype
        self._writer = ThreadPoolExecutor(1, "vidllm-cache")
        self._in_use: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._unwritten: deque[tuple[Future[None], int]] = deque()

    def probe(self, media: Media, reader: Reader) -> MediaInfo:
        """Return what `reader.probe` does."""
        identity = media_identity(media)
        key = key_of(identity, media.start, media.end)
        info = self._folder.read(key, _empty_info) if identity else None
        if info is None:
            info = reader.probe(media)
            if _is_unchanged(media, identity):
                self._write_info(key, info)
        return info

    def load(self, media: Media, plan: FramePlan, packing: object, decode: Callable[[], Pixels]) -> VisualInput:
        """Return a planned input from the cache, or else from `decode`. `packing` says how the model cuts images."""
        if plan.augmentation and plan.augmentation.shift:  # These frames will hardly be taken again.
            return VisualInput(plan, decode())
        identity = media_identity(media)
        tower = (self._audio_tower if plan.sound else self._tower) if self._keeps_features(plan) else None
        key = key_of(identity, self._decoder, plan, None if plan.resize or plan.sound else packing, tower)
        if identity and (cached := self._cached(key, media, plan)):
            return cached
        try:
            pixels = decode()
        except Correction as correction:
            if _is_unchanged(media, identity):
                self._write_info(key_of(key, "correction"), correction.applied_to(MediaInfo("video", USUAL_SIZE)))
            raise
        if not _is_unchanged(media, identity):
            return VisualInput(plan, pixels)
        if self._keeps_features(plan):
            return VisualInput(plan, pixels, cache_key=key)
        on_host = pixels.cpu().numpy() if isinstance(pixels, torch.Tensor) else np.ascontiguousarray(pixels)
        self._folder.write(key, on_host.shape, on_host.reshape(-1))
        return VisualInput(plan, pixels)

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

    def _keeps_features(self, plan: FramePlan) -> bool:
        return self.holds_features and not plan.augmentation

    def _cached(self, key: str, media: Media, plan: FramePlan) -> VisualInput | None:
        """Return a plan's entry, or raise its correction, if the cache has either."""
        if self._keeps_features(plan) and (features := self._entry(key, self._empty_features)) is not None:
            return VisualInput(plan, features=features, is_cached=True)
        if not self._keeps_features(plan) and (pixels := self._entry(key, _empty_pixels)) is not None:
            return VisualInput(plan, pixels, is_cached=True)
        if info := self._folder.read(key_of(key, "correction"), _empty_info):
            raise Correction(info.size, info.timeline if info.is_timeline_decoded else None, media)
        return None

    def _write_info(self, key: str, info: MediaInfo) -> None:
        starts, *rest = info.timeline
        content = np.ascontiguousarray(starts, np.float64).view(np.uint8)
        self._folder.write(key, vars(info) | {"timeline": [len(starts), *rest]}, content)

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


class _CachedFeatures(FeatureSource):
    def __init__(self, cache: MediaCache, source: FeatureSource, device: torch.device) -> None:
        self._cache = cache
        self._source = source
        self._device = device

    def features(self, inputs: Inputs) -> list[torch.Tensor]:
        missing = tuple(visual for visual in inputs if visual.features is None)
        made = dict(zip(missing, self._source.features(missing), strict=True))
        for visual, features in made.items():
            if visual.cache_key:
                self._cache.store_features(visual.cache_key, features)
        return [made[v] if v.features is None else v.features.to(self._device, non_blocking=True) for v in inputs]

    def backward(self, features: Sequence[torch.Tensor], inputs: Inputs) -> None:
        """Do nothing, since the tower is frozen."""


def _is_unchanged(media: Media, identity: str | None) -> bool:
    return identity is not None and media_identity(media) == identity


def _empty_info(stored: dict[str, Any]) -> tuple[MediaInfo, np.ndarray]:
    count, *rest = stored["timeline"]
    timeline = Timeline(np.empty(count), *rest)
    info = replace(MediaInfo(**stored), timeline=timeline, size=PictureSize(*stored["size"]))
    return info, timeline.starts.view(np.uint8)


def _empty_pixels(shape: list[int]) -> tuple[np.ndarray, np.ndarray]:
    pixels = np.empty(shape, np.uint8)
    return pixels, pixels.reshape(-1)


def _as_bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(-1).view(torch.uint8).numpy()


def key_of(*parts: object) -> str:
    """Return the key for these values, whose `repr` must say all about them."""
    return hashlib.sha256(repr((CACHE_VERSION, _libraries(), parts)).encode(errors="backslashreplace")).hexdigest()[:40]


def media_identity(media: Media) -> str | None:
    """Return what tells a medium from any other, and from itself once it has changed. None if nothing does."""
    try:
        versions = [_version(ref) for ref in files_of(media)]
        # The versions notice even the smallest edit, which a large file's identity may not.
        return key_of(media.kind, media.frame_rate, Identities().of_media(media._replace(origin=None)), versions)
    except (OSError, ValueError, BadSample):
        return None


def tower_identity(tower: Tower) -> str:
    """Return a hash of all of a tower's weights, its modules, its settings and the layer at which it is cut off."""
    towers = [inner for inner in tower.modules() if isinstance(inner, Tower)]
    timings = [(inner.preprocessing, inner.window, inner.frames_per_feature) for inner in towers]
    return key_of(_module_identity(tower), len(tower.blocks), timings)


def _module_identity(module: torch.nn.Module) -> str:
    weights = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        weights.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        weights.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    configs = [child.config.to_json_string() for child in module.children() if isinstance(child, PreTrainedModel)]
    return key_of(weights.hexdigest(), str(module), configs)


def _version(ref: FileRef) -> object:
    if is_url(ref.path):
        return ref.offset, ref.size, _remote_version(ref.path)
    return stamp_of(ref)


@cache
def _libraries() -> tuple[str, ...]:
    return tuple(version(name) for name in ("av", "pillow", "torch", "transformers"))
