"""The connector and the LLM: everything that DeepSpeed shards. The tower is no part of it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from vidllm.config import TrainConfig
from vidllm.model.activations.checkpointing import Layers
from vidllm.model.activations.free_memory import free_memory
from vidllm.model.activations.policy import ActivationMemoryEstimator, ActivationPolicy, row_tokens
from vidllm.model.connectors.chunked import ChunkedConnector
from vidllm.model.llm import decoder_layers
from vidllm.model.ops import kernels
from vidllm.model.ops.attention import PACKED, AttentionLayout, can_pack
from vidllm.model.ops.log_probs import TiledHead, token_losses
from vidllm.model.ops.router_loss import RouterLoss
from vidllm.model.ops.transfer import to_device
from vidllm.types import MicroBatch, VisualTokenLayout


class VideoLLM(nn.Module):
    """Each method enters the same modules the same number of times for any row, given the same `chunks`."""

    def __init__(
        self, connector: Any, llm: Any, train: TrainConfig | None = None, fused: bool = False, gathered: float = 0
    ) -> None:
        """`train` says how to save memory and whether to take the fast path. `fused` puts in GPU kernels.

        `gathered` is the most weights that ZeRO-3 holds whole at a time, which activations must leave room for.
        """
        super().__init__()
        self.chunked, self.llm, self._train = ChunkedConnector(connector), llm, train or TrainConfig()
        self.layout: VisualTokenLayout = connector.layout
        fast, text = self._train.kernels == "fast", llm.config.get_text_config()
        self.packed = fast and can_pack(llm.config, type(llm))
        self.max_tokens = row_tokens(self._train, text.hidden_size) if self.packed else 1
        """The limit for a row of several samples."""
        self.context: int | None = getattr(text, "max_position_embeddings", None)
        # transformers' SDPA leaves out the cap on attention scores.
        capped = getattr(text, "attn_logit_softcapping", None)
        self._own_attention = "eager" if capped else llm.config._attn_implementation
        llm.config._attn_implementation = PACKED if self.packed else self._own_attention
        if fused:
            kernels.fuse(llm)
        self._router_loss = RouterLoss(llm) if self._train.router_aux_loss else None
        # The routers' loss needs each router to see the whole row in one call.
        tileable = fast and kernels.can_tile(llm.config) and not self._router_loss
        head_trains = self._train.lr.llm is not None and not hasattr(llm, "peft_config")
        self._estimator = ActivationMemoryEstimator.of(llm.config, llm.dtype.itemsize, fused, tileable, head_trains)
        self._gathered, self._weights = gathered, list(self.parameters()) if gathered else []
        self._layers = Layers(decoder_layers(llm), tileable)
        tile = min(self._train.tile_tokens or sys.maxsize, self._estimator.loss_tile)
        self._head = TiledHead(llm.get_output_embeddings(), tile, fused) if tileable else None

    @property
    def connector(self) -> Any:
        return self.chunked.connector

    def leaves(self) -> list[nn.Module]:
        """Return the modules that ZeRO-3 should fetch in one piece."""
        return [self.chunked, *decoder_layers(self.llm)]

    def forward(
        self,
        row: MicroBatch,
        features: torch.Tensor,
        chunks: int,
        generation: dict[str, Any] | None = None,
        with_router_loss: bool = False,
    ) -> Any:
        """Return the loss of each labelled token, or with `generation` its answers.

        With `with_router_loss`, also return the sum of the samples' load-balancing losses.
        All enter here because ZeRO-3 starts its record of module calls at the outermost forward.
        """
        if generation is not None:
            return self._generate(row, features, chunks, **generation)
        targets = to_device(row.targets, features)
        if with_router_loss and self._router_loss:
            logits, outputs = self._decode(row, features, chunks, output_router_logits=True)
            return token_losses(logits, targets), self._router_loss(outputs.router_logits, row.lengths) * bool(
                row.samples
            )
        if self._head is None:
            return token_losses(self.logits(row, features, chunks), targets)
        with self._head.against(targets):
            return self.logits(row, features, chunks)

    def logits(self, row: MicroBatch, features: torch.Tensor, chunks: int = 1) -> torch.Tensor:
        """Return [labelled, vocabulary]: the head runs on no other position."""
        return self._decode(row, features, chunks)[0]

    def _decode(self, row: MicroBatch, features: torch.Tensor, chunks: int, **options: Any) -> tuple[torch.Tensor, Any]:
        """Return the logits of the labelled positions, and all of the LLM's outputs."""
        positions = np.concatenate([np.arange(length) for length in row.lengths])
        logit_positions = to_device(row.logit_positions, features)
        inputs: dict[str, Any] = {"inputs_embeds": self._embed(row, features, chunks)[None], "use_cache": False}
        policy = self._policy(row, features, inputs["inputs_embeds"])
        if self.packed:
            inputs |= {"position_ids": to_device(positions, features)[None], "segments": AttentionLayout(row.lengths)}
        with self._layers.row(policy, logit_positions):
            if not self.llm._supports_logits_to_keep():
                outputs = self.llm(**inputs, **options)
                return outputs.logits[0, logit_positions], outputs
            outputs = self.llm(**inputs, **options, logits_to_keep=logit_positions)
            return outputs.logits[0], outputs

    def _policy(self, row: MicroBatch, features: torch.Tensor, embeds: torch.Tensor) -> ActivationPolicy:
        # A partitioned weight is empty. The footprint counts the embeddings, as the first layer's input.
        to_gather = max(self._gathered - sum(weight.numel() for weight in self._weights), 0)
        to_come = to_gather * embeds.itemsize + 2 * features.nbytes * features.requires_grad
        train, room = self._train, free_memory(features.device) + embeds.nbytes - to_come
        settings = train.recompute, train.offload_activations, train.tile_tokens
        return self._estimator.choose(len(row.ids), len(row.targets), room, *settings)

    def _embed(self, row: MicroBatch, features: torch.Tensor, chunks: int) -> torch.Tensor:
        """Return [tokens, hidden], with the connector's tokens in their slots."""
        anchor = features.new_zeros((), requires_grad=torch.is_grad_enabled())
        tokens = self.chunked(anchor, features, row, chunks).flatten(0, 1)
        # Unused tokens, such as the newline after any frame but the last, go to a spare position past the end.
        embeds = self.llm.get_input_embeddings()(to_device(np.append(row.ids, 0), features))
        return embeds.index_copy(0, to_device(row.slots.ravel() % len(embeds), features), tokens)[:-1]

    def _generate(
        self,
        row: MicroBatch,
        features: torch.Tensor,
        chunks: int,
        stop_ids: list[int],
        max_new_tokens: int,
        **options: Any,
    ) -> list[list[int]]:
        """Answer each sample of the row greedily, in one batch with a key-value cache."""
        prompts = list(self._embed(row, features, chunks).split(row.lengths))
        mask = pad_sequence([p.new_ones(len(p), dtype=torch.long) for p in prompts], True, padding_side="left")
        # The model's own defaults, such as a repetition penalty, would make this something other than greedy.
        self.llm.generation_config = GenerationConfig(
            do_sample=False, max_new_tokens=max_new_tokens, eos_token_id=stop_ids, pad_token_id=stop_ids[0]
        )
        with self._unpacked(), self._layers.row(ActivationPolicy(), logit_positions=None):
            embeds = pad_sequence(prompts, batch_first=True, padding_side="left")
            answers = self.llm.generate(inputs_embeds=embeds, attention_mask=mask, use_cache=True, **options).tolist()
        return [ids[: next((i for i, id_ in enumerate(ids) if id_ in stop_ids), len(ids))] for ids in answers]

    @contextmanager
    def _unpacked(self) -> Iterator[None]:
        before, self.llm.config._attn_implementation = self.llm.config._attn_implementation, self._own_attention
        try:
            yield
        finally:
            self.llm.config._attn_implementation = before
