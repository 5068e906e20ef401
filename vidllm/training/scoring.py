"""Decide whether a generated answer is right."""

import re
import unicodedata
from string import ascii_uppercase

_OPTION_LABEL = re.compile(r"(?:^|(?<=\s))(?:\(([A-Z])\)|([A-Z])[.):])(?=\s*\S)")
_LEAD_IN = re.compile(
    r"\b(?:answers?|options?|choices?)\b(?:\s+(?:is|are|would be|should be)\b\s*:?|\s*:)\s*"
    r"|^(?:the\s+)?(?:answer|option|choice)s?\s+(?=[(\[]?[a-z]\b)|^i(?:\s+would|'d)?\s+(?:choose|pick|select)\s+|^(?:\u7b54\u6848)\u662f?:?\s*",
    re.IGNORECASE,
)
_ONE = r"(?:[Oo]ptions?\s+)?[(\[]?[A-Za-z][)\]]?"
_BETWEEN = r"(?:\s*[,;&+>\u3001\u2192-]+\s*(?:and\s+|then\s+)?|\s+(?:and|then)\s+|\s*\n\s*)"
_ONLY_LETTERS = re.compile(rf"{_ONE}(?:(?:{_BETWEEN}|\s+){_ONE})*[.!\u3002]?")
_LEADING_LETTERS = re.compile(rf"({_ONE}(?:{_BETWEEN}[(\[]?[B-HJ-Z][)\]]?(?![\w']))*)(?![\w'])(.*)", re.DOTALL)
_EXPLAINS = re.compile(
    r"\s+(because|since|as)\b|\s+(is|are)\s+(the\s+)?(correct|right|best|answer)\b|\s+[-\u2013\u2014(]"
)
_RETRACTS = re.compile(r"\W*(?:(?:is|are)\s+)?(?:wrong|incorrect|false|not\s+(?:correct|right|the answer))\b", re.I)
# Another letter that is offered beside the first: in a list, or after a word that adds or corrects.
_ANOTHER = re.compile(
    r"(?:\b(?i:or|and|also|maybe|perhaps|possibly|actually|rather|wait|mean)\b\W+(?:(?i:it'?s|it is|option)\s+)?|/\s*)"
    r"\(?([A-Z])\b(?!\s+(?:is|are)\s+(?:not|wrong|incorrect))(?!'|(?<=[AI])\s+[a-z])"
    r"|(?:^|[\s,;])(?:\(([A-Z])\)|([A-Z])[.):])(?=\s|$)(?!.{0,80}\b(?:not|wrong|incorrect)\b)"
    r"|[,;.]\s*([A-Z])\s*$"
)
_ASKS_FOR_ORDER = re.compile(r"\b(order(ed|ing)?|sequence|arrange|rank|sort|chronological(ly)?)\b", re.IGNORECASE)
_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBERS.split())}


def is_correct(prediction: str, reference: str, question: str) -> bool:
    """Compare the chosen options for multiple choice, and otherwise the texts, whatever their spelling.

    Reasoning is passed over. A prediction that hedges, or gives two different answers, is wrong.
    """
    said, right, options = _final(prediction), _final(reference), _options(question)
    if not said or not right:
        return prediction.strip() == reference.strip()
    if _plain(said) == _plain(right):
        return True
    expected = _chosen(right, options)
    if expected and ({*expected} <= options.keys() or (not options and _ONLY_LETTERS.fullmatch(right))):
        chosen = _chosen(said, options)
        is_a_set = expected == sorted(expected) and not _ASKS_FOR_ORDER.search(question)
        return (sorted(chosen) if is_a_set else chosen) == expected
    if _plain(right) in ("yes", "no") and (verdict := re.match(r"(yes|no)[,.!](.*)", said, re.IGNORECASE | re.DOTALL)):
        opposite = "no" if verdict[1].lower() == "yes" else "yes"
        takes_back = re.search(rf"\b{opposite}\b(?!\s+[a-z]{{3}})", verdict[2], re.IGNORECASE)
        return verdict[1].lower() == _plain(right) and not takes_back
    return {_plain(part) for part in _statements(said)} == {_plain(part) for part in _statements(right)}


