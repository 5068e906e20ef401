"""Frames that `vidllm pack` has sampled and resized already: lossless, and cheap to read.

The file is a NumPy archive. `rows` holds uint8 frames of `shape`, each row less the one above it, in Zstandard.
"""

import io
import json
import zipfile
from typing import IO, Any

import numpy as np
from PIL import Image

from vidllm.data.media.frame_sampling import Sampling, Timeline, evenly
from vidllm.data.media.resizing import AnyResize, FrameResizer, ResizeRule
from vidllm.errors import BadSample, VidllmError
from vidllm.types import Resize

FORMAT = 3
"""Format 2 added `rule`. Such an archive holds the very frames that training takes, and serves only those settings.

In format 3 a released model's processor has picked them.
"""
MAX_BYTES = 1 << 34


def settings_to_json(sampling: Sampling, resize: Resize | ResizeRule) -> dict[str, Any]:
    """Return how frames were sampled and resized, under the format's keys, whatever the classes call them."""
    if isinstance(resize, ResizeRule):
        return {"rule": resize.description}
    return {
        "sampling": {"fps": sampling.fps, "max_frames": sampling.max_frames, "clip_frames": sampling.clip_frames}
        | ({"is_fixed": True} if sampling.is_fixed else {}),
        "resize": {
            "height": resize.height,
            "width": resize.width,
            "mode": resize.mode,
            "edge": resize.edge,
            "resample": resize.resample,
            "fill": resize.fill,
            "round_crop": resize.round_crop,
        },
    }


def settings_from_json(stored: dict[str, Any]) -> tuple[Sampling, Resize]:
    """Return the settings that `settings_to_json` stored. A field that was added since then has its default."""
    sampling, resize = stored["sampling"], stored["resize"]
    return (
        Sampling(sampling["fps"], sampling["max_frames"], sampling["clip_frames"], sampling.get("is_fixed", False)),
        Resize(*(resize[key] for key in ("height", "width", "mode", "edge", "resample", "fill", "round_crop"))),
    )


def write(
    frames: np.ndarray, times: np.ndarray, duration: float, sampling: Sampling, resize: Resize | ResizeRule
) -> bytes:
    """Return the bytes of an archive of these frames."""
    import pyarrow  # Slow to import, and most decoder processes never need it.

    has_rule = isinstance(resize, ResizeRule)
    kept = np.arange(len(times)) if has_rule else np.unique(times, return_index=True)[1]
    rows, times = frames[kept], times[kept]
    rows[:, 1:] -= rows[:, :-1].copy()
    about = {
        "format": FORMAT,
        "shape": rows.shape,
        "duration": duration,
        **settings_to_json(sampling, resize),
    }
    packed = np.frombuffer(pyarrow.compress(rows.reshape(-1).data, "zstd"), np.uint8)
    np.savez(archive := io.BytesIO(), about=json.dumps(about), times=times, rows=packed)
    return archive.getvalue()


def read(
    file: IO[bytes], sampling: Sampling, start: float | None, end: float | None, resize: AnyResize
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return an archive's frames, their times and the video's duration.

    With the sampling that packed them, these are the video's own frames. With fewer, the nearest before each.
    """
    frames, times, about = unpack(file)
    _check(about, sampling, resize)
    if not about["duration"]:
        return frames, times, 0.0
    if isinstance(resize, ResizeRule):
        return *_within_limits(frames, times, sampling, resize), about["duration"]
    chosen = np.maximum(sampling.choose(Timeline(times, about["duration"]), start, end), 0)
    return frames if np.array_equal(chosen, np.arange(len(times))) else frames[chosen], times[chosen], about["duration"]


def unpack(file: IO[bytes]) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """Return all the frames of an archive, their times, and what it says of itself."""
    import pyarrow

    try:
        with np.load(file, allow_pickle=False) as archive:
            about, times = json.loads(archive["about"].item()), archive["times"]
            if (own := about["format"]) > FORMAT:
                raise VidllmError(f"These shards have frames of format {own}, newer than {FORMAT}. Upgrade vidllm.")
            if np.prod(about["shape"], dtype=float) > MAX_BYTES:
                raise BadSample(f"its frames take over {MAX_BYTES >> 30} GiB.")
            unpacked = pyarrow.decompress(archive["rows"], int(np.prod(about["shape"])), "zstd")
        frames = np.frombuffer(unpacked, np.uint8).reshape(about["shape"]).copy()
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise BadSample(f"the packed frames are damaged ({error}).") from None
    for row in range(1, frames.shape[1]):  # Ten times as fast as cumsum, which does not use vector instructions.
        frames[:, row] += frames[:, row - 1]
    return frames, times, about


def _within_limits(
    frames: np.ndarray, times: np.ndarray, sampling: Sampling, resize: ResizeRule
) -> tuple[np.ndarray, np.ndarray]:
    """A longer prompt than the one at packing can leave room for fewer or smaller frames."""
    if resize.token_limit is None:  # A rule can shrink frames again that it has sized already.
        return frames, times
    kept = evenly(len(times), min(len(times), sampling.max_frames))
    resized = FrameResizer(resize, len(kept))
    if resized(Image.fromarray(frames[0])).size < frames[0].size:
        return np.stack([resized(Image.fromarray(frames[index])) for index in kept]), times[kept]
    return (frames, times) if len(kept) == len(times) else (frames[kept], times[kept])


def _check(about: dict, sampling: Sampling, resize: AnyResize) -> None:
    """These are faults of the config, not of one sample."""
    if "rule" in about or isinstance(resize, ResizeRule):
        packed_for = about.get("rule", "a model with frames of one size")
        needed = resize.description if isinstance(resize, ResizeRule) else resize
        if packed_for != needed:
            raise VidllmError(
                f"These shards hold frames packed for {packed_for}, but this run needs {needed}. "
                "Pack them again with this config."
            )
        return
    packed, packed_resize = settings_from_json(about)
    is_dense_enough = packed.is_fixed or (not sampling.is_fixed and sampling.fps <= packed.fps)
    enough = is_dense_enough and sampling.max_frames <= packed.max_frames
    if not enough or sampling.clip_frames != packed.clip_frames or (resize and resize != packed_resize):
        raise VidllmError(
            f"These shards hold frames packed for {packed} and {packed_resize}, "
            f"but this run needs {sampling} and {resize}. Pack them again with this config."
        )
