"""Checks across settings that only training needs. `vidllm plan` makes them too, so it accepts what training does."""

from pathlib import Path

from vidllm.config.schema import Config, ModelConfig
from vidllm.config.trainable import TrainableParts
from vidllm.errors import VidllmError


def check_trainable(config: Config) -> None:
    """Raise a `VidllmError` if the settings do not describe a model that can be trained."""
    require_parts(config.model)
    if config.model.lora and config.train.lr.llm is None:
        raise VidllmError("model.lora is set, but train.lr.llm is not, so the adapters would not train. Set a rate.")
    if config.model.add_tokens and config.train.lr.llm is None:
        raise VidllmError("model.add_tokens is set, but train.lr.llm is not, so they would not train. Set a rate.")
    if config.eval.best and not config.data.has_eval:
        raise VidllmError("eval.best is set, but there is nothing to evaluate on. Set data.holdout or data.eval.")
    TrainableParts.of(config.train.lr, config.model.lora)


def require_parts(config: ModelConfig) -> None:
    """Raise a `VidllmError` unless the settings name both an LLM and a tower, or a model that has both."""
    if not inherits_model(config) and not (config.llm and config.tower):
        raise VidllmError("The config needs model.llm and model.tower, or a complete model in model.init_from.")
    if not inherits_model(config) and config.connector.type == "released":
        raise VidllmError("model.connector.type is released, but model.init_from names no released model.")


def inherits_model(config: ModelConfig) -> bool:
    """Say whether `init_from` names a complete model. A single file there is only a projector."""
    return config.init_from is not None and not Path(config.init_from).expanduser().is_file()
