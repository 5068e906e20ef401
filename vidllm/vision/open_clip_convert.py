"""Convert an open_clip vision transformer to transformers' CLIP or SigLIP, where one of them computes the same."""

from typing import Any

import torch
from transformers import CLIPVisionConfig, CLIPVisionModel, SiglipVisionConfig, SiglipVisionModel

_BLOCK_NAMES = {
    "attn.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    **dict.fromkeys(("ln_1", "norm1"), "layer_norm1"),
    **dict.fromkeys(("ln_2", "norm2"), "layer_norm2"),
    **dict.fromkeys(("attn.out_proj", "attn.proj"), "self_attn.out_proj"),
    **dict.fromkeys(("mlp.c_fc", "mlp.fc1"), "mlp.fc1"),
    **dict.fromkeys(("mlp.c_proj", "mlp.fc2"), "mlp.fc2"),
}
_ACTIVATIONS = {"QuickGELU": "quick_gelu", "GELUTanh": "gelu_pytorch_tanh"}


def rewrite(visual: Any, edge: int) -> Any | None:
    """Return a model with these weights, or None if they have no place in one. The caller must compare them."""
    try:
        model, weights = _as_siglip(visual.trunk, edge) if hasattr(visual, "trunk") else _as_clip(visual, edge)
        model.load_state_dict({name: tensor.detach().clone() for name, tensor in weights.items()}, assign=True)
    except (AttributeError, KeyError, RuntimeError, TypeError):  # Such as for layer scales, or a missing norm.
        return None
    return model.eval()


def _as_clip(visual: Any, edge: int) -> tuple[Any, dict[str, torch.Tensor]]:
    blocks = visual.transformer.resblocks
    sizes = _sizes(
        visual.conv1, edge, len(blocks), blocks[0].attn, blocks[0].ln_1, blocks[0].mlp.c_fc, blocks[0].mlp.gelu
    )
    weights = {
        "embeddings.class_embedding": visual.class_embedding,
        "embeddings.position_embedding.weight": visual.positional_embedding,
        **visual.conv1.state_dict(prefix="embeddings.patch_embedding."),
        **visual.ln_pre.state_dict(prefix="pre_layrnorm."),
        **visual.ln_post.state_dict(prefix="post_layernorm."),
    }
    return CLIPVisionModel(CLIPVisionConfig(**sizes)), weights | _layers(blocks)


def _as_siglip(trunk: Any, edge: int) -> tuple[Any, dict[str, torch.Tensor]]:
    blocks, patch = trunk.blocks, trunk.patch_embed.proj
    sizes = _sizes(patch, edge, len(blocks), blocks[0].attn, blocks[0].norm1, blocks[0].mlp.fc1, blocks[0].mlp.act)
    weights = {
        "embeddings.position_embedding.weight": trunk.pos_embed[0],
        **patch.state_dict(prefix="embeddings.patch_embedding."),
        **trunk.norm.state_dict(prefix="post_layernorm."),
    }
    return SiglipVisionModel(SiglipVisionConfig(**sizes, vision_use_head=False)), weights | _layers(blocks)


def _sizes(patch: Any, edge: int, depth: int, attention: Any, norm: Any, up: Any, activation: Any) -> dict[str, Any]:
    gelu = "gelu_pytorch_tanh" if getattr(activation, "approximate", None) == "tanh" else "gelu"
    return {
        "hidden_size": patch.out_channels,
        "intermediate_size": up.out_features,
        "num_hidden_layers": depth,
        "num_attention_heads": attention.num_heads,
        "image_size": edge,
        "patch_size": patch.kernel_size[0],
        "layer_norm_eps": norm.eps,
        "hidden_act": _ACTIVATIONS.get(type(activation).__name__, gelu),
    }


def _layers(blocks: Any) -> dict[str, torch.Tensor]:
    weights = {}
    for number, block in enumerate(blocks):
        for name, tensor in block.state_dict().items():
            module, _, kind = name.replace("in_proj_", "qkv.").rpartition(".")
            names = _BLOCK_NAMES[module].split()
            for new, part in zip(names, tensor.chunk(len(names)), strict=True):
                weights[f"encoder.layers.{number}.{new}.{kind}"] = part
    return weights
