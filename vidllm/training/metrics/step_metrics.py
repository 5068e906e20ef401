"""The figures of one update."""

import resource
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from tqdm import tqdm

from vidllm.distributed import collectives
from vidllm.training.metrics.flops import Flops, peak_rate
from vidllm.training.step import StepResult


class StepMetrics:
    def __init__(self, flops: Flops, device: torch.device) -> None:
        self._flops, self._device, self._peak = flops, device, peak_rate(device)
        self._recent: deque[float] = deque(maxlen=20)

    def measure(self, step: int, outcome: StepResult, rates: Mapping[str, float], seconds: float) -> dict[str, Any]:
        """Collective."""
        shares = outcome.shares
        lengths = [length for share in shares for length in share.lengths]
        frames, labelled = sum(share.frames for share in shares), sum(share.labelled for share in shares)
        rate = self._flops.count(frames, lengths, labelled) / seconds / len(shares)
        self._recent.append(seconds)
        return {
            "step": step,
            "loss": outcome.loss,
            "grad_norm": outcome.grad_norm,
            **({} if outcome.router_loss is None else {"router_aux_loss": outcome.router_loss}),
            **{f"lr_{part}": value for part, value in rates.items()},
            "samples": len(lengths),
            "skipped": sum(len(share.dropped) for share in shares),
            "frames": frames,
            "tokens": sum(lengths),
            "labelled_tokens": labelled,
            "rows": max(share.rows for share in shares),
            "seconds": seconds,
            "data_wait": min(max(share.data_wait for share in shares), seconds),  # Another rank may have begun sooner.
            "tokens_per_second": sum(lengths) / seconds,
            "peak_memory_gib": collectives.largest(self._peak_memory()) / 2**30,
            "tflops": rate / 1e12,
            "mfu": rate / self._peak if self._peak else None,
        }

    def summary(self, values: Mapping[str, Any], steps: int) -> str:
        loss = "none" if values["loss"] is None else f"{values['loss']:.4f}"
        typical = sorted(self._recent)[(len(self._recent) - 1) // 2]
        left = tqdm.format_interval(typical * (steps - values["step"]))
        return f"loss {loss}  {values['tokens_per_second']:,.0f} tokens/s  {left} left"

    def _peak_memory(self) -> int:
        """On a GPU, the most that tensors took in this update. On the CPU, the process's peak so far."""
        if self._device.type != "cuda":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak
