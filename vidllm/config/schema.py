"""Every setting of a run. The reference page in the manual is generated from these classes."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from vidllm.config.connectors import AnyConnectorConfig, MlpConfig
from vidllm.config.fields import (
    BelowOne,
    ByEffect,
    FieldNames,
    LocalPath,
    MayChange,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Section,
    _not_a_flag,
)
from vidllm.config.objectives import ObjectiveConfig, RolloutSettings, SftConfig
from vidllm.config.sources import SourceConfig
from vidllm.config.video import VideoConfig

Offload = Literal["none", "cpu", "nvme"]
Precision = Literal["bf16", "fp16", "fp32"]
MOST_QUESTIONS = 1024
_OWN_TEMPLATE_ARGUMENTS = {
    *("messages", "conversation", "chat_template", "add_generation_prompt", "continue_final_message", "tokenize"),
    *("padding", "truncation", "max_length", "return_dict", "return_tensors", "return_assistant_tokens_mask"),
}


class LoraConfig(Section):
    """Low-rank adapters on the LLM, and optionally on the tower."""

    rank: PositiveInt = 16
    """Rank of each adapter."""
    alpha: PositiveFloat = 32
    """Adapters are scaled by `alpha / rank`."""
    dropout: BelowOne = 0
    """Dropout on the adapters' input."""
    targets: Annotated[list[str], Field(min_length=1)] | None = None
    """Names of the linear layers to adapt, such as `[q_proj, v_proj]`, and `experts` for a mixture's experts.
    Default: all in the decoder layers."""
    tower: bool = False
    """Also adapt every linear layer of the tower's blocks, at the rate `train.lr.tower`."""


class ModelConfig(Section):
    """What the model is made of."""

    llm: ByEffect[str | None] = None
    """A causal language model with a chat template. Hub id or folder."""
    tower: ByEffect[str | Annotated[list[str], Field(min_length=1, max_length=8)] | None] = None
    """The vision encoder, as a hub id, a folder or `open_clip:<name>`. A list's features are joined."""
    tower_layer: Annotated[int, BeforeValidator(_not_a_flag)] = -2
    """Index into the tower's hidden states. Later layers are not run."""
    audio_tower: ByEffect[str | None] = None
    """A Whisper model, whose encoder lets the model hear. It is frozen, and its connector has `train.lr.connector`."""
    connector: AnyConnectorConfig = MlpConfig()
    """One of the connectors below, chosen by `type`."""
    lora: LoraConfig | None = None
    """Train low-rank adapters in place of the LLM's weights, at the rate `train.lr.llm`."""
    quantize: Literal["nf4"] | None = None
    """`nf4` holds the LLM's frozen linear layers in 4 bits, as in QLoRA. Needs the `qlora` extra."""
    llm_config: dict[str, Any] = {}
    """Overrides for the LLM's config, such as `rope_scaling`. Exported with the model."""
    chat_template: ByEffect[LocalPath | None] = None
    """A Jinja file to use in place of the LLM's own template."""
    chat_template_kwargs: dict[str, Any] = {}
    """Arguments for the chat template, such as `{enable_thinking: true}`. Exported with the model."""
    init_from: ByEffect[str | None] = None
    """A pretrained model, run, checkpoint, export or peft adapter to start from. Makes the keys above optional."""
    add_tokens: Annotated[list[Annotated[str, Field(pattern=r"\S")]], Field(max_length=100_000)] = []
    """New tokens, such as `["<t0>", "<t1>"]`. Their embeddings train with the LLM or with its adapters."""
    anyres: bool = False
    """Cut images into tiles, as LLaVA-OneVision does. Needs the `mlp` connector."""

    @model_validator(mode="after")
    def _usable_template_arguments(self) -> Self:
        for name in self.chat_template_kwargs:
            if name in _OWN_TEMPLATE_ARGUMENTS or not name.isidentifier():
                raise ValueError(f"has {name} in chat_template_kwargs, which is not an argument that you can set")
        return self

    @property
    def towers(self) -> list[str]:
        """The names in `tower`."""
        return [self.tower] if isinstance(self.tower, str) else self.tower or []


