"""The keys of the cache's entries. A key covers all that decides an entry, so a stale one is never found."""

import hashlib
from functools import cache, lru_cache
from importlib.metadata import version
from typing import Any

import torch
from transformers import PreTrainedModel

from vidllm.data.identity import Identities, files_of, stamp_of
from vidllm.data.media.frame_sampling import Sampling
from vidllm.data.media.resizing import ResizeRule
from vidllm.data.storage import is_url, remote_version
from vidllm.errors import BadSample
from vidllm.types import FileRef, Media, Resize
from vidllm.vision.tower import Tower

CACHE_VERSION = 2
"""Raise this whenever the same file and settings would give other frames or features."""


def key_of(*parts: object) -> str:
    """Return the key for these values, whose `repr` must say all about them."""
    return hashlib.sha256(repr((CACHE_VERSION, _libraries(), parts)).encode(errors="backslashreplace")).hexdigest()[:40]


def media_identity(media: Media) -> str | None:
    """Return what tells a medium from any other, and from itself once it has changed. None if nothing does."""
    try:
        # A large file's identity samples its content, and the cache must notice even the smallest edit.
        versions = [_version(ref) for ref in files_of(media)]
        return key_of(media.kind, media.frame_rate, Identities().of_media(media._replace(origin=None)), versions)
    except (OSError, ValueError, BadSample):
        return None


def request_identity(media: Media, sampling: Sampling, resize: Resize | ResizeRule) -> tuple[Any, ...]:
    """Return what decides which frames are read, and at what size."""
    limit = resize.token_limit if isinstance(resize, ResizeRule) else None
    return (
        media.start,
        media.end,
        type(sampling).__name__,
        sampling.fps,
        sampling.max_frames,
        sampling.clip_frames,
        sampling.is_fixed,
        limit,
    )


def resize_identity(resize: Resize | ResizeRule) -> object:
    """Return what decides the pixels of given frames at a given size."""
    return resize.description if isinstance(resize, ResizeRule) else resize


def tower_identity(tower: Tower) -> str:
    """Return a hash of all of a tower's weights, its modules, its settings and the layer at which it is cut off."""
    weights = hashlib.sha256()
    for name, tensor in tower.state_dict().items():
        weights.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        weights.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    configs = [module.config.to_json_string() for module in tower.children() if isinstance(module, PreTrainedModel)]
    return key_of(weights.hexdigest(), str(tower), configs, len(tower.blocks), tower.preprocessing)


def _version(ref: FileRef) -> object:
    if is_url(ref.path):
        return ref.offset, ref.size, _remote_version(ref.path)
    return stamp_of(ref)


_remote_version = lru_cache(maxsize=1 << 14)(remote_version)  # A shard is asked about once, and not for each member.


@cache
def _libraries() -> tuple[str, ...]:
    return tuple(version(name) for name in ("av", "pillow", "torch", "transformers"))
