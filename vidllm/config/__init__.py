"""The settings of a run: their schema, how they are loaded and checked, and which may change on resume."""

from vidllm.config.checks import TrainableParts
from vidllm.config.connectors import AnyConnectorConfig, ConnectorConfig, LlamaVidConfig, MlpConfig, PerceiverConfig
from vidllm.config.objectives import DistillConfig, DpoConfig, GrpoConfig, RolloutSettings
from vidllm.config.schema import (
    CheckpointConfig,
    Config,
    DataConfig,
    EvalConfig,
    LoraConfig,
    ModelConfig,
    Precision,
    TrainConfig,
    ZeroConfig,
)
from vidllm.config.sources import JoinConfig, SourceConfig
from vidllm.config.video import AugmentConfig, SamplingConfig, SourceVideoConfig, VideoConfig
