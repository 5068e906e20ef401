"""The settings under `train.objective`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Tag

from vidllm.config.fields import NonNegativeFloat, PositiveFloat, Section

PAIRS_SETTING = "`train.objective: {type: dpo}`"
"""What messages advise to a user whose records have rejected answers."""


class ObjectiveSettings(Section):
    """The base class of an objective's settings, with what must be known of it before a model is loaded."""

    reads_pairs: ClassVar[bool] = False
    """Whether its records are preference pairs."""
    rates: ClassVar[tuple[float, float] | None] = None
    """The default learning rate of weights and of adapters, if it is only for a model that is trained already."""
    metrics: ClassVar[dict[str, str]] = {}
    """The metrics that it adds. Those with a title are shares, which summaries and reports show."""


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


HEADLINE_METRICS = {name: title for name, title in DpoConfig.metrics.items() if title}


def _tag(value: Any) -> Any:
    return str(value.get("type", "sft")) if isinstance(value, dict) else getattr(value, "type", None)


ObjectiveConfig = Annotated[
    Annotated[SftConfig, Tag("sft")] | Annotated[DpoConfig, Tag("dpo")],
    Discriminator(_tag, custom_error_type="objective", custom_error_message="should be {type: sft} or {type: dpo}"),
]
