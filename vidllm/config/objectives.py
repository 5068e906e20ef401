"""The settings under `train.objective`."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag

from vidllm.config.fields import NonNegativeFloat, PositiveFloat, Section


class SftConfig(Section):
    """Supervised fine-tuning: the mean cross-entropy over all label tokens of a step."""

    type: Literal["sft"] = "sft"


class DpoConfig(Section):
    """Direct preference optimisation: the mean loss over a step's pairs, against the model at step 0."""

    type: Literal["dpo"] = "dpo"
    beta: PositiveFloat = 0.1
    """The factor from a change in log-probability to a reward. A higher one keeps the model nearer to its start."""
    sft_weight: NonNegativeFloat = 0
    """Add the mean cross-entropy over the chosen answers' tokens, times this."""


def _tag(value: Any) -> Any:
    return str(value.get("type", "sft")) if isinstance(value, dict) else getattr(value, "type", None)


ObjectiveConfig = Annotated[
    Annotated[SftConfig, Tag("sft")] | Annotated[DpoConfig, Tag("dpo")],
    Discriminator(_tag, custom_error_type="objective", custom_error_message="should be {type: sft} or {type: dpo}"),
]
