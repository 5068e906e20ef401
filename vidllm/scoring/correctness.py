"""Decide whether a generated answer is right."""

import re

from vidllm.scoring.answers import final_answer, normalized
from vidllm.scoring.multiple_choice import chosen_options, options_in, plain, statements

_BARE_LETTERS = re.compile(r"\(?[A-Za-z]\)?\.?|[A-H](, ?[A-H])+\.?")
_ASKS_FOR_ORDER = re.compile(
    r"\b(order(ed|ing)?(?! to\b)|sort(?! of\b)|sequence|arrange|rank|chronological(ly)?"
    r"|earliest|first\W+(then|second))\b",
    re.IGNORECASE,
)
_VERDICT = re.compile(
    r"(yes|no)(?: ?[,.!;:\n]| -|-(?!\w)| (?=(?:it|there|he|she|they|the|i|we)\b))(.*)", re.IGNORECASE | re.DOTALL
)


def is_correct(prediction: str, reference: str, question: str) -> bool:
    """Say whether a prediction is right: by the chosen options for multiple choice, and otherwise by its text.

    Spelling and reasoning are passed over. A prediction that hedges, or gives two different answers, is wrong.
    """
    said = final_answer(prediction)
    right = final_answer(reference)
    options = options_in(normalized(question))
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
