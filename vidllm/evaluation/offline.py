"""Evaluate a checkpoint or an export outside of training."""

import gc
import logging
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from vidllm.artifacts.manifest import Manifest
from vidllm.artifacts.tensors import DTYPES
from vidllm.cache.media import MediaCache
from vidllm.config import Config, DpoConfig, TrainConfig
from vidllm.config.loading import as_config
from vidllm.data.history import local_history, trained_media
from vidllm.data.processing.tokenization import without_tags
from vidllm.data.splits import EvalData, History, read_splits
from vidllm.distributed import collectives
from vidllm.distributed.launchers import launched_world_size
from vidllm.distributed.process_group import process_group, unsupervised_timeout
from vidllm.errors import VidllmError
from vidllm.evaluation.batches import BatchRunner, SetActivity
from vidllm.evaluation.evaluator import Evaluator
from vidllm.evaluation.figures import Evaluation
from vidllm.evaluation.results import first_predictions, require_free, write_results
from vidllm.evaluation.workers import preparer_for, start_workers
from vidllm.families.loading import family_of, open_model
from vidllm.families.resolve import first_spec, sample_limit
from vidllm.families.sharing import sharing_of
from vidllm.inference import Assistant
from vidllm.model.activations.policy import ActivationMemoryEstimator, PolicyChooser
from vidllm.model.fast_path import FastPath

log = logging.getLogger(__name__)


def evaluate(model: str | Path, config: Config | str | Path, predictions: str | Path | None = None) -> Evaluation:
    """Return the figures of an export, a checkpoint or a run's newest checkpoint on the config's `data.eval`.

    The answers are in the result's `predictions`, and also go to the file `predictions` if that is given. Under a
    launcher or in a process group this is collective: each rank holds the full model, and they share the samples.
    """
    config = as_config(config)
    if not config.data.has_eval:
        raise VidllmError(
            "data.eval names no source. Add one, such as `eval: [{path: test.json}]`, or set data.holdout."
        )
    if predictions:
        require_free(Path(predictions))
    with ExitStack() as stack:
        device = stack.enter_context(launched_device(config))
        manifest = _with_settings(open_model(model), config)
        data = _read_data(config, manifest)
        workers, reference = stack.enter_context(start_workers(config, device)), None
        if config.train.objective.type == "dpo":
            log.info("Computing the log-probabilities of DPO's reference, which is the config's model at step 0")
            first = manifest.model_copy(update={"model": first_spec(config, manifest.model)})
            with _evaluator(first, config, data, device, None) as (evaluator, progress):
                reference = evaluator.pair_log_probs(workers, progress)
            del evaluator
            gc.collect()  # The two models are never in memory together.
        untrained = first_predictions(config.output_dir, data.dataset.fingerprint)
        with _evaluator(manifest, config, data, device, reference) as (evaluator, progress):
            evaluation = evaluator(workers, progress, untrained)
        if predictions and collectives.rank() == 0:
            write_results(Path(predictions), evaluation, config, data.dataset, model=model_name(model, manifest))
    return evaluation


def _read_data(config: Config, manifest: Manifest) -> EvalData:
    """Collective. Return the evaluation data, without what the model or the config's earlier stage has trained on."""

    def trained() -> np.ndarray:
        return np.union1d(trained_media(manifest.folder), local_history(config).trained)

    question = next((without_tags(task.prompt) for task in manifest.tasks if task.classes), None)
    history = History(collectives.run_on_rank0(trained, "the trained videos"), question=question)
    splits = read_splits(config, history, collectives.run_on_rank0, to_train=False)
    for warning in splits.warnings:
        log.warning(warning)
    assert splits.eval is not None
    return splits.eval


@contextmanager
def launched_device(config: Config) -> Iterator[torch.device]:
    """Yield this rank's device. Under a launcher there is a process group inside the block."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if launched_world_size() == 1 and collectives.world_size() == 1:
        yield device
        return
    timeout = unsupervised_timeout(config.train.timeout)
    with process_group(device.type == "cuda", timeout, config.output_dir / "ranks") as device:
        collectives.all_gather_object(None, "starting to answer")  # A rank may still be exporting the model.
        yield device


def model_name(given: str | Path, manifest: Manifest) -> str:
    """Return what results call a model. For a run, that is the checkpoint that was taken."""
    weights = manifest.model.connector_weights
    if manifest.kind == "checkpoint" and weights:
        return str(Path(weights.name).parent)
    return str(Path(given).absolute() if Path(given).exists() else given)


@contextmanager
def loaded_runner(
    manifest: Manifest, config: Config, device: torch.device, is_limited: bool, reference: np.ndarray | None = None
) -> Iterator[BatchRunner]:
    """Load a model for the block, whole on each rank. With `is_limited`, `data.max_sample_tokens` holds."""
    dtype = DTYPES[manifest.precision] if device.type == "cuda" else torch.float32
    split = math.gcd(config.train.sequence_parallel, collectives.world_size())  # It may have fewer ranks than training.
    family = family_of(manifest.model)
    limit = sample_limit(config.data, family) if is_limited else None
    fast_path = FastPath.choose(family.llm_config, TrainConfig(sequence_parallel=split), False, limit)
    load = partial(Assistant, manifest, device, dtype, config.seed, fast_path)
    # The weights pass through the host's memory, which may have no room for those of all its GPUs at once.
    assistant = collectives.run_in_turns(load, "loading the model") if device.type == "cuda" else load()
    model = assistant.model
    model.sequence_group = ranks = collectives.sequence_group(split)
    assistant.encoder.chunk_frames = config.video.chunk_frames
    model.chunked.chunk_frames = config.video.connector_frames
    estimator = ActivationMemoryEstimator.of(family.llm_config, model.fast_path, dtype.itemsize, head_trains=False)
    choose_policy = PolicyChooser(estimator.split_over(split), config.train, device, sequence_group=ranks)
    sharing, cache = sharing_of(family, model.fast_path, limit or sys.maxsize), None
    with ExitStack() as stack:
        if config.data.cache:
            cache = stack.enter_context(closing(MediaCache(config, assistant.encoder.tower, False, ranks)))
        preparer = preparer_for(model, family.processor(manifest.video, limit), cache, sharing, reference)
        source = cache.around(assistant.feature_source) if cache else assistant.feature_source
        yield BatchRunner(model, preparer, source, choose_policy, sharded=False)


def _with_settings(manifest: Manifest, config: Config) -> Manifest:
    """The model's own way of sampling holds, unless the config says otherwise."""
    manifest.model.chat_template_kwargs |= config.model.chat_template_kwargs
    manifest.video = config.video.over(manifest.video).kept()
    return manifest


@contextmanager
def _evaluator(
    manifest: Manifest, config: Config, data: EvalData, device: torch.device, reference: np.ndarray | None
) -> Iterator[tuple[Evaluator, SetActivity]]:
    """Load a model, and yield its evaluator with the function that moves its progress bar."""
    dpo = config.train.objective if isinstance(config.train.objective, DpoConfig) else None
    with loaded_runner(manifest, config, device, True, reference) as runner:
        ranks = runner.preparer.sequence_group
        own = len(data.dataset) * (ranks.size if ranks else 1) // collectives.world_size()
        with tqdm(total=own, unit="sample", disable=True if collectives.rank() else None) as bar:
            evaluator = Evaluator(
                data=data,
                tasks=manifest.tasks,
                max_skipped=config.data.max_skipped,
                settings=config.eval,
                runner=runner,
                dpo=dpo,
                reference_log_probs=reference,
            )
            yield evaluator, lambda _, samples: bar.update(len(samples))
