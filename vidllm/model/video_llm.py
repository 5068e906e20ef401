"""The connector and the LLM: everything that DeepSpeed shards. The tower is not part of it."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, PreTrainedModel

from vidllm.compat import patched
from vidllm.compat.transformers import attention_implementation, generating, set_attention_implementation
from vidllm.model.activations.checkpointing import apply_activation_checkpointing
from vidllm.model.activations.policy import ActivationPolicy
from vidllm.model.connectors.base import Connector
from vidllm.model.connectors.chunked import ChunkedConnector
from vidllm.model.fast_path import FastPath
from vidllm.model.llm import decoder_layers
from vidllm.model.ops.attention import PACKED
from vidllm.model.ops.deepstack import adding_deepstack
from vidllm.model.ops.linear_attention import keep_linear_attention_apart
from vidllm.model.ops.log_probs import chunked_log_probs, token_log_probs
from vidllm.model.ops.router_loss import router_losses
from vidllm.model.ops.transfer import to_device
from vidllm.types import MicroBatch

Features = Sequence[torch.Tensor]
"""The tower's output for each visual input of a micro-batch: [frames, patches, vision_dim]."""
ChoosePolicy = Callable[[MicroBatch, Features], ActivationPolicy]


class ModelOutput(NamedTuple):
    """What an objective computes its loss from."""

    log_probs: torch.Tensor  # [label tokens], in fp32
    router_losses: torch.Tensor | None = None  # [sequences]; only in training, and with train.router_aux_loss


class Embeddings(NamedTuple):
    """What the LLM takes for a micro-batch."""

    inputs: torch.Tensor  # [tokens, llm_dim]
    deepstack: Sequence[torch.Tensor]  # [visual tokens, llm_dim] for each of the first layers, in Qwen3-VL


