"""A conversation as the model takes it: alone, and packed with others."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple

import numpy as np

from vidllm.types.media import ImageTiles, Media, VisualInput, count_frames
from vidllm.types.samples import Sample

IGNORE_INDEX = -100
"""The label of a token that is not trained on."""


@dataclass(frozen=True)
class VisualTokenLayout:
    """How many tokens a connector makes of a video. It works on frame groups: single frames, or clips of a few."""

    tokens_per_group: int
    frames_per_group: int = 1
    num_separator_tokens: int = 0
    """Tokens that follow a video, such as LLaVA's newline. Each group gives them, and the last group's are kept."""
    per_question: bool = False
    """Whether tokens depend on the question, so that each user turn needs its own."""

    def frames_within(self, tokens: int) -> int:
        """Return the most frames that so many tokens can hold, but at least one group's."""
        return max(tokens // self.tokens_per_group, 1) * self.frames_per_group


class FrameGroup(NamedTuple):
    """The frames that a connector turns into one run of tokens. Several groups may use the same frame."""

    input: int
    """An index into the `visual_inputs` of the example or micro-batch."""
    frames: tuple[int, ...]
    """Indices into that input's features, which have a row for each frame or tile, or in Qwen for each two frames.
    A sound's have a row for each token."""
    question: str = ""
    """The text of the user's turn in which the tokens stand."""
    tiles: ImageTiles | None = None
    """For AnyRes, where the group is all the tiles of an image."""


@dataclass(frozen=True)
class Example:
    """A sample as the model takes it: tokenised, with its media planned and then loaded."""

    sample: Sample
    input_ids: np.ndarray  # [tokens]; 0 where a visual token goes
    labels: np.ndarray  # [tokens]; the token itself, or IGNORE_INDEX
    position_ids: np.ndarray  # [tokens], or [axes, tokens] for an LLM with positions on several axes
    visual_inputs: tuple[VisualInput, ...]
    frame_groups: tuple[FrameGroup, ...]
    visual_positions: np.ndarray  # where each of the groups' tokens goes, in their order; -1 for one that is unused
    group_sizes: np.ndarray  # [frame groups]; how many of the visual positions each has
    removed: str = ""  # some of the sample's text that the chat template leaves out
    is_shrunk: bool = False  # whether its media have lost frames or resolution to data.max_sample_tokens
    two_way: tuple[tuple[int, int], ...] = ()  # see AttentionLayout
    twin: "Example | None" = None  # the same conversation as a second model takes it, such as a teacher

    @property
    def media(self) -> list[Media]:
        """The medium of each of `visual_inputs`. A video's sound follows it."""
        tagged = iter(self.sample.media)
        media: list[Media] = []
        for visual in self.visual_inputs:
            media.append(media[-1].sound if visual.plan.is_track else next(tagged))
        return media

    @property
    def is_sound(self) -> np.ndarray:
        """For each of `visual_positions`, whether it is that of a sound's token."""
        return _is_sound(self)

    @property
    def num_label_tokens(self) -> int:
        """The number of tokens that the loss is computed on."""
        return int((self.labels[1:] != IGNORE_INDEX).sum())

    @property
    def num_visual_tokens(self) -> int:
        """The number of tokens that come from the connector."""
        return int((self.visual_positions >= 0).sum())

    @property
    def media_end(self) -> int:
        """The number of tokens up to the last visual one."""
        return int(self.visual_positions.max(initial=-1)) + 1

    @property
    def num_frames(self) -> int:
        """The number of frames that the tower encodes."""
        return count_frames(self.visual_inputs)

    def with_answer(self, token_ids: Sequence[int]) -> "Example":
        """Return a prompt with these label tokens after it. They are text, even one that is a medium's placeholder."""
        positions = self.position_ids[..., -1:] + np.arange(1, len(token_ids) + 1)
        return replace(
            self,
            sample=replace(self.sample),  # A micro-batch tells its conversations apart by these objects.
            input_ids=np.append(self.input_ids, token_ids),
            labels=np.append(self.labels, token_ids),
            position_ids=np.append(self.position_ids, positions, -1),
            twin=self.twin and self.twin.with_answer(token_ids),
        )


@dataclass(frozen=True)
class AttentionLayout:
    """Which tokens of a micro-batch attend to which: each sequence attends causally to itself, and to no other.

    A sequence may end in branches, which are conversations with the tokens before them as their shared prefix. A branch
    attends to the prefix and to itself, and never to another branch.
    """

    lengths: tuple[int, ...]
    branches: tuple[tuple[int, ...], ...] = ()
    """The lengths of each sequence's branches. It may be left empty if no sequence has any."""
    two_way: tuple[tuple[int, int], ...] = ()
    """The start and the end of each run of tokens that see each other both ways, in the layers with a sliding window.
    None is in a branch."""

    @classmethod
    def joined(cls, layouts: Iterable["AttentionLayout"]) -> "AttentionLayout":
        """Return these layouts end to end."""
        layouts = list(layouts)
        starts = accumulate((sum(layout.lengths) for layout in layouts), initial=0)
        two_way = tuple(
            (at + a, at + b) for at, layout in zip(starts, layouts, strict=False) for a, b in layout.two_way
        )
        sequences = [sequence for layout in layouts for sequence in layout.sequences()]
        branches = tuple(lengths for _, lengths in sequences)
        return cls(tuple(length for length, _ in sequences), branches if any(branches) else (), two_way)

    def sequences(self) -> list[tuple[int, tuple[int, ...]]]:
        """Return each sequence's length, with the lengths of its branches."""
        return [(length or 0, branches or ()) for length, branches in zip_longest(self.lengths, self.branches)]

    def conversations(self) -> Iterator[tuple[range, range]]:
        """Yield where each conversation's shared prefix lies, which may be empty, and where its own tokens do."""
        end = 0
        for length, branches in self.sequences():
            prefix = range(end, end + length - sum(branches or [length]))
            end = prefix.stop
            for branch in branches or [length]:
                yield prefix, range(end, end + branch)
                end += branch

    @property
    def longest_conversation(self) -> int:
        """The most tokens that any token attends to."""
        return max((len(prefix) + len(branch) for prefix, branch in self.conversations()), default=0)

    @property
    def squared_length(self) -> int:
        """The measure of attention's work: the squared lengths, less the pairs of tokens in different branches."""
        return sum(
            length**2 - sum(branches) ** 2 + sum(n**2 for n in branches) for length, branches in self.sequences()
        )


@dataclass(frozen=True)
class SequenceGroup:
    """The ranks that split each of their samples among them, for `train.sequence_parallel`."""

    rank: int
    """This rank's place in the group."""
    size: int
    process_group: Any
    """For tensors."""
    gather: Callable[[Any], list[Any]]
    """Collective in the group. Returns each rank's value."""


class ParallelDims(NamedTuple):
    """A rank's place among the others. The default is a process that works alone."""

    replica: int = 0
    """Which share of the samples it takes. The ranks of a sequence group take the same, and are one replica."""
    replicas: int = 1
    sequence: SequenceGroup | None = None

    @property
    def split(self) -> int:
        """How many ranks share each sample."""
        return self.sequence.size if self.sequence else 1

    @property
    def is_first_of_replica(self) -> bool:
        """Whether it is the rank that counts, and speaks for, what all the ranks of its replica have."""
        return not (self.sequence and self.sequence.rank)


@dataclass(frozen=True)
class TokenSplit:
    """Which tokens of a micro-batch each rank of a sequence group has. A rank's own end with one token of padding."""

    counts: tuple[int, ...]
    """For each rank, without the padding."""
    order: np.ndarray  # [tokens]; the positions of the first rank's tokens, then those of the second's, and so on
    own_labels: np.ndarray  # which of the whole's label tokens this rank predicts


@dataclass(frozen=True)
class MicroBatch:
    """Examples packed end to end, for one forward and backward pass. Indices count through the whole micro-batch."""

    samples: tuple[Sample, ...]
    """One for each conversation, and none in a dummy. The k-th rejected one belongs to the k-th chosen one.

    In a pair, a conversation's earlier answers follow it directly.
    """
    input_ids: np.ndarray  # [tokens]
    position_ids: np.ndarray  # [tokens] or [axes, tokens]; each conversation has those that it would have alone
    attention: AttentionLayout
    logit_positions: np.ndarray  # [label tokens]; the positions whose next token is trained on
    target_ids: np.ndarray  # [label tokens]; those next tokens
    label_counts: tuple[int, ...]  # how many of the label tokens belong to each conversation
    visual_inputs: tuple[VisualInput, ...]
    frame_groups: tuple[FrameGroup, ...]
    visual_positions: np.ndarray
    group_sizes: np.ndarray
    split: TokenSplit | None = None
    """Set in one rank's part of a micro-batch. Its `samples`, `attention` and `label_counts` are still the whole's."""

    @property
    def is_sound(self) -> np.ndarray:
        """For each of `visual_positions`, whether it is that of a sound's token."""
        return _is_sound(self)


def _is_sound(holder: Example | MicroBatch) -> np.ndarray:
    of_groups = [holder.visual_inputs[group.input].plan.kind == "sound" for group in holder.frame_groups]
    return np.repeat(np.array(of_groups, bool), holder.group_sizes)
