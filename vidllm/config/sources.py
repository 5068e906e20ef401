"""The settings of one source of data, in `data.train` or `data.eval`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from vidllm.config.fields import FieldNames, PositiveFloat, Section
from vidllm.config.video import AugmentedSourceVideoConfig


class FieldsConfig(Section):
    """Which field of a record holds what. `a.b` is a field inside another, and `a.0` the first entry of a list."""

    video: str | None = None
    """The video's path, or a list of them. The suffix may be left out."""
    image: str | None = None
    """The image's path, or a list of them."""
    audio: str | None = None
    """The sound file's path, or a list of them."""
    conversation: str | None = None
    """A list of turns, or of question and answer pairs."""
    question: str | None = None
    """The question."""
    options: FieldNames = []
    """The options of a multiple-choice question: one field with a list, or one field for each."""
    answer: str | None = None
    """The answer or caption. After a conversation that ends with a question, it becomes the last turn."""
    chosen: str | None = None
    """The preferred answer of a pair, or its whole conversation."""
    rejected: str | None = None
    """The rejected answer of a pair, or its whole conversation."""
    rejected_video: str | None = None
    """The video of the rejected answer, if that has another."""
    rejected_image: str | None = None
    """The image of the rejected answer, if that has another."""
    rejected_audio: str | None = None
    """The sound file of the rejected answer, if that has another."""
    system: str | None = None
    """The system prompt."""
    start: str | None = None
    """Where the clip starts, in seconds."""
    end: str | None = None
    """Where the clip ends, in seconds."""
    frame_rate: str | None = None
    """Frames per second of the record's folder or list of frames."""
    fps: str | None = None
    """How many frames a second to take from the record's video, in place of `video.fps`."""
    num_frames: str | None = None
    """How many frames to take from the record's video, in place of `video.num_frames`."""
    id: str | None = None
    """What reports call the sample."""
    turn_weight: str | None = None
    """The field of a turn that is 0 or false where its answer is not to be trained on."""


class TemplatesConfig(Section):
    """Jinja templates over a record's fields, for what no single field holds."""

    prompt: str | None = None
    """The user's turn. With `fields.options`, `{{ options }}` is the options with their letters, one to a line."""
    answer: str | None = None
    """The answer. With `fields.options`, `{{ letter }}` is the right option's letter."""
    video: str | None = None
    """The video's path."""
    image: str | None = None
    """The image's path."""
    audio: str | None = None
    """The sound file's path."""
    start: str | None = None
    """Where the clip starts, in seconds."""
    end: str | None = None
    """Where the clip ends, in seconds."""


class JoinConfig(Section):
    """A second file, whose fields are added to the records that they match."""

    path: str
    """A JSON, JSON Lines, CSV or Parquet file."""
    by: str
    """The field that has the same value in both files."""
    records: str | None = None
    """In a JSON object, the key that holds the list of records."""
    into: str | None = None
    """For a JSON object that maps each value of `by` to one value: the name of the field that gets it."""


class SourceConfig(Section):
    """One source of samples, and how its records are read."""

    path: str
    """A JSON, JSON Lines, Parquet, CSV or mixture YAML file; tar shards; or a folder for each class."""
    format: str | None = None
    """The name of a record reader from a plug-in, which then reads the files. Default: the suffix decides."""
    media_root: str | None = None
    """The folder that media paths start from. Default: the annotation file's folder."""
    name: str | None = None
    """What evaluation results call this source. Default: the file's name, with folders if another has it too."""
    weight: PositiveFloat = 1
    """How often each of its samples comes in an epoch. A fraction is drawn again in each."""
    balance: bool = False
    """Draw each of its classes equally often. An epoch keeps its length."""
    sampling_strategy: Annotated[str, Field(pattern=r"^(all|(first|end|random):\d+%?)$")] = "all"
    """Use part of it: `first:N`, `end:N` or `random:N`, where N is a count or a percentage."""
    question: str | None = None
    """The question for all records that have none, such as those of a `video,label` table or of class folders."""
    instruction: str | None = None
    """A line to add after each record's last question, such as how to write the answer."""
    caption_prompt: str | None = None
    """The question for records that have only a caption. Default: "Describe the video." or "Describe the image."."""
    frame_rate: PositiveFloat | None = None
    """Frames per second of its folders and lists of frames. Without it each frame is taken, and none has a time."""
    video: AugmentedSourceVideoConfig = AugmentedSourceVideoConfig()
    """Its own frames, times or augmentation, in place of the run's."""
    fields: FieldsConfig = FieldsConfig()
    """Which field holds what, where the names are not the usual ones."""
    templates: TemplatesConfig = TemplatesConfig()
    """How to write the prompt, the answer or a path from several fields."""
    answer_is: Literal["letter", "text", "index_from_0", "index_from_1"] | None = None
    """How the answer names an option: `letter`, `text`, `index_from_0` or `index_from_1`. Default: letter or text."""
    ignore: FieldNames = []
    """Fields to leave unread, without a warning."""
    exclude: dict[str, Any] = {}
    """Leave out the records in which a field has this value, or one of these, as in `{split: [val, test]}`."""
    for_each: FieldNames = []
    """A field with a list, each entry of which makes a sample; or several lists of one length."""
    records: str | None = None
    """In a JSON object, the key that holds the list of records."""
    join: JoinConfig | None = None
    """A second file with more fields of the same records."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in ("video", "image", "audio", "start", "end"):
            if getattr(self.fields, key) and getattr(self.templates, key):
                raise ValueError(f"has both fields.{key} and templates.{key}. Remove one")
        if self.fields.conversation and (self.fields.question or self.templates.prompt):
            raise ValueError("has fields.conversation, and also a question or a prompt of its own. Remove one")
        if self.fields.answer and self.fields.chosen:
            raise ValueError("has both fields.answer and fields.chosen. Remove one")
        if self.answer_is and not self.fields.options:
            raise ValueError("has answer_is, but no fields.options for the answer to choose from")
        return self