def _final(answer: str) -> str:
    """Return an answer without its reasoning, its answer tags and its emphasis."""
    answer = unicodedata.normalize("NFKC", answer).rpartition("</think>")[2].partition("<think>")[0]
    marked = re.findall(r"<answer>(.*?)(?:</answer>|$)", answer, re.DOTALL)
    answer = " or ".join(dict.fromkeys(map(str.strip, marked))) or answer
    boxed = re.findall(r"\\boxed\{(?:\\text\{)?([^{}]*)\}", answer)
    return re.sub(r"\*\*|__|`", "", " or ".join(dict.fromkeys(boxed)) or answer).strip().strip("*\"'\u201c\u201d$")


def _options(question: str) -> dict[str, str]:
    """Return the text of each option, by its letter. There are none unless they run A, B and so on."""
    labels: list[re.Match[str]] = []
    for label in _OPTION_LABEL.finditer(question):
        letter = label[1] or label[2]
        if letter == ascii_uppercase[len(labels) % 26] or letter == "A":
            labels = [label] if letter == "A" else [*labels, label]
    ends = [*(label.start() for label in labels[1:]), len(question)]
    texts = [question[label.end() : end].strip().partition("\n")[0] for label, end in zip(labels, ends, strict=False)]
    return dict(zip(ascii_uppercase, texts, strict=False)) if len(texts) > 1 else {}


def _statements(answer: str) -> list[str]:
    """Return what follows each "the answer is", or else the whole answer."""
    before, *stated = _LEAD_IN.split(answer)
    denied = re.search(r"\b(not|wrong|incorrect|false)\b|n't\b", before.rpartition(".")[2], re.IGNORECASE)
    return [part.strip() for part in stated] if stated and not denied else [answer]


def _chosen(answer: str, options: dict[str, str]) -> list[str]:
    """Return the letters of the options that an answer chooses, or none if it is not clear about them."""
    choices = {tuple(_letters(part, options)) for part in _statements(answer)}
    choices = (choices | {tuple(_letters(answer, options))}) - {()}
    return list(choices.pop()) if len(choices) == 1 else []


def _letters(text: str, options: dict[str, str]) -> list[str]:
    """Read "B", "(B)", "A, C", "B. a dog" and an option's text, but not the article in "A dog"."""

    def letters_in(part: str) -> list[str]:
        return [letter.upper() for letter in re.findall(r"\b[A-Za-z]\b", part)]

    if _ONLY_LETTERS.fullmatch(text):
        return letters_in(text)
    if by_text := [letter for letter, option in options.items() if _plain(option) == _plain(text)]:
        return by_text[:1]
    if {*(run := text.rstrip("."))} <= options.keys() and len({*run}) == len(run):
        return list(run)
    if not (found := _LEADING_LETTERS.match(text)):
        return []
    letters, rest = letters_in(found[1]), found[2]
    own = options.get(letters[-1], "")
    is_marked = found[1].endswith((")", "]")) or (found[1][-1].isupper() and re.match(r"[.:,!\n]", rest))
    quotes_option = own and found[1][-1].isupper() and _plain(rest) == _plain(own)
    if not (is_marked or quotes_option or _EXPLAINS.match(rest)) or _RETRACTS.match(rest):
        return []
    rest = rest.replace(own, " ") if len(own) > 1 else rest
    others = {"".join(groups) for groups in _ANOTHER.findall(rest)} - {*letters}
    return [] if others & (options.keys() or {*"ABCDE"}) else letters


def _plain(text: str) -> str:
    """Take away case, spacing, a final stop, quotes and a leading article, and write small numbers as digits."""
    text = " ".join(text.casefold().split()).rstrip(".!\u3002").strip("\"'\u201c\u201d ").rstrip(".")
    text = re.sub(r"^(an?|the) (?=\w\w)(?!(and|or|few|little) )", "", text)
    return re.sub(r"^(-?\d+)\.0$", r"\1", _DIGITS.get(text, text))
