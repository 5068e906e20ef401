"""Fused GPU kernels. They change rounding and nothing else."""

from importlib.util import find_spec
from typing import Any

# Liger's patches are written for each architecture. These are the ones checked against the plain path.
_FUSED = {"llama", "mistral", "qwen2", "qwen3"}
# In these each layer has an `mlp` that takes tokens one by one, and nothing changes the logits after the head.
_TILEABLE = {*_FUSED, "mixtral"}


def can_fuse(config: Any) -> bool:
    return config.model_type in _FUSED and find_spec("liger_kernel") is not None


def can_tile(config: Any) -> bool:
    return config.model_type in _TILEABLE


def fuse(llm: Any) -> None:
    """Put fused norms, rotary embeddings and gated activations in place of the model's own."""
    from liger_kernel import transformers as liger  # Needs Triton, and so a GPU.

    patch = getattr(liger, f"apply_liger_kernel_to_{llm.config.model_type}")
    patch(model=llm, swiglu=llm.config.hidden_act == "silu", fused_linear_cross_entropy=False)
