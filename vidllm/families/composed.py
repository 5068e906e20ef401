"""Models that are put together from any tower, connector and LLM."""

import copy
from collections.abc import Mapping
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import ModelSpec
from vidllm.artifacts.tensors import load_model, read_config, read_tensors
from vidllm.config import SamplingConfig
from vidllm.data.processing.processor import Processor
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.errors import VidllmError
from vidllm.families.base import ModelFamily
from vidllm.families.building import seeded
from vidllm.model.connectors import build_connector
from vidllm.model.connectors.base import Connector, ConnectorDims
from vidllm.model.llm import causal_lm_config, empty_llm, llm_class, read_tokenizer
from vidllm.model.lora import merge_adapters
from vidllm.vision.loading import describe_tower, read_tower
from vidllm.vision.tower import Tower, TowerSource

_LLAVA_PROJECTOR = {
    r".*mm_projector\.0\.": "linear_1.",
    r".*mm_projector\.2\.": "linear_2.",
    r".*image_newline": "newline",
}


class Composed(ModelFamily):
    """The family of LLaVA-style models whose tower, connector and LLM are each stored on their own."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        folder = spec.llm.files(weights=False)
        self.llm_config = causal_lm_config(self._stored_llm_config(folder), spec.llm_config)
        text = self.llm_config.get_text_config()
        self.chat = ChatFormat(read_tokenizer(folder, spec.chat_template), spec.chat_template_kwargs, text.vocab_size)
        self.preprocessing, patches, vision_dim = describe_tower(self.tower_source(spec.tower), spec.tower_layer)
        source = spec.connector_source.files(weights=False) if spec.connector_source else None
        self.dims = ConnectorDims(patches, vision_dim, text.hidden_size, source)

    @classmethod
    def tower_source(cls, weights: WeightsRef) -> TowerSource:
        return TowerSource(weights)

    def processor(self, video: SamplingConfig, max_tokens: int | None = None) -> Processor:
        with torch.device("meta"):
            layout = self.new_connector().layout
        if video.max_frames < layout.frames_per_group:
            raise VidllmError(
                f"video.max_frames is {video.max_frames}, less than one clip of {layout.frames_per_group} frames. "
                "Raise it, or lower the connector's frames per clip, such as model.connector.clip_frames."
            )
        return Processor(self.chat, layout, self.preprocessing.resize, video, max_tokens)

    def load_tower(self, dtype: torch.dtype) -> Tower:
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

    def empty_llm(self, dtype: torch.dtype) -> PreTrainedModel:
        return empty_llm(copy.deepcopy(self.llm_config), dtype)

    def load_llm(self, dtype: torch.dtype) -> PreTrainedModel:
        config, key_map = self.llm_config, self._key_map("llm", self.spec.llm)
        llm = load_model(llm_class(config), self.spec.llm.files(), config, dtype, key_map)
        for adapter in self.spec.merged:
            llm = merge_adapters(llm, adapter.files())
        return llm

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
