"""Models that are put together from any tower, connector and LLM."""

from collections.abc import Mapping
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import ModelSpec
from vidllm.artifacts.tensors import load_model, read_config, read_tensors
from vidllm.config import SamplingConfig
from vidllm.config.schema import DEFAULT_MAX_FRAMES
from vidllm.data.processing.composed import ComposedProcessor
from vidllm.data.processing.processor import Processor
from vidllm.errors import VidllmError
from vidllm.families.anyres import AnyResProcessor
from vidllm.families.base import ModelFamily
from vidllm.families.building import seeded
from vidllm.model.connectors import build_connector
from vidllm.model.connectors.base import Connector, ConnectorDims
from vidllm.model.llm import causal_lm_config, llm_class, read_tokenizer
from vidllm.vision.loading import count_tower_weights, describe_tower, read_tower
from vidllm.vision.tower import Tower, TowerSize, TowerSource

_LLAVA_PROJECTOR = {
    r".*mm_projector\.0\.": "linear_1.",
    r".*mm_projector\.2\.": "linear_2.",
    r".*image_newline": "newline",
}


class Composed(ModelFamily):
    """The family of LLaVA-style models whose tower, connector and LLM are each stored on their own."""

    def __init__(self, spec: ModelSpec) -> None:
        folder = spec.llm.files(weights=False)
        config = causal_lm_config(self._stored_llm_config(folder), spec.llm_config)
        super().__init__(spec, config, read_tokenizer(folder, spec.chat_template))
        self.preprocessing, patches, vision_dim = describe_tower(self.tower_source(spec.tower), spec.tower_layer)
        source = spec.connector_source.files(weights=False) if spec.connector_source else None
        self.dims = ConnectorDims(patches, vision_dim, config.get_text_config().hidden_size, source)

    @classmethod
    def tower_source(cls, weights: WeightsRef) -> TowerSource:
        """Return how the tower is stored in these files."""
        return TowerSource(weights)

    def _processor(self, video: SamplingConfig, max_tokens: int | None) -> Processor:
        with torch.device("meta"):
            layout = self.new_connector().layout
        if (most := video.num_frames or video.max_frames or DEFAULT_MAX_FRAMES) < layout.frames_per_group:
            key = "video.num_frames" if video.num_frames else "video.max_frames"
            raise VidllmError(
                f"{key} is {most}, less than one clip of {layout.frames_per_group} "
                "frames. Raise it, or lower the connector's frames per clip, such as model.connector.clip_frames."
            )
        if self.spec.anyres:
            return AnyResProcessor(
                self.chat, layout, self.preprocessing, self.spec.anyres, self.dims, video, max_tokens
            )
        return ComposedProcessor(self.chat, layout, self.preprocessing.resize, video, max_tokens)

    def tower_size(self) -> TowerSize:
        weights, width = count_tower_weights(self.tower_source(self.spec.tower)), self.dims.vision_dim
        return TowerSize(weights, layers=weights / (12 * width**2), hidden_elements=self.dims.patches * width)

    def _read_tower(self, dtype: torch.dtype) -> Tower:
        return read_tower(self.tower_source(self.spec.tower), self.spec.tower_layer, dtype)

    def new_connector(self) -> Connector:
        return build_connector(self.spec.connector, self.dims)

    def connector_weights(self, seed: int) -> Mapping[str, torch.Tensor]:
        saved = self.spec.connector_weights
        if saved and saved.files().is_dir():
            return read_tensors(saved.files(), self._key_map("connector", saved))
        with seeded(seed):  # They are drawn unsharded and on the CPU, so they do not depend on the sharding.
            connector = self.new_connector()
        if saved:
            return self._llava_projector(saved.files(), connector)
        source = self.spec.connector_source
        return {**connector.state_dict(), **(connector.pretrained_weights(source) if source else {})}

    def _read_llm(self, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
        return load_model(llm_class(config), self.spec.llm.files(), config, dtype, self._key_map("llm", self.spec.llm))

    @classmethod
    def _key_map(cls, part: str, weights: WeightsRef) -> Mapping[str, str] | None:
        """Return how to pick a part's weights out of a larger model's, or None if the files hold only that part."""
        return None

    def _stored_llm_config(self, folder: Path) -> PreTrainedConfig:
        return read_config(folder)

    def _llava_projector(self, file: Path, new: Connector) -> Mapping[str, torch.Tensor]:
        stored = read_tensors(file, _LLAVA_PROJECTOR)
        if self.spec.connector.type != "mlp" or not stored:
            raise VidllmError(f"model.init_from: {file} must be LLaVA's two-layer mm_projector, for the mlp connector.")
        return {"newline": new.state_dict()["newline"]} | stored  # LLaVA-1.5 has no newline.
