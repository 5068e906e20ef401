"""Train LLaVA-style video language models with DeepSpeed. docs/python.md describes the names here."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Imported on first use, so that `vidllm --help` and decoder processes do not pay for torch.
_PUBLIC = {
    "vidllm.errors": ["VidllmError"],
    "vidllm.config": ["Config", "ConnectorConfig"],
    "vidllm.config.loading": ["load_config"],
    "vidllm.training.trainer": ["Trainer", "TrainResult", "train"],
    "vidllm.evaluation.offline": ["evaluate"],
    "vidllm.evaluation.figures": ["Evaluation"],
    "vidllm.evaluation.predict": ["predict"],
    "vidllm.export": ["export_model"],
    "vidllm.inference": ["load"],
    "vidllm.plugins": ["register_connector", "register_reader", "register_scorer"],
    "vidllm.model.connectors.base": ["Connector", "ConnectorDims"],
    "vidllm.model.connectors.checks": ["check_connector"],
    "vidllm.types": ["FrameGroup", "Prediction", "VisualTokenLayout"],
    "vidllm.data.media.read": ["read_video"],
    "vidllm.vision.streaming": ["StreamingEncoder"],
    "vidllm.families.loading": ["load_tower"],
    "vidllm.distributed.zero.weights": ["gather_weights", "load_weights"],
    "vidllm.distributed.collectives": [
        "all_reduce_max",
        "all_reduce_sum",
        "any_rank",
        "in_step",
        "largest",
        "pad_to_longest_rank",
        "total",
    ],
}
_MODULES = {name: module for module, names in _PUBLIC.items() for name in names}

if TYPE_CHECKING:
    from vidllm.config import Config as Config
    from vidllm.config import ConnectorConfig as ConnectorConfig
    from vidllm.config.loading import load_config as load_config
    from vidllm.data.media.read import read_video as read_video
    from vidllm.distributed.collectives import all_reduce_max as all_reduce_max
    from vidllm.distributed.collectives import all_reduce_sum as all_reduce_sum
    from vidllm.distributed.collectives import any_rank as any_rank
    from vidllm.distributed.collectives import in_step as in_step
    from vidllm.distributed.collectives import largest as largest
    from vidllm.distributed.collectives import pad_to_longest_rank as pad_to_longest_rank
    from vidllm.distributed.collectives import total as total
    from vidllm.distributed.zero.weights import gather_weights as gather_weights
    from vidllm.distributed.zero.weights import load_weights as load_weights
    from vidllm.errors import VidllmError as VidllmError
    from vidllm.evaluation.figures import Evaluation as Evaluation
    from vidllm.evaluation.offline import evaluate as evaluate
    from vidllm.evaluation.predict import predict as predict
    from vidllm.export import export_model as export_model
    from vidllm.families.loading import load_tower as load_tower
    from vidllm.inference import load as load
    from vidllm.model.connectors.base import Connector as Connector
    from vidllm.model.connectors.base import ConnectorDims as ConnectorDims
    from vidllm.model.connectors.checks import check_connector as check_connector
    from vidllm.plugins import register_connector as register_connector
    from vidllm.plugins import register_reader as register_reader
    from vidllm.plugins import register_scorer as register_scorer
    from vidllm.training.trainer import Trainer as Trainer
    from vidllm.training.trainer import TrainResult as TrainResult
    from vidllm.training.trainer import train as train
    from vidllm.types import FrameGroup as FrameGroup
    from vidllm.types import Prediction as Prediction
    from vidllm.types import VisualTokenLayout as VisualTokenLayout
    from vidllm.vision.streaming import StreamingEncoder as StreamingEncoder
else:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'vidllm' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
