"""Start the workers of a rank that trains or evaluates, and say how they prepare its samples."""

import logging
from functools import partial

import numpy as np
import torch

from vidllm.cache.media import MediaCache
from vidllm.config import Config
from vidllm.data.batching.preparer import GroupPreparer
from vidllm.data.batching.sharing import Sharing
from vidllm.data.batching.workers import WorkerPool
from vidllm.data.media.nvdec.decoder import WORKERS, NvdecDecoder
from vidllm.data.processing.processor import Processor
from vidllm.distributed.cores import count_workers
from vidllm.model.ops.preference import require_reference
from vidllm.model.video_llm import VideoLLM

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


def preparer_for(
    model: VideoLLM, processor: Processor, cache: MediaCache | None, sharing: Sharing, reference: np.ndarray | None
) -> GroupPreparer:
    """Return what prepares samples for a model. It drops the pairs for which DPO's `reference` has no values."""
    ranks, limit = model.sequence_group, model.fast_path.max_tokens
    return GroupPreparer(
        processor=processor,
        prepare=partial(cache.prepare, processor) if cache else processor,
        sharing=sharing,
        max_tokens=limit and limit * (ranks.size if ranks else 1),
        check=None if reference is None else partial(require_reference, reference),
        sequence_group=ranks,
    )
