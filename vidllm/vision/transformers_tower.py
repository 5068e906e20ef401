"""CLIP, SigLIP and DINOv2 from transformers."""

from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_MAPPING, AutoImageProcessor, AutoVideoProcessor, CLIPImageProcessor

from vidllm.artifacts.tensors import ONEVISION, load_model, read_config
from vidllm.errors import VidllmError
from vidllm.types import Resize
from vidllm.vision.tower import Preprocessing, Tower, layers_to_run

_STOCK = ("clip_vision_model", "siglip_vision_model")
_KNOWN = (*_STOCK, "dinov2", "dinov2_with_registers")
_INSIDE_ONEVISION = {r"(model\.)?vision_tower\.(vision_model\.)?": ""}


class TransformersTower(Tower):
    def __init__(self, folder: Path, layer: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.preprocessing, config = describe(folder)
        depth = layers_to_run(layer, config.num_hidden_layers)
        self.model = load_model(MODEL_MAPPING[type(config)], folder, config, dtype, tower_part(folder))
        self.width, self.patches = config.hidden_size, count_patches(self.preprocessing, config)
        self.blocks = list(self.model.encoder.layers if config.model_type in _STOCK else self.model.encoder.layer)[
            :depth
        ]

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        # The embeddings come transposed, which would slow every layer after them.
        hidden = self.model.embeddings(pixels).contiguous()
        if self.model.config.model_type == "clip_vision_model":
            hidden = self.model.pre_layrnorm(hidden)
        no_mask = (None,) if self.model.config.model_type in _STOCK else ()
        for block in self.blocks:
            hidden = block(hidden, *no_mask)
        return hidden[:, -self.patches :]  # Class and register tokens come first.

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        CLIPImageProcessor(**processor_settings(self.preprocessing)).save_pretrained(folder)

    def to_transformers(self) -> Any | None:
        return self.model if self.model.config.model_type in _STOCK else None


def tower_part(folder: Path) -> dict[str, str] | None:
    """Return how to pick the tower's weights out of a LlavaOnevision model, or None for any other model."""
    return _INSIDE_ONEVISION if read_config(folder).model_type == ONEVISION else None


def describe(folder: Path) -> tuple[Preprocessing, Any]:
    """Return a tower's preprocessing and config, without touching its weights."""
    whole = read_config(folder)
    config = getattr(whole, "vision_config", whole)
    if config.model_type not in _KNOWN:
        raise VidllmError(f"model.tower is a {whole.model_type} model. Use CLIP, SigLIP, DINOv2 or open_clip:<name>.")
    try:
        processor_class = AutoVideoProcessor if whole.model_type == ONEVISION else AutoImageProcessor
        processor = processor_class.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError):
        raise VidllmError(
            f"{folder} does not say how to preprocess frames. Save the tower's image processor there too."
        ) from None
    size, crop = processor.size, processor.crop_size if processor.do_center_crop else None
    if size.shortest_edge and crop:
        resize = Resize(crop.height, crop.width, "shortest", size.shortest_edge, int(processor.resample))
    elif size.height and (not crop or (crop.height, crop.width) == (size.height, size.width)):
        resize = Resize(size.height, size.width, resample=int(processor.resample))
    else:
        raise VidllmError(f"The image processor in {folder} must resize to a fixed size, or by shortest edge and crop.")
    if resize.height != resize.width or (config.model_type in _STOCK and resize.height != config.image_size):
        raise VidllmError(
            f"The image processor in {folder} gives {resize.width}x{resize.height} pictures, "
            f"but its model takes {config.image_size}x{config.image_size}."
        )
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ((0,) * 3, (1,) * 3)
    rescale = processor.rescale_factor if processor.do_rescale else 1
    return Preprocessing(resize, tuple(mean), tuple(std), rescale), config


def count_patches(preprocessing: Preprocessing, config: Any) -> int:
    return (preprocessing.resize.height // config.patch_size) ** 2


def processor_settings(preprocessing: Preprocessing) -> dict[str, Any]:
    """Say the same thing in the words of transformers' image and video processors."""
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