class HoldoutConfig(Section):
    """The part of `data.train` that is evaluated on, and not trained on."""

    fraction: Annotated[PositiveFloat, Field(lt=1)] = 0.2
    """About this share of the records. `holdout: 0.2` is short for it."""
    by: str | None = None
    """A field, such as `subject`, whose equal values stay on one side. Records with the same file always do."""
    seed: Annotated[NonNegativeInt, Field(lt=2**32)] = 0
    """Decides the split. It is apart from the run's seed, so that runs can be compared on the same records."""
    stretch: PositiveFloat | None = None
    """Split recordings too, into stretches of so many seconds. Data that is all one recording is split in any case."""
    folds: Annotated[PositiveInt, Field(ge=2, le=100)] | None = None
    """Cross-validate, in place of `fraction`: train so many runs, which each hold another part out."""
    fold: PositiveInt | None = None
    """Run only this one of the folds, counted from 1, and in `output_dir` itself."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.folds and self.fraction not in (HoldoutConfig.model_fields["fraction"].default, 1 / self.folds):
            raise ValueError("has both folds and a fraction. Remove one")
        if self.fold and self.fold > (self.folds or 0):
            raise ValueError(f"has fold {self.fold}, but not so many folds")
        return self

    @model_validator(mode="before")
    @classmethod
    def _from_fraction(cls, value: Any) -> Any:
        return {"fraction": value} if isinstance(value, int | float) else value


class DataConfig(Section):
    """What to train and evaluate on."""

    train: ByEffect[list[SourceConfig]] = []
    """Sources to train on."""
    eval: MayChange[list[SourceConfig]] = []
    """Sources to evaluate on, with the same keys."""
    holdout: HoldoutConfig | None = None
    """Split an evaluation set off `train`, so that no video is on both sides."""
    questions_per_video: Annotated[PositiveInt, Field(le=MOST_QUESTIONS)] = 1
    """Up to this many records with the same media are one sample, and share the work on those media. At most 1024."""
    shuffle: bool = True
    """Shuffle each epoch, by `seed`."""
    workers: MayChange[NonNegativeInt | None] = None
    """Videos that a rank decodes at once. Default: its cores less one, up to 16; 8 on NVDEC. 0: no read-ahead."""
    cache: MayChange[LocalPath | None] = None
    """A folder that keeps frames or features once they are made. Ranks and runs can share it."""
    cache_gib: MayChange[PositiveFloat] = 200
    """The size at which the cache stops growing."""
    cache_features: MayChange[bool] = True
    """Cache a frozen tower's features. Otherwise, and for a tower that trains, the cache keeps frames."""
    max_sample_tokens: PositiveInt = 32768
    """A longer sample loses resolution or frames, or is dropped. If unset, it is at most the LLM's context."""
    max_skipped: MayChange[Annotated[NonNegativeFloat, Field(le=1)]] = 0.01
    """Fraction of samples that may be dropped before the run stops."""

    @property
    def has_eval(self) -> bool:
        """Whether there is anything to evaluate on."""
        return bool(self.eval or self.holdout)


class RatesConfig(Section):
    """The peak learning rate of each part."""

    connector: NonNegativeFloat | None = None
    """Peak learning rate of the connector. A part with no rate is frozen."""
    llm: NonNegativeFloat | None = None
    """Peak learning rate of the LLM, or of its adapters."""
    tower: NonNegativeFloat | None = None
    """Peak learning rate of the tower, or of its adapters. Its optimizer state is on every GPU."""


