"""The values that cross package borders. Data flows Sample -> Example -> Row; only Layout goes the other way."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

IGNORE_INDEX = -100
"""The label of a token that is not trained on."""


class FileRef(NamedTuple):
    """Some bytes: a whole file, or a span of a tar shard."""

    path: str
    """A local path or a URL."""
    name: str = ""
    """The path as the annotation has it, or the member's name."""
    offset: int = 0
    """Where a member's bytes start; 0 for a whole file."""
    size: int = 0

    def __str__(self) -> str:
        return f"{self.path}/{self.name}" if self.offset else self.path


class Media(NamedTuple):
    """One video or image of a sample."""

    kind: Literal["video", "image", "frames"]
    files: tuple[FileRef, ...]
    """One file or folder, or for `frames` one picture each."""
    start: float | None = None
    end: float | None = None
    frame_rate: float | None = None
    """Of a list or folder of frames."""
    duration: float | None = None
    """What the annotation claims. It only guides the dealing of samples to ranks."""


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
    """Why its annotation cannot be used. Such a sample keeps its turn in the schedule and is dropped there."""
    tools: str = ""
    """A JSON list of the tools that the model may call."""


@dataclass(frozen=True)
class Resize:
    """How a tower wants its pictures."""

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


@dataclass(frozen=True)
class VisualTokenLayout:
    """How a connector turns frames into tokens. Its unit of work is one frame, or one clip of a few."""

    tokens_per_group: int
    frames_per_group: int = 1
    num_separator_tokens: int = 0
    """Tokens that follow the last unit of a video."""
    per_question: bool = False
    """Whether tokens depend on the question, so that each user turn needs its own."""

    def frames_within(self, tokens: int) -> int:
        """Return the most frames that so many tokens can hold, but at least one unit's."""
        return max(tokens // self.tokens_per_group, 1) * self.frames_per_group


@dataclass(frozen=True)
class Example:
    """A sample as the model takes it."""

    sample: Sample
    ids: np.ndarray  # [tokens]; 0 where a visual token goes
    labels: np.ndarray  # [tokens]; the token itself, or IGNORE_INDEX
    frames: tuple[np.ndarray, ...]  # for each video, uint8 [frames, height, width, 3]
    times: tuple[np.ndarray, ...]  # for each video, [frames] in seconds
    durations: tuple[float, ...]  # for each video; 0 for a still image
    units: np.ndarray  # [units, frames_per_group]; indices into all of the sample's frames
    slots: np.ndarray  # [units, tokens_per_group + num_separator_tokens]; the position of each token, or -1 if unused
    questions: tuple[str, ...]  # for each unit
    removed: str = ""  # some of the sample's text that the chat template leaves out

    @property
    def labelled(self) -> int:
        return int((self.labels[1:] != IGNORE_INDEX).sum())


@dataclass(frozen=True)
class MicroBatch:
    """Examples laid end to end. The fields mean what they do in Example, counted through the whole row."""

    samples: tuple[Sample, ...]
    lengths: tuple[int, ...]
    ids: np.ndarray
    logit_positions: np.ndarray  # [labelled]; positions whose next token is trained on
    targets: np.ndarray  # [labelled]
    frames: tuple[np.ndarray, ...]
    units: np.ndarray
    slots: np.ndarray
    questions: tuple[str, ...]
