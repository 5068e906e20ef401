"""Give one LLM fused norms, rotary embeddings and gated activations. Every other model stays as it is."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from vidllm.compat import patched
from vidllm.model.llm import decoder_layers
from vidllm.model.ops.linear import project_each
from vidllm.model.ops.norms import Norm, normalised, residual_and_normalised, rotated

_ROTARY = "apply_rotary_pos_emb"


def fuse_layers(llm: PreTrainedModel, packs: bool) -> None:
    """Fuse an LLM whose traits allow it. `packs` says whether its linear attention, if it has any, is vidllm's."""
    fuse_norms(llm)
    for layer in decoder_layers(llm):
        fuse_mlp(layer.get_submodule("mlp"), llm.config.get_text_config())
        attention: Any = getattr(layer, "self_attn", None)
        if hasattr(layer, "post_feedforward_layernorm"):  # Gemma's layers have more norms, and rotate a tensor a call.
            rotating_by(attention, _ROTARY, _rotate_one)
            continue
        if attention:
            _fuse_attention(attention)
        if attention or packs:
            layer.forward = partial(_layer, layer)


def fuse_norms(model: nn.Module) -> None:
    """Fuse each of a model's RMS norms by itself."""
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = partial(_norm, module)


def fuse_mlp(mlp: Any, config: Any) -> None:
    """Fuse an MLP's activation, if it is SwiGLU or GeGLU."""
    from liger_kernel.ops import LigerGELUMulFunction, LigerSiLUMulFunction  # Needs Triton, and so a GPU.

    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    gating = {"silu": LigerSiLUMulFunction, "gelu_pytorch_tanh": LigerGELUMulFunction}.get(activation)
    if gating and hasattr(mlp, "gate_proj"):
        mlp.forward = partial(_mlp, mlp, gating.apply)


def rotating_by(attention: nn.Module, name: str, rotate: Callable[..., Any]) -> None:
    """Let attention take this function in place of one that its forward pass looks up in its own module."""
    modeling = sys.modules[type(attention).__module__]
    forward = attention.forward

    def with_function(*args: Any, **kwargs: Any) -> Any:
        with patched(modeling, name, rotate):
            return forward(*args, **kwargs)

    attention.forward = with_function


def _of(module: nn.Module | None) -> Norm:
    return Norm.of(module, offset=float(type(module).__name__.startswith("Qwen3_5")))


def _norm(module: nn.Module, hidden: torch.Tensor) -> torch.Tensor:
    return normalised(_of(module), hidden)


def _mlp(mlp: Any, gating: Callable[..., torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
    return mlp.down_proj(gating(*project_each(hidden, [mlp.gate_proj, mlp.up_proj])))


def _layer(layer: Any, hidden_states: torch.Tensor, **options: Any) -> torch.Tensor:
    hidden, normed = residual_and_normalised(_of(layer.input_layernorm), hidden_states)
    if hasattr(layer, "self_attn"):
        projections = [layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj]
        with ExitStack() as stack:  # Attention finds its three projections done.
            if torch.is_grad_enabled():
                for linear, output in zip(projections, project_each(normed, projections), strict=True):
                    stack.enter_context(patched(linear, "forward", partial(_once, [output])))
                del output
            mixed = layer.self_attn(hidden_states=normed, **options)[0]
    else:
        mixed = layer.linear_attn(hidden_states=normed, **options)
    hidden, normed = residual_and_normalised(_of(layer.post_attention_layernorm), hidden, mixed)
    del mixed
    return hidden + layer.mlp(normed)


def _once(outputs: list[torch.Tensor], _: torch.Tensor) -> torch.Tensor:
    """Hand an output over, so that it is freed as early as it would be without this."""
    return outputs.pop()


def _fuse_attention(attention: nn.Module) -> None:
    """Move the norms of the queries and the keys, if there are any, into the rotation."""
    norms = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
    for norm in filter(None, norms):
        norm.forward = nn.Identity().forward
    rotating_by(attention, _ROTARY, partial(_rotate_both, norms))


def _rotate_both(
    norms: Sequence[nn.Module | None], query: torch.Tensor, key: torch.Tensor, *angles: torch.Tensor
) -> list[torch.Tensor]:
    """Take and return [batch, heads, tokens, width]."""
    pairs = zip(norms, (query, key), strict=True)
    return [rotated(_of(norm), heads.transpose(1, 2), angles).transpose(1, 2) for norm, heads in pairs]


def _rotate_one(heads: torch.Tensor, *angles: torch.Tensor, unsqueeze_dim: int) -> torch.Tensor:
    assert unsqueeze_dim == 2, "transformers has changed the layout of the heads."
    return rotated(Norm(), heads, angles)
