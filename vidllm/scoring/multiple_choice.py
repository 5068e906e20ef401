"""Read the options of a multiple-choice question, and which of them an answer chooses."""

import re
from collections.abc import Mapping
from string import ascii_uppercase

_LABEL = re.compile(r"(?<!\S)(?:\(([A-Za-z])\)|([A-Za-z])\)|([A-Z])[.:])")
_LEAD_IN = re.compile(
    r"\b(?:answers?|options?|choices?)\b(?: (?:is|are|would be|should be)\b:?|\"? ?[:\n])"
    r"|^(?:the )?(?:answer|option|choice)s? (?=[(\[]?[a-z]\b)|\u7b54\u6848\u662f?:?"
    r"|(?:^|(?<=[.!\n] )|(?<=\n))(?:i(?: would|'d)? (?:choose|pick|select|think)|it is|it's|therefore,?|so,|thus,?) ",
    re.IGNORECASE,
)
_DENIAL = re.compile(r"\b(not|wrong|incorrect|false|doubt|least|unlikely|unlike|instead|than|neither)\b|n't\b", re.I)
_CHOICE = re.compile(r"""(?:(?:[Bb]oth|[Oo]ptions?) )?[(\["']{0,2}([A-Za-z])(?![\w]|'[a-z])([)\]"']{0,2})""")
_BETWEEN = re.compile(r"[.:]?\s*(?:[,;&+]|-?>|-)?\s*(?:(?:and|then|as well as) )?")
_EXPLAINS = re.compile(r" (because|since|as)\b| (is|are) (the )?(correct|right|best|answer)\b| [-(]")
_RETRACTS = re.compile(r"\W*(?:(?:is|are) )?(?:wrong|incorrect|false|not (?:correct|right|the answer))\b", re.I)
# A letter that stands for an option, unlike the article in "A dog" and the pronoun in "I see".
_MENTION = re.compile(r"(?<![\w'-])(?:(?![AI] (?!is\b)[a-z])([A-Z])|(?<=or )([a-z])(?! [a-z]))(?![\w'-])")
_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBERS.split())}


def plain(text: str) -> str:
    """Take away case, spacing, a final stop, quotes and a leading article, and write small numbers as digits."""
    text = " ".join(_DIGITS.get(word, word) for word in text.casefold().strip(" \n\"'").rstrip(".!\"' \n").split())
    text = re.sub(r"^(an?|the) (?=\w\w)(?!(and|or|few|little) )", "", text)
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)


def options_in(question: str) -> dict[str, str]:
    """Return the text of each option, by its letter. There are none unless they run A, B and so on."""
    labels: list[re.Match[str]] = []
    for label in _LABEL.finditer(question):
        letter = "".join(label.groups("")).upper()
        if letter == "A" and (len(labels) < 2 or question[label.end() :].lstrip(" ")[:1] not in ("", "\n")):
            labels = [label]
        elif labels and letter == ascii_uppercase[len(labels) % 26]:
            labels.append(label)
    ends = [*(label.start() for label in labels[1:]), len(question)]
    texts = [question[label.end() : end].strip().partition("\n")[0] for label, end in zip(labels, ends, strict=False)]
    return dict(zip(ascii_uppercase, texts, strict=False)) if len(texts) > 1 else {}


def statements(answer: str, anywhere: bool = False) -> list[str]:
    """Return what follows each "the answer is" that opens a sentence, or comes `anywhere`. Else, the whole answer."""
    found = []
    lead_ins = list(_LEAD_IN.finditer(answer))
    for lead_in, end in zip(lead_ins, [*(other.start() for other in lead_ins[1:]), len(answer)], strict=False):
        clause = re.split(r"[.,;!\n]", answer[max(lead_in.start() - 80, 0) : lead_in.start()])[-1]
        opens = re.fullmatch(r"\W*((so|thus|therefore) )?(the |my )?((correct|final|best) )?", clause, re.IGNORECASE)
        if opens or (anywhere and not _DENIAL.search(clause)):
            stated = answer[lead_in.end() : end].strip()
            found.append(stated.rstrip("}") if answer.startswith("{") else stated)
    return found or [answer]


def chosen_options(answer: str, options: Mapping[str, str]) -> list[str]:
    """Return the letters of the options that an answer chooses, or none if it is not clear about them."""
    choices = {tuple(_letters(part, options)) for part in {answer, *statements(answer, anywhere=True)}} - {()}
    return list(choices.pop()) if len(choices) == 1 else []


def _letters(text: str, options: Mapping[str, str]) -> list[str]:
    """Read "B", "(B)", "A, C", "B. a dog, because" and an option's text, but not the article in "A dog"."""
    letters, rest, is_marked = _leading_letters(text, options)
    if letters and not rest.strip(".! \n"):
        return letters
    if by_text := [letter for letter, option in options.items() if plain(option) == plain(text)]:
        return by_text[:1]
    run = text.rstrip(".")
    if {*run} <= options.keys() and len({*run}) == len(run):
        return list(run)
    if not (is_marked or _EXPLAINS.match(rest)) or _RETRACTS.match(rest):
        return []
    others = {
        letter: option for letter, option in (options or dict.fromkeys("ABCDE", "")).items() if letter not in letters
    }
    for clause in re.split(r"(?<![A-Z])[.;!]\s|\n|,? but ", rest):
        mentioned = {"".join(groups).upper() for groups in _MENTION.findall(clause)} & others.keys()
        offered = any(text and f" or {text.casefold()}" in clause.casefold() for text in others.values())
        if offered or (mentioned and not _DENIAL.search(clause)):
            return []
    return letters


def _leading_letters(text: str, options: Mapping[str, str]) -> tuple[list[str], str, bool]:
    """Read letters, each perhaps with its option's text. Return them, the rest, and whether it is set off."""
    letters: list[str] = []
    at = 0
    end = 0
    is_marked = False
    while choice := _CHOICE.match(text, at):
        letter = choice[1].upper()
        after = choice.end()
        option = re.compile(rf"[.:]? ?-? ?{re.escape(options.get(letter, '').rstrip('.'))}(?!\w)", re.IGNORECASE)
        quoted = option.match(text, after) if options.get(letter) else None
        marked = bool(choice[2] or (quoted and choice[1].isupper()) or text[after : after + 1] in ("", *".:,;!\n"))
        if (
            letters
            and not marked
            and (choice[1] in "AI" or choice[1].islower())
            and text[after + 2 : after + 3].isalpha()
        ):
            break  # It is the first word of an explanation.
        letters = [*letters, letter]
        is_marked = marked
        end = quoted.end() if quoted else after
        between = _BETWEEN.match(text, end)
        assert between is not None
        at = between.end()
    is_article = len(letters) == 1 and text[0].islower() and not is_marked and text[0] == "a"
    return ([], text, False) if is_article else (letters, text[end:], is_marked)
