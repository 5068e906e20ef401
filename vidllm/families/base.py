"""What the rest of vidllm needs to know of a family of models, and the LLM's side, which all families share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import Manifest, ModelSpec
from vidllm.artifacts.tensors import DTYPES
from vidllm.config import Precision, SamplingConfig
from vidllm.data.processing.chat_template import Placeholders
from vidllm.data.processing.processor import Processor
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.model import lora, new_tokens, quantization
from vidllm.model.connectors.base import Connector, ConnectorDims
from vidllm.model.llm import empty_llm
from vidllm.vision.tower import Preprocessing, Tower, TowerSize

CHECKED_POSITIONS = 8
"""On how many of a prompt's last positions an export's logits are compared."""
_MOST_TEXT_TOKENS = 2048
_PRECISIONS: dict[str, Precision] = {"bfloat16": "bf16", "float16": "fp16"}

Part = Literal["tower", "connector", "llm"]


class ModelFamily(ABC):
    """Builds the parts of the model that a spec describes, and prepares its inputs.

    Making one reads configs and the tokenizer. No weight is read until a method asks for it.
    """

    preprocessing: Preprocessing
    dims: ConnectorDims
    frames_per_feature = 1
    deepstack_layers = 0
    """How many of the LLM's layers get visual features beside its input. The connector gives them all side by side."""

    def __init__(
        self,
        spec: ModelSpec,
        llm_config: PreTrainedConfig,
        tokenizer: PreTrainedTokenizerBase,
        placeholders: Placeholders | None = None,
    ) -> None:
        """`llm_config` and `tokenizer` are as they are stored. `spec.added_tokens` are added here."""
        self.spec, self._stored_config, self.llm_config = spec, llm_config, copy.deepcopy(llm_config)
        known, text = tokenizer.get_vocab() if spec.added_tokens else {}, self.llm_config.get_text_config()
        tokenizer.add_tokens(new := [token for token in spec.added_tokens if token not in known])
        ids = tokenizer.convert_tokens_to_ids(new)
        first = min([*ids, text.vocab_size] if spec.family else ids, default=0)  # InternVL3 lacks some of its own.
        self.new_token_ids = range(first, ids[-1] + 1) if new else range(0)
        """The added tokens that the stored LLM lacks."""
        text.vocab_size = max(text.vocab_size, self.new_token_ids.stop)
        self.chat = ChatFormat(
            tokenizer, spec.chat_template_kwargs, text.vocab_size, placeholders, spec.format_2_samples
        )

    def processor(self, video: SamplingConfig, max_tokens: int | None = None) -> Processor:
        """Return what turns samples into this model's token ids, positions and pixels.

        Its video settings are lowered until a video fits into `max_tokens`, so that a served model, which has no such
        limit, gets the same frames.
        """
        if max_tokens and not self.spec.format_2_frames:
            unlimited = self._processor(video, None)
            if unlimited.largest_video().tokens > max_tokens:
                video = unlimited.settings_within(max_tokens - min(max_tokens // 8, _MOST_TEXT_TOKENS))
        return self._processor(video, max_tokens)

    @abstractmethod
    def _processor(self, video: SamplingConfig, max_tokens: int | None) -> Processor:
        """Return the processor with exactly these settings."""

    @abstractmethod
    def tower_size(self) -> TowerSize:
        """Return how large the tower is, without reading its weights."""

    @abstractmethod
    def new_connector(self) -> Connector:
        """Return a connector whose weights are yet to be loaded."""

    @abstractmethod
    def connector_weights(self, seed: int) -> Mapping[str, torch.Tensor]:
        """Return the connector's weights: the saved ones, or new ones that depend on the seed alone."""

    @abstractmethod
    def _read_tower(self, dtype: torch.dtype) -> Tower:
        """Return the tower as it is stored."""

    @abstractmethod
    def _read_llm(self, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
        """Return the LLM as it is stored."""

    def stored_name(self, part: Part, name: str) -> str:
        """Return what a part's weight is called in the model that peft loads the adapters onto."""
        return name if part == "llm" else f"{part}.{name}"

    def save_processor(self, folder: Path, saved: ModelSpec) -> None:
        """Write what `processor` refers to in the spec that is being `saved`, if the family has such a folder."""
        raise NotImplementedError

    def load_tower(self, dtype: torch.dtype) -> Tower:
        """Return the frozen tower on the CPU, with the adapters of earlier stages merged in, and without its own."""
        tower = self._read_tower(dtype)
        for adapter in self.spec.merged_into_tower:
            lora.merge_adapters(tower, adapter.files(), partial(self.stored_name, "tower"))
        return tower

    def empty_llm(self, dtype: torch.dtype) -> PreTrainedModel:
        """Return an LLM whose weights are yet to be loaded. Under `zero.Init` it is partitioned as it is built."""
        return empty_llm(copy.deepcopy(self.llm_config), dtype)

    def load_llm(self, dtype: torch.dtype, quantize_on: torch.device | None = None) -> PreTrainedModel:
        """Return the pretrained LLM on the CPU, with the adapters of earlier stages merged in, and without its own.

        A quantised model has its linear layers in 4 bits on the device `quantize_on`, or else their values in `dtype`.
        """
        spec = self.spec
        is_quantized = spec.quantize or spec.merged_into_quantized
        # The 4 bits come from the weights as they are stored, so that they are the same in every precision.
        llm = self._read_llm(
            self._stored_config, DTYPES[stored_precision(spec.llm.stored_config())] if is_quantized else dtype
        )
        if self.new_token_ids:
            new_tokens.make_room(llm, self.new_token_ids)
        for number, adapter in enumerate(spec.merged):
            if number in spec.merged_into_quantized:
                quantization.round_weights(llm)
            lora.merge_adapters(llm, adapter.files(), partial(self.stored_name, "llm"))
        if spec.quantize and quantize_on:
            quantization.quantize(llm, quantize_on, dtype)
        elif spec.quantize:
            quantization.round_weights(llm)
        for parameter in llm.parameters() if is_quantized else ():  # Buffers, such as RoPE's, keep their type.
            parameter.data = parameter.data.to(dtype)
        return llm


class ReleasedFamily(ModelFamily):
    """A family that transformers has a class for. Its models can be started from, and exported to."""

    title: str
    """Its name, as its makers write it."""

    @classmethod
    @abstractmethod
    def describe_pretrained(cls, weights: WeightsRef, config: Mapping[str, Any]) -> Manifest:
        """Return the manifest for a model as transformers stores it, from the content of its config.json."""

    @classmethod
    @abstractmethod
    def export(cls, model: ModelFamily, manifest: Manifest, folder: Path) -> Manifest:
        """Write a model in this family's transformers format, or raise `UnsupportedModel` and write nothing."""

    @classmethod
    @abstractmethod
    def transformers_logits(cls, folder: Path, dtype: torch.dtype, frames: np.ndarray, question: str) -> torch.Tensor:
        """Return the logits [CHECKED_POSITIONS, vocabulary] that transformers alone gives for an export."""


class UnsupportedModel(Exception):
    """A transformers class cannot express the model. The message says why."""


def stored_precision(config: Mapping[str, Any]) -> Precision:
    """Return the type of a released model's weights, from the content of its config.json."""
    names = (own.get(key) for own in (config, config.get("text_config") or {}) for key in ("dtype", "torch_dtype"))
    return _PRECISIONS.get(next(filter(None, names), ""), "fp32")
