"""Bring samples to a model in their order, for evaluation, `predict` and `chat_batch`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import tee
from typing import NamedTuple

from vidllm.data.dataset import Dataset, GroupedDataset
from vidllm.data.processing.conversations import Conversations
from vidllm.distributed import collectives
from vidllm.model.video_llm import evaluating
from vidllm.pipeline.loaded_model import LoadedModel
from vidllm.pipeline.preparer import GroupPreparer
from vidllm.pipeline.workers import Dropped, WorkerPool, or_dropped
from vidllm.types import Example, Sample

MOST_QUESTIONS = 64
"""How many questions on one video go to the same rank, and share its features."""
SetActivity = Callable[[str, Sequence[Sample]], object]


class Question(NamedTuple):
    """A sample in the forms that it is run in."""

    sample: Sample
    conversations: Conversations
    """With all its answers, for the loss."""
    prompt: Example
    """Up to its last answer, for generating that."""


Loaded = tuple[Sample, Question | Dropped]


class OrderedBatch(NamedTuple):
    """Some questions, and by their numbers the samples that were dropped since the batch before."""

    questions: list[Question]
    dropped: dict[int, Dropped]


def ordered_batches(
    groups: Iterable[Sequence[Sample]], preparer: GroupPreparer, workers: WorkerPool, batch_size: int, max_tokens: int
) -> Iterator[OrderedBatch]:
    """Collective in a sequence group. Yield the samples in batches that are within the limits once they are padded."""
    return _in_batches(_loaded(groups, preparer, workers), batch_size, max_tokens)


def batches_in_step(
    loaded: LoadedModel,
    dataset: Dataset,
    workers: WorkerPool,
    batch_size: int | None,
    set_activity: SetActivity,
    check: Callable[[Sample], None] = lambda _: None,
    done: frozenset[int] = frozenset(),
) -> Iterator[OrderedBatch]:
    """Collective. Yield this rank's share of a dataset, without the samples whose numbers are `done`."""
    grouped = GroupedDataset(dataset, MOST_QUESTIONS)
    left = [index for index in range(len(grouped)) if not done.issuperset(grouped.numbers(index).tolist())]
    share = left[loaded.dims.replica :: loaded.dims.replicas]
    groups = ([sample for sample in grouped[index] if sample.number not in done] for index in share)
    questions = _loaded(groups, replace(loaded.preparer, check=check), workers)
    return questions_in_step(loaded, questions, batch_size, set_activity)


def questions_in_step(
    loaded: LoadedModel, questions: Iterable[Loaded], batch_size: int | None, set_activity: SetActivity
) -> Iterator[OrderedBatch]:
    """Collective. Yield this rank's questions in batches.

    All ranks get equally many batches, so some are empty. Meanwhile the model is in evaluation mode, and gathered.
    """
    # On a GPU a pass over a few short clips takes as long as the host needs to launch it.
    batch_size = batch_size or (32 if loaded.model.device.type == "cuda" else 8)
    batches = _in_batches(questions, batch_size, loaded.preparer.max_tokens or 0)
    with evaluating(loaded.model), loaded.gathered():
        while True:
            set_activity("evaluating: reading samples", [])
            batch = next(batches, OrderedBatch([], {}))
            if not collectives.any_rank(any(batch)):
                return
            set_activity("evaluating", [question.sample for question in batch.questions])
            yield batch


def _loaded(groups: Iterable[Sequence[Sample]], preparer: GroupPreparer, workers: WorkerPool) -> Iterator[Loaded]:
    """Collective in a sequence group."""
    groups, ahead = tee(groups)
    prepared = workers.in_order(partial(preparer.conversations, group) for group in ahead)
    for group, results in zip(groups, prepared, strict=True):
        for sample, result in zip(group, preparer.reconcile_across_ranks(group, results, workers), strict=True):
            yield sample, result if isinstance(result, Dropped) else or_dropped(_question, sample, result, preparer)


def _in_batches(questions: Iterable[Loaded], batch_size: int, max_tokens: int) -> Iterator[OrderedBatch]:
    batch = OrderedBatch([], {})
    for sample, question in questions:
        if isinstance(question, Dropped):
            batch.dropped[sample.number] = question
            continue
        joined = [*batch.questions, question]
        if batch.questions and (len(joined) > batch_size or _padded_tokens(joined) > max_tokens):
            yield batch
            batch = OrderedBatch([], {})
        batch.questions.append(question)
    if any(batch):
        yield batch


def _question(sample: Sample, conversations: Conversations, preparer: GroupPreparer) -> Question:
    prompt = conversations[0]
    if sample.has_answer:
        prompt = preparer.processor.encode(sample.as_prompt(), prompt.visual_inputs)
    return Question(sample, conversations, prompt)


def _padded_tokens(questions: Sequence[Question]) -> int:
    longest = max(len(example.input_ids) for one in questions for example in (one.prompt, *one.conversations))
    return longest * sum(len(question.conversations) for question in questions)