class VideoLLM(nn.Module):
    """A connector and an LLM, which together turn a micro-batch and its features into log-probabilities or answers.

    Under ZeRO-3 every method is collective. Each enters the same sharded modules equally often for any micro-batch.
    """

    def __init__(self, chunked: ChunkedConnector, llm: PreTrainedModel, fast_path: FastPath) -> None:
        super().__init__()
        self.chunked, self.llm, self.fast_path = chunked, llm, fast_path
        self._layers = decoder_layers(llm)
        self._llm_arguments = set(inspect.signature(llm.forward).parameters)
        # transformers' SDPA leaves out the cap on attention scores.
        capped = getattr(llm.config.get_text_config(), "attn_logit_softcapping", None)
        self._unpacked_attention = "eager" if capped else attention_implementation(llm)
        set_attention_implementation(llm, PACKED if fast_path.packing else self._unpacked_attention)
        if fast_path.packing:
            keep_linear_attention_apart(self._layers)

    @property
    def connector(self) -> Connector:
        """The connector itself, without its chunking."""
        return self.chunked.connector

    @property
    def device(self) -> torch.device:
        """Where the model computes. Its weights may be offloaded elsewhere."""
        return self.chunked.dummy_features.device

    def leaves(self) -> list[nn.Module]:
        """Return the modules that ZeRO-3 should fetch in one piece."""
        return [self.chunked, *self._layers]

    def forward(self, batch: MicroBatch, features: Features, choose_policy: ChoosePolicy | None = None) -> ModelOutput:
        """Return the log-probability of each of `batch.target_ids`.

        `choose_policy` is asked how to save activation memory, after the connector has run. By default all is kept.
        """
        embeds = self.embed(batch, features)
        policy = choose_policy(batch, features) if choose_policy else ActivationPolicy()
        target_ids = to_device(batch.target_ids, self.device)
        if self.fast_path.router_loss and self.training:
            logits, outputs = self._run_llm(batch, embeds, policy, output_router_logits=True)
            balance = router_losses(self.llm, outputs.router_logits, batch.attention.lengths)
            return ModelOutput(token_log_probs(logits, target_ids), balance)
        if not (tile := self.fast_path.loss_tile_tokens):
            return ModelOutput(token_log_probs(self._run_llm(batch, embeds, policy)[0], target_ids))
        # For this pass the head returns log-probabilities in place of logits. Its tiles are then inside its one call,
        # so their number makes no collective call and may differ between ranks.
        head, compiled = self.llm.get_output_embeddings(), self.fast_path.fused_kernels
        tiled = partial(chunked_log_probs, head.forward, target_ids=target_ids, tile_tokens=tile, compiled=compiled)
        with patched(head, "forward", tiled):
            return ModelOutput(self._run_llm(batch, embeds, policy)[0])

    def logits(self, batch: MicroBatch, features: Features) -> torch.Tensor:
        """Return [len(batch.logit_positions), vocabulary]."""
        return self._run_llm(batch, self.embed(batch, features), ActivationPolicy())[0]

    def embed(self, batch: MicroBatch, features: Features) -> Embeddings:
        """Return the text's embeddings, with the connector's tokens at their positions."""
        anchor = self.chunked.dummy_features.new_zeros((), requires_grad=torch.is_grad_enabled())
        tokens = self.chunked(anchor, features, batch)
        # Unused tokens, such as the newline after any frame but the last, go to a spare position past the end.
        embeds = self.llm.get_input_embeddings()(to_device(np.append(batch.input_ids, 0), self.device))
        tokens, *deepstack = tokens.split(embeds.shape[1], dim=1) if tokens.shape[1] > embeds.shape[1] else [tokens]
        positions = to_device(batch.visual_positions % len(embeds), self.device)
        return Embeddings(embeds.index_copy(0, positions, tokens)[:-1], deepstack)

    @torch.no_grad()
    def generate(
        self, batch: MicroBatch, features: Features, config: GenerationConfig, **options: Any
    ) -> list[list[int]]:
        """Return the tokens of an answer to each prompt, without its stop token. `options` go to transformers."""
        lengths = list(batch.attention.lengths)
        inputs, deepstack = self.embed(batch, features)
        prompts = inputs.split(lengths)
        padded = np.arange(len(inputs)) + np.repeat(np.cumsum(max(lengths) - np.array(lengths)), lengths)
        mask = _pad_left([prompt.new_ones(len(prompt), dtype=torch.long) for prompt in prompts])
        if "position_ids" in self._llm_arguments:
            positions = to_device(batch.position_ids, self.device).movedim(-1, 0).split(lengths)
            options["position_ids"] = _pad_left(positions).movedim((0, 1), (-2, -1))  # [..., prompts, tokens]
        with (
            generating(self.llm, self._unpacked_attention),
            self._adding(deepstack, padded[batch.visual_positions]),
        ):
            answers = self.llm.generate(
                inputs_embeds=_pad_left(prompts), attention_mask=mask, generation_config=config, **options
            )
        return [list(takewhile(lambda id_: id_ not in config.eos_token_id, ids)) for ids in answers.tolist()]

    def _run_llm(
        self, batch: MicroBatch, embeds: Embeddings, policy: ActivationPolicy, **options: Any
    ) -> tuple[torch.Tensor, Any]:
        """Return what the head gives at `batch.logit_positions`, and all of the LLM's outputs."""
        positions = to_device(batch.logit_positions, self.device)
        options |= {"inputs_embeds": embeds.inputs[None], "use_cache": False}
        if "position_ids" in self._llm_arguments:
            options["position_ids"] = to_device(batch.position_ids, self.device).unsqueeze(-2)
        if self.fast_path.packing:
            options["attention_layout"] = batch.attention
        used_positions = positions if self.fast_path.tiling else None
        with (
            apply_activation_checkpointing(self._layers, policy, self.device, used_positions),
            self._adding(embeds.deepstack, batch.visual_positions),
        ):
            if "logits_to_keep" in self._llm_arguments:
                outputs = self.llm(**options, logits_to_keep=positions)
                return outputs.logits[0], outputs
            outputs = self.llm(**options)
            return outputs.logits[0, positions], outputs

    def _adding(self, deepstack: Sequence[torch.Tensor], positions: np.ndarray) -> AbstractContextManager[None]:
        if not deepstack:
            return nullcontext()
        return adding_deepstack(self._layers, deepstack, to_device(positions, self.device))


def greedy_decoding(stop_ids: list[int], max_new_tokens: int) -> GenerationConfig:
    """Return the settings for always taking the likeliest token."""
    return GenerationConfig(
        do_sample=False, use_cache=True, max_new_tokens=max_new_tokens, eos_token_id=stop_ids, pad_token_id=stop_ids[0]
    )


def _pad_left(sequences: Sequence[torch.Tensor]) -> torch.Tensor:
    return pad_sequence(list(sequences), batch_first=True, padding_side="left")
