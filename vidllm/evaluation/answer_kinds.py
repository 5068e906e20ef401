"""Tell classes, option letters, time spans and captions apart, and give each kind the scores that suit it."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from vidllm.evaluation.multiple_choice import chosen_options, options_in, plain
from vidllm.evaluation.scoring import is_correct
from vidllm.types import Sample

MOST_CLASSES, _CLASS_WORDS, _CAPTION_WORDS, _SPAN_WORDS = 20, 8, 4, 14
OTHER = "(other)"
"""The class of an answer that is none of the possible ones."""
_TIME = r"(?<![\d.:])(\d{1,9}(?::\d\d){0,2}(?:\.\d+)?)"
_SPAN = re.compile(rf"{_TIME}(?: ?s(?:ec(?:ond)?s?)?\b|>)? ?(?:[-\u2013~,]|to|and|until|(?=<)) ?(?:<t?)?{_TIME}")
_ABOUT_TIME = re.compile(r"second|\d ?s\b|\bsec\b|\btime|\bwhen\b|moment|\bspan|segment|\d:\d\d|<t?\d", re.IGNORECASE)
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")  # Chinese and Japanese by signs.


def last_exchange(sample: Sample) -> tuple[int, str, str]:
    """Return the turn of a sample's last answer, the question before it, and that answer."""
    last = max(turn for turn, message in enumerate(sample.messages) if message.is_trained_on)
    question = next(message.content for message in sample.messages[last::-1] if message.role == "user")
    return last, question, sample.messages[last].content.strip()


def classes_by_source(samples: Iterable[Sample]) -> dict[str, list[str]]:
    """Return the answers of each source that has only a few, which are short and recur."""
    answers: dict[str, Counter[str]] = {}
    for sample in (sample for sample in samples if not sample.error):
        _, question, answer = last_exchange(sample)
        if not option_answers(question, answer):
            answers.setdefault(sample.source, Counter())[answer] += 1
    found = {}
    for source, counts in answers.items():
        classes = sorted({plain(answer): answer for answer, _ in reversed(counts.most_common())}.values())
        are_short = all(0 < len(_WORD.findall(answer)) <= _CLASS_WORDS for answer in classes)
        if 1 < len(classes) <= min(MOST_CLASSES, counts.total() / 2) and are_short:
            found[source] = classes
    return found


def option_answers(question: str, reference: str | None) -> dict[str, str]:
    """Return by letter the answer that would choose each of a question's options, written as the reference is."""
    options = options_in(question)
    if not options or reference is None:
        return {letter: letter for letter in options}
    if len(chosen := chosen_options(reference, options)) != 1 or chosen[0] not in options:
        return {}
    if form := re.fullmatch(rf"(\W*){chosen[0]}(\W*)({re.escape(options[chosen[0]])}\.?)?", reference):
        return {letter: f"{form[1]}{letter}{form[2]}{text if form[3] else ''}" for letter, text in options.items()}
    return options if plain(reference) == plain(options[chosen[0]]) and all(options.values()) else {}


def class_of(answer: str, possible: Mapping[str, str], question: str) -> str:
    """Return the name of the one possible answer that an answer gives."""
    names = [name for name, text in possible.items() if is_correct(answer, text, question)]
    return names[0] if len(names) == 1 else OTHER


def overlap_scores(prediction: str, reference: str, question: str) -> dict[str, float]:
    """Return the IoU if the reference is a span of time, ROUGE-L if it is a sentence, and else nothing."""
    words, span = len(_WORD.findall(reference)), _time_span(reference)
    if span and words <= _SPAN_WORDS and _ABOUT_TIME.search(f"{question} {reference}"):
        (start, end), (begun, ended) = span, _time_span(prediction) or (0, 0)
        shared = max(min(end, ended) - max(start, begun), 0)
        return {"iou": shared / (end - start + ended - begun - shared)}
    return {"rouge_l": _rouge().score(reference, prediction)["rougeL"].fmeasure} if words >= _CAPTION_WORDS else {}


def _time_span(text: str) -> tuple[float, float] | None:
    if not (found := _SPAN.search(text)):
        return None
    start, end = (sum(float(n) * 60**place for place, n in enumerate(own.split(":")[::-1])) for own in found.groups())
    return (start, end) if start < end else None


@cache
def _rouge() -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # It takes a second to import.

    class Words:
        """Its own tokenizer drops all but ASCII."""

        def tokenize(self, text: str) -> list[str]:
            return _WORD.findall(text.casefold())

    return RougeScorer(["rougeL"], tokenizer=Words())
