"""The settings under `video`: the run's, and a source's own."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from vidllm.config.fields import BelowOne, MayChange, PositiveFloat, PositiveInt, Section
from vidllm.types import Overrides

DEFAULT_FPS = 1
DEFAULT_MAX_FRAMES = 32
MOST_FPS = 1000
MOST_FRAMES = 100_000


TimesFrom = Literal["video", "clip"]


class AugmentConfig(Section):
    """Random changes to each training video, drawn anew in every step."""

    crop: Annotated[PositiveFloat, Field(le=1)] = 1
    """The least share of the picture's area that a random crop keeps."""
    flip: bool = False
    """Mirror half of the videos."""
    colour: BelowOne = 0
    """By up to this share, brightness, contrast and saturation each go up or down. Hues stay."""
    time: bool = False
    """Take all frames earlier or later, by up to half of their spacing."""

    @model_validator(mode="before")
    @classmethod
    def _from_nothing(cls, value: Any) -> Any:
        return {} if value is None or value is False else value

    @property
    def changes(self) -> set[str]:
        """The keys that are turned on."""
        return set(self.model_dump(exclude_defaults=True))


class SamplingConfig(Section):
    """The video settings that a trained model keeps for inference."""

    fps: PositiveFloat | None = DEFAULT_FPS
    """Frames taken per second of video. A pretrained model has its own default."""
    max_frames: PositiveInt | None = DEFAULT_MAX_FRAMES
    """Most frames taken from one video. A pretrained model has its own default."""
    num_frames: PositiveInt | None = None
    """Take this many frames from every video, however long. It replaces `fps` and `max_frames`."""
    max_tokens: PositiveInt | None = None
    """Most visual tokens for one video. Qwen models lower its resolution, and the others take fewer frames."""
    timestamps: bool = False
    """Write each frame's or clip's time into the prompt."""
    times_from: TimesFrom = "video"
    """For a record with a `start`: whether the times in the prompt count from the video's start or from the clip's."""
    sound: bool | None = None
    """Give the model each video's sound too. Default: true for a model that hears."""

    def over(self, inherited: "SamplingConfig") -> Self:
        """Return these settings, with those of a trained model where they are not set."""
        unset = SamplingConfig.model_fields.keys() - self.model_fields_set
        if self.model_fields_set & {"fps", "max_frames"}:
            unset.discard("num_frames")
        return self.model_copy(update={key: getattr(inherited, key) for key in unset})

    def kept(self) -> "SamplingConfig":
        """Return the settings that a trained model keeps."""
        return SamplingConfig(**self.model_dump(include=set(SamplingConfig.model_fields)))

    def with_own_defaults(self) -> Self:
        """Return the settings with None for an unset `fps` or `max_frames`, which a pretrained model then decides."""
        return self.model_copy(update=dict.fromkeys({"fps", "max_frames"} - self.model_fields_set))


class VideoConfig(SamplingConfig):
    """How frames are sampled, decoded and encoded."""

    augment: AugmentConfig = AugmentConfig()
    """Random changes to the training videos. Evaluation has none."""
    chunk_frames: MayChange[PositiveInt] = 32
    """Frames per call of the tower. In a frozen tower of Qwen's, a pair of frames counts as one.
    If this is not set, a trained tower takes fewer where the GPU's memory is short.
    A frozen one for frames of any size takes twice as many where it is ample."""
    connector_frames: MayChange[PositiveInt] = 128
    """Frames per call of the connector. A micro-batch that needs several calls recomputes them in backward."""
    decoder: MayChange[Literal["pyav", "nvdec", "decord"]] = "pyav"
    """`nvdec` decodes on the GPU where it can. `decord` gives the frames of an existing LLaVA pipeline."""
    timeout: MayChange[PositiveFloat] = 120
    """Seconds that one video may take to decode before its sample is dropped."""


class SourceVideoConfig(Section):
    """Settings that replace those of the run's `video`. What is not set stays as in the run."""

    fps: Annotated[PositiveFloat, Field(le=MOST_FPS)] | None = None
    """Frames taken per second of video."""
    max_frames: Annotated[PositiveInt, Field(le=MOST_FRAMES)] | None = None
    """Most frames taken from one video."""
    num_frames: Annotated[PositiveInt, Field(le=MOST_FRAMES)] | None = None
    """Take this many frames from every video. A source's `fps` or `max_frames` turns the run's `num_frames` off."""
    max_tokens: PositiveInt | None = None
    """Most visual tokens for one video."""
    timestamps: bool | None = None
    """Write each frame's or clip's time into the prompt."""
    times_from: TimesFrom | None = None
    """Whether a clip's times count from the `video`'s start or from the `clip`'s."""
    sound: bool | None = None
    """Give the model each video's sound too."""

    @property
    def overrides(self) -> Overrides:
        """The settings that are given."""
        return tuple(self.model_dump(include=set(SourceVideoConfig.model_fields), exclude_none=True).items())

    def under(self, record: "SourceVideoConfig") -> "SourceVideoConfig":
        """Return these settings with a record's own in their place."""
        replaced = {"num_frames": None} if record.fps or record.max_frames else {}
        return self.model_copy(update=replaced | dict(record.overrides))


class AugmentedSourceVideoConfig(SourceVideoConfig):
    """Settings that replace those of the run's `video` for one source. What is not set stays as in the run."""

    augment: AugmentConfig | None = None
    """In place of all of `video.augment`; `false` for none."""
