"""Read from a sample's text which changes to its video could make its answer false."""

import re
from collections.abc import Iterable

from vidllm.config import Config
from vidllm.data.dataset import Dataset
from vidllm.scoring.answer_kinds import reference_spans
from vidllm.scoring.answers import final_answer, normalized
from vidllm.types import Sample

_SIDES = (
    r"(?<![^\W_])(left(most|wards?)?|right(most|wards?)?|(counter|anti)?clockwise|[cl]cw|cw|east(ward)?|west(ward)?"
    r"|forehand|backhand|mirror(ed)?|links|rechts|gauche|droite?|izquierd[ao]|derech[ao]|esquerd[ao]|direit[ao]"
    r"|sinistra|destra)(?![^\W_])|[\u5de6\u53f3]|\u65f6\u9488|\uc67c\ucabd|\uc624\ub978\ucabd"
    r"|\u043b\u0435\u0432[\u043e\u0430\u044b]|\u043f\u0440\u0430\u0432[\u043e\u0430\u044b]"
)
_WRITING = (
    r"\b(texts?|written|writ(e|es|ing)|reads?|reading|spell(s|ed|t)?|words? (on|in)|letters? (on|in)|digits?|ocr"
    r"|(sub)?titles?|signs?|logos?|brands?|plates?|scoreboard|jersey|clock|dial|gauge)\b"
)
_MIRRORED = re.compile(f"{_SIDES}|{_WRITING}", re.IGNORECASE)
_NUMBER = r"\s*-?\d+(?:\.\d+)?\s*"
_PLACES = re.compile(
    rf"[\[(]{_NUMBER}(?:,{_NUMBER}){{2,}}[\])]|\({_NUMBER},{_NUMBER}\)"
    r"|box_start|<(b?box|point|loc_?\d)|b?box(es)?(_2d)?\"|point_2d|bounding|\bbbox|coordinates|\"(x|y|x_?min|x1)\"",
    re.IGNORECASE,
)
_PAIR = re.compile(rf"\[{_NUMBER},{_NUMBER}\]")
_TIMES = re.compile(r"\d ?(s|secs?|seconds?)\b|\d:\d\d|<t\d|timestamp|\u79d2|\bframes? \d", re.IGNORECASE)
_MOST_SAMPLES = 2000
_SLACK_SECONDS = 1


def falsifying_changes(samples: Iterable[Sample]) -> set[str]:
    """Return the keys of `video.augment` that these samples rule out, by their sides, writing, places and times."""
    found: set[str] = set()
    for sample in samples:
        if sample.error:
            continue
        turns = (*sample.messages, *(sample.rejected.messages if sample.rejected else ()))
        text = normalized("\n".join(turn.content + turn.tool_use for turn in turns))
        has_spans = bool(reference_spans(final_answer(sample.answer), sample.question))
        if _MIRRORED.search(text):
            found.add("flip")
        if _PLACES.search(text) or (_PAIR.search(text) and not has_spans):
            found |= {"crop", "flip"}
        if has_spans or _TIMES.search(text):
            found |= {"crop", "time"}  # What happens at that time may be at the picture's edge.
    return found


def clip_time_warnings(config: Config, dataset: Dataset) -> list[str]:
    """Return a warning if answers count a clip's times in one way, and the prompt does in the other."""
    for sample in dataset.up_to(_MOST_SAMPLES):
        times_from = dict(sample.media[0].overrides or ()).get("times_from") if sample.media else None
        if problem := clip_time_problem(sample, times_from or config.video.times_from):
            return [f"{sample.location}: {problem}"]
    return []


def clip_time_problem(sample: Sample, times_from: str) -> str:
    """Say so if a sample's spans lie outside the times that its prompt shows, and would fit the other setting."""
    if sample.error or len(sample.media) != 1 or not (start := sample.media[0].start):
        return ""
    end = sample.media[0].end or float("inf")
    spans = reference_spans(final_answer(sample.answer), sample.question)
    fits = {
        setting: all(begin - _SLACK_SECONDS <= low and high <= stop + _SLACK_SECONDS for low, high in spans)
        for setting, begin, stop in [("video", start, end), ("clip", 0, end - start)]
    }
    other = "clip" if times_from == "video" else "video"
    if fits[times_from] or not fits[other]:
        return ""
    return (
        f"its clip begins at {start:g} s, and its answer counts times from the {other}'s start, but the model is shown "
        f"times from the {times_from}'s. Set video.times_from={other}."
    )
