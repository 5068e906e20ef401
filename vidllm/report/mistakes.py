"""Choose an evaluation's worst answers, and show each with frames of its video."""

import base64
import io
from functools import partial
from html import escape

from PIL import Image

from vidllm.data.batching.workers import WorkerPool
from vidllm.data.media import frame_archive
from vidllm.data.media.file_names import FRAME_ARCHIVE_SUFFIX
from vidllm.data.media.frame_sampling import Sampling, evenly
from vidllm.data.processing.processor import MediaReader
from vidllm.data.storage import open_file
from vidllm.errors import BadSample, VidllmError
from vidllm.report.runs import Line
from vidllm.types import Media, Resize

_FRAMES, _MOST_MEDIA, _EDGE, _TIMEOUT, _MOST_CHARACTERS = 4, 3, 200, 60, 1500


def worst_mistakes(predictions: list[Line], count: int) -> str:
    """Return the wrong answers that were furthest from the reference."""
    wrong = sorted((line for line in predictions if not line.get("correct")), key=_closeness)[:count]
    if not wrong:
        return "<p>None.</p>" if count else ""
    with WorkerPool(2, "pyav", _TIMEOUT) as workers:
        return "".join(workers.in_order(partial(_card, line) for line in wrong))


def _closeness(line: Line) -> tuple[float, float]:
    of_class = line.get("probabilities", {}).get(line.get("class"), 0)
    return line.get("iou", line.get("rouge_l", of_class)), -line.get("loss", 0)


def _card(line: Line, read: MediaReader) -> str:
    likeliest = sorted(line.get("probabilities", {}).items(), key=lambda item: -item[1])[:5]
    facts = {
        "Question": line.get("question"),
        "Reference": line["reference"],
        "Answer": line["prediction"],
        "Probabilities": ", ".join(f"{name} {share:.0%}" for name, share in likeliest) or None,
    } | {title: f"{line[key]:.2f}" for title, key in (("ROUGE-L", "rouge_l"), ("IoU", "iou")) if key in line}
    rows = "".join(f"<dt>{name}<dd>{_shortened(text)}" for name, text in facts.items() if text is not None)
    frames = "".join(_frames(Media.from_json(own), read) for own in line.get("media", [])[:_MOST_MEDIA])
    return f"<article><h4>{_shortened(str(line['id']))}</h4>{frames}<dl>{rows}</dl></article>"


def _shortened(text: str) -> str:
    return escape(text[:_MOST_CHARACTERS]) + "…" * (len(text) > _MOST_CHARACTERS)


def _frames(media: Media, read: MediaReader) -> str:
    try:
        if str(media.files[0]).endswith(FRAME_ARCHIVE_SUFFIX):
            with open_file(media.files[0]) as file:
                frames, times, _ = frame_archive.unpack(file)
        else:
            video = read(media, Sampling(max_frames=_FRAMES, is_fixed=True), Resize(_EDGE, _EDGE, "longest"))
            frames, times = video.frames, video.times
    except (BadSample, VidllmError, OSError) as error:
        return f"<p class=note>No frames: {escape(str(error))}</p>"
    pictures = []
    for index in evenly(len(frames), min(len(frames), _FRAMES)):
        (picture := Image.fromarray(frames[index])).thumbnail((_EDGE, _EDGE))
        picture.save(jpeg := io.BytesIO(), "JPEG", quality=80)
        source = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
        pictures.append(f'<img alt="The frame at {times[index]:.1f} s" title="{times[index]:.1f} s" src="{source}">')
    return f"<div class=frames>{''.join(pictures)}</div>"
