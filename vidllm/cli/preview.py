"""`vidllm preview`: one page of samples as the model will see them."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from vidllm.cli import inputs
from vidllm.config import Config
from vidllm.data.processing.conversations import Conversations
from vidllm.errors import pluralize
from vidllm.pipeline.workers import Dropped
from vidllm.report.html import require_own_page, thumbnail, write_page
from vidllm.types import IGNORE_INDEX, Example, VisualInput

_EDGE = 1024


def preview(config: Config, out: Path, count: int) -> Path:
    """Show `count` samples, spread evenly over the data. Return the page's path."""
    page = out / "preview.html" if out.is_dir() else out
    require_own_page(page, "preview")
    split, dataset = next(iter(inputs.splits(config).datasets().items()))
    plain = inputs.preparer(config, dataset)
    preparer = inputs.objective(config, plain).preparer(plain, split)
    numbers = np.unique(np.linspace(0, len(dataset) - 1, count).round().astype(int)).tolist()
    with inputs.workers(config) as workers:
        prepared = workers.in_order(partial(preparer.conversations, [dataset[number]]) for number in numbers)
        results = inputs.with_progress(prepared, len(numbers), "preview")
        tokenizer = preparer.processor.chat.tokenizer
        return write_page(page, "preview", samples=(_sample(result, tokenizer) for [result] in results))


def _sample(result: Conversations | Dropped, tokenizer: Any) -> dict[str, Any]:
    if isinstance(result, Dropped):
        return {"id": result.id, "about": result.location, "reason": result.reason}
    first = result[0]
    conversations = []
    for example in result:
        shown = example.visual_inputs if example is first or example.visual_inputs != first.visual_inputs else ()
        is_earlier = example.sample.is_earlier_answer
        conversations.append(
            {"media": map(_pictures, shown), "pieces": _pieces(example, tokenizer), "is_earlier": is_earlier}
        )
    about = f"{first.sample.location} · {pluralize(len(first.input_ids), 'token')}, {first.num_label_tokens:,} labelled"
    return {"id": first.sample.id, "about": about, "conversations": conversations}


def _pictures(visual: VisualInput) -> Iterator[tuple[str, str]]:
    still = "image" if visual.plan.num_frames == 1 else "tile"
    for frame, time in zip(np.asarray(visual.pixels), visual.plan.times, strict=True):
        yield thumbnail(frame, _EDGE), f"{time:.2f} s" if visual.plan.kind == "video" else still


def _pieces(example: Example, tokenizer: Any) -> Iterator[tuple[str, str]]:
    """Yield the runs of tokens that are read, labelled or visual, each with its text."""
    kinds = np.where(example.labels == IGNORE_INDEX, "read", "label").astype(object)
    kinds[example.visual_positions[example.visual_positions >= 0]] = "visual"
    for kind, run in groupby(zip(kinds, example.input_ids.tolist(), strict=True), key=lambda pair: pair[0]):
        ids = [id_ for _, id_ in run]
        yield kind, pluralize(len(ids), "visual token") if kind == "visual" else tokenizer.decode(ids)
