"""What `vidllm init` makes of the `clips` recipe for a GPU, by the data's size, the clips' length and the card.

scripts/benchmarks/tune_defaults.py measures these choices.
"""

import math
import subprocess
from collections.abc import Collection, Mapping
from contextlib import suppress
from statistics import median
from typing import NamedTuple

from vidllm.config import Config, LoraConfig
from vidllm.data.dataset import Dataset
from vidllm.data.media.reader import LocalReader
from vidllm.errors import BadSample
from vidllm.scoring.sensitivity import falsifying_changes
from vidllm.types import Media

USUAL_GIB = 24.0
"""The card that is assumed if this machine has none."""
_LEAST_GIB = 10
"""On a smaller card the default model has no room to train more than its LLM's adapters."""
_TOWER_RATE = 1e-4
_WARMUP = 0.1
"""With a faster or a more sudden start, some runs stop responding to the frames before they find what matters there."""
CONNECTOR_RATE = 1e-4
_EPOCHS = 10
_STEPS = 600, 1000
"""The fewest and the most steps. The loss can take two hundred to leave the level of guessing."""
_EPOCH_LIMITS = 3, 25
_FRAMES = 8
_MOST_FRAMES = (20, 32), (14, 16), (0, 8)
"""From so many GiB on, so many frames of a clip."""
_TOKENS_A_FRAME = 256
_MOST_TOKENS = 4096
_MEASURED_CLIPS = 15
_AUGMENTATION = {"crop": (0.95, "cropped slightly"), "time": (True, "shifted in time")}
"""Stronger crops and changes of colour slow the learning of small details."""
_READ_SAMPLES = 2000


class Choice(NamedTuple):
    """Some settings, with the sentence that tells the user of them."""

    overrides: Mapping[str, object]
    reason: str


def gpu_gib() -> float | None:
    """Return the memory of this machine's smallest NVIDIA GPU. Asking torch would take seconds."""
    command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        return min(map(float, subprocess.check_output(command, text=True, timeout=30).split())) / 1024
    return None


def tuned_choices(config: Config, given: Collection[str], train: Dataset, gib: float) -> list[Choice]:
    """Return the choices for supervised training on pictures, with adapters. Other runs keep the recipe's settings.

    `given` are the keys that the user has set, which stay as they are.
    """
    media = [medium for sample in train.up_to(_MEASURED_CLIPS) for medium in sample.media if medium.kind != "sound"]
    if not (media and config.model.lora and config.train.objective.type == "sft"):
        return []
    gib = min(gib, config.train.gpu_memory or gib)
    parts = _parts(config, config.model.lora, given, gib)
    choices = [parts]
    # A frozen tower would lose its cached features to augmentation.
    if "train.lr.tower" in parts.overrides and "augment" not in config.video.model_fields_set:
        choices.append(_augmentation(train))
    if {"train", "train.epochs", "train.steps"}.isdisjoint(given):
        choices.append(_length(config, train))
    if {"video", "video.num_frames", "video.fps", "video.max_frames", "video.max_tokens"}.isdisjoint(given):
        seconds = [length for medium in media if (length := _seconds(medium))]
        choices += [_frames(median(seconds), gib)] if seconds else []
    return choices


def _parts(config: Config, lora: LoraConfig, given: Collection[str], gib: float) -> Choice:
    rates = {part: getattr(config.train.lr, part) for part in config.train.lr.model_fields_set}
    has_all_rates = not {"train", "train.lr"}.isdisjoint(given)
    if "tower" in lora.model_fields_set:
        adapts = lora.tower
    else:
        adapts = not has_all_rates and (rates["tower"] is not None if "tower" in rates else gib >= _LEAST_GIB)
    if not adapts:
        return Choice({}, "The tower trains in full." if rates.get("tower") else "The tower stays frozen.")
    overrides = {"model.lora.tower": True, "train.lr.tower": rates.get("tower", _TOWER_RATE)}
    if not has_all_rates and "connector" not in rates:
        overrides["train.lr.connector"] = CONNECTOR_RATE
    if {"train", "train.warmup"}.isdisjoint(given):
        overrides["train.warmup"] = _WARMUP
    connector = " The connector trains." * ("train.lr.connector" in overrides)
    return Choice(overrides, f"The tower gets adapters too.{connector}")


def _augmentation(train: Dataset) -> Choice:
    """Take only what no sample rules out, since others of the same kind may lack the words that show it."""
    ruled_out = falsifying_changes(train.up_to(_READ_SAMPLES))
    kept = {key: change for key, change in _AUGMENTATION.items() if key not in ruled_out}
    if not kept:
        return Choice({}, "Nothing is augmented, since that could make some answers false.")
    overrides = {f"video.augment.{key}": value for key, (value, _) in kept.items()}
    return Choice(overrides, f"Training clips are {' and '.join(words for _, words in kept.values())}, at random.")


def _length(config: Config, train: Dataset) -> Choice:
    steps_in_epoch = math.ceil(len(train) / config.train.batch_size)
    steps = _within(_EPOCHS * steps_in_epoch, _STEPS)
    epochs = _within(round(steps / steps_in_epoch), _EPOCH_LIMITS)
    reason = f"It takes {epochs} epochs, which are {math.ceil(epochs * len(train) / config.train.batch_size):,} steps."
    return Choice({"train.epochs": epochs}, reason)


def _frames(seconds: float, gib: float) -> Choice:
    """Take about a frame a second, so that a short event is not missed."""
    most = next(frames for least_gib, frames in _MOST_FRAMES if gib >= least_gib)
    frames = _within(4 * round(seconds / 4), (_FRAMES, most))
    overrides = {
        "video.num_frames": frames,
        "video.max_tokens": min(frames * _TOKENS_A_FRAME, _MOST_TOKENS),
    }
    reason = f"It takes up to {frames} frames, for clips of about {seconds:.1f} s and a GPU of {gib:.0f} GiB."
    return Choice(overrides, reason)


def _seconds(medium: Media) -> float | None:
    """Return a clip's length by its file's header. `vidllm check` is the one to report a bad file."""
    with suppress(BadSample, OSError):
        info = None if medium.kind == "image" else LocalReader().estimate(medium)
        if info and (info.kind == "video" or medium.frame_rate):
            begin, stop = info.timeline_at(medium, 1).bounds(medium.start, medium.end)
            return stop - begin
    return None


def _within(value: int, limits: tuple[int, int]) -> int:
    return min(max(value, limits[0]), limits[1])