class TrainConfig(Section):
    """How to optimise, and how to use the GPU's memory."""

    steps: ByEffect[PositiveInt | None] = None
    """Optimizer steps to take. Give this or `epochs`."""
    epochs: ByEffect[PositiveFloat | None] = None
    """Passes over the data. Default: 1."""
    batch_size: PositiveInt = 128
    """The global batch size: samples per optimizer step, over all ranks."""
    max_tokens: MayChange[PositiveInt | None] = None
    """A rank's tokens per micro-batch, if samples fit. Default: 16384, or up to 32768 for a narrow LLM."""
    sequence_parallel: MayChange[PositiveInt] = 1
    """How many ranks split each sample among them. It must divide the number of ranks."""
    objective: ObjectiveConfig = SftConfig()
    """What is minimised, chosen by `type`."""
    lr: RatesConfig = RatesConfig(connector=1e-3, llm=1e-5)
    """Parts without a rate are frozen. With no rate at all, a composed model has `{connector: 1e-3, llm: 1e-5}`."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """What the rates do after warm-up."""
    warmup: ByEffect[NonNegativeFloat] = 0.03
    """Warm-up from zero: a fraction of the run if below 1, otherwise a number of steps."""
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
    fp8: MayChange[bool] = False
    """Run the LLM's large products in FP8, which pays on wide LLMs. Needs the `fp8` extra, and an Ada GPU or later."""
    recompute: MayChange[bool | Literal["auto"]] = "auto"
    """Activation (gradient) checkpointing. `auto` uses it on as many layers as each micro-batch needs to fit."""
    offload_activations: MayChange[bool | Literal["auto"]] = "auto"
    """Offload the inputs of checkpointed layers to the CPU. `auto` does so for as many as each micro-batch needs."""
    tile_tokens: MayChange[PositiveInt | None] = None
    """Run each MLP and the loss on at most this many tokens at a time. Default: tiles of half a GiB, where needed."""
    gpu_memory: MayChange[PositiveFloat | None] = None
    """GiB that tensors may take on each GPU. It is enforced, and the `auto` settings plan for it. Default: all."""
    kernels: MayChange[Literal["fast", "plain"]] = "fast"
    """`plain` turns off sequence packing, tiling, fused kernels and compilation, to check them against."""
    timeout: MayChange[PositiveFloat] = 1800
    """Seconds without progress after which the run ends with a report."""
    time_limit: MayChange[PositiveFloat | None] = None
    """Seconds after its start at which a job finishes its step, saves and ends. Leave room for both."""
    max_nonfinite: MayChange[PositiveInt] = 20
    """Consecutive steps that may be skipped for non-finite gradients before the run stops."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("has both steps and epochs. Remove one, or set it to null")
        if not self.lr.model_dump(exclude_none=True):
            raise ValueError("has nothing to train. Give train.lr.connector or train.lr.llm a rate")
        if self.offload_activations is True and self.recompute is False:
            raise ValueError("has offload_activations without recompute, but only recomputed layers can be offloaded")
        if self.fp8 and (self.precision, self.kernels) != ("bf16", "fast"):
            raise ValueError("has fp8, which needs precision bf16 and kernels fast")
        return self


class ZeroConfig(Section):
    """What DeepSpeed shards and offloads."""

    stage: Annotated[NonNegativeInt, Field(le=3)] | Literal["auto"] = "auto"
    """ZeRO stage: 1 shards optimizer state, 2 also gradients, 3 also parameters. `auto` is 3, but keeps an LLM that is
    frozen or has LoRA whole on every rank, if it fits and there is no offload and no DeepSpeed file."""
    offload_optimizer: Offload = "none"
    """Where optimizer state lives. `cpu` needs stage 1 or more, `nvme` stage 3."""
    offload_params: Offload = "none"
    """Where parameters live between uses. Needs stage 3."""
    overlap_optimizer: bool = True
    """Run the CPU optimizer during backward, where DeepSpeed can: full training on a GPU, at stage 3 and in bf16."""
    nvme_path: LocalPath | None = None
    """A folder on a fast local disk, for `nvme`. Default: `swap` in `output_dir`."""
    config: LocalPath | None = None
    """A DeepSpeed JSON file with further settings."""

    @property
    def allows_replication(self) -> bool:
        """Whether nothing here asks for DeepSpeed's engine."""
        return self.stage == "auto" and self.offload_optimizer == self.offload_params == "none" and not self.config

    @property
    def sharded_stage(self) -> int:
        """The stage of a run that DeepSpeed shards."""
        return 3 if self.stage == "auto" else self.stage


class CheckpointConfig(Section):
    """When to save checkpoints."""

    every: PositiveInt = 500
    """Steps between checkpoints. The last step always gets one."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints stay."""


