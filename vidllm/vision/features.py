"""Where a micro-batch's features come from: from the tower at once, or encoded ahead of time."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import compress
from typing import Protocol
from weakref import WeakKeyDictionary

import torch

from vidllm.audio.tower import AudioTower
from vidllm.types import FramePlan, VisualInput
from vidllm.vision.streaming import LAYER_WORK, StreamingEncoder

Inputs = tuple[VisualInput, ...]


class FeatureSource(Protocol):
    """Gives the tower's features for visual inputs. No method is collective."""

    def features(self, inputs: Inputs) -> list[torch.Tensor]:
        """Return [frames, patches, vision_dim] for each input, or [tokens, width] for a sound, with no graph."""

    def backward(self, features: Sequence[torch.Tensor], inputs: Inputs) -> None:
        """Pass the gradients that these features have collected on to the tower, if it trains."""


@dataclass(frozen=True)
class TowerFeatures(FeatureSource):
    """Runs the towers whenever features are asked for."""

    encoder: StreamingEncoder
    audio_tower: AudioTower | None = None

    def features(self, inputs: Inputs) -> list[torch.Tensor]:
        seen = iter(self.encoder.encode_each([visual for visual in inputs if not visual.plan.sound]))
        sounds = [visual.samples for visual in inputs if visual.plan.sound]
        heard = iter(self.audio_tower.encode(sounds) if self.audio_tower else ())
        return [next(heard if visual.plan.sound else seen) for visual in inputs]

    def backward(self, features: Sequence[torch.Tensor], inputs: Inputs) -> None:
        is_seen = [not visual.plan.sound for visual in inputs]
        self.encoder.backward_each(list(compress(features, is_seen)), list(compress(inputs, is_seen)))


class StepFeatures:
    """Gives each micro-batch of a step its features. An input that several have is encoded once, and kept meanwhile."""

    def __init__(self, source: FeatureSource, inputs: Sequence[Inputs]) -> None:
        """`inputs` are those of each micro-batch, in their order."""
        self._source = source
        self._inputs = inputs
        self._new = first_uses(inputs)
        self._last_use = {visual: number for number, of_batch in enumerate(inputs) for visual in of_batch}
        self._held: dict[VisualInput, torch.Tensor] = {}

    def of(self, number: int) -> list[torch.Tensor]:
        """Return the features of the micro-batch with this index."""
        self._held |= zip(self._new[number], self._source.features(self._new[number]), strict=True)
        return [self._held[visual] for visual in self._inputs[number]]

    def release(self, number: int) -> None:
        """Let go of the features that no later micro-batch needs, and pass their gradients on to the tower."""
        done = tuple(visual for visual in self._inputs[number] if self._last_use[visual] == number)
        self._source.backward([self._held.pop(visual) for visual in done], done)


def first_uses(inputs: Sequence[Inputs]) -> list[Inputs]:
    """Return each micro-batch's inputs without those that an earlier one has."""
    first_use = {visual: number for number, of_batch in reversed(list(enumerate(inputs))) for visual in of_batch}
    return [
        tuple(visual for visual in of_batch if first_use[visual] == number) for number, of_batch in enumerate(inputs)
    ]


class RememberedFeatures:
    """Encodes each input once, and keeps its features for as long as the input itself lives. It is not for training."""

    def __init__(self, source: FeatureSource) -> None:
        self._source = source
        self._known = WeakKeyDictionary[VisualInput, torch.Tensor]()

    def __call__(self, inputs: Inputs) -> list[torch.Tensor]:
        """Return the features of each input."""
        new = tuple(visual for visual in inputs if visual not in self._known)
        self._known.update(zip(new, self._source.features(new), strict=True))
        return [self._known[visual] for visual in inputs]


class HeldFeatures(FeatureSource):
    """Keeps a step's features for all its passes: sampling, a reference's, and each update's."""

    def __init__(self, source: FeatureSource, trains: bool, budget_bytes: float) -> None:
        """Beyond `budget_bytes`, they wait on the host. If the tower `trains`, they last until its first update."""
        self._source = source
        self._trains = trains
        self._room = budget_bytes
        self._held: dict[VisualInput, tuple[torch.Tensor, torch.device]] = {}

    def features(self, inputs: Inputs) -> list[torch.Tensor]:
        if new := tuple(visual for visual in inputs if visual not in self._held):
            with torch.no_grad():
                encoded = self._source.features(new)
            self._room -= sum(features.nbytes for features in encoded)
            for visual, features in zip(new, encoded, strict=True):
                self._held[visual] = features if self._room >= 0 else features.cpu(), features.device
        learns = self._trains and torch.is_grad_enabled()
        held = (self._held[visual] for visual in inputs)
        return [features.to(device).detach().requires_grad_(learns) for features, device in held]

    def backward(self, features: Sequence[torch.Tensor], inputs: Inputs) -> None:
        self._source.backward(features, inputs)
        for visual in inputs if self._trains else ():
            del self._held[visual]


class FeaturePrefetcher(FeatureSource):
    """Encodes the next step's frames while the optimizer steps, which is mostly work for the host.

    It is for a frozen tower, whose features are the same whenever they are made.
    """

    def __init__(
        self, live: FeatureSource, encoder: StreamingEncoder, budget_bytes: int, spare_memory: Callable[[], float]
    ) -> None:
        """`live` runs `encoder`. `budget_bytes` limits its features. `spare_memory` is what the optimizer leaves."""
        tower = encoder.tower
        weight = next(encoder.tower.parameters())
        usual_area = tower.preprocessing.resize.height * tower.preprocessing.resize.width
        frame_bytes = tower.patches * tower.width * weight.itemsize / tower.frames_per_feature
        self._live = live
        self._spare_memory = spare_memory
        self._max_pixels = budget_bytes // frame_bytes * usual_area
        chunk_frames = (1 + tower.takes_any_size) * encoder.chunk_frames * tower.frames_per_feature
        chunk_bytes = chunk_frames * tower.hidden_elements() * weight.itemsize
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
        while sum(_count_pixels(visual.plan) for inputs in upcoming for visual in inputs) > self._max_pixels:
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


def _count_pixels(plan: FramePlan) -> int:
    return plan.num_frames * math.prod(plan.size)
