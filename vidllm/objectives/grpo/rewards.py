"""The built-in rewards, and the weighted sum of those and of plug-ins' scorers."""

import logging
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from vidllm import plugins
from vidllm.config import GrpoConfig
from vidllm.config.objectives import REWARD_SUFFIX
from vidllm.data.processing.tokenization import ChatFormat, without_tags
from vidllm.errors import VidllmError
from vidllm.scoring.answer_kinds import is_correct, option_answers, reference_spans, rouge_l, says_no_span, span_iou
from vidllm.scoring.answers import final_answer, time_spans
from vidllm.scoring.multiple_choice import plain
from vidllm.types import Prediction, Sample

log = logging.getLogger(__name__)
Reward = Callable[[Prediction], float | None]
"""Gives None for a record that it does not apply to."""

_UNTAGGED = r"(?:(?!</?(?:think|answer)>).)*"
_FORMAT = re.compile(rf"<think>{_UNTAGGED}</think>\s*<answer>{_UNTAGGED}</answer>", re.DOTALL)
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+|\d+|(?=\.\d))(?:\.\d+)?(?:e-?\d+)?")
_QUANTITY = re.compile(rf"[$€£]?{_NUMBER.pattern}(?: ?[%°a-z/]+(?: [a-z]+)?)?\.?")
_HEDGE = re.compile(r"\b(or|not|than|least|most|between|over|under)\b|n't|[<>≤≥≠]", re.IGNORECASE)
_PENALISED_SHARE = 0.2
"""The last part of the length limit, over which `length` falls to -1."""


class Rewards:
    """A run's rewards. A plug-in's scorer comes before a built-in reward of its name."""

    def __init__(self, settings: GrpoConfig, chat: ChatFormat) -> None:
        self._chat = chat
        self._limit = settings.max_new_tokens
        self.weights = settings.rewards
        self._of_references: dict[str, Reward] = {
            "accuracy": _accuracy,
            "iou": _iou,
            "number": _number,
            "regression": _regression,
            "rouge_l": _rouge_l,
        }
        built_in: dict[str, Reward] = self._of_references | {"format": self._format, "length": self._length}
        self._functions: dict[str, Reward] = {
            name: plugins.SCORERS.get(name, "train.objective.rewards") if name in plugins.SCORERS else built_in[name]
            for name in self.weights
        }

    def prediction(self, sample: Sample, text: str, length: int) -> Prediction:
        """Return an answer to a sample as rewards get it."""
        answer = final_answer(text, self._chat.opens_thought)
        return Prediction(text, sample.answer, without_tags(sample.question), sample, answer, length)

    def __call__(self, prediction: Prediction) -> dict[str, float]:
        """Return the `reward`, and each of its parts that applies, without its weight."""
        parts = {name: self._part(name, prediction) for name in self.weights}
        applying = {name: value for name, value in parts.items() if value is not None}
        total = math.fsum(self.weights[name] * value for name, value in applying.items())
        return {"reward": total} | {name + REWARD_SUFFIX: value for name, value in applying.items()}

    def why_unjudged(self, sample: Sample) -> str:
        """Return why the rewards that compare with a reference cannot judge this sample, if no plug-in does."""
        weighted = [name for name, weight in self.weights.items() if weight]
        judges = [name for name in weighted if name in self._of_references]
        if not judges or any(name in plugins.SCORERS for name in weighted):
            return ""
        if not sample.has_answer:
            return f"it has no answer, which the reward {judges[0]} needs. Name its field: `fields: {{answer: NAME}}`."
        empty = self.prediction(sample, "", 1)
        if all(self._functions[name](empty) is None for name in judges):
            return f"its answer {sample.answer!r:.60} is not of a kind that {' or '.join(judges)} scores."
        return ""

    def _part(self, name: str, prediction: Prediction) -> float | None:
        sample = prediction.sample
        about = f"the record {sample.id} at {sample.location}, for the answer {prediction.text!r:.200}"
        try:
            value = self._functions[name](prediction)
        except Exception as error:  # It is the user's own code.
            log.debug(f"The reward {name} failed.", exc_info=True)
            raise VidllmError(f"The reward {name} raises {type(error).__name__} ({error}) on {about}.") from None
        if value is None:
            return None
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            if not isinstance(value, str) and math.isfinite(value := float(value)):
                return value
        raise VidllmError(f"The reward {name} gives {value!r:.60} on {about}. It must give a finite number, or None.")

    def _format(self, prediction: Prediction) -> float:
        """What the template has written of the reasoning counts."""
        openings = ["<think>"] if self._chat.opens_thought else ["", "<think></think>" * self._chat.closes_thought]
        return float(any(_FORMAT.fullmatch(opening + prediction.text.strip()) for opening in openings))

    def _length(self, prediction: Prediction) -> float:
        beyond = (prediction.length / self._limit - (1 - _PENALISED_SHARE)) / _PENALISED_SHARE
        return -min(beyond, 1.0) if beyond > 0 else 0.0


def mean_rewards(answers: list[Mapping[str, float]]) -> dict[str, float]:
    """Return the mean of the reward, and of each of its parts over the answers that it applies to."""
    by_name: dict[str, list[float]] = {}
    for answer in answers:
        for name in (name for name in answer if name == "reward" or name.endswith(REWARD_SUFFIX)):
            by_name.setdefault(name, []).append(answer[name])
    return {name: math.fsum(values) / len(values) for name, values in by_name.items()}


def _accuracy(prediction: Prediction) -> float | None:
    if not prediction.reference:
        return None
    both = prediction.answer.rstrip("."), final_answer(prediction.reference)
    if all(map(_NUMBER.fullmatch, both)):
        return float(_only_number(both[0]) == _only_number(both[1]))
    return float(bool(prediction.answer) and is_correct(prediction.answer, prediction.reference, prediction.question))


def _iou(prediction: Prediction) -> float | None:
    right = final_answer(prediction.reference)
    if says_no_span(right):
        return float(says_no_span(prediction.answer))
    spans = reference_spans(right, "when")
    return span_iou(time_spans(prediction.answer), spans) if spans else None


def _number(prediction: Prediction) -> float | None:
    right = _reference_number(prediction)
    said = _only_number(prediction.answer)
    return None if right is None else float(said is not None and round(said, 2) == round(right, 2))


def _regression(prediction: Prediction) -> float | None:
    right = _reference_number(prediction)
    said = _only_number(prediction.answer)
    if right is None:
        return None
    if said is None or not right:
        return float(said == right)
    return max(1 - abs(said - right) / abs(right), 0.0)


def _rouge_l(prediction: Prediction) -> float | None:
    right = final_answer(prediction.reference)
    # Of these, naming every option or another number's digits would earn a part.
    is_closed = (
        option_answers(prediction.question, right) or plain(right) in ("yes", "no") or _QUANTITY.fullmatch(right)
    )
    return rouge_l(prediction.answer, right) if right and not is_closed else None


def _reference_number(prediction: Prediction) -> float | None:
    """Return the number that the reference is, with at most a unit. A text that mentions one has none."""
    right = final_answer(prediction.reference)
    return _only_number(right) if _QUANTITY.fullmatch(right) else None


def _only_number(answer: str) -> float | None:
    """Return an answer's number, which may be a word. One that hedges, or gives two different numbers, has none."""
    words = (plain(word) if word.strip(".,").isalpha() else word for word in answer.replace("\u2212", "-").split())
    numbers = {float(found.replace(",", "")) for found in _NUMBER.findall(" ".join(words))}
    return numbers.pop() if len(numbers) == 1 and math.isfinite(*numbers) and not _HEDGE.search(answer) else None
