"""Feed a tower a few frames at a time, so that its working memory does not depend on the video's length."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain, groupby, islice, tee
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from vidllm.compat import patched
from vidllm.errors import VidllmError
from vidllm.types import FramePlan, Normalization, VisualInput
from vidllm.vision.augmentation import augmented
from vidllm.vision.fused import can_fuse, fused_siglip
from vidllm.vision.loading import require_unsharded
from vidllm.vision.tower import Tower
from vidllm.vision.uploads import Uploads

T = TypeVar("T")
Chunk = torch.Tensor | list[torch.Tensor]
"""What a tower takes at a time: normalised frames, or their `Tower.pieces`."""
LAYER_WORK = 18
"""The memory that a tower's layer works in, as a multiple of its chunk's features."""
KEPT_SHARE = 0.5
"""How much of the memory that the LLM leaves a trained tower's graph may take meanwhile."""
_ANY_SIZE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _as_input(frames: np.ndarray) -> VisualInput:
    return VisualInput(FramePlan(times=(0,) * len(frames), size=frames.shape[1:3]), frames)


def frames_per_chunk(chunk_frames: int, relative_area: float, frames_per_feature: int, trains: bool) -> int:
    """Return how many frames go through the tower at a time. Frames of over twice the usual area are taken fewer.

    In a frozen tower the frames of one feature count as one. Shorter chunks would leave the GPU waiting for the host.
    """
    frames = int(chunk_frames * (1 if trains else frames_per_feature) * min(2 / relative_area, 1))
    return max(frames // frames_per_feature, 1) * frames_per_feature


class StreamingEncoder:
    """Runs a tower over videos `chunk_frames` frames at a time, by default without keeping a graph.

    It makes no collective call, so each rank may encode any number of frames, or none. It is not an `nn.Module` on
    purpose: a model that holds one does not hand the tower to DeepSpeed. `compiled` turns on fused or compiled kernels.
    """

    def __init__(self, tower: Tower, chunk_frames: int = 16, compiled: bool = False) -> None:
        require_unsharded(tower)
        self.tower = tower
        self.chunk_frames = chunk_frames
        self._compiled = compiled
        self._trains = False
        self._fused = compiled and can_fuse(tower)
        self._uploads = Uploads()
        self._room = 0.0
        self._kept: tuple[tuple[VisualInput, ...], list[torch.Tensor]] = (), []
        if compiled:
            tower.compile_kernels()

    def __call__(self, *videos: np.ndarray) -> torch.Tensor:
        """Map uint8 frames [n, height, width, 3], already at the tower's size, to features [all n, patches, width]."""
        resize = self.tower.preprocessing.resize
        shape = (resize.height, resize.width, 3)
        for video in videos:
            if video.shape[1:] != shape or video.dtype != np.uint8:
                raise VidllmError(
                    f"The tower takes uint8 frames of shape {shape}, not {video.dtype} {video.shape[1:]}."
                )
        if not any(map(len, videos)):
            return next(self.tower.parameters()).new_empty(0, self.tower.patches, self.tower.width)
        return self._as_leaf(self._encode_same_size(list(map(_as_input, videos))))

    def encode_each(self, inputs: Sequence[VisualInput]) -> list[torch.Tensor]:
        """Return features [rows, patches, width] for each input. They may have any sizes that the tower can take."""
        features: list[torch.Tensor] = []
        keeps = self._can_keep_graph(inputs)
        self._kept = tuple(inputs) if keeps else (), []
        for _, same_size in groupby(inputs, lambda visual: visual.plan.size):
            run = list(same_size)
            encoded = self._encode_keeping(run) if keeps else self._encode_same_size(run)
            features += encoded.split([self._rows(visual) for visual in run])
        return [self._as_leaf(of_input) for of_input in features]

    def keeping_graph(self, spare_bytes: float) -> AbstractContextManager[None]:
        """In the block, let `encode_each` keep the graph of up to one chunk's frames, if so much memory is enough."""
        return patched(self, "_room", KEPT_SHARE * spare_bytes)

    def backward_each(self, features: Sequence[torch.Tensor], inputs: Sequence[VisualInput]) -> None:
        """Push the gradients of what `encode_each` returned through the tower.

        Each chunk is encoded again, unless its graph was kept.
        """
        kept_inputs, kept_chunks = self._kept
        self._kept = (), []
        if kept_inputs != tuple(inputs):
            kept_chunks.clear()
        if gradients := [of_input.grad for of_input in features if of_input.grad is not None]:
            of_rows = chain.from_iterable(gradients)
            for chunk in kept_chunks or map(self._encode, self._chunks(inputs)):
                chunk.backward(torch.stack(list(islice(of_rows, len(chunk)))))

    def unfreeze(self, only: Collection[str] | None = None) -> dict[str, nn.Parameter]:
        """Let the weights train that the features depend on, and return them. Later layers and heads stay frozen.

        `only` names the weights that may train, if not all.
        """
        self._trains = True
        resize = self.tower.preprocessing.resize
        [pixels] = self._chunks([_as_input(np.zeros((1, resize.height, resize.width, 3), np.uint8))])
        for name, parameter in self.tower.named_parameters():
            parameter.requires_grad_(only is None or name in only)
        self._encode(pixels).sum().backward()
        for parameter in self.tower.parameters():
            parameter.requires_grad_(parameter.grad is not None).grad = None
        return {name: parameter for name, parameter in self.tower.named_parameters() if parameter.requires_grad}

    @torch.no_grad()
    def _encode_same_size(self, inputs: Sequence[VisualInput]) -> torch.Tensor:
        features = None
        start = 0
        for pixels in self._chunks(inputs):
            chunk = self._encode(pixels)
            if features is None:
                features = chunk.new_empty(sum(map(self._rows, inputs)), *chunk.shape[1:])
            features[start : start + len(chunk)] = chunk
            start += len(chunk)
            del chunk  # Else it would stay in memory while the next one is encoded.
        assert features is not None
        return features

    def _encode_keeping(self, inputs: Sequence[VisualInput]) -> torch.Tensor:
        chunks = list(map(self._encode, self._chunks(inputs)))
        self._kept[1].extend(chunks)
        return torch.cat([chunk.detach() for chunk in chunks])

    def _can_keep_graph(self, inputs: Sequence[VisualInput]) -> bool:
        if not (self._room > 0 and self._trains and torch.is_grad_enabled()):
            return False
        tower = self.tower
        usual_area = tower.preprocessing.resize.height * tower.preprocessing.resize.width
        chunks = 0.0
        usual_frames = 0.0
        for visual in inputs:
            area = math.prod(visual.plan.size) / usual_area
            frames = self._rows(visual) * tower.frames_per_feature
            chunks += frames / frames_per_chunk(self.chunk_frames, area, tower.frames_per_feature, trains=True)
            usual_frames += frames * area
        frame_bytes = LAYER_WORK * len(tower.blocks) * tower.hidden_elements() * next(tower.parameters()).itemsize
        return round(chunks, 6) <= 1 and usual_frames * frame_bytes <= self._room

    def _rows(self, visual: VisualInput) -> int:
        return -(-visual.plan.num_frames // self.tower.frames_per_feature)

    def _as_leaf(self, features: torch.Tensor) -> torch.Tensor:
        return features.detach().requires_grad_(self._trains and torch.is_grad_enabled())

    def _encode(self, pixels: Chunk) -> torch.Tensor:
        forward: Callable[..., torch.Tensor] = (
            partial(fused_siglip, self.tower) if self._fused and not self._trains else self.tower
        )
        if not self._compiled or self.tower.takes_any_size or len(pixels) == self.chunk_frames:
            return forward(pixels)
        # The compiler and cuDNN both take time over each new size, which a last, short chunk does not repay.
        with torch.compiler.set_stance("force_eager"), sdpa_kernel(_ANY_SIZE):
            return forward(pixels)

    def _chunks(self, inputs: Sequence[VisualInput]) -> Iterator[Chunk]:
        """Yield normalised pixels. A chunk runs on into the next video if that has the same size, so few are short."""
        preprocessing = self.tower.preprocessing
        weight = next(self.tower.parameters())
        unit = self.tower.frames_per_feature
        window = self.tower.window
        usual_area = preprocessing.resize.height * preprocessing.resize.width
        for (shape, normalization, tile_limit, _), run in groupby(inputs, _kind_of_chunk):
            *statistics, rescale = normalization or preprocessing.normalization
            on_host = torch.tensor(statistics, dtype=torch.float32, pin_memory=weight.is_cuda)
            mean, std = on_host.to(weight.device, non_blocking=True)
            count = frames_per_chunk(self.chunk_frames, shape[0] * shape[1] / usual_area, unit, self._trains)
            videos = ([(frame, visual.plan.augmentation) for frame in _whole_groups(visual, unit)] for visual in run)
            chunks, ahead = tee(_clips(videos, window, count))
            frames = ([frame for clip in clips for frame, _ in clip] for clips in ahead)
            for clips, pixels in zip(chunks, self._uploads(frames, weight.device), strict=True):
                changes = [change for clip in clips for _, change in clip]
                pixels = augmented(pixels, changes) if any(changes) else pixels
                if pieces := self.tower.pieces(pixels, tile_limit):
                    yield [_channels_first((piece * rescale - mean) / std, weight.dtype) for piece in pieces]
                    continue
                pixels = _channels_first((pixels * rescale - mean) / std, weight.dtype)
                yield pixels.unflatten(0, (len(clips), -1)) if window > 1 else pixels


def _clips(videos: Iterable[list[T]], window: int, most_frames: int) -> Iterator[list[list[T]]]:
    """Cut each video into clips of `window` frames. Yield equally long ones together: up to so many frames, or one."""
    clips = (frames[start : start + window] for frames in videos for start in range(0, len(frames), window))
    for length, same in groupby(clips, len):
        while chunk := list(islice(same, max(most_frames // length, 1))):
            yield chunk


def _kind_of_chunk(visual: VisualInput) -> tuple[tuple[int, int], Normalization | None, int | None, type]:
    return visual.plan.size, visual.plan.normalization, visual.plan.tile_limit, type(visual.pixels)


def _channels_first(pixels: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return pixels.permute(0, 3, 1, 2).to(dtype, memory_format=torch.contiguous_format)


def _whole_groups(visual: VisualInput, unit: int) -> list[Any]:
    """Return an input's frames, with the last repeated up to a multiple of `unit`."""
    assert visual.pixels is not None
    if isinstance(visual.pixels, torch.Tensor) and visual.pixels.is_cuda:  # The decoder made them on another stream.
        visual.pixels.record_stream(torch.cuda.current_stream(visual.pixels.device))
    frames = list(visual.pixels)
    return frames + frames[-1:] * (-len(frames) % unit)
