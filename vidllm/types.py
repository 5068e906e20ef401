"""The values that cross package borders. Data flows one way: Sample -> Example -> MicroBatch."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from vidllm.errors import without_secrets

if TYPE_CHECKING:
    import torch

IGNORE_INDEX = -100
"""The label of a token that is not trained on."""


class FileRef(NamedTuple):
    """Where some bytes are: a whole file, or a member of a tar shard."""

    path: str
    """A local path or a URL."""
    name: str = ""
    """The path as the annotation has it, or the member's name."""
    offset: int = 0
    """Where a member's bytes start; 0 for a whole file."""
    size: int = 0

    def __str__(self) -> str:
        path = without_secrets(self.path)
        return f"{path}/{self.name}" if self.offset else path


class Media(NamedTuple):
    """One video or image of a sample."""

    kind: Literal["video", "image", "frames"]
    files: tuple[FileRef, ...]
    """One file or folder, or for `frames` one image each."""
    start: float | None = None
    end: float | None = None
    frame_rate: float | None = None
    """Of a list or folder of frames."""
    duration: float | None = None
    """What the annotation claims. It only guides the balancing of samples across ranks."""
    origin: int | None = None
    """In a shard that vidllm packed, the identity of the files that it was made from."""

    @property
    def key(self) -> tuple[object, ...]:
        """What is equal in two media that give the same frames, however their records write them."""
        files = tuple((os.path.normpath(ref.path), ref.offset) for ref in self.files)
        return self.kind, files, self.start or 0.0, self.end, self.frame_rate

    def to_json(self) -> dict[str, Any]:
        """Return the medium as results list it. A file is its path, and a shard's member a list."""
        files = [[without_secrets(ref.path), *ref[1:]] if ref.offset else str(ref) for ref in self.files]
        return {name: value for name, value in self._asdict().items() if value is not None} | {"files": files}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Media":
        """Return the medium that `to_json` gave."""
        files = tuple(FileRef(own) if isinstance(own, str) else FileRef(*own) for own in values["files"])
        return cls(values["kind"], files, values.get("start"), values.get("end"), values.get("frame_rate"))


Role = Literal["system", "user", "assistant", "tool"]


class Message(NamedTuple):
    """One turn of a conversation."""

    role: Role
    content: str
    learn: bool = True
    """False for an answer with a weight of 0."""
    reasoning_content: str = ""
    tool_use: str = ""
    """A JSON object with an answer's `tool_calls`, or with the `tool_call_id` and `name` of a tool's turn."""

    @property
    def is_trained_on(self) -> bool:
        """Whether the loss is computed on this turn."""
        return self.role == "assistant" and self.learn and bool(self.content.strip() or self.tool_use)


@dataclass(frozen=True)
class Sample:
    """A conversation, whatever file it came from. Its prompts hold one `<video>` tag for each of `media`."""

    id: str | int
    location: str
    """Where a user finds it, such as `train.jsonl:812`."""
    source: str
    messages: tuple[Message, ...] = ()
    media: tuple[Media, ...] = ()
    error: str | None = None
    """Why its annotation cannot be used. Such a sample keeps its place in the data's order, and is dropped there."""
    tools: str = ""
    """A JSON list of the tools that the model may call."""
    rejected: "Sample | None" = None
    """In a preference pair, the conversation that this one is preferred to."""
    is_rejected: bool = False
    fields: tuple[tuple[str, str], ...] = ()
    """Those of the record's fields that the run holds out by or reports by, as text."""
    is_earlier_answer: bool = False
    """Whether this is the start of a conversation, up to an answer that cannot be trained along with the last one."""
    number: int = field(default=-1, compare=False)
    """Its index in its dataset. Both conversations of a pair have the same."""


@dataclass(frozen=True)
class Resize:
    """How frames are brought to the size that a tower takes."""

    height: int
    width: int
    mode: Literal["squash", "shortest", "longest"] = "squash"
    """Stretch to size; scale the shortest edge and crop the centre; or scale the longest edge and pad."""
    edge: int | None = None
    """What the shortest edge is scaled to, if more than the crop."""
    resample: int = 3
    """Pillow's number for the filter; 3 is bicubic."""
    fill: int = 0
    round_crop: bool = False
    """torchvision rounds an odd margin's half to even; transformers rounds it down."""


class Normalization(NamedTuple):
    """How bytes become a tower's input: `(byte * rescale - mean) / std`, for each colour."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    rescale: float


class ImageTiles(NamedTuple):
    """How an image was cut into tiles. There are no rows and no columns if it was kept whole."""

    rows: int
    columns: int
    height: int
    """Of the image itself, in pixels."""
    width: int
    most_kept: int = 0
    """For AnyRes: the features are scaled down to about this many tiles' worth."""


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


