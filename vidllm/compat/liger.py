"""Apply Liger's fused kernels to one model. Its own functions patch transformers for the whole process."""

import logging
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from transformers import PreTrainedModel

from vidllm.compat import patched

_ROPE = "apply_rotary_pos_emb"


def apply_liger_kernels(llm: PreTrainedModel, architecture: str) -> None:
    """Give this LLM fused norms, rotary embeddings and gated activations, and leave every other model as it is."""
    from liger_kernel import transformers as liger  # Needs Triton, and so a GPU.

    logging.getLogger("liger_kernel.backends.registry").setLevel(logging.ERROR)  # It warns of other makers' chips.
    modeling = sys.modules[type(llm).__module__]
    originals = dict(vars(modeling))
    apply = getattr(liger, f"apply_liger_kernel_to_{architecture}")
    is_dense = not getattr(llm.config, "num_experts_per_tok", None)  # Liger's experts wait for the host in each layer.
    apply(model=llm, swiglu=is_dense and llm.config.hidden_act == "silu", fused_linear_cross_entropy=False)
    fused_rope = getattr(modeling, _ROPE)
    vars(modeling).update(originals)
    for layer in llm.get_decoder().layers:
        if attention := getattr(layer, "self_attn", None):  # Most of Qwen3.5's layers have none.
            attention.forward = partial(
                _with_rope, sys.modules[type(attention).__module__], fused_rope, attention.forward
            )


def _with_rope(modeling: ModuleType, rope: object, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call attention with this rotary function in its module, where it looks that up."""
    with patched(modeling, _ROPE, rope):
        return forward(*args, **kwargs)
