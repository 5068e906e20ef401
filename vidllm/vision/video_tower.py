"""V-JEPA 2 and VideoMAE: towers that see motion, since the frames of a clip attend to each other."""

from typing import Any

import torch

from vidllm.vision.tower import Timing, TowerSource
from vidllm.vision.transformers_tower import TransformersTower


def timing_of(config: Any, source: TowerSource) -> Timing:
    """Return how such a model goes through a video. V-JEPA 2 takes the connector's clips, if that has any."""
    if config.model_type == "videomae":
        window = config.num_frames
    else:
        window = source.clip_frames if source.clip_frames > 1 else config.frames_per_clip
    has_row_for_each_frame = source.is_joined or source.clip_frames > 1
    return Timing(window, 1 if has_row_for_each_frame else config.tubelet_size)


class VideoTower(TransformersTower):
    """It gives a grid of features for every two frames, or that grid once for each of them."""

    def __init__(self, source: TowerSource, layer: int, dtype: torch.dtype) -> None:
        super().__init__(source, layer, dtype)
        self.window, self.frames_per_feature = timing_of(self.model.config, source)
        self._stride = self.model.config.tubelet_size
        self._is_vjepa = self.model.config.model_type == "vjepa2"

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """Map [clips, frames, 3, height, width] to [rows, patches, width]. A long clip is taken in windows."""
        return torch.cat([self._one_window(part) for part in pixels.split(self.window, 1)], 1).flatten(0, 1)

    def _one_window(self, pixels: torch.Tensor) -> torch.Tensor:
        frames = pixels.shape[1]
        missing = -frames % (self._stride if self._is_vjepa else self.window)
        pixels = torch.cat([pixels, *[pixels[:, -1:]] * missing], 1)
        hidden = self.model.encoder.embeddings(pixels) if self._is_vjepa else self.model.embeddings(pixels, None)
        for block in self.blocks:
            output = block(hidden.contiguous())
            hidden = output[0] if isinstance(output, tuple) else output
        rows = hidden.unflatten(1, (-1, self.patches)).repeat_interleave(self._stride // self.frames_per_feature, 1)
        return rows[:, : -(-frames // self.frames_per_feature)]

    def compile_kernels(self) -> None:
        """Do nothing: the last clip of each video has a length of its own."""

    def hidden_elements(self) -> float:
        return self.patches * self.width / self._stride

    def frame_flops(self, height: int, width: int) -> float:
        attended = self.patches * self.window / self._stride
        return self.patches * (2 * self.block_weights + 4 * len(self.blocks) * attended * self.width) / self._stride
