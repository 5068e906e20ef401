"""What `vidllm init` makes of the `clips` recipe for a GPU, by the data's size, the clips' length and the card.

scripts/benchmarks/tune_defaults.py measures these choices.
"""

import math
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from statistics import median
from typing import NamedTuple

from vidllm.config import Config
from vidllm.data.dataset import Dataset
from vidllm.data.media.reader import LocalReader
from vidllm.errors import BadSample
from vidllm.types import Media

USUAL_GIB = 24.0
"""The card that is assumed if this machine has none."""
_EPOCHS = 10
_STEPS = 250, 1000
"""The fewest and the most steps. The loss can take a hundred to leave the level of guessing."""
_EPOCH_LIMITS = 3, 25
_FRAMES = 8
_MOST_FRAMES = (20, 32), (11, 16), (0, 8)
"""From so many GiB on, so many frames of a clip."""
_TOKENS_A_FRAME = 256
_MOST_TOKENS = 4096
_MEASURED_CLIPS = 15


class Choice(NamedTuple):
    """Settings that only make sense together."""

    overrides: Mapping[str, object]
    reason: str
    replaced_by: tuple[str, ...] = ()
    """Other keys that the user may have set in their place."""

    def is_left_open_by(self, overrides: Sequence[str]) -> bool:
        """Say whether none of the user's overrides sets one of these keys, or a section that has one."""
        given = [override.partition("=")[0] + "." for override in overrides]
        return not any(f"{key}.".startswith(name) for key in (*self.overrides, *self.replaced_by) for name in given)


def gpu_gib() -> float | None:
    """Return the memory of this machine's smallest NVIDIA GPU. Asking torch would take seconds."""
    command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        return min(map(float, subprocess.check_output(command, text=True, timeout=30).split())) / 1024
    return None


def tuned_choices(config: Config, train: Dataset, gib: float) -> list[Choice]:
    """Return the choices for supervised training on pictures, with adapters. Other runs keep the recipe's settings."""
    media = [medium for sample in train.up_to(_MEASURED_CLIPS) for medium in sample.media if medium.kind != "sound"]
    if not (media and config.model.lora and config.train.objective.type == "sft"):
        return []
    parts = {"model.lora.tower": True, "train.lr.tower": 2e-4, "train.lr.connector": 1e-4}
    reason = "The tower and the LLM get adapters, and the connector trains."
    choices = [Choice(parts, reason, ("model.audio_tower",)), _length(config, train)]
    seconds = [length for medium in media if (length := _seconds(medium))]
    return choices + ([_frames(median(seconds), min(gib, config.train.gpu_memory or gib))] if seconds else [])


def _length(config: Config, train: Dataset) -> Choice:
    steps_in_epoch = math.ceil(len(train) / config.train.batch_size)
    steps = _within(_EPOCHS * steps_in_epoch, _STEPS)
    epochs = _within(round(steps / steps_in_epoch), _EPOCH_LIMITS)
    reason = f"It takes {epochs} epochs, which are {epochs * steps_in_epoch:,} steps."
    return Choice({"train.epochs": epochs}, reason, ("train.steps",))


def _frames(seconds: float, gib: float) -> Choice:
    """Take about a frame a second, so that a short event is not missed."""
    most = next(frames for least_gib, frames in _MOST_FRAMES if gib >= least_gib)
    frames = _within(4 * round(seconds / 4), (_FRAMES, most))
    overrides = {
        "video.num_frames": frames,
        "video.max_tokens": min(frames * _TOKENS_A_FRAME, _MOST_TOKENS),
    }
    reason = f"It takes {frames} frames of each clip, for clips of about {seconds:.1f} s and a GPU of {gib:.0f} GiB."
    return Choice(overrides, reason, ("video.fps", "video.max_frames"))


def _seconds(medium: Media) -> float | None:
    """Return a clip's length by its file's header. `vidllm check` is the one to report a bad file."""
    with suppress(BadSample, OSError):
        if medium.kind == "video" and (info := LocalReader().estimate(medium)) and info.kind == "video":
            begin, stop = info.timeline.bounds(medium.start, medium.end)
            return stop - begin
    return None


def _within(value: int, limits: tuple[int, int]) -> int:
    return min(max(value, limits[0]), limits[1])
