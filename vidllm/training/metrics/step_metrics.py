"""The figures of one step."""

import resource
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from tqdm import tqdm

from vidllm.config.objectives import HEADLINE_METRICS
from vidllm.distributed import collectives
from vidllm.pipeline.flops import Flops, peak_rate
from vidllm.training.step import StepResult
from vidllm.types import AttentionLayout


class StepMetrics:
    """Turns each step's result into its metrics: losses, counts, speed and memory."""

    def __init__(self, flops: Flops, device: torch.device) -> None:
        self._flops, self._device, self._peak = flops, device, peak_rate(device)
        self._recent: deque[float] = deque(maxlen=20)

    def measure(self, step: int, result: StepResult, rates: Mapping[str, float], seconds: float) -> dict[str, Any]:
        """Collective. Return the step's line of metrics.jsonl."""
        stats, by_rank = result.stats, collectives.all_gather_object((seconds, self._peak_memory()), "a step's metrics")
        seconds = by_rank[0][0]  # So that every rank has the same figures.
        attention = AttentionLayout.joined(rank.attention for rank in stats)
        tokens, work = sum(attention.lengths), sum(rank.tower_work for rank in stats)
        frames, label_tokens = sum(rank.frames for rank in stats), sum(rank.label_tokens for rank in stats)
        rate = self._flops.of_layout(work, attention, label_tokens) / seconds / len(stats)
        self._recent.append(seconds)
        return {
            "step": step,
            "loss": None,
            "grad_norm": result.grad_norm,
            **result.losses,
            **{f"lr_{part}": value for part, value in rates.items()},
            "samples": sum(rank.samples for rank in stats),
            "records": sum(rank.records for rank in stats),
            "skipped": sum(len(own) for rank in stats for own in rank.dropped),
            "shrunk": sum(rank.shrunk for rank in stats),
            "frames": frames,
            "cached_frames": sum(rank.cached_frames for rank in stats),
            "tokens": tokens,
            "visual_tokens": sum(rank.visual_tokens for rank in stats),
            "labelled_tokens": label_tokens,
            "rows": max(rank.micro_batches for rank in stats),
            "seconds": seconds,
            "data_wait": min(max(rank.data_wait for rank in stats), seconds),  # Another rank may have begun sooner.
            **{f"{phase}_seconds": own for phase, own in result.seconds.items()},
            "tokens_per_second": tokens / seconds,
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
        return f"loss {loss}  {values['tokens_per_second']:,.0f} tokens/s  {left} left"

    def _peak_memory(self) -> int:
        """On a GPU, the most that tensors took in this step. On the CPU, the process's peak so far."""
        if self._device.type != "cuda":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak
