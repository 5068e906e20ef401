"""Evaluate a checkpoint or an export outside of training."""

import logging
import os
from pathlib import Path

import torch
import torch.distributed as dist
from tqdm import tqdm

from vidllm.artifacts.manifest import open_model
from vidllm.artifacts.tensors import DTYPES
from vidllm.config import Config, SamplingConfig
from vidllm.data.batching.workers import WorkerPool
from vidllm.data.dataset import Dataset
from vidllm.distributed import collectives, network
from vidllm.distributed.launchers import prepare_environment
from vidllm.errors import VidllmError
from vidllm.evaluation.evaluator import Evaluation, Evaluator
from vidllm.inference import Assistant

log = logging.getLogger(__name__)


def evaluate_model(config: Config, model: str | Path) -> Evaluation:
    """Each process holds the whole model. Under a launcher they share the samples, and this is collective."""
    if not config.data.eval:
        raise VidllmError("data.eval names no source. Add one, such as `eval: [{path: test.json}]`.")
    dataset = Dataset(config.data.eval, config.seed, "data.eval")
    for warning in dataset.warnings:
        log.warning(warning)
    manifest = open_model(model)
    manifest.model.chat_template_kwargs |= config.model.chat_template_kwargs
    # The model's own way of sampling holds, unless the config says otherwise.
    given = config.video.model_dump(include=set(SamplingConfig.model_fields), exclude_unset=True)
    manifest.video = manifest.video.model_copy(update=given)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        prepare_environment(config.output_dir / "ranks")
        with network.connecting():
            dist.init_process_group("gloo", timeout=collectives.COLLECTIVE_TIMEOUT)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0"))))
    assistant = Assistant(manifest, device, DTYPES[manifest.precision] if device.type == "cuda" else torch.float32)
    assistant.encoder.chunk_frames = config.video.chunk_frames
    processor = assistant.assembly.processor(manifest.video, config.data.max_sample_tokens)
    evaluator = Evaluator(
        config, dataset, processor, assistant.encoder, assistant.model, assistant.assembly.stop_ids, False
    )
    own = len(range(collectives.rank(), len(dataset), collectives.world_size()))
    with (
        WorkerPool(config.data.workers, config.video.decoder, config.video.timeout) as workers,
        tqdm(total=own, unit="sample", disable=True if collectives.rank() else None) as bar,
    ):
        return evaluator(workers, lambda _, samples: bar.update(len(samples)))
