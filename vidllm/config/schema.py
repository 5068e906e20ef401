"""Every setting of a run. The reference page in the manual is generated from these classes."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


NonNegativeInt = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)]
PositiveInt = Annotated[int, BeforeValidator(_not_a_flag), Field(gt=0)]
NonNegativeFloat = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0, allow_inf_nan=False)]
PositiveFloat = Annotated[float, BeforeValidator(_not_a_flag), Field(gt=0, allow_inf_nan=False)]
BelowOne = Annotated[NonNegativeFloat, Field(lt=1)]
LocalPath = Annotated[
    Path,
    BeforeValidator(lambda value: str(value) if type(value) is int else value),  # A folder may be named by a date.
    AfterValidator(lambda path: path.expanduser().absolute()),
]
FieldNames = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Offload = Literal["none", "cpu", "nvme"]
Precision = Literal["bf16", "fp16", "fp32"]

T = TypeVar("T")
MAY_CHANGE = "may change on resume"
MayChange = Annotated[T, MAY_CHANGE]
"""Marks a setting that leaves the losses alone. Resuming refuses a change of any setting that has no mark."""
COMPARED_BY_EFFECT = "compared by effect on resume"
ByEffect = Annotated[T, COMPARED_BY_EFFECT]
"""Marks a setting whose value may change on resume if its effect does not: the same files, or the same schedule."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class MlpConfig(Section):
    """Two linear layers over pooled patches, as in LLaVA-OneVision."""

    type: Literal["mlp"] = "mlp"
    stride: PositiveInt = 2
    """Each side of the patch grid shrinks by this factor. Only 2 exports to stock LlavaOnevision."""


class PerceiverConfig(Section):
    """A fixed number of tokens for each clip of a few frames, as in Apollo."""

    type: Literal["perceiver"] = "perceiver"
    tokens: PositiveInt = 32
    """Tokens per clip."""
    clip_frames: PositiveInt = 4
    """Frames per clip, taken at `video.fps`."""
    layers: PositiveInt = 2
    """Cross-attention blocks."""
    heads: PositiveInt = 8
    """Attention heads, each 64 wide."""


class LlamaVidConfig(Section):
    """A question-guided context token and pooled content tokens for each frame, as in LLaMA-VID."""

    type: Literal["llama_vid"] = "llama_vid"
    bert: ByEffect[str] = "google-bert/bert-base-uncased"
    """A BERT for the Q-Former's text layers, or an InstructBLIP model for all of it. Hub id or folder."""
    queries: PositiveInt = 32
    """Learned queries. An InstructBLIP model brings its own number."""
    grid: PositiveInt = 1
    """Content tokens are a `grid` x `grid` average of the patches."""
    freeze_qformer: bool = False
    """Train only the projections around the Q-Former."""


ConnectorConfig = Annotated[MlpConfig | PerceiverConfig | LlamaVidConfig, Field(discriminator="type")]


class LoraConfig(Section):
    rank: PositiveInt = 16
    """Rank of each adapter."""
    alpha: PositiveFloat = 32
    """Adapters are scaled by `alpha / rank`."""
    dropout: BelowOne = 0
    """Dropout on the adapters' input."""
    targets: Annotated[list[str], Field(min_length=1)] | None = None
    """Names of the linear layers to adapt, such as `[q_proj, v_proj]`. Default: all in the decoder layers."""


_OWN_TEMPLATE_ARGUMENTS = {
    *("messages", "conversation", "chat_template", "add_generation_prompt", "continue_final_message", "tokenize"),
    *("padding", "truncation", "max_length", "return_dict", "return_tensors", "return_assistant_tokens_mask"),
}


