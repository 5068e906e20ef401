"""Build the parts that a spec describes, in ordinary memory. Training, inference and export all start here."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from vidllm.artifacts.manifest import ModelSpec
from vidllm.artifacts.tensors import ONEVISION, read_config, read_tensors
from vidllm.config import SamplingConfig
from vidllm.data.processing.processor import Processor
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.errors import VidllmError, format_list
from vidllm.model.connectors import build_connector
from vidllm.model.connectors.base import ConnectorDims
from vidllm.model.connectors.llama_vid import INSIDE_INSTRUCTBLIP
from vidllm.model.llm import empty_llm, load_llm, read_llm_config, read_tokenizer
from vidllm.model.lora import add_adapters, merge_adapters, read_adapters
from vidllm.model.video_llm import VideoLLM
from vidllm.vision.loading import describe_tower, load_tower
from vidllm.vision.tower import Tower

_INSIDE_ONEVISION = {r"(model\.)?multi_modal_projector\.": "", r"(model\.)?image_newline": "newline"}
_INSIDE_LLAVA = {
    r".*mm_projector\.0\.": "linear_1.",
    r".*mm_projector\.2\.": "linear_2.",
    r".*image_newline": "newline",
}


class Assembly:
    """Making one reads configs and the tokenizer. No weight is read until a method asks for it."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        folder = spec.llm.files(weights=False)
        self.llm_config = read_llm_config(folder, spec.llm_config)
        tokenizer, embeddings = (
            read_tokenizer(folder, spec.chat_template),
            self.llm_config.get_text_config().vocab_size,
        )
        self.chat = ChatFormat(tokenizer, spec.chat_template_kwargs, embeddings)
        self.preprocessing, patches, width = describe_tower(spec.tower, spec.tower_layer)
        bert = spec.bert.files(weights=False) if spec.bert else None
        self.shape = ConnectorDims(patches, width, self.llm_config.get_text_config().hidden_size, bert)

    @cached_property
    def stop_ids(self) -> list[int]:
        return list({self.chat.end_of_turn: 0, self.chat.tokenizer.eos_token_id or self.chat.end_of_turn: 0})

    def check_vocabulary(self) -> None:
        """Refuse a tokenizer that has tokens for which the LLM has no embedding."""
        tokenizer, embeddings = self.chat.tokenizer, self.llm_config.get_text_config().vocab_size
        # No user added these: a tokenizer's class adds its default tokens, and a text-only Gemma 3 has an image token.
        defaults = (argument.default for argument in inspect.signature(type(tokenizer)).parameters.values())
        unused = [getattr(tokenizer, "image_token", None), *defaults]
        if beyond := sorted(t for t, id_ in tokenizer.get_vocab().items() if id_ >= embeddings and t not in unused):
            raise VidllmError(
                f"The tokenizer of {self.spec.llm.name} has {len(tokenizer):,} tokens, but the LLM has an "
                f"embedding for only {embeddings:,}, and none for {format_list(beyond)}. Call "
                "`model.resize_token_embeddings(len(tokenizer))` and save the model again, or remove those tokens."
            )

    def processor(self, video: SamplingConfig, max_tokens: int) -> Processor:
        with torch.device("meta"):
            layout = self.new_connector().layout
        if video.max_frames < layout.frames_per_group:
            raise VidllmError(
                f"video.max_frames is {video.max_frames}, less than one clip of {layout.frames_per_group} frames. "
                "Raise it, or lower model.connector.clip_frames."
            )
        return Processor(self.chat, layout, self.preprocessing.resize, video, max_tokens)

    def tower(self, dtype: torch.dtype) -> Tower:
        return load_tower(self.spec.tower, self.spec.tower_layer, dtype)

    def llm(self, dtype: torch.dtype) -> Any:
        """Return the LLM with the adapters of earlier stages folded in, and without its own."""
        llm = load_llm(self.spec.llm.files(), self.llm_config, dtype)
        for adapter in self.spec.merged:
            llm = merge_adapters(llm, adapter.files())
        return llm

    def new_connector(self) -> Any:
        return build_connector(self.spec.connector, self.shape)

    def build_on_meta(self) -> tuple[Any, Any]:
        """Return the connector and the LLM, with its adapters, as shapes without memory."""
        with torch.device("meta"):
            connector, llm = self.new_connector(), empty_llm(copy.deepcopy(self.llm_config), torch.float32)
            if self.spec.lora:
                add_adapters(llm, self.spec.lora)
        return connector, llm

    def connector_weights(self, seed: int) -> Mapping[str, torch.Tensor]:
        """New weights are drawn whole and on the CPU, so they depend on the seed and not on the sharding."""
        path = self.spec.connector_weights.files() if self.spec.connector_weights else None
        if path and path.is_dir():
            inside = (path / "config.json").is_file() and read_config(path).model_type == ONEVISION
            return read_tensors(path, _INSIDE_ONEVISION if inside else None)
        with seeded(seed):
            connector = self.new_connector()
        if path:
            return self._llava_projector(path, connector)
        return connector.state_dict() | (
            connector.pretrained(self.spec.bert.files(part=INSIDE_INSTRUCTBLIP)) if self.spec.bert else {}
        )

    def model(self, dtype: torch.dtype) -> VideoLLM:
        """Return the trained connector and LLM, whole, for inference."""
        connector, llm = self.new_connector(), self.llm(dtype)
        try:
            connector.load_state_dict(self.connector_weights(seed=0))
            if self.spec.lora and self.spec.adapter:
                add_adapters(llm, self.spec.lora)
                base = {name: tensor for name, tensor in llm.state_dict().items() if ".lora_" not in name}
                llm.load_state_dict(base | dict(read_adapters(self.spec.adapter.files())))
        except RuntimeError as error:
            raise VidllmError(f"The saved weights do not fit the model: {' '.join(str(error).split())[:600]}") from None
        return VideoLLM(connector.to(dtype), llm).eval().requires_grad_(False)

    def save_llm_files(self, folder: Path, dtype: torch.dtype) -> None:
        """Write all of an LLM's folder but its weights."""
        self.llm_config.dtype = dtype
        self.llm_config.save_pretrained(folder)
        self.chat.tokenizer.save_pretrained(folder)

    def _llava_projector(self, path: Path, new: Any) -> Mapping[str, torch.Tensor]:
        stored = read_tensors(path, _INSIDE_LLAVA)
        if self.spec.connector.type != "mlp" or not stored:
            raise VidllmError(f"model.init_from: {path} must be LLaVA's two-layer mm_projector, for the mlp connector.")
        return {"newline": new.newline.detach()} | stored  # LLaVA-1.5 has no newline.


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
