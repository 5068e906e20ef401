"""Evaluate a model, sharded or not: its loss, its generated answers and their scores."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from vidllm import plugins
from vidllm.config import DpoConfig, EvalConfig
from vidllm.data.batching.workers import Dropped, WorkerPool
from vidllm.data.dataset import Dataset
from vidllm.data.processing.tokenization import without_tags
from vidllm.distributed import collectives
from vidllm.errors import VidllmError, pluralize
from vidllm.evaluation.answer_kinds import class_of, classes_by_source, last_exchange, option_answers, overlap_scores
from vidllm.evaluation.batches import BatchRunner, EvalExample, SetActivity
from vidllm.evaluation.figures import Evaluation
from vidllm.evaluation.scoring import is_correct
from vidllm.model.ops.preference import UNREADABLE, dpo_figures, pair_log_probs
from vidllm.types import Prediction, Sample

log = logging.getLogger(__name__)


class _Result(NamedTuple):
    """A sample's line of predictions.jsonl, and what scorers get."""

    line: dict[str, Any]
    prediction: Prediction


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """Computes the loss on a dataset, and generates and scores answers. The ranks share the samples."""

    dataset: Dataset
    settings: EvalConfig
    runner: BatchRunner
    dpo: DpoConfig | None = None
    reference_log_probs: np.ndarray | None = None
    """For DPO: what `pair_log_probs` gave for the model at step 0."""

    def __call__(self, workers: WorkerPool, set_activity: SetActivity) -> Evaluation:
        """Collective. Return the evaluation. It draws no random number and leaves no gradient behind."""
        own: dict[int, _Result | Dropped] = {}
        size = self.settings.batch_size
        for examples, bad in self.runner.batches(self.dataset, workers, size, set_activity, self._possible_answers):
            own |= bad
            own |= {result.prediction.sample.number: result for result in self._score(examples)}
        by_rank = collectives.run_on_every_rank(
            lambda: {number: self._with_scores(result) for number, result in own.items()}, "scoring the answers"
        )
        by_number = {number: result for of_rank in by_rank for number, result in of_rank.items()}
        results = [by_number[number] for number in range(len(self.dataset))]
        predictions = [result for result in results if isinstance(result, dict)]
        if dropped := [result for result in results if isinstance(result, Dropped)]:
            first = f"The first is {dropped[0].location}: {dropped[0].reason}"
            if not predictions:
                raise VidllmError(f"No sample of data.eval can be used. {first}")
            log.warning(f"The evaluation leaves out {pluralize(len(dropped), 'sample')}. {first}")
        for name in self.settings.report_by:
            if not any(name in line.get("fields", ()) for line in predictions):
                log.warning(f"eval.report_by names {name}, but no evaluated record has such a field.")
        return Evaluation(predictions, dropped, self.dpo.sft_weight if self.dpo else 0)

    def pair_log_probs(self, workers: WorkerPool, set_activity: SetActivity) -> np.ndarray:
        """Collective. Return [samples, 2] for each pair's answers: 0 without a pair, and UNREADABLE if it is bad."""
        own: dict[int, Any] = {}
        for examples, bad in self.runner.batches(self.dataset, workers, self.settings.batch_size, set_activity):
            numbers, sums = pair_log_probs(*self.runner.log_probs(examples))
            own |= dict.fromkeys(bad, UNREADABLE) | dict(zip(numbers, sums.tolist(), strict=True))
        values = np.zeros((len(self.dataset), 2), np.float32)
        for of_rank in collectives.all_gather_object(own, "the log-probabilities of data.eval"):
            for number, result in of_rank.items():
                values[number] = result
        return np.where(np.isfinite(values), values, UNREADABLE)

    @cached_property
    def _classes(self) -> dict[str, list[str]]:
        return classes_by_source(self.dataset)

    def _possible_answers(self, sample: Sample) -> Mapping[str, str]:
        if self.settings.classes == []:
            return {}
        classes = self.settings.classes or self._classes.get(sample.source, [])
        return option_answers(*last_exchange(sample)[1:]) or {name: name for name in classes}

    def _score(self, examples: Sequence[EvalExample]) -> list[_Result]:
        """Collective. Return a line of predictions.jsonl for each example."""
        log_probs, batch = self.runner.log_probs(examples)
        losses = {
            sample.number: {"loss": -own.mean().item(), "labelled_tokens": len(own)}
            for sample, own in zip(batch.samples, log_probs.split(batch.label_counts), strict=False)
            if not sample.is_rejected
        }
        if self.dpo and self.reference_log_probs is not None:
            numbers, policy = pair_log_probs(log_probs.cpu(), batch)
            reference = torch.tensor(self.reference_log_probs[numbers])
            for name, values in dpo_figures(policy, reference, self.dpo.beta).items():
                for number, value in zip(numbers, values.tolist(), strict=True):
                    losses[number][name] = value
        limit = self.settings.max_new_tokens
        answers: Sequence[str | None] = self.runner.answers(examples, limit) if limit else [None] * len(examples)
        each = zip(examples, answers, self.runner.probabilities(examples), strict=True)
        return [self._line(e.sample, losses[e.sample.number], answer, shares) for e, answer, shares in each]

    def _line(self, sample: Sample, losses: dict[str, float], answer: str | None, shares: dict[str, float]) -> _Result:
        last, question, reference = last_exchange(sample)
        if sample.messages[last].tool_use:  # A tool call has no text but what the template makes of it.
            reference = self.runner.preparer.processor.chat.answer_text(sample.messages[: last + 1]).strip()
        line: dict[str, Any] = {
            "id": sample.id,
            "source": sample.source,
            "prediction": answer,
            "reference": reference,
            "correct": None if answer is None else is_correct(answer, reference, question),
            **losses,
        }
        if shares:
            possible, likeliest = self._possible_answers(sample), max(shares, key=shares.__getitem__)
            line |= {"class": class_of(reference, possible, question), "likeliest": likeliest, "probabilities": shares}
            line["predicted_class"] = likeliest if answer is None else class_of(answer, possible, question)
        elif answer is not None:
            line |= overlap_scores(answer, reference, question)
        if fields := {name: value for name, value in sample.fields if name in self.settings.report_by}:
            line["fields"] = fields
        line |= {"question": without_tags(question), "media": [media.to_json() for media in sample.media]}
        return _Result(line, Prediction(answer or "", reference, without_tags(question), sample))

    def _with_scores(self, result: _Result | Dropped) -> dict[str, Any] | Dropped:
        if isinstance(result, Dropped):
            return result
        scores = {name: _run_scorer(name, result.prediction) for name in self.settings.scorers}
        return result.line | ({"scores": scores} if scores else {})


def _run_scorer(name: str, prediction: Prediction) -> float:
    score = plugins.SCORERS.get(name, "eval.scorers")(prediction)
    with suppress(TypeError, ValueError):
        if math.isfinite(number := float(score)):
            return number
    raise VidllmError(f"The scorer {name} gives {score!r:.60} for {prediction.sample.location}, not a finite number.")
