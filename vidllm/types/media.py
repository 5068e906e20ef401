"""Where a video, an image or a sound is, which part of it is taken, and its pixels or samples."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Union

import numpy as np

from vidllm.errors import without_secrets

if TYPE_CHECKING:
    import torch


Overrides = tuple[tuple[str, Any], ...]
"""Settings by their names."""
Pixels = Union[np.ndarray, "torch.Tensor"]
"""uint8 [frames, height, width, 3]. It is a tensor only where NVDEC has left the frames on the GPU."""


SAMPLE_RATE = 16_000
"""Of all sound, once it is decoded."""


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


class Augmentation(NamedTuple):
    """What was drawn for one video in one step. All its frames get the same, and the defaults change nothing."""

    side: float = 1
    """The share of the height, and of the width, that the crop keeps."""
    top: float = 0
    """Where the crop lies, from 0 to 1."""
    left: float = 0
    flip: bool = False
    brightness: float = 1
    contrast: float = 1
    saturation: float = 1
    shift: float = 0
    """By how much of their spacing the frames are taken later."""

    def __str__(self) -> str:
        said = {
            f"cropped to {self.side**2:.0%}": self.side != 1,
            "mirrored": self.flip,
            "recoloured": (self.brightness, self.contrast, self.saturation) != (1, 1, 1),
            f"shifted by {self.shift:+.2f} of the frames' spacing": self.shift,
        }
        return ", ".join(words for words, applies in said.items() if applies) or "unchanged"


class Media(NamedTuple):
    """One video, image or sound of a sample."""

    kind: Literal["video", "image", "frames", "sound"]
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
    overrides: Overrides | None = None
    """The `video` settings of its source and its record, which override the run's."""
    augmentation: Augmentation | None = None
    """Only while a step trains on it."""
    track: FileRef | None = None
    """A sound file that goes with the frames, in place of the video's own sound."""

    @property
    def key(self) -> tuple[object, ...]:
        """What is equal in two media that are the same clip, however their records write them."""
        files = tuple((os.path.normpath(ref.path), ref.offset) for ref in self.files)
        track = [(os.path.normpath(self.track.path), self.track.offset)] if self.track else []
        return self.kind, files, self.start or 0.0, self.end, self.frame_rate, *track

    @property
    def sound(self) -> "Media":
        """A video's sound, as a medium of its own."""
        return Media("sound", (self.track,) if self.track else self.files, self.start, self.end)

    def to_json(self) -> dict[str, Any]:
        """Return the medium as results list it. A file is its path, and a shard's member a list."""
        files = [[without_secrets(ref.path), *ref[1:]] if ref.offset else str(ref) for ref in self.files]
        values = self._replace(augmentation=None)._asdict() | {"files": files, "track": self.track and str(self.track)}
        return {name: value for name, value in values.items() if value is not None}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Media":
        """Return the medium that `to_json` gave."""
        files = tuple(FileRef(file) if isinstance(file, str) else FileRef(*file) for file in values["files"])
        return cls(values["kind"], files, values.get("start"), values.get("end"), values.get("frame_rate"))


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


class TorchResize(NamedTuple):
    """Resizing by torch, which transformers' video processors use. It rounds a little differently from Pillow."""

    sizes: tuple[tuple[int, int], ...]
    """Each height and width that a frame is brought to, in turn."""
    resample: int
    """Pillow's number for the filter."""


class PictureSize(NamedTuple):
    """The size of an image or a frame once it is upright."""

    height: int
    width: int
    pixel_aspect: float = 1
    """A stored pixel's width over its height, as players show it."""

    @property
    def shown_width(self) -> int:
        """The width in square pixels."""
        return max(round(self.width * self.pixel_aspect), 1)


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


class SoundSpan(NamedTuple):
    """The part of a sound that is taken."""

    start: float
    """In seconds from the first shown frame, or in a file without frames from the first sample."""
    samples: int
    is_track: bool = False
    """Whether it belongs to the video before it, and has no tag of its own."""

    @property
    def seconds(self) -> float:
        """Its length."""
        return self.samples / SAMPLE_RATE


@dataclass(frozen=True, kw_only=True)
class FramePlan:
    """Which frames of a video or an image are taken, and at what size. Equal plans of a medium give equal pixels.

    A sound's plan has no frames.
    """

    times: tuple[float, ...]
    """In seconds, for each frame. An image has a frame for each of its tiles."""
    size: tuple[int, int]
    """The height and the width that the tower gets."""
    indices: tuple[int, ...] = (0,)
    """The frames to decode, counted from the first that the file shows."""
    resize: Resize | TorchResize | None = None
    """How the decoder resizes them. A model that cuts an image into tiles gets it at its own size."""
    duration: float = 0
    """Of the whole file; 0 for an image."""
    clip_seconds: float = 0
    """Of the part that the frames come from."""
    tiles: ImageTiles | None = None
    tile_limit: int | None = None
    """What the family needs to know to cut an image into these tiles."""
    normalization: Normalization | None = None
    """If it is not the tower's usual one."""
    assumed_size: PictureSize | None = None
    """The size in the file's header, if the plan rests on that. The decoder compares it with the first frame's."""
    is_counted: bool = False
    """Whether `indices` count the frames that decoding gives, since the file's packets have proved wrong."""
    augmentation: Augmentation | None = field(default=None, repr=False)
    """How the pixels change just before the tower. The cache's keys leave it out."""
    sound: SoundSpan | None = None

    @classmethod
    def of_sound(cls, span: SoundSpan) -> "FramePlan":
        """Return the plan that takes this part of a sound."""
        return cls(times=(), size=(0, 0), indices=(), sound=span)

    @property
    def is_track(self) -> bool:
        """Whether it is the sound of the video before it."""
        return bool(self.sound and self.sound.is_track)

    @property
    def kind(self) -> Literal["video", "image", "sound"]:
        """What the model takes it for."""
        if self.sound:
            return "sound"
        return "video" if self.duration else "image"

    @property
    def num_frames(self) -> int:
        """The number of frames that the tower encodes."""
        return len(self.times)

    def part(self, first: int, last: int) -> "FramePlan":
        """Return the plan for a slice of a video's frames."""
        return replace(self, times=self.times[first:last], indices=self.indices[first:last])


@dataclass(frozen=True, eq=False)
class VisualInput:
    """One video, image or sound of an example: its plan, and once it is loaded, its pixels or its cached features.

    Inputs compare by identity, so that one can be the key to its features.
    """

    plan: FramePlan
    pixels: Pixels | None = None  # a sound has the two bytes of each 16-bit sample here
    features: "torch.Tensor | None" = None  # on the host
    is_cached: bool = False  # whether its pixels or its features come from data.cache
    cache_key: str | None = None  # under which its features are to be stored
    # Under sequence parallelism a video is loaded in parts. These are each rank's frames, and this rank's part.
    shares: tuple[tuple[int, int], ...] = ()
    part: "VisualInput | None" = None

    @property
    def samples(self) -> np.ndarray:
        """A loaded sound's samples, as int16."""
        return np.asarray(self.pixels).view(np.int16).reshape(-1)


def count_frames(inputs: Iterable[VisualInput]) -> int:
    """Return the number of frames in these inputs."""
    return sum(visual.plan.num_frames for visual in inputs)
