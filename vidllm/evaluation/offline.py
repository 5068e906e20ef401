"""Evaluate a checkpoint or an export outside of training."""

import gc
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from vidllm.artifacts.json_lines import write_lines
from vidllm.artifacts.manifest import Manifest
from vidllm.artifacts.tensors import DTYPES
from vidllm.cache.media import MediaCache
from vidllm.config import Config, DpoConfig, SamplingConfig
from vidllm.config.loading import as_config
from vidllm.data.batching.preparer import GroupPreparer
from vidllm.data.dataset import Dataset
from vidllm.distributed import collectives
from vidllm.distributed.launchers import launched_world_size
from vidllm.distributed.process_group import process_group, unsupervised_timeout
from vidllm.errors import VidllmError
from vidllm.evaluation.evaluator import Evaluator, SetActivity
from vidllm.evaluation.figures import Evaluation
from vidllm.evaluation.workers import start_workers
from vidllm.families.loading import open_model
from vidllm.families.resolve import resolve_model_spec
from vidllm.families.sharing import sharing_of
from vidllm.inference import Assistant
from vidllm.model.activations.policy import ActivationMemoryEstimator, PolicyChooser

log = logging.getLogger(__name__)


def evaluate(model: str | Path, config: Config | str | Path, predictions: str | Path | None = None) -> Evaluation:
    """Return the figures of an export, a checkpoint or a run's newest checkpoint on the config's `data.eval`.

    The answers are in the result's `predictions`, and also go to the file `predictions` if that is given. Under a
    launcher or in a process group this is collective: each rank holds the full model, and they share the samples.
    """
    config = as_config(config)
    if not config.data.eval:
        raise VidllmError("data.eval names no source. Add one, such as `eval: [{path: test.json}]`.")
    dataset = Dataset.of(config, "eval")
    for warning in dataset.warnings:
        log.warning(warning)
    with ExitStack() as stack:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if launched_world_size() > 1 or collectives.world_size() > 1:
            timeout, folder = unsupervised_timeout(config.train.timeout), config.output_dir / "ranks"
            device = stack.enter_context(process_group(device.type == "cuda", timeout, folder))
            collectives.all_gather_object(None, "starting an evaluation")  # A rank may still be exporting the model.
        manifest, workers = (
            _with_settings(open_model(model), config),
            stack.enter_context(start_workers(config, device)),
        )
        reference = None
        if isinstance(dpo := config.train.objective, DpoConfig):
            log.info("Computing the log-probabilities of DPO's reference, which is the config's model at step 0")
            first = resolve_model_spec(config.model, config.train.lr.llm is not None)
            with _evaluator(manifest.model_copy(update={"model": first}), config, dataset, device) as (own, progress):
                reference = own.pair_log_probs(workers, progress)
            del own
            gc.collect()  # The two models are never in memory together.
        with _evaluator(manifest, config, dataset, device) as (evaluator, progress):
            if isinstance(dpo, DpoConfig):
                evaluator = replace(evaluator, dpo=dpo, reference_log_probs=reference)
            evaluation = evaluator(workers, progress)
        if predictions and collectives.rank() == 0:
            write_lines(Path(predictions), evaluation.predictions)
    return evaluation


def _with_settings(manifest: Manifest, config: Config) -> Manifest:
    """The model's own way of sampling holds, unless the config says otherwise."""
    manifest.model.chat_template_kwargs |= config.model.chat_template_kwargs
    given = config.video.model_dump(include=set(SamplingConfig.model_fields), exclude_unset=True)
    manifest.video = manifest.video.model_copy(update=given)
    return manifest


@contextmanager
def _evaluator(
    manifest: Manifest, config: Config, dataset: Dataset, device: torch.device
) -> Iterator[tuple[Evaluator, SetActivity]]:
    """Load a model, and yield its evaluator with the function that moves its progress bar."""
    dtype = DTYPES[manifest.precision] if device.type == "cuda" else torch.float32
    assistant = Assistant(manifest, device, dtype, config.seed)
    assistant.encoder.chunk_frames = config.video.chunk_frames
    assistant.model.chunked.chunk_frames = config.video.connector_frames
    family, fast_path = assistant.family, assistant.model.fast_path
    estimator = ActivationMemoryEstimator.of(family.llm_config, fast_path, dtype.itemsize, head_trains=False)
    processor, cache = family.processor(manifest.video, config.data.max_sample_tokens), None
    sharing, own = (
        sharing_of(family, fast_path, config.data.max_sample_tokens),
        len(dataset) // collectives.world_size(),
    )
    with ExitStack() as stack:
        if config.data.cache:
            cache = stack.enter_context(closing(MediaCache(config, assistant.encoder.tower, tower_trains=False)))
        prepare = partial(cache.prepare, processor) if cache else processor
        bar = stack.enter_context(tqdm(total=own, unit="sample", disable=True if collectives.rank() else None))
        evaluator = Evaluator(
            dataset=dataset,
            settings=config.eval,
            preparer=GroupPreparer(processor, prepare, sharing, fast_path.max_tokens),
            feature_source=cache.around(assistant.feature_source) if cache else assistant.feature_source,
            model=assistant.model,
            choose_policy=PolicyChooser(estimator, config.train, device),
            sharded=False,
        )
        yield evaluator, lambda _, samples: bar.update(len(samples))
