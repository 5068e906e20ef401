"""Loss, generated answers and accuracy, on a sharded model or a whole one."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch

from vidllm.config import Config
from vidllm.data.batching.packing import collate, dummy_micro_batch
from vidllm.data.batching.workers import Dropped, WorkerPool
from vidllm.data.dataset import Dataset
from vidllm.data.media.read import Video
from vidllm.data.processing.processor import MediaReader, Processor
from vidllm.distributed import collectives
from vidllm.errors import VidllmError, pluralize
from vidllm.evaluation.scoring import is_correct
from vidllm.model.connectors.chunked import connector_calls
from vidllm.model.video_llm import VideoLLM
from vidllm.types import Example, Sample
from vidllm.vision.streaming import StreamingEncoder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalExample:
    """A sample with all its answers, for the loss, and up to its last answer, for generating that."""

    whole: Example
    prompt: Example
    question: str
    reference: str


@dataclass(frozen=True)
class Evaluation:
    predictions: list[dict[str, Any]]
    """One for each usable sample, in the data's order."""
    dropped: list[Dropped]

    def metrics(self) -> dict[str, float]:
        sources = dict.fromkeys(row["source"] for row in self.predictions)
        groups = {"": self.predictions} | {f"/{s}": [r for r in self.predictions if r["source"] == s] for s in sources}
        values: dict[str, float] = {"eval_samples": len(self.predictions), "eval_skipped": len(self.dropped)}
        for suffix, rows in groups.items():
            tokens = sum(row["labelled_tokens"] for row in rows)
            values[f"eval_loss{suffix}"] = sum(row["loss"] * row["labelled_tokens"] for row in rows) / tokens
            if rows[0]["prediction"] is not None:
                values[f"eval_accuracy{suffix}"] = sum(row["correct"] for row in rows) / len(rows)
        return values


@dataclass(frozen=True)
class Evaluator:
    config: Config
    dataset: Dataset
    processor: Processor
    encoder: StreamingEncoder
    model: VideoLLM
    stop_ids: list[int]
    sharded: bool

    @torch.no_grad()
    def __call__(self, workers: WorkerPool, set_activity: Callable[[str, Sequence[Sample]], object]) -> Evaluation:
        """Collective. It draws no random number and leaves no gradient, so training goes on as if it had not run."""
        numbers = range(collectives.rank(), len(self.dataset), collectives.world_size())
        results = workers.map(self._prepare, (self.dataset[number] for number in numbers))
        own: list[dict[str, Any] | Dropped] = []
        training = self.model.training
        self.model.eval()
        for _ in range(0, len(self.dataset), collectives.world_size() * self.config.eval.batch_size):
            set_activity("evaluating: reading samples", [])
            ready = list(islice(results, self.config.eval.batch_size))
            scored: list[dict[str, Any]] = []
            for cases in collectives.in_step(
                self._group([case for case in ready if isinstance(case, EvalExample)]), filler=[]
            ):
                set_activity("evaluating", [case.whole.sample for case in cases])
                scored += self._score(cases)
            own += [case if isinstance(case, Dropped) else scored.pop(0) for case in ready]
        self.model.train(training)
        shares = collectives.all_gather_object(own, "the evaluation's results")
        rows = [shares[number % len(shares)][number // len(shares)] for number in range(len(self.dataset))]
        predictions, dropped = [r for r in rows if isinstance(r, dict)], [r for r in rows if isinstance(r, Dropped)]
        if dropped:
            example = f"The first is {dropped[0].location}: {dropped[0].reason}"
            if not predictions:
                raise VidllmError(f"No sample of data.eval can be used. {example}")
            log.warning(f"The evaluation leaves out {pluralize(len(dropped), 'sample')}. {example}")
        return Evaluation(predictions, dropped)

    def _prepare(self, sample: Sample, read: MediaReader) -> EvalExample:
        videos: dict[Any, Video] = {}

        def remembering(media: Any, *rest: Any) -> Video:
            videos[media] = read(media, *rest)
            return videos[media]

        whole = self.processor(sample, remembering)
        last = max(turn for turn, message in enumerate(sample.messages) if message.is_trained_on)
        asked = replace(sample, messages=sample.messages[:last])
        prompt = self.processor.encode(asked, [videos[media] for media in sample.media], prompt=True)
        question = next(message.content for message in asked.messages[::-1] if message.role == "user")
        answer = sample.messages[last]
        # A tool call has no text but what the template makes of it.
        reference = self.processor.chat.answer_text(sample.messages[: last + 1]) if answer.tool_use else answer.content
        return EvalExample(whole, prompt, question, reference.strip())

    def _group(self, cases: Sequence[EvalExample]) -> list[list[EvalExample]]:
        """Generation pads a group to its longest prompt, so that is what must fit in a row."""
        groups: list[list[EvalExample]] = []
        for case in cases:
            joined = [*groups[-1], case] if groups else []
            longest = max((max(len(c.whole.ids), len(c.prompt.ids)) for c in joined), default=0)
            if joined and longest * len(joined) <= self.model.max_tokens:
                groups[-1] = joined
            else:
                groups.append([case])
        return groups

    def _score(self, cases: Sequence[EvalExample]) -> Iterator[dict[str, Any]]:
        """Collective. With no cases, this rank runs filler."""
        filler = dummy_micro_batch(self.model.layout)
        whole = collate([case.whole for case in cases]) if cases else filler
        prompts = collate([case.prompt for case in cases]) if cases else filler
        calls = collectives.largest(connector_calls(whole, self.config.video.connector_frames))
        features = self.encoder(*whole.frames)
        losses = self.model(whole, features, calls).split([case.whole.labelled for case in cases] or 1)
        answers: list[str | None] = [None] * len(cases)
        if limit := self.config.eval.max_new_tokens:
            # With synced_gpus, a rank whose answers have ended keeps calling the model until all have.
            synced = self.sharded and collectives.world_size() > 1
            generation = {"stop_ids": self.stop_ids, "max_new_tokens": limit, "synced_gpus": synced}
            answers = [self.processor.chat.decode(ids) for ids in self.model(prompts, features, calls, generation)]
        for case, loss, answer in zip(cases, losses, answers, strict=False):
            yield {
                "id": case.whole.sample.id,
                "source": case.whole.sample.source,
                "prediction": answer,
                "reference": case.reference,
                "correct": None if answer is None else is_correct(answer, case.reference, case.question),
                "loss": loss.mean().item(),
                "labelled_tokens": len(loss),
            }
