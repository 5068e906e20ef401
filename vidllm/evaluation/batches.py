"""Run a model, sharded or not, over a dataset without training it. Evaluation and prediction both do."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch

from vidllm.data.batching.packing import collate, concatenate, dummy_micro_batch, pack
from vidllm.data.batching.preparer import GroupPreparer
from vidllm.data.batching.workers import Dropped, WorkerPool, or_dropped
from vidllm.data.dataset import Dataset
from vidllm.data.groups import GroupedDataset
from vidllm.data.processing.shared_media import Conversations
from vidllm.distributed import collectives
from vidllm.errors import BadSample
from vidllm.evaluation.alternatives import alternatives, shares
from vidllm.evaluation.answer_kinds import last_exchange
from vidllm.evaluation.split_generation import generate_split
from vidllm.model.decoding import Decoding
from vidllm.model.video_llm import ChoosePolicy, VideoLLM, evaluating, greedy_decoding
from vidllm.types import Example, MicroBatch, Sample
from vidllm.vision.features import FeatureSource, RememberedFeatures

MOST_QUESTIONS = 64
"""How many questions on one video go to the same rank, and share its features."""
_GREEDY = Decoding()

SetActivity = Callable[[str, Sequence[Sample]], object]
PossibleAnswers = Callable[[Sample], Mapping[str, str]]
"""Gives by their names the few answers that a sample may have, or none."""


@dataclass(frozen=True)
class EvalExample:
    """A sample in the forms that it is run in."""

    sample: Sample
    """For a preference pair, the chosen conversation."""
    conversations: Conversations
    """With all its answers, for the loss."""
    prompt: Example
    """Up to its last answer, for generating that."""


class BatchRunner:
    """Brings each rank its batches of a dataset, and runs the model on them. Every method is collective."""

    def __init__(
        self,
        model: VideoLLM,
        preparer: GroupPreparer,
        source: FeatureSource,
        choose_policy: ChoosePolicy,
        sharded: bool,
    ) -> None:
        """With `sharded`, ZeRO-3 shards the model, so that all ranks must call it equally often."""
        self.preparer, self._model, self._choose_policy, self._sharded = preparer, model, choose_policy, sharded
        self._features = RememberedFeatures(source)

    @torch.no_grad()
    def batches(
        self,
        dataset: Dataset,
        workers: WorkerPool,
        batch_size: int,
        set_activity: SetActivity,
        done: frozenset[int] = frozenset(),
    ) -> Iterator[tuple[list[EvalExample], dict[int, Dropped]]]:
        """Yield this rank's batches, each with the samples that it has dropped since the last, by their numbers.

        All ranks get equally many, so some are empty. The samples whose numbers are `done` are passed over.
        """
        grouped, preparer = GroupedDataset(dataset, MOST_QUESTIONS), self.preparer
        size = preparer.sequence_group.size if preparer.sequence_group else 1
        left = [index for index in range(len(grouped)) if not done.issuperset(grouped.numbers(index).tolist())]
        own, dropped = left[collectives.rank() // size :: collectives.world_size() // size], dict[int, Dropped]()

        def groups() -> Iterator[list[Sample]]:
            return ([sample for sample in grouped[index] if sample.number not in done] for index in own)

        def usable() -> Iterator[EvalExample]:
            prepared = workers.in_order(partial(preparer.conversations, group) for group in groups())
            for group, read in zip(groups(), prepared, strict=True):
                for sample, result in zip(group, preparer.agreed(group, read, workers) or read, strict=True):
                    example = result if isinstance(result, Dropped) else or_dropped(self._complete, sample, result)
                    if isinstance(example, Dropped):
                        dropped[sample.number] = example
                    else:
                        yield example

        batches = self._within_limits(usable(), batch_size)
        with evaluating(self._model):
            while True:
                set_activity("evaluating: reading samples", [])
                examples = next(batches, [])
                if not collectives.any_rank(bool(examples or dropped)):
                    return
                set_activity("evaluating", [example.sample for example in examples])
                yield examples, dict(dropped)
                dropped.clear()

    @torch.no_grad()
    def log_probs(self, examples: Sequence[EvalExample]) -> tuple[torch.Tensor, MicroBatch]:
        """Return the log-probability of each label token, and the micro-batch that has them."""
        return self._run(self.preparer.sharing.sequences([example.conversations for example in examples]))

    @torch.no_grad()
    def probabilities(
        self, examples: Sequence[EvalExample], possible_answers: PossibleAnswers, answers: Sequence[str | None]
    ) -> list[dict[str, float]]:
        """Return how likely each possible answer of each example is, among those, given what `answers` gave."""
        each = [
            self._alternatives(e, possible_answers(e.sample), said) for e, said in zip(examples, answers, strict=True)
        ]
        sequences = self.preparer.sharing.sequences([(own,) for found in each for own in found.values()])
        sums: dict[int, float] = {}
        for parts in collectives.pad_to_longest_rank(pack(sequences, self.preparer.max_tokens), []):
            log_probs, batch = self._run(parts)
            totals = torch.stack([own.sum() for own in log_probs.split(batch.label_counts)]).tolist()
            sums.update(zip(map(id, batch.samples), totals, strict=False))
        return [shares(found, [sums[id(own.sample)] for own in found.values()]) for found in each]

    def answers(self, examples: Sequence[EvalExample], limit: int, decoding: Decoding = _GREEDY) -> list[str]:
        """Return an answer of up to `limit` tokens to each example's prompt, with any white space around it."""
        prompts = collate([example.prompt for example in examples]) if examples else dummy_micro_batch()
        chat = self.preparer.processor.chat
        if self.preparer.sequence_group:
            generated = generate_split(self._model, prompts, self._features, self.preparer, self._choose_policy, limit)
        else:  # With synced_gpus, a rank whose answers have ended keeps calling the model until all have.
            options = decoding.options([example.sample.number for example in examples])
            options["synced_gpus"] = self._sharded and collectives.world_size() > 1
            config = greedy_decoding(chat.stop_ids, limit)
            generated = self._model.generate(prompts, self._features(prompts.visual_inputs), config, **options)
        return [chat.decode(ids, strip=False) for ids in generated[: len(examples)]]

    def _run(self, sequences: Sequence[MicroBatch]) -> tuple[torch.Tensor, MicroBatch]:
        batch = self.preparer.own_part(concatenate(sequences)) if sequences else dummy_micro_batch()
        return self._model(batch, self._features(batch.visual_inputs), self._choose_policy).log_probs, batch

    def _complete(self, sample: Sample, conversations: Conversations) -> EvalExample:
        asked = tuple(message._replace(learn=False) for message in sample.messages[: last_exchange(sample)[0]])
        inputs = conversations[0].visual_inputs
        prompt = self.preparer.processor.encode(replace(sample, messages=asked, rejected=None), inputs, prompt=True)
        return EvalExample(sample, conversations, prompt)

    def _alternatives(self, example: EvalExample, possible: Mapping[str, str], said: str | None) -> dict[str, Example]:
        with suppress(BadSample):  # The other ranks are about to run the model, so it is too late to drop the sample.
            return alternatives(self.preparer.processor, example.sample, example.prompt, possible, said)
        return {}

    def _within_limits(self, examples: Iterable[EvalExample], batch_size: int) -> Iterator[list[EvalExample]]:
        """Yield micro-batches. Generation pads each to its longest prompt, so that is what must fit."""
        batch: list[EvalExample] = []
        for example in examples:
            joined = [*batch, example]
            longest = max(len(own.input_ids) for e in joined for own in (e.prompt, *e.conversations))
            tokens = longest * sum(len(e.conversations) for e in joined)
            if batch and (len(joined) > batch_size or tokens > (self.preparer.max_tokens or 0)):
                yield batch
                joined = [example]
            batch = joined
        if batch:
            yield batch
