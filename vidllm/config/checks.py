"""Which parts a config trains, and the checks across settings that training and `vidllm plan` both make."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vidllm.config.schema import Config, LoraConfig, ModelConfig, RatesConfig
from vidllm.errors import VidllmError

Mode = Literal["frozen", "full", "lora"]


def check_trainable(config: Config) -> None:
    """Raise a `VidllmError` if the settings do not describe a model that can be trained."""
    require_parts(config.model)
    if config.model.lora and config.train.lr.llm is None:
        raise VidllmError("model.lora is set, but train.lr.llm is not, so the adapters would not train. Set a rate.")
    if config.model.add_tokens and config.train.lr.llm is None:
        raise VidllmError("model.add_tokens is set, but train.lr.llm is not, so they would not train. Set a rate.")
    if config.eval.best and not config.data.has_eval:
        raise VidllmError(
            "eval.best is set, but there is nothing to evaluate on. Set data.holdout or data.eval, or eval.best=null."
        )
    if config.augments and config.train.objective.reads_pairs:
        raise VidllmError(
            "video.augment does not go with preference pairs, whose reference sees each video only once. Remove it."
        )
    if config.folds and config.data.eval:
        raise VidllmError(
            "data.holdout.folds pools what the folds hold out, so it does not go with data.eval. Remove one."
        )
    TrainableParts.of(config.train.lr, config.model.lora)


def require_parts(config: ModelConfig) -> None:
    """Raise a `VidllmError` unless the settings name both an LLM and a tower, or a model that has both."""
    if not inherits_model(config) and not (config.llm and config.tower):
        raise VidllmError("The config needs model.llm and model.tower, or a complete model in model.init_from.")
    if not inherits_model(config) and config.connector.type == "released":
        raise VidllmError("model.connector.type is released, but model.init_from names no pretrained model.")


def inherits_model(config: ModelConfig) -> bool:
    """Say whether `init_from` names a complete model. A single file there is only a projector."""
    return config.init_from is not None and not Path(config.init_from).expanduser().is_file()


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
