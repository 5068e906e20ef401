"""Decide whether a generated answer is right."""

import re

from vidllm.evaluation.multiple_choice import chosen_options, options_in, plain, statements

_ORDINARY_SIGNS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x3001: ",", 0x3002: "."}
_ORDINARY_SIGNS |= {0x2018: "'", 0x2019: "'", 0x201C: '"', 0x201D: '"', 0x2013: "-", 0x2014: " - ", 0x2192: "->"}
_BARE_LETTERS = re.compile(r"\(?[A-Za-z]\)?\.?|[A-H](, ?[A-H])+\.?")
_ASKS_FOR_ORDER = re.compile(
    r"\b(order(ed|ing)?(?! to\b)|sort(?! of\b)|sequence|arrange|rank|chronological(ly)?"
    r"|earliest|first\W+(then|second))\b",
    re.IGNORECASE,
)
_VERDICT = re.compile(
    r"(yes|no)(?: ?[,.!;:\n-]| (?=(?:it|there|he|she|they|the|i|we)\b))(.*)", re.IGNORECASE | re.DOTALL
)


def is_correct(prediction: str, reference: str, question: str) -> bool:
    """Say whether a prediction is right: by the chosen options for multiple choice, and otherwise by its text.

    Spelling and reasoning are passed over. A prediction that hedges, or gives two different answers, is wrong.
    """
    said, right, options = _final(prediction), _final(reference), options_in(question.translate(_ORDINARY_SIGNS))
    if not said or not right:
        return prediction.strip() == reference.strip()
    if plain(said) == plain(right):
        return True
    expected = chosen_options(right, options) if options or _BARE_LETTERS.fullmatch(right) else []
    if expected and (not options or {*expected} <= options.keys()):
        in_order = expected != sorted(expected) or ">" in right or _ASKS_FOR_ORDER.search(question)
        chosen = chosen_options(said, options)
        return (chosen if in_order or len(expected) >= max(len(options), 3) else sorted(chosen)) == expected
    stated = {plain(part) for part in statements(right)}
    if stated in ({"yes"}, {"no"}) and (verdict := _VERDICT.match(said)):
        # "Yes, there is no dog" takes nothing back.
        takes_back = r"\bno\b(?! [a-z]{3})" if verdict[1].lower() == "yes" else r"\byes\b"
        return {verdict[1].lower()} == stated and not re.search(takes_back, verdict[2], re.IGNORECASE)
    return {plain(part) for part in statements(said)} == stated


def _final(answer: str) -> str:
    """Return an answer without its reasoning, its answer tags and its emphasis."""
    answer = answer.translate(_ORDINARY_SIGNS).rpartition("</think>")[2].partition("<think>")[0]
    marked = [part.partition("</answer>")[0].strip() for part in answer.split("<answer>")[1:]]
    answer = " or ".join(dict.fromkeys(marked)) or answer
    boxed = re.findall(r"\\boxed\{(?:\\[a-z]+\{)?([^{}]*)\}", answer)
    answer = " or ".join(dict.fromkeys(boxed)) or answer
    return re.sub(r"\*\*|__|`|^#+ ", "", answer, flags=re.MULTILINE).strip().strip("*\"'$")
