"""Which parts of a model train."""

from dataclasses import dataclass
from typing import Literal

from vidllm.config.schema import RatesConfig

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
    def of(cls, rates: RatesConfig, lora: bool) -> "TrainableParts":
        """Return what these rates train. A part without a rate is frozen."""
        llm: Mode = "lora" if lora else "full"
        return cls(
            tower="frozen" if rates.tower is None else "full",
            connector="frozen" if rates.connector is None else "full",
            llm="frozen" if rates.llm is None else llm,
        )
