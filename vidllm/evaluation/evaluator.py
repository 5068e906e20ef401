"""Evaluate a model, sharded or not: its loss, its generated answers and their scores."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import fmean
from typing import Any, NamedTuple

from vidllm.artifacts.manifest import Task
from vidllm.config import EvalConfig
from vidllm.data.processing.tokenization import without_tags
from vidllm.data.splits import EvalData
from vidllm.distributed import collectives
from vidllm.errors import VidllmError, pluralize
from vidllm.evaluation.metrics import Evaluation
from vidllm.evaluation.plugin_metrics import run_metrics, run_scorer
from vidllm.inference.runner import Runner
from vidllm.objectives.base import Objective
from vidllm.pipeline.loaded_model import LoadedModel
from vidllm.pipeline.ordered_loader import Question, SetActivity, batches_in_step
from vidllm.pipeline.workers import Dropped, WorkerPool
from vidllm.progress import progress_bar
from vidllm.scoring.answer_kinds import (
    OTHER,
    class_of,
    field_scores,
    is_correct,
    label_scores,
    option_answers,
    overlap_scores,
    span_matches,
)
from vidllm.scoring.answers import final_answer
from vidllm.scoring.tasks import Expectations
from vidllm.scoring.values import quantity, stated_number
from vidllm.types import Lines, Prediction, Sample

log = logging.getLogger(__name__)
_LEAST_TOKENS = 64
_MOST_TOKENS = 1024
_ROOM = 1.25
"""By default an answer may be so many times as long as the longest reference, within those two limits."""
_MEASURED_REFERENCES = 2000


class _Result(NamedTuple):
    """A sample's line of predictions.jsonl, and what scorers get."""

    line: dict[str, Any]
    prediction: Prediction


