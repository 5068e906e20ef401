"""Split a step's time among its phases, without making the host wait for the GPU."""

import time
from itertools import pairwise
from typing import Any

import torch

PHASES = ("tower", "llm", "optimizer")


class Stopwatch:
    """Times phases that follow one another. On a GPU, it notes when the GPU's queue reaches each."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._starts: list[tuple[str, Any]] = []

    def begin(self, phase: str) -> None:
        """End the present phase, and begin this one."""
        mark: Any = torch.cuda.Event(enable_timing=True) if self._on_gpu else time.perf_counter()
        if self._on_gpu:
            mark.record()
        self._starts.append((phase, mark))

    def stop(self) -> dict[str, float]:
        """Return the seconds of each phase. This waits for the GPU."""
        self.begin("")
        if self._on_gpu:
            self._starts[-1][1].synchronize()
        seconds = dict.fromkeys(PHASES, 0.0)
        for (phase, start), (_, end) in pairwise(self._starts):
            seconds[phase] += start.elapsed_time(end) / 1000 if self._on_gpu else end - start
        return seconds
