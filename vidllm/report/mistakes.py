"""Choose an evaluation's worst answers, and show each with frames of its video."""

from functools import partial
from typing import Any

from vidllm.data.media.planning import MediaInfo, Sampling
from vidllm.data.media.reader import Reader, read_planned
from vidllm.errors import VidllmError
from vidllm.pipeline.workers import WorkerPool
from vidllm.report.html import thumbnail
from vidllm.report.runs import Line
from vidllm.types import FramePlan, Media, Resize

_FRAMES = 4
_MOST_MEDIA = 3
_EDGE = 200
_TIMEOUT = 60


def worst_mistakes(predictions: list[Line], count: int) -> list[dict[str, Any]]:
    """Return the wrong answers that were furthest from the reference."""
    wrong = sorted((line for line in predictions if not line.get("correct")), key=_closeness)[:count]
    with WorkerPool(2, "pyav", _TIMEOUT) as workers:
        return list(workers.in_order(partial(_card, line) for line in wrong))


def _closeness(line: Line) -> tuple[float, float]:
    of_class = line.get("probabilities", {}).get(line.get("class"), 0)
    return line.get("iou", line.get("rouge_l", of_class)), -line.get("loss", 0)


def _card(line: Line, reader: Reader) -> dict[str, Any]:
    likeliest = sorted(line.get("probabilities", {}).items(), key=lambda item: -item[1])[:5]
    facts = {
        "Question": line.get("question"),
        "Reference": line["reference"],
        "Answer": line["prediction"],
        "Probabilities": ", ".join(f"{name} {share:.0%}" for name, share in likeliest) or None,
    } | {title: f"{line[key]:.2f}" for title, key in (("ROUGE-L", "rouge_l"), ("IoU", "iou")) if key in line}
    media = [_pictures(Media.from_json(values), reader) for values in line.get("media", [])[:_MOST_MEDIA]]
    return {"id": str(line["id"]), "facts": facts, "media": media}


def _pictures(media: Media, reader: Reader) -> list[tuple[str, str]] | str:
    """Return a few of a medium's frames with their times, or why there are none."""

    def make_plan(info: MediaInfo) -> FramePlan:
        if info.kind == "archive":
            return info.plan_all(media, _FRAMES)
        return info.plan_evenly(media, Sampling(max_frames=_FRAMES, is_fixed=True), Resize(_EDGE, _EDGE, "longest"))

    try:
        video = read_planned(reader, media, make_plan)
    except (VidllmError, OSError) as error:
        return str(error)
    return [(thumbnail(frame, _EDGE), f"{time:.1f} s") for frame, time in zip(video.frames, video.times, strict=True)]
