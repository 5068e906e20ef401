"""LLaMA-VID's connector."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoTokenizer, InstructBlipQFormerConfig, InstructBlipQFormerModel

from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.tensors import read_config, read_tensors
from vidllm.config import LlamaVidConfig
from vidllm.errors import VidllmError, format_list
from vidllm.model.connectors.base import Connector, ConnectorDims, from_grid
from vidllm.types import FrameGroup, VisualTokenLayout

MAX_QUESTION_TOKENS = 256
_INSTRUCTBLIP = ("instructblip", "instructblipvideo")
_INSIDE_INSTRUCTBLIP = {r"(model\.)?qformer\.": "qformer.", r"(model\.)?query_tokens": "queries"}
_FROM_BERT = (
    "vocab_size hidden_size num_hidden_layers num_attention_heads intermediate_size hidden_act hidden_dropout_prob "
    "attention_probs_dropout_prob max_position_embeddings layer_norm_eps pad_token_id"
)


class LlamaVid(Connector):
    """A connector that gives each frame a context token, guided by the question, and pooled content tokens."""

    config_class = LlamaVidConfig

    def __init__(self, config: LlamaVidConfig, dims: ConnectorDims) -> None:
        super().__init__()
        assert dims.source is not None
        self.dims = dims
        self.grid = config.grid
        self.layout = VisualTokenLayout(tokens_per_group=1 + config.grid**2, per_question=True)
        self.source_config = read_config(dims.source)
        self.from_instructblip = self.source_config.model_type in _INSTRUCTBLIP
        self.tokenizer = AutoTokenizer.from_pretrained(self._tokenizer_folder(dims.source), truncation_side="left")
        sizes = self._qformer_config()
        queries = self.source_config.num_query_tokens if self.from_instructblip else config.queries
        self.queries = nn.Parameter(torch.randn(1, queries, sizes.hidden_size) * sizes.initializer_range)
        self.qformer = InstructBlipQFormerModel(sizes)
        self.norm = nn.LayerNorm(dims.vision_dim)
        # InstructBLIP's cross-attention was made for its own tower's width.
        fits = sizes.encoder_hidden_size == dims.vision_dim
        self.adapt = nn.Identity() if fits else nn.Linear(dims.vision_dim, sizes.encoder_hidden_size)
        self.query = nn.Linear(sizes.hidden_size, dims.vision_dim)
        self.key = nn.Linear(dims.vision_dim, dims.vision_dim, bias=False)  # Softmax would cancel a bias.
        self.context = nn.Linear(dims.vision_dim, dims.llm_dim)
        self.content = nn.Sequential(
            nn.Linear(dims.vision_dim, dims.llm_dim), nn.GELU(), nn.Linear(dims.llm_dim, dims.llm_dim)
        )
        if config.freeze_qformer:
            self.qformer.requires_grad_(False)
            self.queries.requires_grad_(False)

    def forward(self, features: torch.Tensor, groups: Sequence[FrameGroup]) -> torch.Tensor:
        patches = features[:, 0]  # [frames, patches, width]
        longest = min(MAX_QUESTION_TOKENS, self.qformer.config.max_position_embeddings)
        # BERT's tokenizer drops white space; this keeps a question that is empty from skipping the text layers.
        texts = [group.question or self.tokenizer.unk_token for group in groups]
        text = self.tokenizer(
            texts, padding=True, padding_side="right", truncation=True, max_length=longest, return_tensors="pt"
        )
        count = self.queries.shape[1]
        guided = self.qformer(
            text.input_ids.to(patches.device),
            attention_mask=F.pad(text.attention_mask, (count, 0), value=1).to(patches.device),
            query_embeds=self.queries.repeat(len(patches), 1, 1),
            encoder_hidden_states=self.adapt(self.norm(patches)),
        ).last_hidden_state[:, :count]
        scores = self.query(guided) @ self.key(patches).mT * self.dims.vision_dim**-0.5  # [frames, queries, patches]
        context = self.context(scores.softmax(-1).mean(1, keepdim=True) @ patches)
        content = self.content(from_grid(F.adaptive_avg_pool2d(self.dims.to_grid(patches), self.grid)))
        return torch.cat([context, content], dim=1)

    def pretrained_weights(self, source: WeightsRef) -> dict[str, torch.Tensor]:
        """Return the weights that come from BERT or InstructBLIP, by this module's names."""
        folder = source.files(part=_INSIDE_INSTRUCTBLIP)
        names = [f"qformer.{name}" for name, _ in self.qformer.named_parameters()]
        if self.from_instructblip:
            stored = read_tensors(folder, _INSIDE_INSTRUCTBLIP)
            sources = {name: name for name in [*names, "queries"]}
        else:
            stored = read_tensors(folder, {r"bert\.": "", "": ""})
            stored = {re.sub("gamma$", "weight", re.sub("beta$", "bias", name)): t for name, t in stored.items()}
            sources = {name: _bert_name(name) for name in names if "crossattention" not in name}
        if missing := sorted(set(sources.values()) - stored.keys()):
            raise VidllmError(
                f"model.connector.bert: {folder} lacks weights: {format_list(missing)}. Get a complete copy."
            )
        return {name: stored[theirs] for name, theirs in sources.items()}

    def save_source(self, folder: Path) -> None:
        """Write what it takes to build this connector again: its source's config and tokenizer."""
        self.source_config.save_pretrained(folder)
        self.tokenizer.save_pretrained(self._tokenizer_folder(folder))

    def _tokenizer_folder(self, folder: Path) -> Path:
        return folder / "qformer_tokenizer" if self.from_instructblip else folder

    def _qformer_config(self) -> Any:
        if self.from_instructblip:
            return self.source_config.qformer_config
        if self.source_config.model_type != "bert":
            raise VidllmError(f"model.connector.bert is a {self.source_config.model_type}. Use a BERT or InstructBLIP.")
        sizes = {key: getattr(self.source_config, key) for key in _FROM_BERT.split()}
        return InstructBlipQFormerConfig(**sizes, encoder_hidden_size=self.dims.vision_dim, cross_attention_frequency=2)


def _bert_name(name: str) -> str:
    """Return what BERT calls a weight of the Q-Former. The queries' MLPs start as copies of the text's."""
    for ours, theirs in [
        ("qformer.", ""),
        ("attention.attention", "attention.self"),
        ("layernorm", "LayerNorm"),
        ("_query", ""),
    ]:
        name = name.replace(ours, theirs)
    return name
