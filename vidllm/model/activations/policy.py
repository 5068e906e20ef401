"""Estimate the memory of a micro-batch's activations, and choose the cheapest way to make them fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import torch
from transformers import PreTrainedConfig

from vidllm.config import TrainConfig
from vidllm.model.fast_path import TILE_ELEMENTS, FastPath
from vidllm.model.graphs import graph_memory
from vidllm.model.llm import attention_sizes
from vidllm.model.ops.attention_shapes import equal_head_groups, mask_elements
from vidllm.model.ops.losses import COMPILED_LOGITS
from vidllm.model.ops.sequence_parallel import head_shares
from vidllm.model.traits import GEMMA_4
from vidllm.types import MicroBatch, SequenceGroup

MEMORY_FRACTION = 0.9
"""The fraction of a GPU's memory that is planned for. The rest is for the allocator's gaps and for errors here."""
_MOST_HEAD_GROUPS = 4  # With more, the MLP's backward pass would be the peak all the same.


class ActivationPolicy(NamedTuple):
    """How one micro-batch saves activation memory. Layers count from the first, whose activations live longest."""

    checkpointed_layers: int = 0
    """How many decoder layers use activation checkpointing."""
    offloaded_layers: int = 0
    """How many of those offload their input to the CPU."""
    mlp_tile_tokens: int | None = None
    """How many tokens each MLP takes at a time, if not all."""
    kept_attention_layers: int = 0
    """How many of the checkpointed layers keep attention's output, and so recompute all but attention."""
    head_groups: int = 1
    """How many calls attention's heads are divided among."""


