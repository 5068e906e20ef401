"""Read from a sample's text which changes to its video could make its answer false."""

import re
from collections.abc import Iterable

from vidllm.config import Config
from vidllm.data.dataset import Dataset
from vidllm.scoring.answer_kinds import reference_spans
from vidllm.scoring.answers import final_answer, normalized
from vidllm.scoring.values import stated_number
from vidllm.types import Sample

_SIDES = (
    r"(?<![^\W_])(left(most|wards?)?|right(most|wards?)?(?! (answer|option|choice)s?\b)"
    r"|(counter|anti)?clockwise|[cl]cw|cw|(north|south)?(east|west)(ward|bound)?|which (way|side|hand|lane)"
    r"|(swipe|turn|move|look|slide|go|top|bottom)(left|right)"
    r"|forehand|backhand|mirror(ed)?|links|rechts|gauche|droite?|izquierd[ao]|derech[ao]|esquerd[ao]|direit[ao]"
    r"|sinistra|destra)(?![^\W_])|[\u5de6\u53f3]|\u65f6\u9488|\uc67c\ucabd|\uc624\ub978\ucabd"
    r"|\u043b\u0435\u0432[\u043e\u0430\u044b]|\u043f\u0440\u0430\u0432[\u043e\u0430\u044b]"
)
_WRITING = (
    r"\b(texts?|written|writ(e|es|ing)|reads?|reading|spell(s|ed|t)?|words? (on|in)|letters? (on|in)|digits?|ocr"
    r"|(sub)?titles?|signs?(?! of\b)|logos?|brands?|names? (is|are) shown|plates?|scoreboard|jersey|clock|dial|gauge)\b"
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
_AN_END = re.compile(r"\b(first|last|final|opening|closing) (frame|second|moment)\b", re.IGNORECASE)
_CAMEL_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
_A_NUMBER = re.compile(r"(?<![\w.])\d+(?:\.\d+)?")
_COUNTING = re.compile(r"\b(how many|count(s|ing)?|number of)\b", re.IGNORECASE)
_AT_THE_EDGE = re.compile(r"\b(corners?|edges?|borders?|margins?)\b", re.IGNORECASE)
_ASKS_FOR_PLACE = re.compile(
    r"(?<![^\W_])(c?[xy]|where|position|location|centre|center|horizontal|angle|heading|direction)(?![^\W_])",
    re.IGNORECASE,
)
_ASKS_FOR_TIME = re.compile(
    r"(?<![^\W_])(when|time|seconds?|moment|frames?|start|end|onset|long|duration)(?![^\W_])", re.IGNORECASE
)
_ASKS_WHEN = re.compile(r"\b(when|at (what|which) (time|moment|second))\b", re.IGNORECASE)
_MOST_SAMPLES = 2000
_SLACK_SECONDS = 1


def falsifying_changes(samples: Iterable[Sample]) -> set[str]:
    """Return the keys of `video.augment` that these samples rule out."""
    return {change for sample in samples for change in falsifying_words(sample)}


def falsifying_words(sample: Sample) -> dict[str, str]:
    """Return each change that a sample rules out, with the words that do so."""
    if sample.error:
        return {}
    turns = (*sample.messages, *(sample.rejected.messages if sample.rejected else ()))
    text = _CAMEL_HUMP.sub(" ", normalized("\n".join(turn.content + turn.tool_use for turn in turns)))
    answers = "\n".join(final_answer(turn.content) + turn.tool_use for turn in turns if turn.role == "assistant")
    number = _A_NUMBER.search(answers)
    has_spans = bool(reference_spans(final_answer(sample.answer), sample.question))
    has_several = not has_spans and len(_A_NUMBER.findall(answers)) > 1
    time = _TIMES.search(text) or (number and (number if has_spans else _ASKS_FOR_TIME.search(text)))
    place = _PLACES.search(text) or (not has_spans and _PAIR.search(text))
    found = {
        "flip": _MIRRORED.search(text)
        or place
        or (number and _ASKS_FOR_PLACE.search(text))
        or (has_several and number),
        # A crop changes counts, sizes and speeds, and what happens at some time may be at the picture's edge.
        "crop": place or time or number or _COUNTING.search(text) or _AT_THE_EDGE.search(text),
        "time": time or _AN_END.search(text),
    }
    return {change: words[0].strip() for change, words in found.items() if words}


def clip_time_warnings(config: Config, dataset: Dataset) -> list[str]:
    """Return a warning if answers count a clip's times in one way, and the prompt does in the other."""
    for sample in dataset.up_to(_MOST_SAMPLES):
        times_from = dict(sample.media[0].overrides or ()).get("times_from") if sample.media else None
        if problem := clip_time_problem(sample, times_from or config.video.times_from):
            return [f"{sample.location}: {problem}"]
    return []


def clip_time_problem(sample: Sample, times_from: str) -> str:
    """Say so if a sample's times lie outside the times that its prompt shows, and would fit the other setting."""
    if sample.error or len(sample.media) != 1 or not (start := sample.media[0].start):
        return ""
    end = sample.media[0].end or float("inf")
    answer = final_answer(sample.answer)
    spans = reference_spans(answer, sample.question)
    if not spans and _ASKS_WHEN.search(sample.question) and (moment := stated_number(answer)) is not None:
        spans = [(moment, moment)]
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