class ModelConfig(Section):
    llm: ByEffect[str | None] = None
    """A causal language model with a chat template. Hub id or folder."""
    tower: ByEffect[str | None] = None
    """A CLIP, SigLIP or DINOv2 model (hub id or folder), or `open_clip:<name>`."""
    tower_layer: Annotated[int, BeforeValidator(_not_a_flag)] = -2
    """Index into the tower's hidden states. Later layers are not run."""
    connector: ConnectorConfig = MlpConfig()
    """One of the connectors below, chosen by `type`."""
    lora: LoraConfig | None = None
    """Train low-rank adapters in place of the LLM's weights, at the rate `train.lr.llm`."""
    llm_config: dict[str, Any] = {}
    """Overrides for the LLM's config, such as `rope_scaling`. Exported with the model."""
    chat_template: ByEffect[LocalPath | None] = None
    """A Jinja file to use in place of the LLM's own template."""
    chat_template_kwargs: dict[str, Any] = {}
    """Arguments for the chat template, such as `{enable_thinking: true}`. Exported with the model."""
    init_from: ByEffect[str | None] = None
    """A run, checkpoint, export or LlavaOnevision model to take weights from. Makes the keys above optional."""

    @model_validator(mode="after")
    def _usable_template_arguments(self) -> Self:
        for name in self.chat_template_kwargs:
            if name in _OWN_TEMPLATE_ARGUMENTS or not name.isidentifier():
                raise ValueError(f"has {name} in chat_template_kwargs, which is no argument that you can set")
        return self

    @model_validator(mode="before")
    @classmethod
    def _mlp_by_default(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(data.get("connector"), dict):
            return data | {"connector": {"type": "mlp"} | data["connector"]}
        return data


class SamplingConfig(Section):
    """The video settings that a trained model keeps for inference."""

    fps: PositiveFloat = 1
    """Frames taken per second of video."""
    max_frames: PositiveInt = 32
    """Most frames taken from one video."""
    timestamps: bool = False
    """Write each frame's or clip's time into the prompt."""


class VideoConfig(SamplingConfig):
    chunk_frames: MayChange[PositiveInt] = 32
    """Frames per call of the tower."""
    connector_frames: MayChange[PositiveInt] = 128
    """Frames per call of the connector. A row that needs several calls recomputes them in backward."""
    decoder: MayChange[Literal["pyav", "decord"]] = "pyav"
    """`decord` gives the frames of an existing LLaVA pipeline, and refuses files that it would misread."""
    timeout: MayChange[PositiveFloat] = 120
    """Seconds that one video may take to decode before its sample is dropped."""


class FieldsConfig(Section):
    """Which field of a record holds what. `a.b` is a field inside another, and `a.0` the first entry of a list."""

    video: str | None = None
    """The video's path, or a list of them. The suffix may be left out."""
    image: str | None = None
    """The image's path, or a list of them."""
    conversation: str | None = None
    """A list of turns, or of question and answer pairs."""
    question: str | None = None
    """The question."""
    options: FieldNames = []
    """The options of a multiple-choice question: one field with a list, or one field for each."""
    answer: str | None = None
    """The answer or caption. After a conversation that ends with a question, it becomes the last turn."""
    system: str | None = None
    """The system prompt."""
    start: str | None = None
    """Where the clip starts, in seconds."""
    end: str | None = None
    """Where the clip ends, in seconds."""
    id: str | None = None
    """What reports call the sample."""
    turn_weight: str | None = None
    """The field of a turn that is 0 or false where its answer is not to be learnt."""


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
    path: str
    """A JSON, JSON Lines, Parquet, CSV or mixture YAML file; or tar shards, by folder, URL or brace pattern."""
    media_root: str | None = None
    """The folder that media paths start from. Default: the annotation file's folder."""
    name: str | None = None
    """What evaluation results call this source. Default: the file's name."""
    weight: PositiveFloat = 1
    """How often each of its samples comes in an epoch. A fraction is drawn anew in each."""
    sampling_strategy: Annotated[str, Field(pattern=r"^(all|(first|end|random):\d+%?)$")] = "all"
    """Use part of it: `first:N`, `end:N` or `random:N`, where N is a count or a percentage."""
    caption_prompt: str | None = None
    """The question for rows that have only a caption. Default: "Describe the video." or "Describe the image."."""
    frame_rate: PositiveFloat | None = None
    """Frames per second of its folders and lists of frames. Default: `video.fps`, so that each frame is taken."""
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
        for key in ("video", "image", "start", "end"):
            if getattr(self.fields, key) and getattr(self.templates, key):
                raise ValueError(f"has both fields.{key} and templates.{key}. Remove one")
        if self.fields.conversation and (self.fields.question or self.templates.prompt):
            raise ValueError("has fields.conversation, and also a question or a prompt of its own. Remove one")
        if self.answer_is and not self.fields.options:
            raise ValueError("has answer_is, but no fields.options for the answer to choose from")
        return self


class DataConfig(Section):
    train: ByEffect[list[SourceConfig]] = []
    """Sources to train on."""
    eval: MayChange[list[SourceConfig]] = []
    """Sources to evaluate on, with the same keys."""
    shuffle: bool = True
    """Shuffle each epoch, by `seed`."""
    workers: MayChange[NonNegativeInt] = 4
    """Decoder processes per rank. With 0, one decodes on demand and nothing is read ahead."""
    max_sample_tokens: PositiveInt = 32768
    """A longer sample loses frames, evenly, and then the end of its text."""
    max_skipped: MayChange[Annotated[NonNegativeFloat, Field(le=1)]] = 0.01
    """Share of samples that may be dropped before the run stops."""


class RatesConfig(Section):
    connector: NonNegativeFloat | None = None
    """Peak learning rate of the connector. A part with no rate is frozen."""
    llm: NonNegativeFloat | None = None
    """Peak learning rate of the LLM, or of its adapters."""
    tower: NonNegativeFloat | None = None
    """Peak learning rate of the tower. It stays whole on every rank, with its optimizer state on the GPU."""


class TrainConfig(Section):
    steps: ByEffect[PositiveInt | None] = None
    """Updates to make. Give this or `epochs`."""
    epochs: ByEffect[PositiveFloat | None] = None
    """Passes over the data. Default: 1."""
    batch_size: PositiveInt = 128
    """Samples per update, over all ranks."""
    max_tokens: MayChange[PositiveInt | None] = None
    """Tokens per packed row; a longer sample gets its own. Default: 16384, or 32768 for an LLM up to 2048 wide."""
    lr: RatesConfig = RatesConfig(connector=1e-3, llm=1e-5)
    """Which parts train, and how fast. Default: `{connector: 1e-3, llm: 1e-5}`; giving any rate drops both."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """What the rates do after warm-up."""
    warmup: ByEffect[NonNegativeFloat] = 0.03
    """Warm-up from zero: a share of the run if below 1, otherwise a number of updates."""
    weight_decay: NonNegativeFloat = 0
    """AdamW's decay. Norms and biases never decay."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    """AdamW's betas."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    clip: NonNegativeFloat = 1.0
    """Largest gradient norm; 0 turns clipping off."""
    router_aux_loss: PositiveFloat | None = None
    """Add a mixture of experts' load-balancing loss, times this coefficient. Default: it is not added."""
    precision: Precision = "bf16"
    """Type of weights and activations. The optimizer keeps fp32 copies. `fp16` needs a GPU."""
    recompute: MayChange[bool | Literal["auto"]] = "auto"
    """Recompute decoder layers in backward. `auto` does so for as many as each row needs to fit on the GPU."""
    offload_activations: MayChange[bool | Literal["auto"]] = "auto"
    """Keep the inputs of recomputed layers in host memory. `auto` does so for as many as each row needs."""
    tile_tokens: MayChange[PositiveInt | None] = None
    """Run each MLP and the loss on this many tokens at a time. Default: tiles of half a GiB, where they are needed."""
    gpu_memory: MayChange[PositiveFloat | None] = None
    """GiB that tensors may take on each GPU. It is enforced, and the `auto` settings plan for it. Default: all."""
    kernels: MayChange[Literal["fast", "plain"]] = "fast"
    """`plain` turns off packing, our attention, tiles, fused kernels and compilation, to check them against."""
    timeout: MayChange[PositiveFloat] = 1800
    """Seconds without progress after which the run ends with a report."""
    time_limit: MayChange[PositiveFloat | None] = None
    """Seconds after its start at which a job finishes its update, saves and ends. Leave room for both."""
    max_nonfinite: MayChange[PositiveInt] = 20
    """Updates in a row that may be skipped for non-finite gradients before the run stops."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("has both steps and epochs. Remove one, or set it to null")
        if not self.lr.model_dump(exclude_none=True):
            raise ValueError("has nothing to train. Give train.lr.connector or train.lr.llm a rate")
        if self.offload_activations is True and self.recompute is False:
            raise ValueError("has offload_activations without recompute, but only recomputed layers can be offloaded")
        return self


class ZeroConfig(Section):
    stage: Annotated[NonNegativeInt, Field(le=3)] = 3
    """ZeRO stage: 1 shards optimizer state, 2 also gradients, 3 also parameters."""
    offload_optimizer: Offload = "none"
    """Where optimizer state lives. `cpu` needs stage 1 or more, `nvme` stage 3."""
    offload_params: Offload = "none"
    """Where parameters live between uses. Needs stage 3."""
    overlap_optimizer: bool = True
    """Run the CPU optimizer during backward, where DeepSpeed can: a whole LLM on a GPU, at stage 3 and in bf16."""
    nvme_path: LocalPath | None = None
    """A folder on a fast local disk, for `nvme`. Default: `swap` in `output_dir`."""
    config: LocalPath | None = None
    """A DeepSpeed JSON file with further settings."""


class CheckpointConfig(Section):
    every: PositiveInt = 500
    """Updates between checkpoints. The last update always gets one."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints stay."""


class EvalConfig(Section):
    every: PositiveInt = 500
    """Updates between evaluations. The last update always gets one."""
    max_new_tokens: NonNegativeInt = 64
    """Longest generated answer; 0 computes the loss alone."""
    batch_size: PositiveInt = 8
    """Most samples that a rank generates for at once."""


class LogConfig(Section):
    tensorboard: bool = True
    """Write TensorBoard events to `tensorboard` in `output_dir`."""
    wandb: str | None = None
    """A Weights & Biases project to log to. Needs the `wandb` extra."""

    @model_validator(mode="after")
    def _names_a_project(self) -> Self:
        if str(self.wandb).lower() in ("true", "false", "yes", "no", "on", "off"):
            raise ValueError(f"has wandb: {self.wandb}. Give it a project's name, or null to turn it off")
        return self


class Config(Section):
    output_dir: MayChange[LocalPath] = Field(default=Path("runs/default"), validate_default=True)
    """The run's folder. Running again with the same one continues the run."""
    seed: Annotated[NonNegativeInt, Field(lt=2**32)] = 0
    """Decides new weights, data order and dropout."""
    model: ModelConfig = ModelConfig()
    video: VideoConfig = VideoConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    zero: MayChange[ZeroConfig] = ZeroConfig()
    checkpoint: MayChange[CheckpointConfig] = CheckpointConfig()
    eval: MayChange[EvalConfig] = EvalConfig()
    log: MayChange[LogConfig] = LogConfig()