@dataclass(frozen=True, eq=False)
class VisualInput:
    """One video or image, resized for the tower. The size may differ from one input to the next.

    Inputs compare by identity, so that one can be the key to its features.
    """

    kind: Literal["video", "image"]
    pixels: np.ndarray  # uint8 [frames, height, width, 3]; an image has a frame for each of its tiles
    times: np.ndarray  # [frames], in seconds
    duration: float  # of the whole file; 0 for an image
    clip_seconds: float = 0  # of the part that the frames come from
    tiles: ImageTiles | None = None
    normalization: Normalization | None = None  # if it is not the tower's usual one
    gpu_pixels: "torch.Tensor | None" = None  # from NVDEC; `pixels` are then blank
    is_cached: bool = False  # whether its pixels or its features come from data.cache
    features: "torch.Tensor | None" = None  # from the cache, on the host; `pixels` are then blank
    cache_key: str | None = None  # under which its features are to be stored
    # Under sequence parallelism a video's `pixels` are blank. These are each rank's frames, and this rank's own.
    shares: tuple[tuple[int, int], ...] = ()
    part: "VisualInput | None" = None


class FrameGroup(NamedTuple):
    """The frames that a connector turns into one run of tokens. Several groups may use the same frame."""

    input: int
    """An index into the `visual_inputs` of the example or micro-batch."""
    frames: tuple[int, ...]
    """Indices into that input's features, which have a row for each frame or tile, or in Qwen for each two frames."""
    question: str = ""
    """The text of the user's turn in which the tokens stand."""
    tiles: ImageTiles | None = None
    """For AnyRes, where the group is all the tiles of an image."""


@dataclass(frozen=True)
class Example:
    """A sample as the model takes it: tokenised, with its media decoded."""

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

    @property
    def num_label_tokens(self) -> int:
        """The number of tokens that the loss is computed on."""
        return int((self.labels[1:] != IGNORE_INDEX).sum())

    @property
    def num_frames(self) -> int:
        """The number of frames that the tower encodes."""
        return count_frames(self.visual_inputs)


@dataclass(frozen=True)
class AttentionLayout:
    """Which tokens of a micro-batch attend to which: each sequence attends causally to itself, and to no other.

    A sequence may end in branches, which are conversations with the tokens before them as their shared prefix. A branch
    attends to the prefix and to itself, and never to another branch.
    """

    lengths: tuple[int, ...]
    branches: tuple[tuple[int, ...], ...] = ()
    """The lengths of each sequence's branches. It may be left empty if no sequence has any."""

    @classmethod
    def joined(cls, layouts: Iterable["AttentionLayout"]) -> "AttentionLayout":
        """Return these layouts end to end."""
        sequences = [sequence for layout in layouts for sequence in layout.sequences()]
        branches = tuple(own for _, own in sequences)
        return cls(tuple(length for length, _ in sequences), branches if any(branches) else ())

    def sequences(self) -> list[tuple[int, tuple[int, ...]]]:
        """Return each sequence's length, with the lengths of its branches."""
        return [(length or 0, branches or ()) for length, branches in zip_longest(self.lengths, self.branches)]

    def conversations(self) -> Iterator[tuple[range, range]]:
        """Yield where each conversation's shared prefix lies, which may be empty, and where its own tokens do."""
        end = 0
        for length, branches in self.sequences():
            prefix = range(end, end := end + length - sum(branches or [length]))
            for own in branches or [length]:
                yield prefix, range(end, end := end + own)

    @property
    def longest_conversation(self) -> int:
        """The most tokens that any token attends to."""
        return max((len(prefix) + len(own) for prefix, own in self.conversations()), default=0)

    @property
    def squared_length(self) -> int:
        """The measure of attention's work: the squared lengths, less the pairs of tokens in different branches."""
        return sum(length**2 - sum(own) ** 2 + sum(n**2 for n in own) for length, own in self.sequences())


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


@dataclass(frozen=True)
class Prediction:
    """A generated answer, with all that a scorer needs to judge it."""

    text: str
    reference: str
    question: str
    """The last user turn before the answer."""
    sample: Sample
    answer: str = ""
    """The text without its reasoning and markup, as the built-in scores read it. Empty if the reasoning was cut off."""


def count_frames(inputs: Iterable[VisualInput]) -> int:
    """Return the number of frames in these inputs."""
    return sum(len(visual.pixels) for visual in inputs)
