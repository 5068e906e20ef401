"""Qwen3-VL and Qwen3.5, dense and as mixtures of experts: Qwen2-VL's design, with timestamps in the prompt."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.image_utils import SizeDict

from vidllm.artifacts.manifest import ModelSpec
from vidllm.compat import patched
from vidllm.data.processing.chat_template import Placeholders
from vidllm.families.models.qwen2_vl import Qwen2Vl, Qwen2VlFormat
from vidllm.families.qwen_vision import Mergers
from vidllm.model.connectors.base import Connector
from vidllm.model.traits import LlmTraits
from vidllm.types import FramePlan


class Qwen3VlFormat(Qwen2VlFormat):
    """Its limit on pixels is for the whole video, so more frames are smaller frames."""

    states_times = True

    def _limit_tokens(self, videos: Any, tokens: int) -> None:
        pixels = tokens * self.frames_per_group * self._token_side**2
        videos.size = SizeDict(shortest_edge=min(videos.size["shortest_edge"], pixels), longest_edge=pixels)

    def position_ids(self, plans: Sequence[FramePlan], owners: np.ndarray, input_ids: np.ndarray) -> np.ndarray:
        """Return [3, tokens]. Each run of visual tokens is one picture, and the text goes on after its longer side.

        transformers makes twenty calls of torch for each picture, and each takes the GIL from the training loop.
        """
        grids = np.array([*(plan.size for plan in plans), (self._token_side,) * 2]) // self._token_side
        is_first = (owners < 0) | (np.diff(owners, prepend=-1) != 0)  # A token of text counts as a picture too.
        starts = np.flatnonzero(is_first)
        lengths = np.diff(starts, append=len(owners))
        sides = grids[owners[starts]].max(1)
        rows, columns = np.divmod(np.arange(len(owners)) - starts.repeat(lengths), grids[owners, 1])
        return (sides.cumsum() - sides).repeat(lengths) + np.stack([np.zeros_like(rows), rows, columns])


class Qwen3Vl(Qwen2Vl):
    """Qwen3-VL: its LLM also gets features from inside the tower, by DeepStack."""

    model_type = "qwen3_vl"
    title = "Qwen3-VL"
    llm_like: ClassVar[str | None] = "qwen3"
    format_class = Qwen3VlFormat
    class_prefix = "Qwen3VL"

    @property
    def vision_class_name(self) -> str:  # type: ignore[override]
        """The name of transformers' class for the tower."""
        return f"{self.class_prefix}VisionModel"

    def _llm_traits(self, config: PreTrainedConfig) -> LlmTraits:
        layers = len(self.config.vision_config.deepstack_visual_indexes)
        return LlmTraits(config, self.llm_like, layers, adding_deepstack if layers else None)

    def new_connector(self) -> Connector:
        merger = self._modeling(f"{self.class_prefix}VisionPatchMerger")
        config = self.config.vision_config
        deepstack = [merger(config, use_postshuffle_norm=True) for _ in range(self.llm_traits.extra_inputs)]
        return Mergers(merger(config), deepstack, self._tower_width, self.dims)

    def _placeholders(self, spec: ModelSpec) -> Placeholders:
        # Each pair of frames has its own marks. Older transformers also keep the template's, but vLLM does not.
        marks = self.hf_processor.vision_start_token, self.hf_processor.vision_end_token
        return super()._placeholders(spec)._replace(video_wrapper=marks)


class Qwen3VlMoe(Qwen3Vl):
    """Qwen3-VL with a mixture of experts."""

    model_type = "qwen3_vl_moe"
    llm_like = "qwen3_moe"
    class_prefix = "Qwen3VLMoe"


class Qwen35(Qwen3Vl):
    """Qwen3.5: it has no DeepStack, and most of its layers have linear attention."""

    model_type = "qwen3_5"
    title = "Qwen3.5"
    class_prefix = "Qwen3_5"

    def _llm_traits(self, config: PreTrainedConfig) -> LlmTraits:
        return LlmTraits(config)


class Qwen35Moe(Qwen35):
    """Qwen3.5 with a mixture of experts."""

    model_type = "qwen3_5_moe"
    class_prefix = "Qwen3_5Moe"


@contextmanager
def adding_deepstack(
    layers: Sequence[nn.Module], additions: Sequence[torch.Tensor], positions: torch.Tensor
) -> Iterator[None]:
    """In the block's first forward pass, add each [visual tokens, llm_dim] to its layer's output, at these positions.

    Positions count through all sequences of the pass. transformers takes a mask, for which the host would wait.
    """
    with ExitStack() as stack:
        for layer, addition in zip(layers, additions, strict=False):
            stack.enter_context(patched(layer, "forward", partial(_add_once, layer.forward, [addition], positions)))
        yield


def _add_once(
    forward: Callable[..., torch.Tensor],
    waiting: list[torch.Tensor],
    positions: torch.Tensor,
    /,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    hidden = forward(*args, **kwargs)
    return hidden.flatten(0, 1).index_add(0, positions, waiting.pop()).view_as(hidden) if waiting else hidden
