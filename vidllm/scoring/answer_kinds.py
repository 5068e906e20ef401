"""Tell classes, options, spans, JSON and captions apart, and give each kind the scores that suit it."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from statistics import fmean
from typing import Any

from vidllm.scoring.answers import Span, final_answer, normalized, time_spans
from vidllm.scoring.multiple_choice import chosen_options, options_in, plain, statements
from vidllm.scoring.values import is_number, is_same_value, json_fields, json_value, label_set, quantity

_BARE_LETTERS = re.compile(r"\(?[A-Za-z]\)?\.?|[A-H](, ?[A-H])+\.?")
_ASKS_FOR_ORDER = re.compile(
    r"\b(order(ed|ing)?(?! to\b)|sort(?! of\b)|sequence|arrange|rank|chronological(ly)?"
    r"|earliest|first\W+(then|second))\b",
    re.IGNORECASE,
)
_ASKS_FOR_AMOUNT = re.compile(
    r"\b(how (many|much|long|fast|far|old|well|good)|count|number of|rat(e|ing)|score|scale)\b", re.IGNORECASE
)
_VERDICT = re.compile(
    r"(yes|no)(?: ?[,.!;:\n]| -|-(?!\w)| (?=(?:it|there|he|she|they|the|i|we)\b))(.*)", re.IGNORECASE | re.DOTALL
)

_CLASS_WORDS = 8
_CAPTION_WORDS = 4
_SPAN_WORDS = 14
OTHER = "(other)"
"""The class of an answer that is none of the possible ones."""
_ABOUT_TIME = re.compile(
    r"second|\d ?s\b|\bsec\b|\btime|\bwhen\b|moment|\bspan|segment|\d:\d\d|<t?\d|\b(start|begin)", re.IGNORECASE
)
_AT_A_TIME = re.compile(r"\bat \d[\d:.]* ?(s|secs?|seconds?)?\b", re.IGNORECASE)
_NO_SPAN = re.compile(r"none|null|n/a|never|\[\]|no (such )?(span|segment|moment|event)s?|not (present|found|shown)")
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")  # Chinese and Japanese by signs.


def is_correct(prediction: str, reference: str, question: str) -> bool:
    """Say whether a prediction is right: by the chosen options for multiple choice, and otherwise by its text.

    Spelling and reasoning are passed over. A prediction that hedges, or gives two different answers, is wrong.
    """
    said = final_answer(prediction)
    right = final_answer(reference)
    if (value := json_value(reference)) is not None and json_value(prediction) is not None:
        return is_same_value(json_value(prediction), value, asks_for_order(question))
    options = options_in(normalized(question))
    if not said or not right:
        return prediction.strip() == reference.strip()
    if plain(said) == plain(right):
        return True
    if not options and quantity(right):
        return {quantity(part) for part in statements(said)} == {quantity(right)}
    expected = chosen_options(right, options) if options or _BARE_LETTERS.fullmatch(right) else []
    if expected and (not options or {*expected} <= options.keys()):
        in_order = expected != sorted(expected) or ">" in right or asks_for_order(question)
        chosen = chosen_options(said, options)
        return (chosen if in_order or len(expected) >= max(len(options), 3) else sorted(chosen)) == expected
    stated = {plain(part) for part in statements(right)}
    if stated in ({"yes"}, {"no"}) and (verdict := _VERDICT.match(said)):
        # "Yes, there is no dog" takes nothing back.
        takes_back = r"\bno\b(?! [a-z]{3})" if verdict[1].lower() == "yes" else r"\byes\b"
        return {verdict[1].lower()} == stated and not re.search(takes_back, verdict[2], re.IGNORECASE)
    return {plain(part) for part in statements(said)} == stated


def asks_for_order(question: str) -> bool:
    """Say whether the order of an answer's parts counts."""
    return _ASKS_FOR_ORDER.search(question) is not None


def asks_for_amount(question: str) -> bool:
    """Say whether numbers that answer a question are amounts, and not the numbers of classes."""
    return _ASKS_FOR_AMOUNT.search(question) is not None


def may_be_a_class(answer: str, question: str) -> bool:
    """Say whether a final answer is short, and neither an option, a span of time nor JSON."""
    is_short = 0 < len(_WORD.findall(answer)) <= _CLASS_WORDS and json_value(answer) is None
    return is_short and not option_answers(question, answer) and not reference_spans(answer, question)


def reference_spans(answer: str, question: str) -> list[Span]:
    """Return the spans of time that a final answer consists of. A caption that mentions one has none."""
    spans = time_spans(answer)
    is_about_time = _ABOUT_TIME.search(f"{_AT_A_TIME.sub('', question)} {answer}")
    return spans if is_about_time and len(_WORD.findall(answer)) <= _SPAN_WORDS * len(spans) else []


def says_no_span(answer: str) -> bool:
    """Say whether a final answer is one such as "none", which says that what was asked for never happens."""
    return _NO_SPAN.fullmatch(plain(answer)) is not None


