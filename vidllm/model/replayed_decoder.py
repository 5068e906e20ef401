"""Run the decoder's forward and backward pass as two CUDA graphs, for micro-batches that are too small to fill a GPU.

A graph has fixed shapes and addresses. So a micro-batch is padded to one of a few sizes, with sequences that nothing
reads, and is copied into buffers that all the graphs share.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from vidllm.compat.torch import add_each, to_device
from vidllm.config import TrainConfig
from vidllm.model.fast_path import FastPath
from vidllm.model.graphs import recording, rehearsing
from vidllm.model.llm import decoder_layers, linear_attention_layers
from vidllm.model.traits import LlmTraits
from vidllm.types import AttentionLayout, MicroBatch


def can_replay_training(traits: LlmTraits, fast_path: FastPath, train: TrainConfig) -> bool:
    """Say whether a pass does the same work for any samples of one total length, with all its activations kept."""
    text = traits.config.get_text_config()
    saves_memory = True in (train.recompute, train.offload_activations) or bool(train.tile_tokens)
    has_own_calls = getattr(text, "attention_dropout", 0) or linear_attention_layers(text)  # They follow the lengths.
    return fast_path.replays and not (saves_memory or has_own_calls)


def padded_lengths(lengths: Sequence[int]) -> tuple[int, ...]:
    """Return the lengths with sequences of padding. There are eight totals, and one count, for each doubling."""
    count = max(1 << len(lengths).bit_length(), 8)
    needed = sum(lengths) + count - len(lengths)
    step = max((1 << needed.bit_length()) // 16, 128)
    return *lengths, *[1] * (count - len(lengths) - 1), -needed % step + 1


class _Passes(NamedTuple):
    forward: Callable[[], None]
    backward: Callable[[], None]


class ReplayedDecoder:
    """Stands in for the decoder in training. Each forward pass must have its backward pass before the next.

    The trained weights must have gradients that stay in place, and the backward pass adds to those.
    """

    def __init__(self, llm: PreTrainedModel, traits: LlmTraits, most_tokens: int) -> None:
        self._decoder = llm.get_decoder()
        self._layers = decoder_layers(llm)
        self._add_extras = traits.add_extras
        self._trained = [weight for layer in self._layers for weight in layer.parameters() if weight.requires_grad]
        self._most_tokens = most_tokens
        like = llm.get_input_embeddings().weight.detach()
        # The embeddings, and then any further inputs.
        self._inputs = like.new_zeros(1 + traits.extra_inputs, most_tokens, like.shape[1])
        self._input_gradients = torch.zeros_like(self._inputs)
        self._outputs = torch.zeros_like(self._inputs[0])
        self._output_gradients = torch.zeros_like(self._outputs)
        self._indices: dict[object, torch.Tensor] = {}
        self._graphs: dict[object, _Passes] = {}
        self._pool: Any = None
        self._latest: torch.Tensor | None = None
        self._pending: tuple[torch.Tensor, torch.Tensor] | None = None

    def takes(self, batch: MicroBatch) -> bool:
        """Say whether a micro-batch is small enough, and needs no mask."""
        is_plain = bool(batch.samples) and not batch.attention.branches
        return is_plain and sum(padded_lengths(batch.attention.lengths)) <= self._most_tokens

    def __call__(self, batch: MicroBatch, embeds: torch.Tensor, extras: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return the last hidden states [label tokens, llm_dim]."""
        device = embeds.device
        lengths = padded_lengths(batch.attention.lengths)
        padding = [(0, 0)] * (batch.position_ids.ndim - 1) + [(0, sum(lengths) - len(embeds))]
        positions = self._in_place(np.pad(batch.position_ids, padding)[..., None, :])
        ends = self._in_place(np.cumsum([0, *lengths], dtype=np.int32))
        dense = [torch.zeros_like(embeds).index_copy(0, to_device(batch.visual_positions, device), x) for x in extras]
        passes = self._passes(
            partial(self._forward, AttentionLayout(lengths), positions, ends), (positions.shape, len(ends))
        )
        return _Replay.apply(self, passes, torch.stack([embeds, *dense]), to_device(batch.logit_positions, device))

    def run_forward(self, passes: _Passes, inputs: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
        """Return the hidden states at the `kept` positions."""
        self._inputs[:, : inputs.shape[1]] = inputs
        self._inputs[:, inputs.shape[1] :] = 0
        self._latest = kept
        passes.forward()
        return self._outputs[kept]

    def run_backward(self, passes: _Passes, gradient: torch.Tensor, kept: torch.Tensor, tokens: int) -> torch.Tensor:
        """Return the inputs' gradient."""
        assert kept is self._latest, "Another forward pass has taken the place of this one's activations."
        self._output_gradients.zero_().index_copy_(0, kept, gradient)
        passes.backward()
        return self._input_gradients[:, :tokens].clone()

    def _in_place(self, array: np.ndarray) -> torch.Tensor:
        """Copy indices into the one tensor of their shape."""
        values = to_device(array, self._inputs.device)
        if array.shape not in self._indices:
            self._indices[array.shape] = torch.empty_like(values)
        return self._indices[array.shape].copy_(values)

    def _passes(self, forward: Callable[[], None], shape: object) -> _Passes:
        """Return the graphs for a shape. The first micro-batch of all is their rehearsal, and runs as it is."""
        if self._pool is None:
            self._pool = torch.cuda.graph_pool_handle()
            return _Passes(rehearsing()(forward), rehearsing()(self._backward))
        if shape not in self._graphs:
            with recording(self._pool) as forward_graph:
                forward()
            with recording(self._pool) as backward_graph:
                self._backward()
            self._graphs[shape] = _Passes(forward_graph.replay, backward_graph.replay)
        return self._graphs[shape]

    @torch.enable_grad()
    def _forward(self, layout: AttentionLayout, positions: torch.Tensor, ends: torch.Tensor) -> None:
        tokens = sum(layout.lengths)
        inputs = self._inputs[:, :tokens].detach().requires_grad_()
        embeds, *extras = inputs.unbind()
        adding: AbstractContextManager[None] = nullcontext()
        if self._add_extras:
            adding = self._add_extras(self._layers, extras, torch.arange(tokens, device=inputs.device))
        with adding:
            hidden = self._decoder(
                inputs_embeds=embeds[None],
                position_ids=positions,
                use_cache=False,
                attention_layout=layout,
                sequence_ends=ends,
            ).last_hidden_state[0]
        self._outputs[:tokens] = hidden.detach()
        self._pending = inputs, hidden

    def _backward(self) -> None:
        assert self._pending is not None
        inputs, hidden = self._pending
        self._pending = None
        tokens = len(hidden)
        of_inputs, *of_weights = torch.autograd.grad(hidden, [inputs, *self._trained], self._output_gradients[:tokens])
        self._input_gradients[:, :tokens] = of_inputs
        add_each([weight.grad for weight in self._trained], of_weights)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        ctx.decoder, ctx.passes, inputs, ctx.kept = arguments
        ctx.tokens = inputs.shape[1]
        return ctx.decoder.run_forward(ctx.passes, inputs, ctx.kept)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, None, torch.Tensor, None]:
        return None, None, ctx.decoder.run_backward(ctx.passes, gradients[0], ctx.kept, ctx.tokens), None