@dataclass(frozen=True)
class Evaluator:
    """Computes the loss on a dataset, and generates and scores answers. The ranks share the samples."""

    data: EvalData
    tasks: Sequence[Task]
    """What the model was trained on."""
    settings: EvalConfig
    max_skipped: float
    loaded: LoadedModel
    objective: Objective

    def __call__(self, workers: WorkerPool, set_activity: SetActivity, untrained: Lines | None = None) -> Evaluation:
        """Collective. Return the evaluation, compared with the `untrained` model's answers if there are any.

        It draws no random number and leaves no gradient behind.
        """
        scored: dict[int, _Result | Dropped] = {}
        check = partial(self.objective.check, "eval")
        size = self.settings.batch_size
        share = -(-len(self.data.dataset) // self.loaded.dims.replicas)
        with progress_bar(None, "Evaluating", share, unit=" samples", disable=collectives.rank() > 0) as bar:
            for batch in batches_in_step(self.loaded, self.data.dataset, workers, size, set_activity, check):
                scored |= batch.dropped
                scored |= {result.prediction.sample.number: result for result in self._score(batch.questions)}
                bar.update(min(len(scored), share) - bar.n)
        by_rank = collectives.run_on_every_rank(
            lambda: {number: self._with_scores(result) for number, result in scored.items()}, "scoring the answers"
        )
        by_number = {number: result for of_rank in by_rank for number, result in of_rank.items()}
        results = [by_number[number] for number in range(len(self.data.dataset))]
        predictions = [result for result in results if isinstance(result, dict)]
        if dropped := [result for result in results if isinstance(result, Dropped)]:
            first = f"The first is {dropped[0].location}: {dropped[0].reason}"
            if not predictions:
                raise VidllmError(f"No sample of data.eval can be used. {first}")
            if len(dropped) > self.max_skipped * len(results) and (len(dropped) > 1 or not self.max_skipped):
                raise VidllmError(
                    f"{len(dropped):,} of {pluralize(len(results), 'evaluation sample')} cannot be used, more than "
                    f"data.max_skipped ({self.max_skipped:g}) allows. {first}\n"
                    "`vidllm check` lists them. Repair them or raise the limit, and run the same command again."
                )
            log.warning(f"The evaluation leaves out {pluralize(len(dropped), 'sample')}. {first}")
        for name in self.settings.report_by:
            if not any(name in line.get("fields", ()) for line in predictions):
                log.warning(f"eval.report_by names {name}, but no evaluated record has such a field.")
        evaluation = Evaluation(predictions, dropped, self.objective, untrained, self.data.is_trained_on)
        evaluation.update(
            collectives.run_on_rank0(partial(run_metrics, self.settings.metrics, predictions), "eval.metrics")
        )
        return evaluation

    @cached_property
    def _expectations(self) -> Expectations:
        return Expectations(self.data.dataset, self.tasks)

    @cached_property
    def _token_limit(self) -> int:
        """The length at which answers are cut off. It warns if references are longer."""
        limit = self.settings.max_new_tokens
        if limit == 0:
            return 0
        samples = self.data.dataset.up_to(_MEASURED_REFERENCES)
        token_ids = self.loaded.processor.chat.token_ids
        lengths = [len(token_ids(sample.answer)) for sample in samples if not sample.error]
        longest = max(lengths, default=0)
        limit = limit or min(max(math.ceil(_ROOM * longest), _LEAST_TOKENS), _MOST_TOKENS)
        if longest > limit:
            log.warning(
                f"{fmean(length > limit for length in lengths):.1%} of the references have more than {limit:,} tokens, "
                f"at which answers are cut off. Raise eval.max_new_tokens above {longest:,}."
            )
        return limit

    def _possible_answers(self, sample: Sample) -> Mapping[str, str]:
        if self.settings.classes == []:
            return {}
        classes = self.settings.classes or self._expectations.classes(sample)
        return option_answers(sample.question, sample.answer) or {name: name for name in classes}

    def _score(self, questions: Sequence[Question]) -> list[_Result]:
        """Collective. Return a line of predictions.jsonl for each question."""
        runner = Runner(self.loaded, questions)
        log_probs, batch = runner.log_probs()
        labelled: dict[int, list[float]] = {}
        for sample, tokens in zip(batch.samples, log_probs.split(batch.label_counts), strict=False):
            if not sample.is_rejected:
                labelled.setdefault(sample.number, []).extend(tokens.tolist())
        losses = {n: {"loss": -fmean(tokens), "labelled_tokens": len(tokens)} for n, tokens in labelled.items()}
        for number, metrics in self.objective.sample_metrics(log_probs, batch).items():
            losses[number] |= metrics
        answers: Sequence[str | None] = [None] * len(questions)
        if self._token_limit:
            answers = runner.answers(self._token_limit)
        samples = [question.sample for question in questions]
        each = zip(samples, answers, runner.probabilities(self._possible_answers, answers), strict=True)
        return [self._line(sample, losses[sample.number], answer, shares) for sample, answer, shares in each]

    def _line(self, sample: Sample, losses: dict[str, float], said: str | None, shares: dict[str, float]) -> _Result:
        chat = self.loaded.processor.chat
        question = sample.question
        reference = sample.answer
        if sample.messages[sample.answer_turn].tool_use:  # A tool call has no text but what the template makes of it.
            reference = chat.answer_text(sample.messages[: sample.answer_turn + 1]).strip()
        prediction = None if said is None else said.strip()
        answer = final_answer(prediction or "", chat.opens_thought)
        line: dict[str, Any] = {
            "id": sample.id,
            "source": sample.source,
            "prediction": prediction,
            "reference": reference,
            "correct": None if said is None else is_correct(said if answer else "", reference, question),
            **losses,
            "group": f"{int(self.data.groups[sample.number]) % 2**64:016x}",
        }
        if prediction and answer != prediction:
            line["answer"] = answer
        if possible := self._possible_answers(sample):
            likeliest = max(shares, key=shares.__getitem__, default=OTHER)
            line |= {"class": class_of(reference, possible, question), "likeliest": likeliest, "probabilities": shares}
            line["predicted_class"] = likeliest if said is None else class_of(answer, possible, question)
            if said is not None and OTHER not in (line["class"], line["predicted_class"]):
                line["correct"] = line["class"] == line["predicted_class"]
        elif said is not None:
            line |= self._partial_scores(sample, said if answer else "", reference)
            line["correct"] |= math.isclose(line.get("iou", 0), 1)
        value = quantity(final_answer(reference))
        if said is not None and value and self._expectations.has_numbers(sample):
            line |= {"value": value[0], "predicted_value": stated_number(answer)}
        if fields := {name: value for name, value in sample.fields if name in self.settings.report_by}:
            line["fields"] = fields
        line |= {"question": without_tags(question), "media": [media.to_json() for media in sample.media]}
        length = min(len(chat.token_ids(said or "")) + 1, self._token_limit)
        known = prediction or "", reference, without_tags(question), sample, answer, length
        return _Result(line, Prediction(*known, probabilities=shares))

    def _partial_scores(self, sample: Sample, said: str, reference: str) -> dict[str, Any]:
        """Return how near an answer that is no class comes to its reference."""
        question = sample.question
        if self._expectations.has_label_sets(sample):
            return label_scores(said, reference)
        scores: dict[str, Any] = overlap_scores(said, reference, question, self._expectations.has_spans(sample))
        if "iou" in scores:
            scores |= span_matches(said, reference, question)
        return scores | field_scores(said, reference, question)

    def _with_scores(self, result: _Result | Dropped) -> dict[str, Any] | Dropped:
        if isinstance(result, Dropped):
            return result
        scores = {name: run_scorer(name, result.prediction) for name in self.settings.scorers}
        own = self.objective.answer_metrics(result.prediction) if self._token_limit else {}
        return result.line | own | ({"scores": scores} if scores else {})
