"""Cross-validation: a run for each fold, one after the other, and an evaluation that pools what they held out.

The pooled results go where a run has its own, so that `vidllm report` takes the folder as it takes any run.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from vidllm.artifacts.atomic import read_lines, write_lines, write_text
from vidllm.artifacts.checkpoints import fold_folder
from vidllm.config import Config
from vidllm.config.loading import load_config, to_yaml
from vidllm.data.identity import digest_of
from vidllm.distributed import collectives
from vidllm.evaluation.metrics import Evaluation
from vidllm.evaluation.plugin_metrics import run_metrics
from vidllm.evaluation.results import evaluated_steps, metrics_file, read_results, step_file, write_results
from vidllm.objectives.choice import build_objective
from vidllm.training.preflight import CONFIG_HEADER
from vidllm.training.result import TrainResult
from vidllm.types import Lines

log = logging.getLogger(__name__)


def cross_validate(config: Config, train_one: Callable[[Config], TrainResult]) -> TrainResult:
    """Collective. Train or resume each fold, and return the pooled metrics. It stops with a fold that does."""
    for fold in range(1, config.folds + 1):
        log.info(f"Fold {fold} of {config.folds}")
        result = train_one(config.of_fold(fold, fold_folder(config.output_dir, fold)))
        if not result.finished:
            return result
    step, metrics = collectives.run_on_rank0(partial(_pool, config), "pooling the folds")
    return TrainResult(metrics, None, step, finished=True)


def _pool(config: Config) -> tuple[int, dict[str, Any]]:
    """Write the pooled evaluations, and return the last step with its line of metrics.jsonl.

    It takes each fold's last evaluation. Its best was chosen on the same samples, and would flatter it.
    """
    run = config.output_dir
    folders = [fold_folder(run, fold) for fold in range(1, config.folds + 1)]
    results = list(map(read_results, folders))
    last_steps = list(map(max, results))
    fingerprints = [of_fold[step]["data"]["fingerprint"] for of_fold, step in zip(results, last_steps, strict=True)]
    write = partial(write_results, config=config, fingerprint=f"{digest_of(fingerprints) % 2**64:016x}", model=str(run))
    for step in evaluated_steps(run):  # They are made anew from the folds' files.
        step_file(run, step).unlink()
        metrics_file(step_file(run, step)).unlink(missing_ok=True)
    objective = build_objective(config.train)

    def pool(steps: Sequence[int], untrained: Lines | None) -> Evaluation:
        evaluation = Evaluation(_pooled_lines(folders, steps), [], objective, untrained)
        each = zip(results, steps, strict=True)
        evaluation["eval_skipped"] = sum(of_fold[step]["figures"]["eval_skipped"] for of_fold, step in each)
        evaluation.update(run_metrics(config.eval.metrics, evaluation.predictions))
        for fold in range(1, len(folders) + 1):
            own = [line for line in evaluation.predictions if line["fields"]["fold"] == str(fold)]
            evaluation.update({f"{key}/fold={fold}": v for key, v in run_metrics(config.eval.metrics, own).items()})
        write(step_file(run, max(steps)), evaluation, step=max(steps), scheduled=any(steps))
        return evaluation

    shared = sorted(set.intersection(*map(set, results)) - {0})
    has_untrained = all(0 in of_fold for of_fold in results)
    untrained = pool([0] * len(folders), None).predictions if has_untrained else None
    earlier = {step: pool([step] * len(folders), untrained) for step in shared if step < max(last_steps)}
    pooled = pool(last_steps, untrained)
    metrics = [line | earlier.get(line["step"], {}) for line in _mean_metrics(folders)]
    metrics[-1] |= pooled
    write_lines(run / "metrics.jsonl", metrics)
    write_lines(run / "skipped.jsonl", [line for folder in folders for line in read_lines(folder / "skipped.jsonl")])
    write_text(run / "config.yaml", CONFIG_HEADER + to_yaml(_as_resolved(config, folders[0])))
    level = logging.INFO if pooled.is_encouraging else logging.WARNING
    log.log(level, f"All {config.folds} folds, after their last steps: {pooled.describe(config.eval)}")
    return max(last_steps), metrics[-1]


def _as_resolved(config: Config, fold: Path) -> Config:
    """Return the config with what the folds have taken from their model, as a run's own config.yaml has it."""
    resolved = load_config(fold / "config.yaml")
    resolved.data.holdout = config.data.holdout
    resolved.output_dir = config.output_dir
    return resolved


def _pooled_lines(folders: Sequence[Path], steps: Sequence[int]) -> Lines:
    return [
        line | {"fields": line.get("fields", {}) | {"fold": str(fold)}}
        for fold, (folder, step) in enumerate(zip(folders, steps, strict=True), 1)
        for line in read_lines(step_file(folder, step))
    ]


def _mean_metrics(folders: Sequence[Path]) -> Lines:
    """Return for each step the means over the folds of its training metrics."""
    values: dict[int, dict[str, list[float]]] = {}
    for folder in folders:
        for line in filter(lambda line: "step" in line, read_lines(folder / "metrics.jsonl")):
            for key, value in line.items():
                if isinstance(value, int | float) and not key.startswith("eval_"):
                    values.setdefault(line["step"], {}).setdefault(key, []).append(value)
    return [{key: fmean(of) for key, of in values[step].items()} | {"step": step} for step in sorted(values)]
