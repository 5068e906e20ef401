"""Evaluate a checkpoint or an export outside of training."""

import gc
import logging
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path

import numpy as np

from vidllm.artifacts.checkpoints import fold_folder
from vidllm.artifacts.manifest import Manifest
from vidllm.config import Config
from vidllm.config.loading import as_config
from vidllm.data.history import local_history, trained_media
from vidllm.data.processing.tokenization import without_tags
from vidllm.data.splits import EvalData, History, read_splits
from vidllm.distributed import collectives
from vidllm.errors import VidllmError
from vidllm.evaluation.evaluator import Evaluator
from vidllm.evaluation.metrics import Evaluation
from vidllm.evaluation.results import first_predictions, require_free, write_results
from vidllm.families.loading import family_class, open_model
from vidllm.families.spec import first_spec
from vidllm.objectives.choice import build_objective
from vidllm.pipeline.loaded_model import LoadedModel, launched_device, load_on_every_rank
from vidllm.pipeline.workers import start_workers

log = logging.getLogger(__name__)


def evaluate(model: str | Path, config: Config | str | Path, predictions: str | Path | None = None) -> Evaluation:
    """Return the metrics of an export, a checkpoint or a run's newest checkpoint on the config's `data.eval`.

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
        device = stack.enter_context(launched_device(config.output_dir, config.train.timeout))
        manifest = _with_settings(open_model(model), config)
        config = _for_its_fold(config, manifest)
        data = _read_data(config, manifest)
        workers = stack.enter_context(start_workers(config.video, config.data.workers, device))
        workers.warm_up(family_class(manifest.model).has_own_processor, len(data.dataset))

        def first_model() -> AbstractContextManager[LoadedModel]:
            first = manifest.model_copy(update={"model": first_spec(config, manifest.model)})
            return closing(load_on_every_rank(first, device, config, is_limited=True))

        objective = build_objective(config.train)
        objective.prepare_evaluation(data.dataset, first_model, workers, config.eval.batch_size)
        gc.collect()  # Two models are never in memory together.
        loaded = stack.enter_context(closing(load_on_every_rank(manifest, device, config, is_limited=True)))
        objective.meet(config, loaded.processor.chat)
        evaluator = Evaluator(data, manifest.tasks, config.eval, config.data.max_skipped, loaded, objective)
        untrained = first_predictions(config.output_dir, data.dataset.fingerprint)
        evaluation = evaluator(workers, lambda *_: None, untrained)
        if predictions and collectives.rank() == 0:
            write_results(
                Path(predictions), evaluation, config, data.dataset.fingerprint, model=model_name(model, manifest)
            )
    return evaluation


def _for_its_fold(config: Config, manifest: Manifest) -> Config:
    """Return the config of the fold that the model is from, if this is its cross-validation's."""
    for fold in range(1, config.folds + 1):
        folder = fold_folder(config.output_dir, fold)
        if manifest.folder and manifest.folder.resolve().parent == folder.resolve():
            return config.of_fold(fold, folder)
    return config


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


def model_name(given: str | Path, manifest: Manifest) -> str:
    """Return what results call a model. For a run, that is the checkpoint that was taken."""
    weights = manifest.model.connector_weights
    if manifest.kind == "checkpoint" and weights:
        return str(Path(weights.name).parent)
    return str(Path(given).absolute() if Path(given).exists() else given)


def _with_settings(manifest: Manifest, config: Config) -> Manifest:
    """Return the manifest with the config's changes to the model's prompt and frames."""
    manifest.model.chat_template_kwargs |= config.model.chat_template_kwargs
    manifest.video = config.video.over(manifest.video).kept()
    return manifest
