"""The metrics of each step, and the advice that follows if they show a wait for data."""

import logging
import resource
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from tqdm import tqdm

from vidllm.config import Config
from vidllm.config.objectives import HEADLINE_METRICS
from vidllm.data.media.nvdec.decoder import WORKERS as NVDEC_WORKERS
from vidllm.distributed import collectives
from vidllm.distributed.launchers import own_cores
from vidllm.errors import pluralize
from vidllm.pipeline.flops import Flops, peak_rate
from vidllm.training.step import StepResult
from vidllm.types import AttentionLayout

log = logging.getLogger(__name__)
_STEPS = 20
_FEWEST_STEPS = 3
_SHARE = 0.15
_FEWEST_SECONDS = 3


class StepMetrics:
    """Turns each step's result into its metrics: losses, counts, speed and memory."""

    def __init__(self, flops: Flops, device: torch.device) -> None:
        self._flops = flops
        self._device = device
        self._peak = peak_rate(device)
        self._recent: deque[float] = deque(maxlen=20)

    def measure(self, step: int, result: StepResult, rates: Mapping[str, float], seconds: float) -> dict[str, Any]:
        """Collective. Return the step's line of metrics.jsonl."""
        stats = result.stats
        by_rank = collectives.all_gather_object((seconds, self._peak_memory()), "a step's metrics")
        seconds = by_rank[0][0]  # So that every rank has the same metrics.
        attention = AttentionLayout.joined(rank.attention for rank in stats)
        counts = {name: sum(rank.counts[name] for rank in stats) for name in stats[0].counts}
        work = sum(rank.tower_work for rank in stats)
        rate = self._flops.of_layout(work, attention, counts["labelled_tokens"]) / seconds / len(stats)
        self._recent.append(seconds)
        return {
            "step": step,
            "loss": None,
            "grad_norm": result.grad_norm,
            **result.losses,
            **{f"lr_{part}": value for part, value in rates.items()},
            **counts,
            "rows": max(rank.micro_batches for rank in stats),
            "seconds": seconds,
            "data_wait": min(max(rank.data_wait for rank in stats), seconds),  # Another rank may have begun sooner.
            **{f"{phase}_seconds": entry for phase, entry in result.seconds.items()},
            "tokens_per_second": counts["tokens"] / seconds,
            "peak_memory_gib": max(peak for _, peak in by_rank) / 2**30,
            "tflops": rate / 1e12,
            "mfu": rate / self._peak if self._peak else None,
        }

    def summary(self, values: Mapping[str, Any], steps: int) -> str:
        """Return the loss, the speed and the time left, for the progress line."""
        loss = "none" if values["loss"] is None else f"{values['loss']:.4f}"
        typical = sorted(self._recent)[(len(self._recent) - 1) // 2]
        left = tqdm.format_interval(typical * (steps - values["step"]))
        loss += "".join(f"  {title} {values[name]:.0%}" for name, title in HEADLINE_METRICS.items() if name in values)
        loss += f"  reward {values['reward']:.3f}" if "reward" in values else ""
        return f"loss {loss}  {values['tokens_per_second']:,.0f} tokens/s  {left} left"

    def _peak_memory(self) -> int:
        """Return the most bytes that tensors took on the GPU in this step, or on the CPU the process's peak."""
        if self._device.type != "cuda":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak


class DataWaitAdvisor:
    """Watches the last steps' metrics. The first step does not count, since nothing was read ahead for it."""

    def __init__(self, config: Config, workers: int, on_gpu: bool = False) -> None:
        self._data = config.data
        self._workers = workers
        self._on_gpu = on_gpu
        self._decoder = config.video.decoder
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=_STEPS)
        self._is_first = True
        self._has_warned = False

    def note(self, metrics: Mapping[str, Any]) -> None:
        """Take a step's metrics, and warn if the time has come."""
        if not self._is_first:
            self._recent.append(metrics)
        self._is_first = False
        waited, seconds = (sum(step[key] for step in self._recent) for key in ("data_wait", "seconds"))
        if self._has_warned or len(self._recent) < _FEWEST_STEPS or waited < max(_SHARE * seconds, _FEWEST_SECONDS):
            return
        self._has_warned = True
        log.warning(
            f"The last {len(self._recent)} steps waited for data {waited / seconds:.0%} of the time. {self._advice()}"
        )

    def _advice(self) -> str:
        cores = own_cores()
        uses_nvdec = self._on_gpu and self._decoder == "nvdec"
        if self._workers < max(cores - 1, 1) and not (uses_nvdec and self._workers >= NVDEC_WORKERS):
            return f"Raise data.workers from {self._workers}: each rank has {pluralize(cores, 'core')}."
        cached, frames = (sum(step[key] for step in self._recent) for key in ("cached_frames", "frames"))
        if self._data.cache and 2 * cached > frames:
            smaller = ", or set data.cache_features=false to read less" if self._data.cache_features else ""
            return f"Most of it comes from data.cache. Put that on a faster disk{smaller}."
        if self._data.cache:
            return "Decoding is the limit until data.cache has the videos, which is after one epoch if they fit."
        once = "data.cache to decode each video only once"
        if uses_nvdec:
            return f"Decoding on the GPU is the limit. Set {once}, or run `vidllm pack --frames` beforehand."
        return (
            f"Decoding already has each rank's {pluralize(cores, 'core')}. Set "
            f"{'video.decoder=nvdec to decode on the GPU or ' if self._on_gpu else ''}{once}, "
            "run `vidllm pack --frames` beforehand, or give the job more cores."
        )
