"""Read what a generated answer or a reference says. Every score goes through here."""

import re
import unicodedata

_ORDINARY_SIGNS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x3001: ",", 0x3002: "."}
_ORDINARY_SIGNS |= {0x2018: "'", 0x2019: "'", 0x201C: '"', 0x201D: '"', 0x2013: "-", 0x2014: " - ", 0x2192: "->"}
_FENCE = re.compile(r"```[a-z]*\n")

_NUMBER = r"\d{1,9}(?:\.\d+)?"
_TIME = r"(?<![\d.:])(\d{1,9}(?::\d\d){0,2}(?:\.\d+)?)"
_UNIT = r"(?: ?s(?:ec(?:ond)?s?)?\b>?|>)?"
_RANGE = re.compile(rf"""{_TIME}{_UNIT}"?\s?(?:[-~,]|to|and|until|through|(?=<))\s*"?(?:<t?)?{_TIME}""")
_START = rf"(?<![a-z])(?:start|begin|began)[a-z_]*\D{{0,24}}?{_TIME}"
_END = rf"(?<![a-z])(?:end|finish|stop|until)[a-z_]*\D{{0,24}}?{_TIME}"
_NAMED = re.compile(rf"{_START}[^{{}}]{{0,200}}?{_END}", re.IGNORECASE)
_END_FIRST = re.compile(rf"\{{[^{{}}\d]{{0,200}}?{_END}[^{{}}]{{0,200}}?{_START}", re.IGNORECASE)
_PLACES = re.compile(
    rf"[\[(]\s*{_NUMBER}(?:\s*,\s*{_NUMBER}){{2,}}\s*[\])]"  # [x1, y1, x2, y2]
    rf"|\({_NUMBER}, ?{_NUMBER}\), ?\({_NUMBER}, ?{_NUMBER}\)"  # (x1,y1),(x2,y2)
    rf"|point_2d\W+{_NUMBER}\W+{_NUMBER}"
)
# A comma parts a span's ends only in brackets or where no other sign does, as in "0 to 3, 10 to 40".
_WORDED_RANGE = re.compile(_RANGE.pattern.replace("[-~,]", "[-~]").replace("|and|", "|"))

Span = tuple[float, float]


def normalized(text: str) -> str:
    """Return a text with its accents composed, and with the ordinary forms of digits and signs."""
    return unicodedata.normalize("NFC", text).translate(_ORDINARY_SIGNS)


def split_reasoning(text: str, is_thinking: bool = False) -> tuple[str, str | None]:
    """Return a text's reasoning, with its tags, and what follows that: None if the reasoning has not ended.

    With `is_thinking`, the prompt has opened the reasoning already.
    """
    thought, end, rest = text.rpartition("</think>")
    if not end and (is_thinking or text.lstrip().startswith("<think>")):
        return text, None
    return thought + end, rest


def final_answer(text: str, is_thinking: bool = False) -> str:
    """Return an answer without its reasoning, its answer tags and its emphasis."""
    answer = normalized(split_reasoning(text, is_thinking)[1] or "").partition("<think>")[0]
    marked = [part.partition("</answer>")[0].strip() for part in answer.split("<answer>")[1:]]
    answer = " or ".join(dict.fromkeys(marked)) or answer
    boxed = re.findall(r"\\boxed\{(?:\\[a-z]+\{)?([^{}]*)\}", answer)
    answer = " or ".join(dict.fromkeys(boxed)) or answer
    return re.sub(r"\*\*|__|`|^#+ ", "", _FENCE.sub("", answer), flags=re.MULTILINE).strip().strip("*\"'$")


def time_spans(answer: str) -> list[Span]:
    """Return the spans of time in a final answer, in seconds. Boxes and points are none."""
    text = _PLACES.sub(" ", answer)
    found = [(start, end) for end, start in _END_FIRST.findall(text)]
    text = _END_FIRST.sub("{}", text)
    for pattern in (_NAMED, _WORDED_RANGE, _RANGE):
        found += pattern.findall(text)
        text = pattern.sub(" ; ", text)
    spans = ((_seconds(start), _seconds(end)) for start, end in found)
    return [(start, end) for start, end in spans if start < end]


def _seconds(time: str) -> float:
    return sum(float(number) * 60**place for place, number in enumerate(time.split(":")[::-1]))
