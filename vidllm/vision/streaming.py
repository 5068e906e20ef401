"""Feed a tower a few frames at a time, so that its working memory does not depend on the video's length."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from vidllm.errors import VidllmError
from vidllm.vision.fused_siglip import can_fuse, fused_forward
from vidllm.vision.loading import require_unsharded
from vidllm.vision.tower import Tower

LAYER_WORK = 18
"""The memory that a tower's layer works in, as a multiple of its chunk's features."""
_ANY_SIZE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class StreamingEncoder:
    """Makes no collective call, so each rank may encode any number of frames, or none.

    It is no `nn.Module` on purpose: a model that holds one does not hand the tower to DeepSpeed.
    """

    def __init__(self, tower: Tower, chunk_frames: int = 16, compiled: bool = False) -> None:
        require_unsharded(tower)
        self.tower, self.chunk_frames, self._compiled = tower, chunk_frames, compiled
        self._trains, self._fused = False, compiled and can_fuse(tower)
        self._copies: torch.cuda.Stream | None = None
        if compiled:
            for block in tower.blocks:
                block.compile(dynamic=False)

    def __call__(self, *videos: np.ndarray) -> torch.Tensor:
        """Map uint8 frames [n, height, width, 3], already at the tower's size, to features [all n, patches, width].

        No graph is kept. After `unfreeze` the features collect their gradient, for `backward`.
        """
        weight = next(self.tower.parameters())
        features = weight.new_empty(sum(len(video) for video in videos), self.tower.patches, self.tower.width)
        with torch.no_grad():
            for start, pixels in self._chunks(videos):
                features[start : start + len(pixels)] = self._encode(pixels)
        return features.requires_grad_(self._trains and torch.is_grad_enabled() and len(features) > 0)

    def backward(self, features: torch.Tensor, *videos: np.ndarray) -> None:
        """Encode each chunk again, now with a graph, and push its share of the features' gradient through."""
        if features.grad is not None:
            for start, pixels in self._chunks(videos):
                self._encode(pixels).backward(features.grad[start : start + len(pixels)])

    def unfreeze(self) -> dict[str, nn.Parameter]:
        """Let the weights train that the features depend on, and return them. Later layers and heads stay frozen."""
        self._trains, resize = True, self.tower.preprocessing.resize
        [(_, pixels)] = self._chunks([np.zeros((1, resize.height, resize.width, 3), np.uint8)])
        self.tower.requires_grad_(True)
        self._encode(pixels).sum().backward()
        for parameter in self.tower.parameters():
            parameter.requires_grad_(parameter.grad is not None).grad = None
        return {name: parameter for name, parameter in self.tower.named_parameters() if parameter.requires_grad}

    def _encode(self, pixels: torch.Tensor) -> torch.Tensor:
        forward = partial(fused_forward, self.tower) if self._fused and not self._trains else self.tower
        if not self._compiled or len(pixels) == self.chunk_frames:
            return forward(pixels)
        # The compiler and cuDNN both take time over each new size, which a last, short chunk does not repay.
        with torch.compiler.set_stance("force_eager"), sdpa_kernel(_ANY_SIZE):
            return forward(pixels)

    def _chunks(self, videos: Sequence[np.ndarray]) -> Iterator[tuple[int, torch.Tensor]]:
        """Chunks run across videos, so that only the last is short. Frames travel as bytes."""
        preprocessing, weight = self.tower.preprocessing, next(self.tower.parameters())
        shape = (preprocessing.resize.height, preprocessing.resize.width, 3)
        for video in videos:
            if video.shape[1:] != shape or video.dtype != np.uint8:
                raise VidllmError(
                    f"The tower takes uint8 frames of shape {shape}, not {video.dtype} {video.shape[1:]}."
                )
        frames, pinned = [frame for video in videos for frame in video], weight.is_cuda
        statistics = torch.tensor([preprocessing.mean, preprocessing.std], dtype=torch.float32, pin_memory=pinned)
        mean, std = statistics.to(weight.device, non_blocking=True)
        for start in range(0, len(frames), self.chunk_frames):
            chunk = frames[start : start + self.chunk_frames]
            staged = torch.empty(len(chunk), *shape, dtype=torch.uint8, pin_memory=pinned)
            np.stack(chunk, out=staged.numpy())
            pixels = (self._upload(staged, weight.device) * preprocessing.rescale - mean) / std
            yield start, pixels.permute(0, 3, 1, 2).to(weight.dtype, memory_format=torch.contiguous_format)

    def _upload(self, staged: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Copy on a stream of its own, while the GPU still works on the chunk before."""
        if device.type != "cuda":
            return staged.to(device)
        self._copies = self._copies or torch.cuda.Stream(device)
        with torch.cuda.stream(self._copies):
            frames = staged.to(device, non_blocking=True)
        torch.cuda.current_stream(device).wait_stream(self._copies)
        frames.record_stream(torch.cuda.current_stream(device))
        return frames
