"""CLIP, SigLIP and DINOv2 from transformers."""

from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_MAPPING, AutoImageProcessor, AutoVideoProcessor, CLIPImageProcessor

from vidllm.artifacts.tensors import load_model, read_config
from vidllm.errors import VidllmError
from vidllm.types import Resize
from vidllm.vision.tower import Preprocessing, Tower, TowerSource, layers_to_run

_CLIP_OR_SIGLIP = ("clip_vision_model", "siglip_vision_model")
_KNOWN = (*_CLIP_OR_SIGLIP, "dinov2", "dinov2_with_registers")


class TransformersTower(Tower):
    """A tower that runs the layers of one of transformers' vision models. DINOv2 takes frames of any size."""

    def __init__(self, source: TowerSource, layer: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.preprocessing, config = describe(source)
        depth = layers_to_run(layer, config.num_hidden_layers)
        folder = source.weights.files(part=source.key_map or ())
        self.model = load_model(MODEL_MAPPING[type(config)], folder, config, dtype, source.key_map)
        self.width = config.hidden_size
        self.patches = count_patches(self.preprocessing, config)
        encoder = self.model.encoder
        self.blocks = list(encoder.layers if config.model_type in _CLIP_OR_SIGLIP else encoder.layer)[:depth]

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        # The embeddings come transposed, which would slow every layer after them.
        hidden = self.model.embeddings(pixels).contiguous()
        if self.model.config.model_type == "clip_vision_model":
            hidden = self.model.pre_layrnorm(hidden)
        no_mask = (None,) if self.model.config.model_type in _CLIP_OR_SIGLIP else ()
        for block in self.blocks:
            hidden = block(hidden, *no_mask)
        rows, columns = (size // self.model.config.patch_size for size in pixels.shape[2:])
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
            f"model.tower is a {whole.model_type} model. Use CLIP, SigLIP, DINOv2 or open_clip:<name>. "
            "A pretrained video model goes in model.init_from."
        )
    try:
        processor_class = AutoVideoProcessor if source.has_video_processor else AutoImageProcessor
        processor = processor_class.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError):
        raise VidllmError(
            f"{folder} does not say how to preprocess frames. Save the tower's image processor there too."
        ) from None
    size = processor.size
    crop = processor.crop_size if processor.do_center_crop else None
    if size.shortest_edge and crop:
        resize = Resize(crop.height, crop.width, "shortest", size.shortest_edge, int(processor.resample))
    elif size.height and (not crop or (crop.height, crop.width) == (size.height, size.width)):
        resize = Resize(size.height, size.width, resample=int(processor.resample))
    else:
        raise VidllmError(f"The image processor in {folder} must resize to a fixed size, or by shortest edge and crop.")
    if resize.height != resize.width or (config.model_type in _CLIP_OR_SIGLIP and resize.height != config.image_size):
        raise VidllmError(
            f"The image processor in {folder} gives {resize.width}x{resize.height} images, "
            f"but its model takes {config.image_size}x{config.image_size}."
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