class EvalConfig(Section):
    """When and how to evaluate."""

    every: PositiveInt = 500
    """Steps between evaluations. The last step always gets one, and so does a planned stop."""
    before_training: bool = True
    """Evaluate the model before the first step too, to compare with."""
    max_new_tokens: NonNegativeInt | None = None
    """Longest generated answer; 0 computes the loss alone. Default: the objective's, or what the references need."""
    batch_size: PositiveInt | None = None
    """Most samples that a rank generates for at once. Default: 32 on a GPU, and 8 on a CPU."""
    scorers: FieldNames = []
    """Scorers from plug-ins. Each one's mean is reported as `eval_NAME`, beside the accuracy."""
    metrics: FieldNames = []
    """Metrics from plug-ins, each computed from all predictions at once, and reported as `eval_NAME`."""
    classes: Annotated[list[str], Field(max_length=1000)] | None = None
    """The possible answers, which each get a probability; `[]` for none. Default: a source's own, if up to 20."""
    report_by: FieldNames = []
    """Fields of the records, such as a question's type. The metrics are also given for each of their values."""
    best: str | None = None
    """A metric, such as `accuracy`, `f1` or `loss`. The checkpoint with its best value is kept as `best`."""
    best_is: Literal["lowest", "highest"] | None = None
    """Which value of that metric is best. Default: the lowest for a loss or an error, and otherwise the highest."""
    patience: PositiveInt | None = None
    """End the run after this many evaluations in a row without a better value of that metric."""

    @model_validator(mode="after")
    def _has_answers_to_score(self) -> Self:
        if self.scorers and self.max_new_tokens == 0:
            raise ValueError("has scorers, but with max_new_tokens 0 there are no answers to score")
        if self.patience and not self.best:
            raise ValueError("has patience, but no metric to wait for. Add one, such as `best: accuracy`")
        return self


class LogConfig(Section):
    """Where the metrics go, besides metrics.jsonl."""

    tensorboard: bool = True
    """Write TensorBoard events to `tensorboard` in `output_dir`."""
    wandb: str | None = None
    """A Weights & Biases project to log to. Needs the `wandb` extra."""
    rollouts_every: NonNegativeInt = 10
    """Steps between those whose sampled answers are written to `rollouts`; 0 writes none."""

    @model_validator(mode="after")
    def _names_a_project(self) -> Self:
        if str(self.wandb).lower() in ("true", "false", "yes", "no", "on", "off"):
            raise ValueError(f"has wandb: {self.wandb}. Give it a project's name, or null to turn it off")
        return self


class Config(Section):
    """Every setting of a run. `load_config` reads one from a YAML file."""

    output_dir: MayChange[LocalPath] = Field(default=Path("runs/default"), validate_default=True)
    """The run's folder. Running again with the same one continues the run."""
    seed: Annotated[NonNegativeInt, Field(lt=2**32)] = 0
    """Decides new weights, data order and dropout."""
    plugins: MayChange[FieldNames] = []
    """Your own Python modules, by name or by path, that register connectors, readers, scorers or metrics."""
    model: ModelConfig = ModelConfig()
    video: VideoConfig = VideoConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    zero: MayChange[ZeroConfig] = ZeroConfig()
    checkpoint: MayChange[CheckpointConfig] = CheckpointConfig()
    eval: MayChange[EvalConfig] = EvalConfig()
    log: MayChange[LogConfig] = LogConfig()

    @property
    def augments(self) -> bool:
        """Whether the run or a source asks for some augmentation."""
        own = (source.video.augment for source in self.data.train)
        return any(settings and settings.changes for settings in (self.video.augment, *own))

    def of_fold(self, fold: int, output_dir: Path) -> Self:
        """Return the config of one fold of this cross-validation."""
        own = self.model_copy(deep=True)
        assert own.data.holdout is not None
        own.data.holdout.fold = fold
        own.output_dir = output_dir
        return own

    @property
    def folds(self) -> int:
        """How many runs it stands for, if it is a whole cross-validation, and else 0."""
        holdout = self.data.holdout
        return holdout.folds if holdout and holdout.folds and not holdout.fold else 0

    @model_validator(mode="after")
    def _evaluates_whole_answers(self) -> Self:
        objective = self.train.objective
        if isinstance(objective, RolloutSettings) and self.eval.max_new_tokens is None:
            self.eval = self.eval.model_copy(update={"max_new_tokens": objective.max_new_tokens})
        return self
