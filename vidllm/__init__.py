"""Train LLaVA-style video language models with DeepSpeed."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `vidllm --help` and decoder processes do not pay for torch.
_PUBLIC = {
    "VidllmError": "vidllm.errors",
    "load": "vidllm.inference",
    "read_video": "vidllm.data.media.read",
    "StreamingEncoder": "vidllm.vision.streaming",
    "load_tower": "vidllm.vision.loading",
    "load_weights": "vidllm.distributed.zero.weights",
    "gather_weights": "vidllm.distributed.zero.weights",
    "any_rank": "vidllm.distributed.collectives",
    "in_step": "vidllm.distributed.collectives",
    "largest": "vidllm.distributed.collectives",
    "total": "vidllm.distributed.collectives",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'vidllm' has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)
