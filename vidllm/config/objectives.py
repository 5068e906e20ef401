"""The settings under `train.objective`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from vidllm.config.fields import ByEffect, NonNegativeFloat, PositiveFloat, PositiveInt, Section
from vidllm.config.video import SourceVideoConfig

PAIRS_SETTING = "`train.objective: {type: dpo}`"
"""What messages advise to a user whose records have rejected answers."""
BUILT_IN_REWARDS = ("accuracy", "format", "iou", "number", "regression", "rouge_l", "length")
Share = Annotated[NonNegativeFloat, Field(le=1)]


def _both_sides(value: Any) -> Any:
    return (value, value) if isinstance(value, int | float) else value


class ObjectiveSettings(Section):
    """The base class of an objective's settings, with what must be known of it before a model is loaded."""

    reads_pairs: ClassVar[bool] = False
    """Whether its records are preference pairs."""
    rates: ClassVar[tuple[float, float] | None] = None
    """The default learning rate of weights and of adapters, if it is only for a model that is trained already."""
    metrics: ClassVar[dict[str, str]] = {}
    """The metrics that it adds. Those with a title are shares, which summaries and reports show."""
    has_rewards: ClassVar[bool] = False
    """Whether a record's answer is only a reference, which rewards read along with the record's other fields."""
    has_teacher: ClassVar[bool] = False
    """Whether a second model sees each sample, with frames of its own."""

    @property
    def answers_each(self) -> int:
        """How many answers to a record's prompt it trains on."""
        return 2 if self.reads_pairs else 1

    @property
    def scorers(self) -> list[str]:
        """The plug-ins' scorers that it needs."""
        return []


class SftConfig(ObjectiveSettings):
    """Supervised fine-tuning: the mean cross-entropy over all label tokens of a step."""

    type: Literal["sft"] = "sft"


class DpoConfig(ObjectiveSettings):
    """Direct preference optimisation: the mean loss over a step's pairs, against the model at step 0."""

    reads_pairs = True
    rates = (5e-7, 5e-6)
    metrics = dict.fromkeys(["dpo_loss", "sft_loss", "reward_chosen", "reward_rejected", "reward_margin"], "")
    metrics |= {"reward_accuracy": "preference accuracy"}

    type: Literal["dpo"] = "dpo"
    beta: PositiveFloat = 0.1
    """The factor from a change in log-probability to a reward. A higher one keeps the model nearer to its start."""
    sft_weight: NonNegativeFloat = 0
    """Add the mean cross-entropy over the chosen answers' tokens, times this."""


class RolloutSettings(ObjectiveSettings):
    """The base class of the objectives that train on the model's own answers. Their records need none."""

    max_new_tokens: Annotated[PositiveInt, Field(le=65536)] = 256
    """The longest sampled answer. It comes on top of `data.max_sample_tokens`."""
    temperature: PositiveFloat = 1
    """The logits are divided by it, in sampling and in the loss."""
    top_p: Annotated[PositiveFloat, Field(le=1)] = 1
    """Sample among the likeliest tokens that have this probability in all. The loss takes all tokens."""
    top_k: PositiveInt | None = None
    """Sample among this many of the likeliest tokens."""


class GrpoConfig(RolloutSettings):
    """Group relative policy optimisation: make the answers likelier that earn more than others to the same prompt."""

    has_rewards = True
    rates = (1e-6, 1e-5)
    metrics = {"reward": ""}

    type: Literal["grpo"] = "grpo"
    rewards: Annotated[dict[str, Annotated[float, Field(allow_inf_nan=False)]], Field(min_length=1)] = {"accuracy": 1}
    """The weight of each reward: a built-in one, or a plug-in's scorer."""
    group_size: Annotated[PositiveInt, Field(ge=2, le=1024)] = 8
    """How many answers are sampled for each prompt."""
    loss: Literal["dapo", "grpo", "dr_grpo", "gspo"] = "dapo"
    """How the tokens' losses are weighted."""
    beta: NonNegativeFloat = 0
    """The weight of the KL divergence from the model at step 0."""
    updates: Annotated[PositiveInt, Field(le=64)] = 1
    """Optimizer updates on each step's answers."""
    clip: Annotated[tuple[Share, NonNegativeFloat], BeforeValidator(_both_sides)] | None = None
    """How far below and above 1 a probability ratio counts, as `[low, high]`. Default: the loss's own."""

    @property
    def answers_each(self) -> int:
        return self.group_size

    @property
    def scorers(self) -> list[str]:
        return [name for name in self.rewards if name not in BUILT_IN_REWARDS]


class DistillConfig(RolloutSettings):
    """Distillation: the mean Jensen-Shannon divergence from a teacher, over a step's answer tokens."""

    has_teacher = True

    type: Literal["distill"] = "distill"
    teacher: ByEffect[str]
    """A pretrained model, run, checkpoint, export or peft adapter that knows all of the student's tokens."""
    teacher_video: SourceVideoConfig = SourceVideoConfig()
    """Settings in place of the teacher's own `video` settings."""
    beta: Share = 0.5
    """The teacher's weight in the mixture. 0 gives KL(teacher, student), and 1 gives KL(student, teacher)."""
    on_policy: Share = 0.5
    """The share of records that get a sampled answer in place of their own. One that has none always does."""


HEADLINE_METRICS = {name: title for name, title in DpoConfig.metrics.items() if title}
ROLLOUT_METRICS = {
    "reward": "Reward",
    "answer_length": "Tokens in an answer",
    "cut_answers": "Share of answers that are cut off",
    "flat_groups": "Share of groups with no signal",
    "entropy": "Entropy",
    "kl": "KL divergence from step 0",
    "clipped": "Share of clipped tokens",
}
"""The metrics of a step with sampled answers, with the titles of their charts."""
REWARD_SUFFIX = "_reward"
"""Follows a reward's name in its metric."""


def _tag(value: Any) -> Any:
    return str(value.get("type", "sft")) if isinstance(value, dict) else getattr(value, "type", None)


ObjectiveConfig = Annotated[
    Annotated[SftConfig, Tag("sft")]
    | Annotated[DpoConfig, Tag("dpo")]
    | Annotated[GrpoConfig, Tag("grpo")]
    | Annotated[DistillConfig, Tag("distill")],
    Discriminator(
        _tag,
        custom_error_type="objective",
        custom_error_message="should be {type: NAME}, with sft, dpo, grpo or distill",
    ),
]
