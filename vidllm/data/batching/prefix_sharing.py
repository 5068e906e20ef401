"""Let conversations that begin alike go through the LLM as one sequence: a shared prefix, and a branch for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from vidllm.data.batching.packing import as_sequence, concatenate
from vidllm.data.media.planning import MediaInfo
from vidllm.data.processing.conversations import Conversations
from vidllm.data.processing.processor import Processor
from vidllm.data.processing.size_estimates import SizeEstimate, estimate_size
from vidllm.errors import BadSample
from vidllm.types import IGNORE_INDEX, TAG, AttentionLayout, Example, Media, MicroBatch, Sample


class GroupSize(NamedTuple):
    """About how much work a group of samples will be."""

    frames: float
    attention: AttentionLayout
    known: bool
    label_tokens: int
    largest: SizeEstimate | None
    """Its sample whose media have the most tokens, if it has a good one."""


@dataclass(frozen=True)
class PrefixSharing:
    """What a model lets conversations share. They share the decoding and the tower in any case."""

    obstacle: str
    """Why the LLM must take each conversation whole, if it must."""
    reads_question: bool
    """Whether the visual tokens depend on the question, so that only the answers to one question can share them."""
    max_tokens: int
    """The limit for a sequence with all its branches. A preference pair may pass it."""

    def sequences(self, samples: Sequence[Conversations]) -> list[MicroBatch]:
        """Return the samples in as few sequences as they can share. Both conversations of a pair are in one entry."""
        alike: dict[tuple[object, ...], list[Conversations]] = {}
        for sample in samples:
            if not sample[0].sample.rejected:
                for example in sample:
                    alike.setdefault((self._key(example),), []).append((example,))
            else:  # A pair's earlier answers must stay next to it.
                alike.setdefault((len(sample) > 2 and id(sample), *map(self._key, sample)), []).append(sample)
        entries = []
        for keys, same in alike.items():
            for run in self._within_limit(same):
                is_one = len({*keys[-len(run[0]) :]}) == 1
                sides = [[e for sample in run for e in sample]] if is_one else list(zip(*run, strict=True))
                entries.append(concatenate([sequence for side in sides for sequence in _branched(side)]))
        return entries

    @property
    def why_never(self) -> str:
        """Why different questions never share the LLM's pass in this model, if that is so."""
        return self.obstacle or ("the connector reads the question" if self.reads_question else "")

    def why_apart(self, samples: Sequence[Conversations]) -> str:
        """Return why a group's samples go through the LLM in several sequences, where the model would allow one."""
        examples = [sample[0] for sample in samples]
        if self.why_never or len(examples) < 2:
            return ""
        if len({example.visual_inputs for example in examples}) > 1:
            if not any(example.is_shrunk for example in examples):
                return "their video settings differ"
            return "some lose more of the video than others to fit into data.max_sample_tokens"
        if any(first_predicting(example) < example.media_end for example in examples):
            return "an answer comes before a video"
        if len(set(map(self._key, examples))) > 1:
            return "their text before the video differs"
        return "together they are over data.max_sample_tokens" if len(self._within_limit(samples)) > 1 else ""

    def estimate_size(
        self, processor: Processor, group: Sequence[Sample], estimate: Callable[[Media], MediaInfo | None]
    ) -> GroupSize:
        """Return a group's size without decoding. A bad sample costs nothing, and is dropped when its turn comes."""
        frames: dict[object, float] = {}
        alike: dict[object, list[SizeEstimate]] = {}
        estimate = cache(estimate)
        known = True
        for number, sample in enumerate(side for first in group for side in (first, first.rejected) if side):
            try:
                size = estimate_size(processor, sample, estimate)
            except BadSample:
                continue
            media = tuple(medium.key for medium in sample.media)
            known = known and size.known
            frames[media] = size.frames
            opening = "".join(message.content for message in sample.messages).rpartition(TAG)[0]
            key = number if self.obstacle else (media, opening, self.reads_question and sample.number)
            alike.setdefault(key, []).append(size)
        sizes = [size for same in alike.values() for size in same]
        return GroupSize(
            frames=sum(frames.values()),
            attention=AttentionLayout.joined(map(_estimated_layout, alike.values())),
            known=known,
            label_tokens=sum(size.label_tokens for size in sizes),
            largest=max(sizes, key=lambda size: size.media_end, default=None),
        )

    def opening(self, example: Example) -> object:
        """Return what is equal in the examples that are the same up to their last visual token."""
        end = example.media_end
        groups = tuple(g if self.reads_question else g._replace(question="") for g in example.frame_groups)
        arrays = example.input_ids[:end], example.position_ids[..., :end], example.visual_positions
        return example.visual_inputs, groups, *(array.tobytes() for array in arrays)

    def _key(self, example: Example) -> object:
        """Return what is equal in the examples that can be branches of their opening."""
        return id(example) if self.obstacle or first_predicting(example) < example.media_end else self.opening(example)

    def _within_limit(self, samples: Sequence[Conversations]) -> list[list[Conversations]]:
        runs: list[list[Conversations]] = []
        room = 0
        for sample in samples:
            length = sum(len(example.input_ids) - example.media_end for example in sample)
            if length > room:
                runs.append([])
                room = self.max_tokens - sample[0].media_end
            runs[-1].append(sample)
            room -= length
        return runs


def common_length(first: Example, other: Example) -> int:
    """Return for how many tokens two examples have the same ids and positions."""
    length = min(len(first.input_ids), len(other.input_ids))
    differs = first.input_ids[:length] != other.input_ids[:length]
    differs |= np.atleast_2d(first.position_ids[..., :length] != other.position_ids[..., :length]).any(0)
    return int(np.append(differs, True).argmax())


def first_predicting(example: Example) -> int:
    """Return the first position whose next token has a label. In a prompt, that is the last."""
    return int(np.append(example.labels[1:] != IGNORE_INDEX, True).argmax())


def _branched(examples: Sequence[Example]) -> list[MicroBatch]:
    """Return examples as branches of their prefix. Each keeps its prompt's last token, which has its target."""
    prefix = min(min(first_predicting(example), common_length(examples[0], example)) for example in examples)
    return [as_sequence(examples, prefix)] if prefix else [as_sequence([example]) for example in examples]


def _estimated_layout(sizes: Sequence[SizeEstimate]) -> AttentionLayout:
    prefix = min(size.media_end for size in sizes)
    branches = tuple(size.tokens - prefix for size in sizes)
    return AttentionLayout((prefix + sum(branches),), (branches,) if len(sizes) > 1 else ())
