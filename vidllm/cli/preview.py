"""`vidllm preview`: one page of samples as the model will see them."""

import base64
import io
from functools import partial
from html import escape
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vidllm.artifacts.own_files import require_replaceable, write_text
from vidllm.cli import inputs
from vidllm.config import Config
from vidllm.data.batching.workers import Dropped
from vidllm.data.processing.shared_media import Conversations, prepare_alone
from vidllm.errors import pluralize
from vidllm.types import IGNORE_INDEX, Example, VisualInput

_HEAD = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<title>vidllm preview</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem; color: #1c2024 }
section { border-top: 1px solid #ccd; padding: .8rem 0; overflow-wrap: anywhere }
h2 { font-size: 1.1rem; margin: 0 }
small, figcaption { color: #566; font-size: .85rem }
.frames { display: flex; flex-wrap: wrap; gap: .4rem; margin: .6rem 0 }
figure { margin: 0; text-align: center }
img { display: block; width: 8.5rem }
pre { white-space: pre-wrap; background: #f5f6f8; padding: .7rem; margin: .5rem 0 }
mark { background: #b6f0c0 }
.visual { background: #d8e4ff; border-radius: .3rem; padding: 0 .3rem }
.bad { color: #b00020 }
</style>
<h1>Samples as the model sees them</h1>
<p>Frames are at the tower's size and crop. The model learns only the <mark>marked</mark> tokens.</p>
"""


def preview(config: Config, out: Path, count: int) -> Path:
    """Show `count` samples, spread evenly over the data. Return the page's path."""
    page = out / "preview.html" if out.is_dir() else out
    require_replaceable(page, "<title>vidllm preview</title>", "a preview")
    dataset = next(iter(inputs.splits(config).datasets().values()))
    processor = inputs.preparer(config, dataset).processor
    numbers = np.unique(np.linspace(0, len(dataset) - 1, count).round().astype(int)).tolist()
    with inputs.workers(config) as workers:
        prepared = workers.map(partial(prepare_alone, processor), (dataset[number] for number in numbers))
        results = inputs.with_progress(prepared, len(numbers), "preview")
        sections = [_section(result, processor.chat.tokenizer) for result in results]
    write_text(page, _HEAD + "\n".join(sections))
    return page


def _section(result: Conversations | Dropped, tokenizer: Any) -> str:
    if isinstance(result, Dropped):
        title, about, body = result.id, result.location, f"<p class=bad>Dropped: {escape(result.reason)}</p>"
    else:
        chosen, *others = result
        title, tokens = chosen.sample.id, pluralize(len(chosen.input_ids), "token")
        about = f"{chosen.sample.location} · {tokens}, {chosen.num_label_tokens:,} labelled"
        body = "".join(map(_frames, chosen.visual_inputs)) + f"<pre>{_prompt(chosen, tokenizer)}</pre>"
        for other in others:
            frames = "".join(map(_frames, other.visual_inputs)) if other.visual_inputs != chosen.visual_inputs else ""
            role = "An earlier answer is trained on apart" if other.sample.is_earlier_answer else "That is preferred to"
            body += f"<p>{role}:</p>{frames}<pre>{_prompt(other, tokenizer)}</pre>"
    return f"<section><h2>{escape(str(title))}</h2><small>{escape(about)}</small>{body}</section>"


def _frames(visual: VisualInput) -> str:
    figures = []
    for frame, time in zip(visual.pixels, visual.times, strict=True):
        Image.fromarray(frame).save(jpeg := io.BytesIO(), "JPEG", quality=85)
        source, caption = (
            base64.b64encode(jpeg.getvalue()).decode(),
            f"{time:.2f} s" if visual.kind == "video" else "image" if len(visual.pixels) == 1 else "tile",
        )
        figures.append(
            f'<figure><img alt="" src="data:image/jpeg;base64,{source}"><figcaption>{caption}</figcaption></figure>'
        )
    return f"<div class=frames>{''.join(figures)}</div>"


def _prompt(example: Example, tokenizer: Any) -> str:
    kinds = np.where(example.labels == IGNORE_INDEX, "read", "label").astype(object)
    kinds[example.visual_positions[example.visual_positions >= 0]] = "visual"
    pieces = []
    for kind, run in groupby(zip(kinds, example.input_ids.tolist(), strict=True), key=lambda pair: pair[0]):
        ids = [id_ for _, id_ in run]
        if kind == "visual":
            pieces.append(f"<span class=visual>{pluralize(len(ids), 'visual token')}</span>")
        else:
            text = escape(tokenizer.decode(ids))
            pieces.append(f"<mark>{text}</mark>" if kind == "label" else text)
    return "".join(pieces)
