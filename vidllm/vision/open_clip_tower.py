"""Towers from open_clip, and their conversion to transformers' CLIP or SigLIP where that computes the same."""

import json
from pathlib import Path
from typing import Any

import open_clip
import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import CLIPVisionConfig, CLIPVisionModel, SiglipVisionConfig, SiglipVisionModel

from vidllm.artifacts.hub import OPEN_CLIP
from vidllm.errors import VidllmError, did_you_mean, format_list
from vidllm.types import Resize
from vidllm.vision.tower import Preprocessing, Tower, layers_to_run

CONFIG = "open_clip_config.json"
# open_clip builds no vision half alone, so a saved tower comes with the smallest possible text half.
_NO_TEXT = {"context_length": 1, "vocab_size": 1, "width": 1, "heads": 1, "layers": 1}
_BLOCK_NAMES = {
    "attn.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    **dict.fromkeys(("ln_1", "norm1"), "layer_norm1"),
    **dict.fromkeys(("ln_2", "norm2"), "layer_norm2"),
    **dict.fromkeys(("attn.out_proj", "attn.proj"), "self_attn.out_proj"),
    **dict.fromkeys(("mlp.c_fc", "mlp.fc1"), "mlp.fc1"),
    **dict.fromkeys(("mlp.c_proj", "mlp.fc2"), "mlp.fc2"),
}
_ACTIVATIONS = {"QuickGELU": "quick_gelu", "GELUTanh": "gelu_pytorch_tanh"}


class OpenClipTower(Tower):
    """A tower that runs one of open_clip's vision transformers."""

    def __init__(self, name: str, layer: int, dtype: torch.dtype, weights: bool = True) -> None:
        """`name` is a folder, `open_clip:ARCHITECTURE/TAG` or `open_clip:ARCHITECTURE:FILE`."""
        super().__init__()
        architecture, pretrained = _split(name)
        tag = open_clip.get_pretrained_cfg(architecture, pretrained) if pretrained else {}
        try:
            self._config = open_clip.get_model_config(architecture)
            # Given only a tag trained with QuickGELU, open_clip warns and computes other features.
            self._config["quick_gelu"] = bool(self._config.get("quick_gelu") or tag.get("quick_gelu"))
            self.visual = open_clip.create_model(
                architecture,
                pretrained if weights else None,
                load_weights=weights,
                require_pretrained=weights,
                force_quick_gelu=self._config["quick_gelu"],
                force_preprocess_cfg={
                    key: tag[key] for key in ("mean", "std", "interpolation", "resize_mode") if key in tag
                },
                pretrained_text=False,
            ).visual
        except (RuntimeError, OSError, ValueError) as error:
            raise VidllmError(f"model.tower: open_clip cannot load {name}: {str(error)[:400]}") from None
        self.preprocessing = _preprocessing(self.visual.preprocess_cfg)
        blocks = _blocks(self.visual, name)
        self.blocks = blocks[: layers_to_run(layer, len(blocks))]
        if not self.blocks:
            raise VidllmError("model.tower_layer must select a layer of an open_clip tower, not its embedding.")
        resize = self.preprocessing.resize
        with torch.no_grad():
            _, self.patches, self.width = self.eval()(torch.zeros(1, 3, resize.height, resize.width)).shape
        self.to(dtype)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        found = self.visual.forward_intermediates(
            pixels, indices=[len(self.blocks) - 1], stop_early=True, intermediates_only=True, output_fmt="NLC"
        )
        return found["image_intermediates"][0]

    def save(self, folder: Path) -> None:
        config = {key: self._config[key] for key in ("embed_dim", "vision_cfg", "quick_gelu")} | {"text_cfg": _NO_TEXT}
        whole = open_clip.CLIP(**config)
        whole.visual = self.visual
        folder.mkdir(parents=True, exist_ok=True)
        (folder / CONFIG).write_text(json.dumps({"model_cfg": config, "preprocess_cfg": self.visual.preprocess_cfg}))
        save_file(
            {k: v.contiguous().cpu() for k, v in whole.state_dict().items()}, folder / "open_clip_model.safetensors"
        )

    @torch.no_grad()
    def to_transformers(self) -> Any | None:
        """Return the equal transformers model, if any. open_clip has many options, so equal features decide."""
        edge = self.preprocessing.resize.height
        dtype = next(self.parameters()).dtype
        converted = rewrite(self.float().visual, edge)
        if converted is not None:
            pixels = torch.randn(1, 3, edge, edge, generator=torch.Generator().manual_seed(0))
            ours = self(pixels)
            theirs = converted(pixels, output_hidden_states=True).hidden_states[len(self.blocks)][:, -self.patches :]
            converted = converted.to(dtype) if (theirs - ours).norm() <= 1e-4 * ours.norm() else None
        self.to(dtype)
        return converted


def _split(name: str) -> tuple[str, str | None]:
    if not name.startswith(OPEN_CLIP):
        return f"local-dir:{name}", None
    rest = name.removeprefix(OPEN_CLIP)
    architecture, _, pretrained = rest.partition(":" if ":" in rest else "/")
    known = open_clip.list_models()
    if architecture not in known:
        raise VidllmError(
            f"model.tower: {architecture} is neither a folder nor an open_clip architecture."
            f"{did_you_mean(architecture, known)} For a hub model write open_clip:hf-hub:ORG/NAME."
        )
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    if pretrained not in tags and not Path(pretrained).is_file():
        raise VidllmError(
            f"model.tower: name the weights, as open_clip:{architecture}/TAG or open_clip:{architecture}:FILE. "
            f"Its tags are {format_list(tags, 20)}."
        )
    return architecture, pretrained


def _blocks(visual: Any, name: str) -> list[torch.nn.Module]:
    if hasattr(visual, "transformer"):
        return list(visual.transformer.resblocks)
    if hasattr(getattr(visual, "trunk", None), "blocks") and hasattr(visual.trunk, "patch_embed"):
        return list(visual.trunk.blocks)
    raise VidllmError(f"model.tower: {name} is not a vision transformer, so it has no patch tokens.")


def _preprocessing(config: dict[str, Any]) -> Preprocessing:
    height, width = (config["size"],) * 2 if isinstance(config["size"], int) else config["size"]
    if height != width:
        raise VidllmError(f"model.tower takes {width}x{height} images. Connectors need a square grid of patches.")
    resample = Image.Resampling.BILINEAR if config["interpolation"] == "bilinear" else Image.Resampling.BICUBIC
    resize = Resize(height, width, config["resize_mode"], None, int(resample), config["fill_color"], round_crop=True)
    return Preprocessing(resize, tuple(config["mean"]), tuple(config["std"]))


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
    blocks = trunk.blocks
    patch = trunk.patch_embed.proj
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
