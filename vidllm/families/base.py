"""What the rest of vidllm needs to know of a family of models, and the LLM's side, which all families share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Literal, Self

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from vidllm.artifacts.manifest import ModelSpec
from vidllm.artifacts.tensors import DTYPES
from vidllm.config import Precision, SamplingConfig
from vidllm.data.processing.chat_template import Placeholders
from vidllm.data.processing.media_format import MediaFormat
from vidllm.data.processing.processor import Processor
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.errors import VidllmError
from vidllm.families.hearing import Hearing, WhisperHearing
from vidllm.model import lora, quantization
from vidllm.model.connectors.base import Connector, ConnectorDims
from vidllm.model.traits import LlmTraits
from vidllm.vision.tower import Preprocessing, Tower, TowerSize

_MOST_TEXT_TOKENS = 2048
_PRECISIONS: dict[str, Precision] = {"bfloat16": "bf16", "float16": "fp16"}

Part = Literal["tower", "connector", "llm"]


class Family(ABC):
    """Builds the parts of the model that a spec describes, and prepares its inputs.

    Making one reads configs and the tokenizer. No weight is read until a method asks for it.
    """

    preprocessing: Preprocessing
    dims: ConnectorDims
    has_own_processor: ClassVar[bool] = False
    """Whether it comes with a trained connector and a processor, whose `fps` and `max_frames` are the defaults."""
    rates: ClassVar[tuple[float, float] | None] = None
    """The default learning rate of weights and of adapters, if they are not the settings' own."""
    llm_like: ClassVar[str | None] = None
    """See `LlmTraits.like`."""
    generate_arguments: ClassVar[str] = ""
    """What transformers' `generate` needs to compute as training did, written as Python's keyword arguments."""

    def __init__(
        self,
        spec: ModelSpec,
        llm_config: PreTrainedConfig,
        tokenizer: PreTrainedTokenizerBase,
        placeholders: Placeholders | None = None,
    ) -> None:
        """`llm_config` and `tokenizer` are as they are stored. `spec.added_tokens` are added here."""
        self.spec = spec
        self._stored_config = llm_config
        self.llm_config = copy.deepcopy(llm_config)
        known = tokenizer.get_vocab() if spec.added_tokens else {}
        text = self.llm_config.get_text_config()
        new = [token for token in spec.added_tokens if token not in known]
        tokenizer.add_tokens(new)
        ids = tokenizer.convert_tokens_to_ids(new)
        # InternVL3 lacks embeddings for some of its own tokens.
        first = min([*ids, text.vocab_size] if self.has_own_processor else ids, default=0)
        self.new_token_ids = range(first, ids[-1] + 1) if new else range(0)
        """The added tokens that the stored LLM lacks."""
        text.vocab_size = max(text.vocab_size, self.new_token_ids.stop)
        if getattr(text, "hidden_size_per_layer_input", None) and new:
            text.vocab_size_per_layer_input = text.vocab_size
        self.llm_traits = self._llm_traits(self.llm_config)
        self.chat = ChatFormat(
            tokenizer, spec.chat_template_kwargs, text.vocab_size, placeholders, spec.format_2_samples
        )

    @property
    def loading_class(self) -> str:
        """The name of transformers' class with which users load an export."""
        return "AutoModelForImageTextToText"

    @property
    def added_hearing(self) -> WhisperHearing | None:
        """What `model.audio_tower` has added to it, if anything."""
        spec = self.spec
        return WhisperHearing(spec.audio_tower, spec.sound_connector, self.dims.llm_dim) if spec.audio_tower else None

    @property
    def hearing(self) -> Hearing | None:
        """Its encoder and its format for sound, if it hears."""
        return self.added_hearing

    def with_weights(self, spec: ModelSpec) -> Self:
        """Return the family of a spec that differs only in its adapters or its quantisation, and read nothing again."""
        other = copy.copy(self)
        other.spec = spec
        return other

    def processor(self, video: SamplingConfig, max_tokens: int | None = None, trained: int | None = None) -> Processor:
        """Return what turns samples into this model's token ids, positions and pixels.

        Video settings are lowered until a video fits into `max_tokens`. A served model has no such limit, and lowers
        them for the one that it was `trained` with, so that it gets the same frames.
        """
        limit = None if self.spec.format_2_frames else max_tokens or trained

        hearing = self.hearing

        def make_format(video: SamplingConfig) -> MediaFormat:
            if video.sound and not hearing:
                raise VidllmError("video.sound is true, but this model cannot hear. Set model.audio_tower.")
            if limit:
                unlimited = self.media_format(video, None)
                if unlimited.largest_video().tokens > limit:
                    video = unlimited.settings_within(limit - min(limit // 8, _MOST_TEXT_TOKENS))
            return self.media_format(video, max_tokens)

        return Processor(self.chat, make_format, video, max_tokens, hearing.format if hearing else None)

    @abstractmethod
    def media_format(self, video: SamplingConfig, max_tokens: int | None) -> MediaFormat:
        """Return the format with exactly these settings."""

    @abstractmethod
    def connector_growth(self) -> float:
        """Return the memory that the connector keeps for backward, as a multiple of its features'."""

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

    def _llm_traits(self, config: PreTrainedConfig) -> LlmTraits:
        """Return the traits of the LLM with this config."""
        return LlmTraits(config, self.llm_like)

    def stored_name(self, part: Part, name: str) -> str:
        """Return what a part's weight is called in the model that peft loads the adapters onto."""
        return name if part == "llm" else f"{part}.{name}"

    def load_tower(self, dtype: torch.dtype) -> Tower:
        """Return the frozen tower on the CPU, with the adapters of earlier stages merged in, and without its own."""
        tower = self._read_tower(dtype)
        for adapter in self.spec.merged_into_tower:
            lora.merge_adapters(tower, adapter.files(), partial(self.stored_name, "tower"))
        return tower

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
            lora.make_room(llm, self.new_token_ids)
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


def stored_precision(config: Mapping[str, Any]) -> Precision:
    """Return the type of a pretrained model's weights, from the content of its config.json."""
    names = (
        section.get(key) for section in (config, config.get("text_config") or {}) for key in ("dtype", "torch_dtype")
    )
    return _PRECISIONS.get(next(filter(None, names), ""), "fp32")
