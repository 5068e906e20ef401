"""How much memory a row's activations take, and the cheapest way to make them fit. Arithmetic only."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from vidllm.config import TrainConfig

# A tile's widest tensor has about this many elements: half a GiB in 16 bits, and enough to fill a GPU.
_TILE_ELEMENTS = 1 << 28
MEMORY_FRACTION = 0.9
"""The share of a GPU's memory that is planned for. The rest is for the allocator's gaps and for errors here."""


class ActivationPolicy(NamedTuple):
    """What a row gives up for memory. It is always the first layers, whose backward pass comes last."""

    checkpointed_layers: int = 0
    offloaded_layers: int = 0
    """Recomputed layers whose input waits on the host."""
    mlp_tile: int | None = None


@dataclass(frozen=True)
class ActivationMemoryEstimator:
    depth: int
    hidden: int
    keys: int
    """Width of all key heads together."""
    inner: int
    vocabulary: int
    element: int
    fused: bool
    tileable: bool
    head_trains: bool

    @classmethod
    def of(
        cls, config: Any, element: int, fused: bool, tileable: bool, head_trains: bool = True
    ) -> "ActivationMemoryEstimator":
        config = config.get_text_config()
        hidden, heads = config.hidden_size, config.num_attention_heads
        keys = (getattr(config, "head_dim", None) or hidden // heads) * (
            getattr(config, "num_key_value_heads", 0) or heads
        )
        inner = getattr(config, "intermediate_size", None) or 4 * hidden
        inner = max(inner, getattr(config, "moe_intermediate_size", inner) * getattr(config, "num_experts_per_tok", 1))
        depth = config.num_hidden_layers
        return cls(depth, hidden, keys, inner, config.vocab_size, element, fused, tileable, head_trains)

    @property
    def loss_tile(self) -> int:
        return _TILE_ELEMENTS // self.vocabulary

    def peak(self, tokens: int, labelled: int, policy: ActivationPolicy) -> float:
        """Return bytes, at the highest of three moments in backward: the head, the top layer, a recomputed layer."""
        state = tokens * self.hidden
        # Attention saves its inputs and outputs; unfused norms also save theirs in fp32.
        attention = (6.2 if self.fused else 14) * state + 2.2 * tokens * self.keys
        mlp = (3 if self.fused else 4) * self.inner
        kept, inputs = self.depth - policy.checkpointed_layers, policy.checkpointed_layers - policy.offloaded_layers
        unused = tokens - labelled if self.tileable and kept else 0  # Positions that the last MLP skips.
        held = inputs * state + kept * attention + (kept * tokens - unused) * mlp

        logits = min(labelled, self.loss_tile) if self.tileable else labelled
        moments = [held + 3 * state + logits * self.vocabulary * (2.2 if self.fused else 7)]
        tile = min(policy.mlp_tile or tokens, tokens)
        if kept:
            freed = attention * self.tileable  # Then the top whole MLP is the last but one.
            moments.append(held + max(6 * state, 3 * state + 2 * tile * self.inner - freed))
        if policy.checkpointed_layers:
            work = max(6 * state, 2 * state + tile * (mlp + 2 * self.inner))
            moments.append(max(inputs - 1, 1) * state + attention + work)
        return self.element * (max(moments) + 2 * self.vocabulary * self.hidden * self.head_trains)

    def choose(
        self,
        tokens: int,
        labelled: int,
        room: float,
        recompute: bool | Literal["auto"] = "auto",
        offload: bool | Literal["auto"] = "auto",
        tile: int | None = None,
    ) -> ActivationPolicy:
        """Return the cheapest that these settings allow and that fits in `room` bytes, or else the thriftiest."""
        depth = self.depth
        counts = {True: [depth], False: [0], "auto": range(depth + 1)}
        tile = tile if self.tileable else None
        options = [ActivationPolicy(count, 0, tile) for count in counts[offload is True or recompute]]
        if options[-1].checkpointed_layers:
            tile = tile or (_TILE_ELEMENTS // self.inner if self.tileable else None)
            thriftier = [ActivationPolicy(depth, count, tile) for count in counts[offload]]
            options = thriftier if offload is True else options + thriftier
        return next((policy for policy in options if self.peak(tokens, labelled, policy) <= room), options[-1])


def row_tokens(train: TrainConfig, hidden: int) -> int:
    """The host's work for a row does not depend on its length, so a narrow LLM needs long rows to keep a GPU busy."""
    return train.max_tokens or (32768 if hidden <= 2048 else 16384)
