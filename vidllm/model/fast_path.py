"""Decide which optimisations apply to an LLM. Training, inference and `vidllm plan` all ask here."""

from dataclasses import dataclass
from importlib.util import find_spec

from vidllm.artifacts.tensors import DTYPES
from vidllm.config import TrainConfig
from vidllm.errors import VidllmError
from vidllm.model.llm import linear_attention_layers
from vidllm.model.ops.experts import ALIGNMENT
from vidllm.model.ops.fused_linear_attention import can_fuse
from vidllm.model.ops.losses import load_balancing_function
from vidllm.model.traits import LlmTraits

MAX_TOKENS = 16384
"""In a micro-batch, by default. A narrow LLM has up to twice as many, if their activations fit."""
TILE_ELEMENTS = 1 << 28
"""The size of a tile's widest tensor: half a GiB in 16 bits, and enough to fill a GPU."""


@dataclass(frozen=True)
class FastPath:
    """The optimisations that an LLM runs with. They change speed, memory and rounding, and nothing else."""

    max_tokens: int | None
    """The limit for a micro-batch of several samples. None if samples cannot be packed."""
    loss_tile_tokens: int | None
    """How many tokens' logits are held at a time. None if neither the loss nor the MLPs can run in tiles."""
    fused_kernels: bool
    router_loss: bool
    """Whether training also needs the load-balancing loss of a mixture of experts."""
    splits: bool = False
    """Whether several ranks split each sequence."""
    replays: bool = False
    """Whether its passes may be recorded as CUDA graphs."""
    fused_experts: bool = False
    fused_linear_attention: bool = False
    """Whether training takes fla-core's kernels."""
    needs_own_attention: bool = False

    @property
    def own_attention(self) -> bool:
        """Whether the LLM runs vidllm's attention, with all sequences of a micro-batch in one row."""
        return self.packing or self.splits or self.needs_own_attention

    @property
    def packing(self) -> bool:
        """Whether a micro-batch may hold several samples."""
        return self.max_tokens is not None

    @property
    def tiling(self) -> bool:
        """Whether the MLPs and the loss may run on a part of the tokens at a time."""
        return self.loss_tile_tokens is not None

    @classmethod
    def choose(cls, traits: LlmTraits, train: TrainConfig, gpu_kernels: bool, longest: int | None = None) -> "FastPath":
        """Return all that the architecture and these settings allow, for samples of up to `longest` tokens."""
        fast = train.kernels == "fast"
        text = traits.config.get_text_config()
        kind = traits.config.model_type
        router_loss = train.router_aux_loss is not None
        if router_loss and not (load_balancing_function(traits.causal_class) and hasattr(text, "num_experts_per_tok")):
            raise VidllmError(
                f"train.router_aux_loss is set, but transformers has no load-balancing loss for {kind} models. "
                "Remove the setting."
            )
        if train.sequence_parallel > 1 and not traits.can_split:
            raise VidllmError(
                f"train.sequence_parallel is set, but {kind} models join tokens by more than plain causal attention, "
                "as linear attention does, so their sequences cannot be split. Remove the setting."
            )
        # The host's work for a micro-batch is the same at any length, so a narrow LLM needs long ones to fill a GPU.
        max_tokens = train.max_tokens or MAX_TOKENS * (2 if text.hidden_size <= 2048 else 1)
        if longest is None and traits.dynamic_rope_from:
            longest = traits.dynamic_rope_from
            max_tokens = min(max_tokens, longest)  # A longer sample is then alone in its micro-batch.
        loss_tile = min(train.tile_tokens or TILE_ELEMENTS, TILE_ELEMENTS // text.vocab_size)
        # The routers' loss needs each router to see the whole micro-batch in one call. Their jitter works in place.
        tiles = fast and traits.can_tile and not router_loss and not getattr(text, "router_jitter_noise", 0)
        widths = traits.expert_widths
        packs = fast and traits.can_pack(longest)
        has_linear_attention = gpu_kernels and packs and bool(linear_attention_layers(text))
        return cls(
            max_tokens=max_tokens if packs else None,
            loss_tile_tokens=loss_tile if tiles else None,
            fused_kernels=fast and gpu_kernels and traits.can_fuse and find_spec("liger_kernel") is not None,
            router_loss=router_loss,
            splits=train.sequence_parallel > 1,
            replays=fast and gpu_kernels and traits.can_replay and train.sequence_parallel == 1,
            fused_experts=fast and widths is not None and all(width % ALIGNMENT == 0 for width in widths),
            fused_linear_attention=has_linear_attention and can_fuse(text.hidden_act, DTYPES[train.precision]),
            needs_own_attention=traits.needs_own_attention,
        )
