"""Evaluate a model, sharded or not: its loss, its generated answers and their scores."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from vidllm import plugins
from vidllm.config import DpoConfig, EvalConfig
from vidllm.data.batching.packing import collate, concatenate, dummy_micro_batch
from vidllm.data.batching.preparer import GroupPreparer
from vidllm.data.batching.workers import Dropped, WorkerPool, or_dropped
from vidllm.data.dataset import Dataset
from vidllm.data.groups import GroupedDataset
from vidllm.data.processing.shared_media import Conversations
from vidllm.data.processing.tokenization import without_tags
from vidllm.distributed import collectives
from vidllm.errors import VidllmError, pluralize
from vidllm.evaluation.figures import Evaluation
from vidllm.evaluation.scoring import is_correct
from vidllm.evaluation.split_generation import generate_split
from vidllm.model.ops.preference import UNREADABLE, dpo_figures, pair_log_probs
from vidllm.model.video_llm import ChoosePolicy, VideoLLM, evaluating, greedy_decoding
from vidllm.types import Example, MicroBatch, Prediction, Sample
from vidllm.vision.features import FeatureSource, RememberedFeatures

log = logging.getLogger(__name__)

T = TypeVar("T")

MOST_QUESTIONS = 64
"""How many questions on one video go to the same rank, and share its features."""

SetActivity = Callable[[str, Sequence[Sample]], object]


@dataclass(frozen=True)
class EvalExample:
    """A sample in two forms: with all its answers, for the loss, and up to its last answer, for generating that."""

    conversations: Conversations
    prompt: Example
    question: str
    reference: str

    @property
    def sample(self) -> Sample:
        """The sample, which for a preference pair is the chosen conversation."""
        return self.conversations[0].sample


class _Result(NamedTuple):
    """A sample's line of predictions.jsonl, and what scorers get."""

    line: dict[str, Any]
    prediction: Prediction


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """Computes the loss on a dataset, and generates and scores answers. The ranks share the samples."""

    dataset: Dataset
    settings: EvalConfig
    preparer: GroupPreparer
    feature_source: FeatureSource
    model: VideoLLM
    choose_policy: ChoosePolicy
    sharded: bool
    """Whether ZeRO-3 shards the model, so that all ranks must call it equally often."""
    dpo: DpoConfig | None = None
    reference_log_probs: np.ndarray | None = None
    """For DPO: what `pair_log_probs` gave for the model at step 0."""

    def __call__(self, workers: WorkerPool, set_activity: SetActivity) -> Evaluation:
        """Collective. Return the evaluation. It draws no random number and leaves no gradient behind."""
        own = self._for_each_batch(self._score, workers, set_activity)
        by_rank = collectives.run_on_every_rank(
            lambda: {number: self._with_scores(result) for number, result in own.items()}, "scoring the answers"
        )
        results = [result for _, result in sorted(item for of_rank in by_rank for item in of_rank.items())]
        predictions = [result for result in results if isinstance(result, dict)]
        if dropped := [result for result in results if isinstance(result, Dropped)]:
            first = f"The first is {dropped[0].location}: {dropped[0].reason}"
            if not predictions:
                raise VidllmError(f"No sample of data.eval can be used. {first}")
            log.warning(f"The evaluation leaves out {pluralize(len(dropped), 'sample')}. {first}")
        return Evaluation(predictions, dropped, self.dpo.sft_weight if self.dpo else 0)

    def pair_log_probs(self, workers: WorkerPool, set_activity: SetActivity) -> np.ndarray:
        """Collective. Return [samples, 2] for each pair's answers: 0 without a pair, and UNREADABLE if it is bad."""

        def sums(examples: Sequence[EvalExample], features: RememberedFeatures) -> list[Any]:
            numbers, values = pair_log_probs(*self._log_probs(examples, features))
            by_number = dict(zip(numbers, values.tolist(), strict=True))
            return [by_number.get(example.sample.number, 0) for example in examples]

        values, own = np.empty((len(self.dataset), 2), np.float32), self._for_each_batch(sums, workers, set_activity)
        for of_rank in collectives.all_gather_object(own, "the log-probabilities of data.eval"):
            for number, result in of_rank.items():
                values[number] = UNREADABLE if isinstance(result, Dropped) else result
        return np.where(np.isfinite(values), values, UNREADABLE)

    @torch.no_grad()
    def _for_each_batch(
        self,
        work: Callable[[Sequence[EvalExample], RememberedFeatures], list[T]],
        workers: WorkerPool,
        set_activity: SetActivity,
    ) -> dict[int, T | Dropped]:
        """Collective. Return the results for this rank's samples, by their numbers. An empty batch runs a dummy."""
        groups, preparer = GroupedDataset(self.dataset, MOST_QUESTIONS), self.preparer
        place, size = (ranks.rank, ranks.size) if (ranks := preparer.sequence_group) else (0, 1)
        own = range(collectives.rank() // size, len(groups), collectives.world_size() // size)
        results: dict[int, T | Dropped] = {}

        def usable() -> Iterator[EvalExample]:
            prepared = workers.in_order(partial(preparer.conversations, groups[index]) for index in own)
            for group, read in zip(map(groups.__getitem__, own), prepared, strict=True):
                for sample, result in zip(group, preparer.agreed(group, read, workers) or read, strict=True):
                    example = result if isinstance(result, Dropped) else or_dropped(self._with_prompt, sample, result)
                    if isinstance(example, Dropped):
                        results[sample.number] = example
                    else:
                        yield example

        batches, features = self._batches(usable()), RememberedFeatures(self.feature_source)
        with evaluating(self.model):
            while True:
                set_activity("evaluating: reading samples", [])
                if not collectives.any_rank(bool(examples := next(batches, []))):
                    return {} if place else results  # The ranks of a sequence group all have the same.
                set_activity("evaluating", [example.sample for example in examples])
                results.update(zip((e.sample.number for e in examples), work(examples, features), strict=True))

    def _with_prompt(self, sample: Sample, conversations: Conversations) -> EvalExample:
        processor = self.preparer.processor
        last = max(turn for turn, message in enumerate(sample.messages) if message.is_trained_on)
        asked = replace(sample, messages=sample.messages[:last])
        prompt = processor.encode(asked, conversations[0].visual_inputs, prompt=True)
        question = next(message.content for message in asked.messages[::-1] if message.role == "user")
        answer = sample.messages[last]
        # A tool call has no text but what the template makes of it.
        reference = processor.chat.answer_text(sample.messages[: last + 1]) if answer.tool_use else answer.content
        return EvalExample(conversations, prompt, question, reference.strip())

    def _batches(self, examples: Iterable[EvalExample]) -> Iterator[list[EvalExample]]:
        """Yield micro-batches. Generation pads each to its longest prompt, so that is what must fit."""
        batch: list[EvalExample] = []
        for example in examples:
            joined = [*batch, example]
            longest = max(len(own.input_ids) for e in joined for own in (e.prompt, *e.conversations))
            tokens = longest * sum(len(e.conversations) for e in joined)
            if batch and (len(joined) > self.settings.batch_size or tokens > (self.preparer.max_tokens or 0)):
                yield batch
                joined = [example]
            batch = joined
        if batch:
            yield batch

    def _log_probs(
        self, examples: Sequence[EvalExample], features: RememberedFeatures
    ) -> tuple[torch.Tensor, MicroBatch]:
        """Collective. Return the log-probability of each label token, and the micro-batch that has them."""
        sequences = self.preparer.sharing.sequences([example.conversations for example in examples])
        batch = self.preparer.own_part(concatenate(sequences)) if examples else dummy_micro_batch()
        return self.model(batch, features(batch.visual_inputs), self.choose_policy).log_probs, batch

    def _score(self, examples: Sequence[EvalExample], features: RememberedFeatures) -> list[_Result]:
        """Collective. Return a line of predictions.jsonl for each example."""
        log_probs, batch = self._log_probs(examples, features)
        figures = {
            sample.number: {"loss": -own.mean().item(), "labelled_tokens": len(own)}
            for sample, own in zip(batch.samples, log_probs.split(batch.label_counts), strict=False)
            if not sample.is_rejected
        }
        if self.dpo and self.reference_log_probs is not None:
            numbers, policy = pair_log_probs(log_probs.cpu(), batch)
            for name, values in dpo_figures(
                policy, torch.tensor(self.reference_log_probs[numbers]), self.dpo.beta
            ).items():
                for number, value in zip(numbers, values.tolist(), strict=True):
                    figures[number][name] = value
        answers = self._answers(examples, features) if self.settings.max_new_tokens else [None] * len(examples)
        return [self._line(e, figures[e.sample.number], answer) for e, answer in zip(examples, answers, strict=False)]

    def _answers(self, examples: Sequence[EvalExample], features: RememberedFeatures) -> Sequence[str | None]:
        """Collective. Return the greedy answer to each example's prompt."""
        prompts = collate([example.prompt for example in examples]) if examples else dummy_micro_batch()
        chat, limit = self.preparer.processor.chat, self.settings.max_new_tokens
        if self.preparer.sequence_group:
            generated = generate_split(self.model, prompts, features, self.preparer, self.choose_policy, limit)
        else:  # With synced_gpus, a rank whose answers have ended keeps calling the model until all have.
            config, synced = greedy_decoding(chat.stop_ids, limit), self.sharded and collectives.world_size() > 1
            generated = self.model.generate(prompts, features(prompts.visual_inputs), config, synced_gpus=synced)
        return [chat.decode(ids) for ids in generated]

    def _line(self, example: EvalExample, figures: dict[str, float], answer: str | None) -> _Result:
        sample = example.sample
        line: dict[str, Any] = {
            "id": sample.id,
            "source": sample.source,
            "prediction": answer,
            "reference": example.reference,
            "correct": None if answer is None else is_correct(answer, example.reference, example.question),
            **figures,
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
