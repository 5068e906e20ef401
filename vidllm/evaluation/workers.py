"""Start the workers that decode for a rank that trains or evaluates."""

import logging

import torch

from vidllm.config import Config
from vidllm.data.batching.workers import WorkerPool
from vidllm.data.media.nvdec.decoder import WORKERS, NvdecDecoder
from vidllm.distributed.cores import count_workers

log = logging.getLogger(__name__)


def start_workers(config: Config, device: torch.device) -> WorkerPool:
    """Return the workers, which decode on this device if `video.decoder` asks for that and it is a GPU."""
    video, count = config.video, config.data.workers
    if video.decoder == "nvdec" and device.type == "cuda":
        return WorkerPool(
            WORKERS if count is None else count, "pyav", video.timeout, NvdecDecoder(device, video.timeout)
        )
    if video.decoder == "nvdec":
        log.info("video.decoder is nvdec, but the CPU decodes all videos, since there is no GPU.")
    return WorkerPool(count_workers(count), video.decoder, video.timeout)
