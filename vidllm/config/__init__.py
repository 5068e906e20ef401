"""The settings of a run: their schema, how they are loaded and checked, and which may change on resume."""

from vidllm.config.connectors import AnyConnectorConfig, ConnectorConfig, LlamaVidConfig, MlpConfig, PerceiverConfig
from vidllm.config.objectives import DpoConfig
from vidllm.config.schema import (
    CheckpointConfig,
    Config,
    DataConfig,
    EvalConfig,
    LoraConfig,
    ModelConfig,
    Precision,
    SamplingConfig,
    TrainConfig,
    VideoConfig,
    ZeroConfig,
)
from vidllm.config.sources import JoinConfig, SourceConfig
from vidllm.config.trainable import TrainableParts

__all__ = [
    "AnyConnectorConfig",
    "CheckpointConfig",
    "Config",
    "ConnectorConfig",
    "DataConfig",
    "DpoConfig",
    "EvalConfig",
    "JoinConfig",
    "LlamaVidConfig",
    "LoraConfig",
    "MlpConfig",
    "ModelConfig",
    "PerceiverConfig",
    "Precision",
    "SamplingConfig",
    "SourceConfig",
    "TrainConfig",
    "TrainableParts",
    "VideoConfig",
    "ZeroConfig",
]
