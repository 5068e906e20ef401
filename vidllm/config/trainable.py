"""Which parts of a model train."""

from dataclasses import dataclass
from typing import Literal

from vidllm.config.schema import LoraConfig, RatesConfig
from vidllm.errors import VidllmError

Mode = Literal["frozen", "full", "lora"]


@dataclass(frozen=True)
class TrainableParts:
    """How each part trains: not at all, in all its weights, or through LoRA adapters.

    It is made once for a run. The optimizer, checkpoints, memory estimates and DeepSpeed's settings all read it.
    """

    tower: Mode
    connector: Mode
    llm: Mode

    @classmethod
    def of(cls, rates: RatesConfig, lora: LoraConfig | None) -> "TrainableParts":
        """Return what these rates train. A part without a rate is frozen."""
        llm: Mode = "lora" if lora else "full"
        tower: Mode = "lora" if lora and lora.tower else "full"
        if tower == "lora" and rates.tower is None:
            raise VidllmError(
                "model.lora.tower is set, but train.lr.tower is not, so its adapters would not train. Set a rate."
            )
        return cls(
            tower="frozen" if rates.tower is None else tower,
            connector="frozen" if rates.connector is None else "full",
            llm="frozen" if rates.llm is None else llm,
        )
