"""Qwen3-VL and Qwen3.5, dense and as mixtures of experts: Qwen2-VL's design, with timestamps in the prompt."""

from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.image_utils import SizeDict

from vidllm.artifacts.manifest import ModelSpec
from vidllm.data.processing.chat_template import Placeholders
from vidllm.families.qwen2_vl import Mergers, Qwen2Vl, Qwen2VlProcessor
from vidllm.model.connectors.base import Connector


class Qwen3VlProcessor(Qwen2VlProcessor):
    """Its limit on pixels is for the whole video, so more frames are smaller frames."""

    states_times = True

    def _limit_tokens(self, videos: Any, tokens: int) -> None:
        pixels = tokens * self.frames_per_group * self._token_side**2
        videos.size = SizeDict(shortest_edge=min(videos.size["shortest_edge"], pixels), longest_edge=pixels)


class Qwen3Vl(Qwen2Vl):
    """Qwen3-VL: its LLM also gets features from inside the tower, by DeepStack."""

    title = "Qwen3-VL"
    processor_class = Qwen3VlProcessor
    class_prefix = "Qwen3VL"

    @property
    def vision_class_name(self) -> str:  # type: ignore[override]
        """The name of transformers' class for the tower."""
        return f"{self.class_prefix}VisionModel"

    @property
    def deepstack_layers(self) -> int:  # type: ignore[override]
        """How many of the tower's layers feed the LLM's first layers."""
        return len(self.config.vision_config.deepstack_visual_indexes)

    def new_connector(self) -> Connector:
        merger, config = self._modeling(f"{self.class_prefix}VisionPatchMerger"), self.config.vision_config
        deepstack = [merger(config, use_postshuffle_norm=True) for _ in range(self.deepstack_layers)]
        return Mergers(merger(config), deepstack, self._tower_width, self.dims)

    def _placeholders(self, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> Placeholders:
        # Each pair of frames has its own marks. Older transformers also keep the template's, but vLLM does not.
        marks = self.stock_processor.vision_start_token, self.stock_processor.vision_end_token
        return super()._placeholders(spec, tokenizer)._replace(video_wrapper=marks)


class Qwen3VlMoe(Qwen3Vl):
    """Qwen3-VL with a mixture of experts."""

    class_prefix = "Qwen3VLMoe"


class Qwen35(Qwen3Vl):
    """Qwen3.5: it has no DeepStack, and most of its layers have linear attention."""

    title = "Qwen3.5"
    class_prefix, deepstack_layers = "Qwen3_5", 0


class Qwen35Moe(Qwen35):
    """Qwen3.5 with a mixture of experts."""

    class_prefix = "Qwen3_5Moe"