def option_answers(question: str, reference: str | None) -> dict[str, str]:
    """Return by letter the answer that would choose each of a question's options, written as the reference is."""
    options = options_in(question)
    if not options or reference is None:
        return {letter: letter for letter in options}
    reference = final_answer(reference)
    chosen = chosen_options(reference, options)
    if len(chosen) != 1 or chosen[0] not in options:
        return {}
    if form := re.fullmatch(rf"(\W*){chosen[0]}(\W*)({re.escape(options[chosen[0]])}\.?)?", reference):
        return {letter: f"{form[1]}{letter}{form[2]}{text if form[3] else ''}" for letter, text in options.items()}
    return options if plain(reference) == plain(options[chosen[0]]) and all(options.values()) else {}


def is_amount(line: Mapping[str, Any]) -> bool:
    """Say whether an evaluation's line is judged by its error."""
    is_on_a_scale = len(line.get("probabilities", ())) > 2 and asks_for_amount(line.get("question", ""))
    return "value" in line and ("class" not in line or is_on_a_scale)


def class_of(answer: str, possible: Mapping[str, str], question: str) -> str:
    """Return the name of the one possible answer that an answer gives."""
    said = final_answer(answer)
    exact = [name for name, text in possible.items() if final_answer(text) == said.rstrip(".")]
    names = exact or [name for name, text in possible.items() if plain(final_answer(text)) == plain(said)]
    names = names or [name for name, text in possible.items() if is_correct(answer, text, question)]
    return names[0] if said and len(names) == 1 else OTHER


def overlap_scores(prediction: str, reference: str, question: str, among_spans: bool = False) -> dict[str, float]:
    """Return the IoU if the reference is spans of time, ROUGE-L if it is a sentence, and else nothing.

    With `among_spans`, other references are spans, so that one such as "none" says that there is no span.
    """
    said = final_answer(prediction)
    right = final_answer(reference)
    if spans := reference_spans(right, question):
        return {"iou": span_iou(time_spans(said), spans)}
    if says_no_span(right) and (among_spans or _ABOUT_TIME.search(question) or reference_spans(said, "")):
        is_readable = json_value(reference) is None or json_value(prediction) is not None or says_no_span(said)
        return {"iou": float(bool(said) and is_readable and not time_spans(said))}
    words = _WORD.findall(right)
    if (
        len(words) < _CAPTION_WORDS
        or all(map(str.isdigit, words))
        or quantity(right)
        or json_value(reference) is not None
    ):
        return {}
    return {"rouge_l": rouge_l(said, right)}


def span_matches(prediction: str, reference: str, question: str) -> dict[str, Any]:
    """Return how many spans an answer has, and for each of the reference's the IoU of the one that is paired with it.

    The best pairs are made first, and no span is in two.
    """
    said = time_spans(final_answer(prediction))
    right = reference_spans(final_answer(reference), question)
    pairs = [(span_iou([one], [other]), i, j) for i, one in enumerate(right) for j, other in enumerate(said)]
    ious = [0.0] * len(right)
    taken = set()
    for iou, i, j in sorted(pairs, reverse=True):
        if not ious[i] and j not in taken:
            ious[i] = iou
            taken.add(j)
    return {"span_ious": ious, "predicted_spans": len(said)}


def field_scores(prediction: str, reference: str, question: str) -> dict[str, Any]:
    """If the reference is JSON, return whether the answer is too, and for an object which of its fields are right."""
    right = json_value(reference)
    said = json_value(prediction)
    scores: dict[str, Any] = {} if right is None else {"valid_json": said is not None}
    if not isinstance(right, dict) or not right:
        return scores
    wanted = dict(json_fields(right))
    given = dict(json_fields(said)) if isinstance(said, dict) else {}
    in_order = asks_for_order(question)
    matches = {name: name in given and is_same_value(given[name], value, in_order) for name, value in wanted.items()}
    scores |= {"right_fields": matches, "overlap": fmean(matches.values())}
    numeric = {name: given.get(name) for name, value in wanted.items() if is_number(value)}
    values = {name: [wanted[name], value if is_number(value) else None] for name, value in numeric.items()}
    return scores | ({"field_values": values} if values else {})


def label_scores(prediction: str, reference: str) -> dict[str, Any]:
    """Return both sets of labels, and the share of all their labels that they have in common."""
    said = label_set(prediction)
    right = label_set(reference)
    is_right = said == right and bool(prediction.strip())
    overlap = len({*said} & {*right}) / len({*said, *right}) if said or right else float(is_right)
    return {"labels": right, "predicted_labels": said, "correct": is_right, "overlap": overlap}


def rouge_l(answer: str, reference: str) -> float:
    """Return the F-measure of the longest sequence of words that both texts have."""
    return _rouge().score(reference, answer)["rougeL"].fmeasure


def span_iou(spans: Sequence[Span], others: Sequence[Span]) -> float:
    """Return the time that both sets of spans cover, as a share of the time that either does."""
    union = _covered([*spans, *others])
    return max(_covered(spans) + _covered(others) - union, 0) / union


def _covered(spans: Sequence[Span]) -> float:
    seconds = reached = 0.0
    for start, end in sorted(spans):
        seconds += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return seconds


@cache
def _rouge() -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # It takes a second to import.

    class Words:
        """Its own tokenizer drops all but ASCII."""

        def tokenize(self, text: str) -> list[str]:
            return _WORD.findall(text.casefold())

    return RougeScorer(["rougeL"], tokenizer=Words())
