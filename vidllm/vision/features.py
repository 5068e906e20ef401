"""Where a micro-batch's features come from: from the tower at once, or encoded ahead of time."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

import torch

from vidllm.types import VisualInput
from vidllm.vision.streaming import LAYER_WORK, StreamingEncoder

Inputs = tuple[VisualInput, ...]


class FeatureSource(Protocol):
    """Gives the tower's features for visual inputs. No method is collective."""

    def features(self, inputs: Inputs) -> list[torch.Tensor]:
        """Return [frames, patches, vision_dim] for each input, with no graph behind them."""

    def backward(self, features: Sequence[torch.Tensor], inputs: Inputs) -> None:
        """Pass the gradients that these features have collected on to the tower, if it trains."""


@dataclass(frozen=True)
class TowerFeatures(FeatureSource):
    """Runs the tower whenever features are asked for."""

    encoder: StreamingEncoder

    def features(self, inputs: Inputs) -> list[torch.Tensor]:
        return self.encoder.encode_each(inputs)

    def backward(self, features: Sequence[torch.Tensor], inputs: Inputs) -> None:
        self.encoder.backward_each(features, inputs)


class FeaturePrefetcher(FeatureSource):
    """Encodes the next step's frames while the optimizer steps, which is mostly work for the host.

    It is for a frozen tower, whose features are the same whenever they are made.
    """

    def __init__(
        self, live: FeatureSource, encoder: StreamingEncoder, budget_bytes: int, spare_memory: Callable[[], float]
    ) -> None:
        """`live` runs `encoder`. `budget_bytes` limits its features. `spare_memory` is what the optimizer leaves."""
        tower, weight = encoder.tower, next(encoder.tower.parameters())
        usual_area = tower.preprocessing.resize.height * tower.preprocessing.resize.width
        frame_bytes = tower.patches * tower.width * weight.itemsize / tower.frames_per_feature
        self._live, self._spare_memory = live, spare_memory
        self._max_pixels = budget_bytes // frame_bytes * usual_area
        chunk_bytes = (1 + tower.takes_any_size) * encoder.chunk_frames * tower.hidden_elements() * weight.itemsize
        self._needed_bytes = budget_bytes + 2 * LAYER_WORK * chunk_bytes  # Two layers are at work.
        # The optimizer waits for its own stream several times, and must not wait for the tower.
        self._stream = torch.cuda.Stream() if weight.is_cuda else None
        self._thread = ThreadPoolExecutor(1, "vidllm-tower")
        self._ready: dict[Inputs, list[torch.Tensor]] = {}

    def features(self, inputs: Inputs) -> list[torch.Tensor]:
        return self._ready.pop(inputs) if inputs in self._ready else self._live.features(inputs)

    def backward(self, features: Sequence[torch.Tensor], inputs: Inputs) -> None:
        self._live.backward(features, inputs)

    @contextmanager
    def prefetching(self, upcoming: Sequence[Inputs]) -> Iterator[None]:
        """While the block runs, encode the inputs of as many micro-batches, from the first on, as there is room for."""
        self._ready = {}
        upcoming = list(upcoming) if self._spare_memory() >= self._needed_bytes else []
        while sum(visual.pixels.size // 3 for inputs in upcoming for visual in inputs) > self._max_pixels:
            upcoming.pop()
        if self._stream:  # Earlier features may still be in use, and their memory will be this stream's again.
            self._stream.wait_stream(torch.cuda.current_stream())
        encoded = self._thread.submit(self._encode, upcoming)
        yield
        self._ready = encoded.result()
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)

    def close(self) -> None:
        """End the thread."""
        self._thread.shutdown()

    def _encode(self, upcoming: Sequence[Inputs]) -> dict[Inputs, list[torch.Tensor]]:
        if self._stream:
            torch.cuda.set_stream(self._stream)  # For this thread alone.
        ready = {}
        with suppress(torch.OutOfMemoryError):  # The rest are left to their own step, so that this one is not lost.
            for inputs in upcoming:
                ready[inputs] = self._live.features(inputs)
        return ready
