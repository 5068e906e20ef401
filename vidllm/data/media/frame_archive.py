"""Frames that `vidllm pack` has sampled and resized already: lossless, and cheap to read.

The file is a NumPy archive. `rows` holds uint8 frames of `shape`, each row less the one above it, in Zstandard.
"""

import io
import json
import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from PIL import Image

from vidllm.data.media.planning import MediaInfo, Sampling, Timeline
from vidllm.data.media.resizing import resize_image
from vidllm.errors import BadSample, VidllmError
from vidllm.types import FramePlan, PictureSize, Resize

FORMAT = 4
"""Format 2 added `rule`. Such an archive holds the very frames that training takes, and serves only those settings.

In format 3 a pretrained model's processor has picked them. Format 4 added `sound`, the clip's int16 samples, if they
were packed for a model that hears.
"""
MAX_BYTES = 1 << 34
_RESIZE_KEYS = ("height", "width", "mode", "edge", "resample", "fill", "round_crop")


def describe(sampling: Sampling, resize: Resize) -> dict[str, Any]:
    """Return how frames were sampled and resized, under the format's keys, whatever the classes call them."""
    rates = {"fps": sampling.fps, "max_frames": sampling.max_frames, "clip_frames": sampling.clip_frames}
    return {
        "sampling": rates | ({"is_fixed": True} if sampling.is_fixed else {}),
        "resize": {key: getattr(resize, key) for key in _RESIZE_KEYS},
    }


def write(
    frames: np.ndarray, times: np.ndarray, duration: float, packing: Mapping[str, Any], sound: np.ndarray | None = None
) -> bytes:
    """Return the bytes of an archive of these frames. `packing` is what `describe` gives, or a `rule`.

    `sound` is empty for a silent video, and None if it was not asked for.
    """
    import pyarrow  # Slow to import, and most decoder processes never need it.

    kept = np.arange(len(times)) if "rule" in packing else np.unique(times, return_index=True)[1]
    rows = frames[kept]
    rows[:, 1:] -= rows[:, :-1].copy()
    about = {"format": FORMAT, "shape": rows.shape, "duration": duration, **packing}
    packed = np.frombuffer(pyarrow.compress(rows.reshape(-1).data, "zstd"), np.uint8)
    archive = io.BytesIO()
    arrays: dict[str, Any] = {"times": times[kept], "rows": packed}
    if sound is not None:
        about["sound"] = len(sound)
        arrays["sound"] = sound
    np.savez(archive, about=json.dumps(about), **arrays)
    return archive.getvalue()


def probe(file: IO[bytes]) -> MediaInfo:
    """Return an archive's info. Its timeline has the stored frames alone."""
    with _opened(file) as (archive, about):
        timeline = Timeline(archive["times"], about["duration"])
        size = PictureSize(*about["shape"][1:3])
        return MediaInfo("archive", size, timeline, about, is_size_decoded=True, has_sound=bool(about.get("sound")))


def decode(file: IO[bytes], plan: FramePlan) -> np.ndarray:
    """Return the planned frames. Those that have the planned size already stay as they are."""
    import pyarrow

    with _opened(file) as (archive, about):
        if plan.sound:
            return _samples(archive["sound"], plan.sound.samples)
        unpacked = pyarrow.decompress(archive["rows"], math.prod(about["shape"]), "zstd")
        frames = np.frombuffer(unpacked, np.uint8).reshape(about["shape"])[list(plan.indices)]
    for row in range(1, frames.shape[1]):  # Ten times as fast as cumsum, which does not use vector instructions.
        frames[:, row] += frames[:, row - 1]
    if plan.resize is None or frames.shape[1:3] == plan.size:
        return frames
    return np.stack([resize_image(Image.fromarray(frame), plan.resize) for frame in frames])


def _samples(stored: np.ndarray, count: int) -> np.ndarray:
    if stored.dtype != np.int16 or stored.shape != (count,):
        raise BadSample("its packed sound is not that of its start and end. Pack it again.")
    return stored.view(np.uint8)


def require_sound(info: MediaInfo) -> None:
    """Raise a `VidllmError` if the medium is an archive of a video whose sound was left out."""
    if info.kind == "archive" and "sound" not in info.packing:
        raise VidllmError(
            "These shards hold frames that were packed without their sound. Pack them again with this config, or set "
            "video.sound=false."
        )


def require_rule(info: MediaInfo, rule: str) -> None:
    """Raise a `VidllmError` if the medium is an archive that was packed for another rule."""
    if info.kind == "archive" and info.packing.get("rule") != rule:
        raise _refusal(info.packing.get("rule", "a model with frames of one size"), rule)


def require_enough(info: MediaInfo, sampling: Sampling, resize: Resize | None) -> None:
    """Raise a `VidllmError` if the medium is an archive with another size, or with fewer frames than these."""
    if info.kind != "archive":
        return
    if "rule" in info.packing:
        raise _refusal(info.packing["rule"], resize)
    rates = info.packing["sampling"]
    packed = Sampling(rates["fps"], rates["max_frames"], rates["clip_frames"], rates.get("is_fixed", False))
    packed_resize = Resize(*(info.packing["resize"][key] for key in _RESIZE_KEYS))
    is_dense_enough = packed.is_fixed or (not sampling.is_fixed and sampling.fps <= packed.fps)
    is_enough = is_dense_enough and sampling.max_frames <= packed.max_frames
    if not is_enough or sampling.clip_frames != packed.clip_frames or resize not in (None, packed_resize):
        raise _refusal(f"{packed} and {packed_resize}", f"{sampling} and {resize}")


def _refusal(packed: str, needed: object) -> VidllmError:
    return VidllmError(
        f"These shards hold frames packed for {packed}, but this run needs {needed}. Pack them again with this config."
    )


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield an archive, and what it says of itself."""
    try:
        file.seek(0)
        with np.load(file, allow_pickle=False) as archive:
            about = json.loads(archive["about"].item())
            if about["format"] > FORMAT:
                raise VidllmError(
                    f"These shards have frames of format {about['format']}, newer than {FORMAT}. Upgrade vidllm."
                )
            if np.prod(about["shape"], dtype=float) > MAX_BYTES:
                raise BadSample(f"its frames take over {MAX_BYTES >> 30} GiB.")
            yield archive, about
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise BadSample(f"the packed frames are damaged ({error}).") from None
