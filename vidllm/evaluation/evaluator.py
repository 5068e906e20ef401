"""Evaluate a model, sharded or not: its loss, its generated answers and their scores."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import torch

from vidllm import plugins
from vidllm.config import EvalConfig
from vidllm.data.batching.packing import collate, dummy_micro_batch
from vidllm.data.batching.workers import Dropped, WorkerPool
from vidllm.data.dataset import Dataset
from vidllm.data.processing.processor import MediaReader, Prepare, Processor
from vidllm.data.processing.tokenization import without_tags
from vidllm.distributed import collectives
from vidllm.errors import VidllmError, pluralize
from vidllm.evaluation.scoring import is_correct
from vidllm.model.video_llm import ChoosePolicy, VideoLLM, greedy_decoding
from vidllm.types import Example, Prediction, Sample
from vidllm.vision.features import FeatureSource

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalExample:
    """A sample in two forms: with all its answers, for the loss, and up to its last answer, for generating that."""

    full: Example
    prompt: Example
    question: str
    reference: str


class _Result(NamedTuple):
    """A sample's line of predictions.jsonl, and what scorers get."""

    line: dict[str, Any]
    prediction: Prediction


class Evaluation(dict[str, float]):
    """The figures of an evaluation, under the keys that metrics.jsonl has, such as `eval_loss`."""

    def __init__(self, predictions: list[dict[str, Any]], dropped: list[Dropped]) -> None:
        super().__init__(eval_samples=len(predictions), eval_skipped=len(dropped))
        self.predictions = predictions
        """One for each usable sample, in the data's order."""
        self.dropped = dropped
        by_source: dict[str, list[dict[str, Any]]] = {}
        for prediction in predictions:
            by_source.setdefault(f"/{prediction['source']}", []).append(prediction)
        for suffix, own in ({"": predictions} | by_source).items():
            tokens = sum(p["labelled_tokens"] for p in own)
            self[f"eval_loss{suffix}"] = sum(p["loss"] * p["labelled_tokens"] for p in own) / tokens
            if own[0]["prediction"] is not None:
                self[f"eval_accuracy{suffix}"] = sum(p["correct"] for p in own) / len(own)
            for name in own[0].get("scores", ()):
                self[f"eval_{name}{suffix}"] = sum(p["scores"][name] for p in own) / len(own)


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """Computes the loss on a dataset, and generates and scores answers. The ranks share the samples."""

    dataset: Dataset
    settings: EvalConfig
    processor: Processor
    prepare: Prepare
    feature_source: FeatureSource
    model: VideoLLM
    choose_policy: ChoosePolicy
    sharded: bool
    """Whether ZeRO-3 shards the model, so that all ranks must call it equally often."""

    @torch.no_grad()
    def __call__(self, workers: WorkerPool, set_activity: Callable[[str, Sequence[Sample]], object]) -> Evaluation:
        """Collective. Return the evaluation. It draws no random number and leaves no gradient behind."""
        rank, ranks, batch_size = collectives.rank(), collectives.world_size(), self.settings.batch_size
        prepared = workers.map(
            self._prepare, (self.dataset[number] for number in range(rank, len(self.dataset), ranks))
        )
        own: list[_Result | Dropped] = []
        was_training = self.model.training
        self.model.eval()
        try:
            for _ in range(0, len(self.dataset), ranks * batch_size):
                set_activity("evaluating: reading samples", [])
                ready = list(islice(prepared, batch_size))
                groups = self._group([example for example in ready if isinstance(example, EvalExample)])
                scored: list[_Result] = []
                for examples in collectives.pad_to_longest_rank(groups, []):
                    set_activity("evaluating", [example.full.sample for example in examples])
                    scored += self._score(examples)
                own += [example if isinstance(example, Dropped) else scored.pop(0) for example in ready]
        finally:
            self.model.train(was_training)
        by_rank = collectives.run_on_every_rank(lambda: list(map(self._with_scores, own)), "scoring the answers")
        results = [by_rank[number % ranks][number // ranks] for number in range(len(self.dataset))]
        predictions = [result for result in results if isinstance(result, dict)]
        if dropped := [result for result in results if isinstance(result, Dropped)]:
            first = f"The first is {dropped[0].location}: {dropped[0].reason}"
            if not predictions:
                raise VidllmError(f"No sample of data.eval can be used. {first}")
            log.warning(f"The evaluation leaves out {pluralize(len(dropped), 'sample')}. {first}")
        return Evaluation(predictions, dropped)

    def _prepare(self, sample: Sample, read: MediaReader) -> EvalExample:
        full = self.prepare(sample, read)
        last = max(turn for turn, message in enumerate(sample.messages) if message.is_trained_on)
        asked = replace(sample, messages=sample.messages[:last])
        prompt = self.processor.encode(asked, full.visual_inputs, prompt=True)
        question = next(message.content for message in asked.messages[::-1] if message.role == "user")
        answer = sample.messages[last]
        # A tool call has no text but what the template makes of it.
        reference = self.processor.chat.answer_text(sample.messages[: last + 1]) if answer.tool_use else answer.content
        return EvalExample(full, prompt, question, reference.strip())

    def _group(self, examples: Sequence[EvalExample]) -> list[list[EvalExample]]:
        """Return micro-batches. Generation pads each to its longest prompt, so that is what must fit."""
        groups: list[list[EvalExample]] = []
        limit = self.model.fast_path.max_tokens
        for example in examples:
            joined = [*groups[-1], example] if groups else []
            longest = max((max(len(e.full.input_ids), len(e.prompt.input_ids)) for e in joined), default=0)
            if joined and limit and longest * len(joined) <= limit:
                groups[-1] = joined
            else:
                groups.append([example])
        return groups

    def _score(self, examples: Sequence[EvalExample]) -> list[_Result]:
        """Collective. Return a line of predictions.jsonl for each example. With none, this rank runs a dummy."""
        full = collate([example.full for example in examples]) if examples else dummy_micro_batch()
        features = self.feature_source.features(full.visual_inputs)
        log_probs = self.model(full, features, self.choose_policy).log_probs.split(full.label_counts)
        answers: Sequence[str | None] = [None] * len(examples)
        if limit := self.settings.max_new_tokens:
            prompts = collate([example.prompt for example in examples]) if examples else full
            # With synced_gpus, a rank whose answers have ended keeps calling the model until all have.
            chat, synced = self.processor.chat, self.sharded and collectives.world_size() > 1
            generated = self.model.generate(
                prompts, features, greedy_decoding(chat.stop_ids, limit), synced_gpus=synced
            )
            answers = [chat.decode(ids) for ids in generated]
        return [self._line(*result) for result in zip(examples, log_probs, answers, strict=False)]

    def _line(self, example: EvalExample, log_probs: torch.Tensor, answer: str | None) -> _Result:
        sample = example.full.sample
        line: dict[str, Any] = {
            "id": sample.id,
            "source": sample.source,
            "prediction": answer,
            "reference": example.reference,
            "correct": None if answer is None else is_correct(answer, example.reference, example.question),
            "loss": -log_probs.mean().item(),
            "labelled_tokens": len(log_probs),
        }
        return _Result(line, Prediction(answer or "", example.reference, without_tags(example.question), sample))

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