@dataclass(frozen=True)
class ActivationMemoryEstimator:
    """Estimates an LLM's activation memory by arithmetic on its sizes. The constants were fitted to Qwen2.5."""

    depth: int
    hidden: int
    query_dim: int
    """The width of all query heads together."""
    key_dim: int
    """The width of all key heads together."""
    mlp_dim: int
    vocabulary: int
    element_bytes: int
    fused_kernels: bool
    tiling: bool
    head_trains: bool
    other_attention: int = 0
    """What else attention keeps for each token: the inputs of its norms, or linear attention's intermediate values."""
    routed_dim: int = 0
    """In a mixture of experts, the width of all copies of a token that go to its experts."""
    fused_experts: bool = False
    other_mlp: int = 0
    """What else such a mixture keeps for each token: the router's probabilities, and a shared expert's values."""
    can_keep_attention: bool = False
    heads: tuple[int, int] = (1, 1)
    """The number of query heads, and of key heads."""
    exchanged_dim: int = 0
    """Under sequence parallelism, the width of the buffers that one exchange needs for each of a rank's tokens."""

    @classmethod
    def of(
        cls, llm_config: PreTrainedConfig, fast_path: FastPath, element_bytes: int, head_trains: bool
    ) -> "ActivationMemoryEstimator":
        """Return the estimator for an LLM whose activations have `element_bytes` bytes each."""
        text = llm_config.get_text_config()
        dense = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
        routed = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 0
        experts = (getattr(text, "moe_intermediate_size", None) or dense) * routed
        shared = getattr(text, "shared_expert_intermediate_size", None) or 0
        has_dense = not routed or not fast_path.fused_experts or getattr(text, "mlp_only_layers", None)
        heads, key_heads, query_dim, key_dim = attention_sizes(text)
        other = (1 if fast_path.fused_kernels else 3) * (query_dim + key_dim) if "qwen3" in text.model_type else 0
        if "qwen3_5" in text.model_type:  # transformers' own linear attention keeps many values in fp32.
            each = 7 if fast_path.fused_linear_attention else 14 if fast_path.packing else 45
            other = each * text.linear_num_value_heads * text.linear_value_head_dim
        mlp_dim = max(dense if has_dense else 0, experts)
        if text.model_type in GEMMA_4:
            mlp_dim, other = _gemma_4_widths(text, experts, query_dim, key_dim, fast_path.fused_kernels)
            other += fast_path.fused_experts * (1 if fast_path.fused_kernels else 2) * dense  # It is beside them.
        return cls(
            depth=text.num_hidden_layers,
            hidden=text.hidden_size,
            query_dim=query_dim,
            key_dim=key_dim,
            mlp_dim=mlp_dim,
            vocabulary=text.vocab_size,
            element_bytes=element_bytes,
            fused_kernels=fast_path.fused_kernels,
            tiling=fast_path.tiling,
            head_trains=head_trains,
            other_attention=other,
            routed_dim=text.hidden_size * routed,
            fused_experts=fast_path.fused_experts,
            other_mlp=2 * (getattr(text, "num_experts", None) or 0) + (4 * shared + text.hidden_size) * bool(shared),
            can_keep_attention=fast_path.packing,
            heads=(heads, key_heads),
        )

    def split_over(self, ranks: int) -> "ActivationMemoryEstimator":
        """Return the estimator for a rank's own tokens. In attention it has all tokens, of the most heads of any."""
        if ranks == 1:
            return self
        queries, keys = (max(map(len, shares)) for shares in zip(*head_shares(*self.heads, ranks), strict=True))
        query_dim = self.query_dim * ranks * queries // self.heads[0]
        key_dim = self.key_dim * ranks * keys // self.heads[1]
        return replace(self, query_dim=query_dim, key_dim=key_dim, exchanged_dim=2 * (query_dim + 2 * key_dim))

    def with_branches(self) -> "ActivationMemoryEstimator":
        """Return the estimator for shared prefixes, whose branches attend to a copy of all keys and values."""
        return replace(self, other_attention=self.other_attention + round(2.5 * self.key_dim))

    def peak_bytes(self, tokens: int, label_tokens: int, policy: ActivationPolicy) -> float:
        """Return the highest of three peaks in backward: at the head, the top layer, and a recomputed layer."""
        state = tokens * self.hidden
        fused = self.fused_kernels
        # Attention saves its inputs and outputs; unfused norms also save theirs in fp32.
        attention = (4.2 if fused else 12) * state + tokens * (
            2 * self.query_dim + 2.2 * self.key_dim + self.other_attention
        )
        mlp, mlp_work = self._mlp_widths()
        kept = self.depth - policy.checkpointed_layers
        inputs = policy.checkpointed_layers - policy.offloaded_layers
        skipped = tokens - label_tokens if self.tiling and kept else 0  # Positions that the last MLP leaves out.
        outputs = 1.1 * policy.kept_attention_layers * tokens * self.query_dim  # With their padding and log-sum-exp.
        held = inputs * state + outputs + kept * (attention + 0.35 * fused * state) + (kept * tokens - skipped) * mlp

        logits = min(label_tokens, TILE_ELEMENTS // self.vocabulary) if self.tiling else label_tokens
        logits *= self.vocabulary
        peaks = [held + 3 * state + logits * (2.2 if fused and logits >= COMPILED_LOGITS else 7)]
        tile = min(policy.mlp_tile_tokens or tokens, tokens)
        attending = (2 + 4 / policy.head_groups) * state + tokens * self.exchanged_dim
        joined = 1.4 * tokens * self.query_dim if policy.head_groups > 1 else 0  # Copies of the groups' outputs.
        if kept:
            freed = attention if self.tiling else 0  # Then the top MLP that runs on all positions is the last but one.
            peaks.append(held + max(attending, 3 * state + tile * mlp_work - freed))
        if policy.checkpointed_layers:
            work = max(attending, 2 * state + joined + tile * (mlp + mlp_work))
            peaks.append(max(inputs - 1, 1) * state + outputs + attention + work)
        head_gradient = 2 * self.vocabulary * self.hidden if self.head_trains else 0
        return self.element_bytes * (max(peaks) + head_gradient)

    def _mlp_widths(self) -> tuple[int, int]:
        """Return how many values an MLP keeps for each token, and how many more its backward pass holds."""
        if self.fused_experts:
            return 2 * self.mlp_dim + self.other_mlp, 2 * (self.mlp_dim + self.routed_dim)
        return (3 if self.fused_kernels else 4) * self.mlp_dim + 2 * self.routed_dim + self.other_mlp, 2 * self.mlp_dim

    def cheapest(self, tokens: int, label_tokens: int, budget_bytes: float, train: TrainConfig) -> ActivationPolicy:
        """Return the fastest policy that the settings allow and that fits the budget, or else the smallest."""
        policies = self._policies(train)
        peak = partial(self.peak_bytes, tokens, label_tokens)
        # Groups of heads, which come last, save nothing where the MLP is the peak.
        smallest = min(policies[-2:], key=peak) if policies[-1].head_groups > 1 else policies[-1]
        return next((policy for policy in policies if peak(policy) <= budget_bytes), smallest)

    def _policies(self, train: TrainConfig) -> list[ActivationPolicy]:
        """Return the allowed policies, from the fastest to the one that saves most."""
        tile = train.tile_tokens if self.tiling else None
        # Of all that a layer computes, attention's output saves the most time for its size.
        keeps = self.can_keep_attention and train.recompute == "auto"
        checkpointing = [ActivationPolicy(n, 0, tile, n * keeps) for n in self._layer_counts(train.recompute)]
        tile = tile or (TILE_ELEMENTS // self.mlp_dim if self.tiling else None)
        tiling = [ActivationPolicy(self.depth, 0, tile, n) for n in range(self.depth * keeps, 0, -1)]
        offloading = [ActivationPolicy(self.depth, n, tile) for n in self._layer_counts(train.offload_activations)]
        if tile:  # On a small card even one tile's work matters.
            offloading += [offloading[-1]._replace(mlp_tile_tokens=max(tile // parts, 1)) for parts in (2, 4)]
        groups = equal_head_groups(self.heads[1], _MOST_HEAD_GROUPS)
        if groups > 1 and self.can_keep_attention and not self.exchanged_dim:
            offloading.append(offloading[-1]._replace(head_groups=groups))
        if train.offload_activations is True:
            return offloading
        return checkpointing if train.recompute is False else checkpointing + tiling + offloading

    def _layer_counts(self, setting: bool | Literal["auto"]) -> Sequence[int]:
        if setting == "auto":
            return range(self.depth + 1)
        return [self.depth if setting else 0]


def _gemma_4_widths(text: PreTrainedConfig, experts: int, query_dim: int, key_dim: int, fused: bool) -> tuple[int, int]:
    """Return its MLPs' mean width, and what its further norms, per-layer inputs and two-way attention keep."""
    wide = text.use_double_wide_mlp * text.num_kv_shared_layers / text.num_hidden_layers
    per_layer = getattr(text, "hidden_size_per_layer_input", None) or 0
    norms = 2 + bool(per_layer) + 4 * bool(experts)
    two_way = 9 * query_dim if text.use_bidirectional_attention else 0
    of_norms = (1 if fused else 4) * (norms * text.hidden_size + query_dim + key_dim)
    of_router = 3 * text.hidden_size * bool(experts)
    other = of_norms + of_router + (4 if fused else 10) * per_layer + two_way
    return round(text.intermediate_size * (1 + wide)) + experts, other


@dataclass(frozen=True)
class PolicyChooser:
    """Chooses each micro-batch's policy from the memory that is free on this rank.

    It is collective in a sequence group, whose ranks meet again in each layer that they recompute.
    """

    estimator: ActivationMemoryEstimator
    train: TrainConfig
    device: torch.device
    gathered_weights: int = 0
    """The most weights that ZeRO-3 holds unsharded at a time, which activations must leave room for."""
    sharded_parameters: Sequence[torch.Tensor] = ()
    sequence_group: SequenceGroup | None = None

    def __call__(self, batch: MicroBatch, features: Sequence[torch.Tensor]) -> ActivationPolicy:
        """Return the policy. Call this once the batch's embeddings are in memory."""
        element = self.estimator.element_bytes
        tokens = len(batch.input_ids)
        present = sum(weight.numel() for weight in self.sharded_parameters) if self.gathered_weights else 0
        weights_to_come = element * max(self.gathered_weights - present, 0)  # A weight that is not gathered is empty.
        gradients_to_come = 2 * sum(tensor.nbytes for tensor in features if tensor.requires_grad)
        embeddings = element * tokens * self.estimator.hidden  # The estimate counts them, as the first layer's input.
        budget = free_memory(self.device) + embeddings - weights_to_come - gradients_to_come
        estimator = self.estimator.with_branches() if batch.attention.branches else self.estimator
        budget -= element * mask_elements(batch.attention)
        label_tokens = len(batch.target_ids)
        if ranks := self.sequence_group:
            counts, label_counts, budgets = zip(*ranks.gather((tokens, label_tokens, budget)), strict=True)
            tokens = max(counts)
            label_tokens = max(label_counts)
            budget = min(budgets)
        return estimator.cheapest(tokens, label_tokens, budget, self.train)

    def spare_memory(self, batch: MicroBatch) -> float:
        """Not collective. Return what the LLM leaves free if it keeps all its activations, or 0 if it may not."""
        if self.sequence_group or self.train.recompute is True or self.train.offload_activations is True:
            return 0
        estimator = self.estimator.with_branches() if batch.attention.branches else self.estimator
        activations = estimator.peak_bytes(len(batch.input_ids), len(batch.target_ids), ActivationPolicy())
        others = estimator.element_bytes * (self.gathered_weights + mask_elements(batch.attention))
        return free_memory(self.device) - activations - others


def free_memory(device: torch.device) -> float:
    """Return how many more bytes this process can count on, within `train.gpu_memory`. It does not wait for the GPU."""
    if device.type != "cuda":
        return math.inf
    cap = torch.cuda.get_per_process_memory_fraction() * torch.cuda.get_device_properties().total_memory
    available = min(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved(), cap)
    return MEMORY_FRACTION * available - torch.cuda.memory_allocated() - graph_memory()
