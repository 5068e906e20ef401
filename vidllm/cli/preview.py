"""`vidllm preview`: one page of samples as the model will see them."""

import base64
import io
import wave
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vidllm.cli import inputs
from vidllm.config import Config
from vidllm.data.processing.conversations import Conversations
from vidllm.data.processing.processor import Processor
from vidllm.errors import pluralize
from vidllm.pipeline.augmenter import Augmenter
from vidllm.pipeline.workers import Dropped
from vidllm.report.html import require_own_page, thumbnail, write_page
from vidllm.scoring.sensitivity import clip_time_problem
from vidllm.types import IGNORE_INDEX, SAMPLE_RATE, Example, Media, VisualInput
from vidllm.vision.augmentation import augmented

_EDGE = 1024
_PLAYED_SECONDS = 30


def preview(config: Config, out: Path, count: int) -> Path:
    """Show `count` samples, spread evenly over the data. Return the page's path."""
    page = out / "preview.html" if out.is_dir() else out
    require_own_page(page, "preview")
    split, dataset = next(iter(inputs.splits(config).datasets().items()))
    plain = inputs.preparer(config, dataset)
    preparer = inputs.objective(config, plain).preparer(plain, split)
    numbers = np.unique(np.linspace(0, len(dataset) - 1, count).round().astype(int)).tolist()
    augmenter = Augmenter(config, dataset)
    groups = (augmenter(1, (dataset[number],)) if split == "train" else (dataset[number],) for number in numbers)
    with inputs.workers(config) as workers:
        prepared = workers.in_order(partial(preparer.conversations, group) for group in groups)
        results = inputs.with_progress(prepared, len(numbers), "preview")
        return write_page(page, "preview", samples=(_sample(result, preparer.processor) for [result] in results))


def _sample(result: Conversations | Dropped, processor: Processor) -> dict[str, Any]:
    if isinstance(result, Dropped):
        return {"id": result.id, "about": result.location, "reason": result.reason}
    first = result[0]
    sample = first.sample
    conversations = []
    for example in result:
        shown = example.visual_inputs if example is first or example.visual_inputs != first.visual_inputs else ()
        pictures = map(partial(_pictures, processor), example.media, shown)
        sounds = [_sound(visual) for visual in shown if visual.plan.sound]
        pieces = _pieces(example, processor.chat.tokenizer)
        conversations.append(
            {"media": pictures, "sounds": sounds, "pieces": pieces, "is_earlier": example.sample.is_earlier_answer}
        )
    about = f"{sample.location} · {pluralize(len(first.input_ids), 'token')}, {first.num_label_tokens:,} labelled"
    about += "".join(f" · augmented: {media.augmentation}" for media in sample.media if media.augmentation)
    warning = sample.media and clip_time_problem(sample, processor.format_of(sample.media[0]).video.times_from)
    return {"id": sample.id, "about": about, "conversations": conversations, "warning": warning}


def _pictures(processor: Processor, media: Media, visual: VisualInput) -> Iterator[tuple[str, str]]:
    if visual.plan.sound:
        return
    plan = processor.as_shown(media, visual.plan)
    still = "image" if plan.num_frames == 1 else "tile"
    for frame, time in zip(np.asarray(visual.pixels), plan.times, strict=True):
        changed = augmented(torch.tensor(frame)[None], [plan.augmentation])[0].round().byte().numpy()
        yield thumbnail(changed, _EDGE), f"{time:.2f} s" if plan.kind == "video" else still


def _sound(visual: VisualInput) -> tuple[str, str]:
    """Return the start of a sound as a data URL, and its caption."""
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes(visual.samples[: _PLAYED_SECONDS * SAMPLE_RATE].tobytes())
    seconds = len(visual.samples) / SAMPLE_RATE
    caption = f"{seconds:.2f} s of sound" + f", of which this is the first {_PLAYED_SECONDS} s" * (
        seconds > _PLAYED_SECONDS
    )
    return f"data:audio/wav;base64,{base64.b64encode(content.getvalue()).decode()}", caption


def _pieces(example: Example, tokenizer: Any) -> Iterator[tuple[str, str]]:
    """Yield the runs of tokens that are read, labelled, seen or heard, each with its text."""
    kinds = np.where(example.labels == IGNORE_INDEX, "read", "label").astype(object)
    kinds[example.visual_positions[example.visual_positions >= 0]] = "visual"
    kinds[example.visual_positions[example.is_sound]] = "sound"
    for kind, run in groupby(zip(kinds, example.input_ids.tolist(), strict=True), key=lambda pair: pair[0]):
        ids = [id_ for _, id_ in run]
        yield kind, pluralize(len(ids), f"{kind} token") if kind in ("visual", "sound") else tokenizer.decode(ids)
