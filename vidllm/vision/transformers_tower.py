"""CLIP, SigLIP and DINO from transformers."""

import math
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_MAPPING, AutoImageProcessor, AutoVideoProcessor, CLIPImageProcessor

from vidllm.artifacts.tensors import load_model, read_config
from vidllm.compat.transformers import dinov3_rotations
from vidllm.errors import VidllmError
from vidllm.types import Resize
from vidllm.vision.tower import Preprocessing, Tower, TowerSource, layers_to_run

_CLIP_OR_SIGLIP = ("clip_vision_model", "siglip_vision_model")
_FLEXIBLE_SIGLIP = "siglip2_vision_model"
VIDEO_MODELS = ("vjepa2", "videomae")
_KNOWN = (*_CLIP_OR_SIGLIP, _FLEXIBLE_SIGLIP, "dinov2", "dinov2_with_registers", "dinov3_vit", *VIDEO_MODELS)


class TransformersTower(Tower):
    """A tower that runs the layers of one of transformers' vision models. DINO takes frames of any size."""

    def __init__(self, source: TowerSource, layer: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.preprocessing, config = describe(source)
        depth = layers_to_run(layer, config.num_hidden_layers)
        folder = source.weights.files(part=source.key_map or ())
        self.model = load_model(MODEL_MAPPING[type(config)], folder, config, dtype, source.key_map)
        self.width = config.hidden_size
        self.patches = count_patches(self.preprocessing, config)
        encoder = self.model.model if config.model_type == "dinov3_vit" else self.model.encoder
        self.blocks = list(encoder.layers if hasattr(encoder, "layers") else encoder.layer)[:depth]

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        kind = self.model.config.model_type
        patch = self.model.config.patch_size
        rows, columns = (size // patch for size in pixels.shape[2:])
        if kind == _FLEXIBLE_SIGLIP:
            patches = pixels.view(-1, 3, rows, patch, columns, patch).permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)
            hidden = self.model.embeddings(patches, torch.tensor([[rows, columns]] * len(pixels)))
        else:  # The embeddings come transposed, which would slow every layer after them.
            hidden = self.model.embeddings(pixels).contiguous()
        if kind == "clip_vision_model":
            hidden = self.model.pre_layrnorm(hidden)
        more: tuple[Any, ...] = (None,) if kind in (*_CLIP_OR_SIGLIP, _FLEXIBLE_SIGLIP) else ()  # They take a mask.
        if kind == "dinov3_vit":
            more = None, dinov3_rotations(self.model, pixels)
        for block in self.blocks:
            hidden = block(hidden, *more)
        return hidden[:, -rows * columns :]  # Class and register tokens come first.

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        CLIPImageProcessor(**processor_settings(self.preprocessing)).save_pretrained(folder)

    def to_transformers(self) -> Any | None:
        return self.model if self.model.config.model_type in _CLIP_OR_SIGLIP else None


def describe(source: TowerSource) -> tuple[Preprocessing, Any]:
    """Return a tower's preprocessing and config, without touching its weights."""
    folder = source.weights.files(weights=False)
    whole = read_config(folder)
    config = getattr(whole, "vision_config", whole)
    if config.model_type not in _KNOWN:
        raise VidllmError(
            f"model.tower is a {whole.model_type} model. Use CLIP, SigLIP, DINOv2, DINOv3, V-JEPA 2, VideoMAE or "
            "open_clip:<name>. A pretrained video model goes in model.init_from."
        )
    try:
        is_for_video = source.has_video_processor or (
            config.model_type in VIDEO_MODELS and (folder / "video_preprocessor_config.json").is_file()
        )
        processor_class = AutoVideoProcessor if is_for_video else AutoImageProcessor
        processor = processor_class.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError):
        raise VidllmError(
            f"{folder} does not say how to preprocess frames. Save the tower's image processor there too."
        ) from None
    size = processor.size
    crop = processor.crop_size if processor.do_center_crop else None
    if most_patches := getattr(processor, "max_num_patches", None):  # Connectors need a square grid.
        edge = math.isqrt(most_patches) * config.patch_size
        resize = Resize(edge, edge, resample=int(processor.resample))
    elif size.shortest_edge and crop:
        resize = Resize(crop.height, crop.width, "shortest", size.shortest_edge, int(processor.resample))
    elif size.height and (not crop or (crop.height, crop.width) == (size.height, size.width)):
        resize = Resize(size.height, size.width, resample=int(processor.resample))
    else:
        raise VidllmError(f"The image processor in {folder} must resize to a fixed size, or by shortest edge and crop.")
    wanted = resize.height
    if config.model_type in (*_CLIP_OR_SIGLIP, *VIDEO_MODELS):  # V-JEPA 2 would take another size, at wrong positions.
        wanted = getattr(config, "crop_size", None) or config.image_size
    if (resize.height, resize.width) != (wanted, wanted):
        raise VidllmError(
            f"The image processor in {folder} gives {resize.width}x{resize.height} images, "
            f"but its model takes {wanted}x{wanted}."
        )
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ((0,) * 3, (1,) * 3)
    rescale = processor.rescale_factor if processor.do_rescale else 1
    return Preprocessing(resize, tuple(mean), tuple(std), rescale), config


def count_patches(preprocessing: Preprocessing, config: Any) -> int:
    """Return the number of patches in a preprocessed frame."""
    return (preprocessing.resize.height // config.patch_size) ** 2


def processor_settings(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the preprocessing as arguments for transformers' image and video processors."""
    resize = preprocessing.resize
    final = {"height": resize.height, "width": resize.width}
    crops = resize.mode == "shortest"
    return {
        "size": {"shortest_edge": resize.edge or resize.height} if crops else final,
        "do_center_crop": crops,
        "crop_size": final,
        "resample": resize.resample,
        "rescale_factor": preprocessing.rescale,
        "image_mean": list(preprocessing.mean),
        "image_std": list(preprocessing.std),
    }
