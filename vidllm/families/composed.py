"""Models that are put together from any tower, connector and LLM, among them LLaVA-OneVision."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import Manifest, ModelSpec
from vidllm.artifacts.tensors import load_model, read_config, read_tensors
from vidllm.config import MlpConfig, SamplingConfig
from vidllm.data.processing.composed import ComposedFormat
from vidllm.data.processing.media_format import MediaFormat
from vidllm.errors import VidllmError
from vidllm.families.anyres import AnyResFormat
from vidllm.families.base import Family, stored_precision
from vidllm.families.building import seeded
from vidllm.model.connectors import build_connector
from vidllm.model.connectors.base import Connector, ConnectorDims
from vidllm.model.llm import causal_lm_config, read_tokenizer
from vidllm.model.traits import LlmTraits
from vidllm.types import VisualTokenLayout
from vidllm.vision.joined_tower import PART
from vidllm.vision.loading import count_tower_weights, describe_tower, read_tower, tower_timing
from vidllm.vision.tower import Timing, Tower, TowerSize, TowerSource

ONEVISION = "llava_onevision"
# For each part: how the names of its weights start, in old and in new files, and what replaces that start.
_KEY_MAPS = {
    "tower": {r"(model\.)?vision_tower\.(vision_model\.)?": ""},
    "connector": {r"(model\.)?multi_modal_projector\.": "", r"(model\.)?image_newline": "newline"},
    "llm": {r"(language_model\.)?lm_head\.": "lm_head.", r"(model\.)?language_model\.(model\.)?": "model."},
}
_LLAVA_PROJECTOR = {
    r".*mm_projector\.0\.": "linear_1.",
    r".*mm_projector\.2\.": "linear_2.",
    r".*image_newline": "newline",
}


class Composed(Family):
    """The family of LLaVA-style models whose tower, connector and LLM are stored apart, or in one OneVision folder."""

    def __init__(self, spec: ModelSpec) -> None:
        folder = spec.llm.files(weights=False)
        config = read_config(folder)
        if config.model_type == ONEVISION:
            config.text_config.tie_word_embeddings = config.tie_word_embeddings
            config = config.text_config
        config = causal_lm_config(config, spec.llm_config)
        super().__init__(spec, config, read_tokenizer(folder, spec.chat_template))
        self.preprocessing, patches, vision_dim = describe_tower(tower_sources(spec.towers), spec.tower_layer)
        source = spec.connector_source.files(weights=False) if spec.connector_source else None
        self.dims = ConnectorDims(patches, vision_dim, config.get_text_config().hidden_size, source)

    def media_format(self, video: SamplingConfig, max_tokens: int | None) -> MediaFormat:
        arguments = self.chat, self._layout, self.preprocessing.resize, video, max_tokens
        if self.spec.anyres and self._timing.window > 1:
            raise VidllmError(
                "model.anyres cuts images into tiles, which a video tower would take for a clip. Remove it."
            )
        if self.spec.anyres:
            return AnyResFormat(self.preprocessing, self.spec.anyres, self.dims.patches, *arguments)
        return ComposedFormat(*arguments, *self._timing)

    def connector_growth(self) -> float:
        return 1 + 1.3 * self.dims.llm_dim / self.dims.vision_dim

    @cached_property
    def _layout(self) -> VisualTokenLayout:
        with torch.device("meta"):
            return self.new_connector().layout

    @property
    def _sources(self) -> list[TowerSource]:
        return tower_sources(self.spec.towers, self._layout.frames_per_group)

    @cached_property
    def _timing(self) -> Timing:
        return tower_timing(self._sources)

    def tower_size(self) -> TowerSize:
        weights = sum(map(count_tower_weights, self._sources))
        width = self.dims.vision_dim
        window, unit = self._timing
        return TowerSize(weights, weights / (12 * width**2), self.dims.patches * width / unit, unit, window)

    def _read_tower(self, dtype: torch.dtype) -> Tower:
        return read_tower(self._sources, self.spec.tower_layer, dtype)

    def new_connector(self) -> Connector:
        return build_connector(self.spec.connector, self.dims)

    def connector_weights(self, seed: int) -> Mapping[str, torch.Tensor]:
        saved = self.spec.connector_weights
        if saved and saved.files().is_dir():
            return read_tensors(saved.files(), _key_map("connector", saved))
        with seeded(seed):  # They are drawn unsharded and on the CPU, so they do not depend on the sharding.
            connector = self.new_connector()
        if saved:
            return self._llava_projector(saved.files(), connector)
        source = self.spec.connector_source
        return {**connector.state_dict(), **(connector.pretrained_weights(source) if source else {})}

    def _read_llm(self, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
        return load_model(
            LlmTraits(config).causal_class, self.spec.llm.files(), config, dtype, _key_map("llm", self.spec.llm)
        )

    def _llava_projector(self, file: Path, new: Connector) -> Mapping[str, torch.Tensor]:
        stored = read_tensors(file, _LLAVA_PROJECTOR)
        if self.spec.connector.type != "mlp" or not stored:
            raise VidllmError(f"model.init_from: {file} must be LLaVA's two-layer mm_projector, for the mlp connector.")
        return {"newline": new.state_dict()["newline"]} | stored  # LLaVA-1.5 has no newline.


def describe_onevision(weights: WeightsRef, config: Mapping[str, Any]) -> Manifest:
    """Return the manifest for a LLaVA-OneVision model as transformers stores it."""
    layer = config.get("vision_feature_layer", -1)
    if not isinstance(layer, int) or config.get("projector_hidden_act", "gelu") != "gelu":
        raise VidllmError(f"{weights.name} has a projector with several input layers or no GELU, which vidllm lacks.")
    spec = ModelSpec(
        llm=weights,
        tower=weights,
        tower_layer=layer,
        connector=MlpConfig(),
        connector_weights=weights,
        origins={"llm": weights, "tower": weights},
    )
    return Manifest(kind="onevision", model=spec, video=SamplingConfig(), precision=stored_precision(config))


def tower_sources(refs: Sequence[WeightsRef], clip_frames: int = 1) -> list[TowerSource]:
    """Return how the towers are stored in these files. One folder may hold several, which were saved together."""
    folders = (Path(refs[0].name, PART.format(number)) for number in count(1))
    refs = [WeightsRef(name=str(folder)) for folder in takewhile(Path.is_dir, folders)] or refs
    maps = [_key_map("tower", ref) for ref in refs]
    return [
        TowerSource(ref, key_map, key_map is not None, clip_frames, is_joined=len(refs) > 1)
        for ref, key_map in zip(refs, maps, strict=True)
    ]


def _key_map(part: str, weights: WeightsRef) -> Mapping[str, str] | None:
    """Return how to pick a part's weights out of a larger model's, or None if the files hold only that part."""
    return _KEY_MAPS[part] if weights.stored_config().get("model_type") == ONEVISION else None
