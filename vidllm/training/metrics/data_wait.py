"""Say once that a run waits for its data, and which setting would help."""

import logging
from collections import deque
from collections.abc import Mapping
from typing import Any

from vidllm.config import Config
from vidllm.data.media.nvdec.decoder import WORKERS as NVDEC_WORKERS
from vidllm.distributed.cores import own_cores
from vidllm.errors import pluralize

log = logging.getLogger(__name__)

_STEPS, _FEWEST_STEPS = 20, 3
_SHARE, _FEWEST_SECONDS = 0.15, 3


class DataWaitAdvisor:
    """Watches the last steps' metrics. The first step does not count, since nothing was read ahead for it."""

    def __init__(self, config: Config, workers: int, on_gpu: bool = False) -> None:
        self._data, self._workers, self._on_gpu, self._decoder = config.data, workers, on_gpu, config.video.decoder
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=_STEPS)
        self._is_first, self._has_warned = True, False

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
