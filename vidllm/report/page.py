"""Gather what the report shows of one or several runs."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from tqdm import tqdm

from vidllm.config.objectives import HEADLINE_METRICS, REWARD_SUFFIX, ROLLOUT_METRICS
from vidllm.errors import VidllmError
from vidllm.evaluation.metrics import class_table
from vidllm.evaluation.significance import SIGNIFICANCE, compare
from vidllm.report.charts import COLOURS, Curve, Points, chart, thinned
from vidllm.report.groups import sampled_groups
from vidllm.report.html import require_own_page, write_page
from vidllm.report.mistakes import worst_mistakes
from vidllm.report.runs import Line, RunRecord, read_runs
from vidllm.report.task_charts import task_charts, threshold_tables
from vidllm.scoring.task_metrics import TITLES

_PHASES = {
    "data_wait": ("Waiting for data", "#c44e52"),
    "tower_seconds": ("Tower", "#55a868"),
    "rollout_seconds": ("Sampling and rewards", "#8172b3"),
    "llm_seconds": ("Connector and LLM", "#4c72b0"),
    "optimizer_seconds": ("Optimizer", "#ccb974"),
}
_SCORES = {"reward": "Evaluation reward"} | TITLES
_SCORES |= {name: title.capitalize() for name, title in HEADLINE_METRICS.items()}
_OWN_SCORES = "eval.scorers.", "eval.metrics."
Table = list[list[str]]
"""Rows of text under a header."""


def write_report(folders: Sequence[Path], out: Path, mistakes: int) -> Path:
    """Write the page, with up to this many mistakes of each run, and return its path. With 0, it has no frames."""
    if len(folders) > len(COLOURS):
        raise VidllmError(f"A report compares up to {len(COLOURS)} runs, and these are {len(folders)}.")
    require_own_page(out, "report")
    runs = read_runs(folders)
    return write_page(
        out,
        "report",
        runs=runs,
        colours=COLOURS,
        overview=_overview(runs),
        has_other_data=len({run.shown["data"]["fingerprint"] for run in runs if "data" in run.shown}) > 1,
        charts=_charts(runs),
        classes=[
            run.shown.get("confusion") and class_table(run.shown["confusion"], run.shown["figures"]) for run in runs
        ],
        answers=list(map(_answers, runs)),
        comparisons=[_paired_test(run, runs[0], len(runs) - 1) for run in runs[1:]],
        breakdowns=list(map(_breakdown, runs)),
        times=list(map(_time, runs)),
        dropped=list(map(_dropped, runs)),
        groups=[sampled_groups(run.rollouts) if mistakes else [] for run in runs],
        mistakes=[
            mistakes and run.predictions and {"cards": worst_mistakes(run.predictions, mistakes)} for run in runs
        ],
    )


def _overview(runs: Sequence[RunRecord]) -> Table:
    facts = list(map(_facts, runs))
    titles = dict.fromkeys(chain.from_iterable(facts))
    rows = [[title, *(of_run.get(title, "") for of_run in facts)] for title in titles]
    for key in dict.fromkeys(key for run in runs for key in run.settings if key != "output_dir"):
        values = [str(run.settings.get(key)) for run in runs]
        if len(set(values)) > 1:
            rows.append([key, *values])
    return [["", *(run.name for run in runs)], *rows]


def _answers(run: RunRecord) -> dict[str, Any]:
    charts = task_charts(run.predictions, run.shown["figures"])
    return {"charts": charts, "thresholds": threshold_tables(run.predictions)} if charts else {}


def _paired_test(run: RunRecord, first: RunRecord, tests: int) -> str:
    """Compare a run with the first, sample by sample. Each of several tests needs a lower p-value."""
    comparison = compare(run.predictions, first.predictions, lambda line: line.get("reward", line.get("reward_margin")))
    if not comparison.groups:
        return f"{run.name} and {first.name} were evaluated on no sample in common."
    if comparison.p_value >= SIGNIFICANCE / tests:
        return f"{run.name} has not been shown to differ from {first.name}: it is {comparison}."
    return f"{run.name} is {'better' if comparison.is_better else 'worse'} than {first.name}: it is {comparison}."


def _facts(run: RunRecord) -> dict[str, str]:
    metrics = run.shown["figures"]
    first = run.results.get(0, {})
    fingerprints = {entry.get("data", {}).get("fingerprint") for entry in (first, run.shown)}
    before = first.get("figures", {}) if len(fingerprints) == 1 else {}
    facts = {
        "Model": str(run.settings.get("model.init_from") or run.settings.get("model.llm")),
        "Steps": f"{run.metrics[-1]['step'] if run.metrics else 0:,}",
    }
    if not metrics:
        return facts | {"Evaluation": "None. Only data.holdout or data.eval can show whether the model has learnt."}
    which = "last" if run.shown_step == max(run.results) else "best"
    facts["Evaluation"] = f"The {which}, at step {run.shown_step:,}, on {metrics['eval_samples']:,} samples"
    if run.settings.get("data.holdout.folds") and not run.settings.get("data.holdout.fold"):
        facts["Evaluation"] = f"Each fold's last, pooled, on {metrics['eval_samples']:,} samples"
    if verdict := run.shown.get("verdict"):
        facts["Verdict"] = verdict
    if "eval_accuracy" in metrics:
        facts["Accuracy (95% interval)"] = _accuracy(metrics)
    if "eval_baseline" in metrics:
        facts["Majority baseline"] = f"{metrics['eval_baseline']:.1%}"
    if "eval_accuracy" in before:
        facts["Accuracy before training"] = _accuracy(before)
    for name, title in ({"loss": "Evaluation loss"} | _scores([run])).items():
        key = f"eval_{name}"
        if key in metrics:
            facts[title] = f"{metrics[key]:.3g}" + (f", from {before[key]:.3g}" if key in before else "")
    return facts


def _scores(runs: Sequence[RunRecord]) -> dict[str, str]:
    scorers = (str(value) for run in runs for key, value in run.settings.items() if key.startswith(_OWN_SCORES))
    return _SCORES | {name: name for name in scorers}


def _accuracy(metrics: Line, suffix: str = "") -> str:
    value, low, high = (metrics.get(f"eval_accuracy{end}{suffix}") for end in ("", "_low", "_high"))
    return "" if value is None else f"{value:.1%}" + ("" if low is None else f" ({low:.1%} to {high:.1%})")


def _charts(runs: Sequence[RunRecord]) -> dict[str, str]:
    coloured = list(zip(runs, COLOURS, strict=False))

    def evaluated(run: RunRecord, name: str) -> Points:
        return thinned((step, entry["figures"].get(f"eval_{name}")) for step, entry in run.results.items())

    def of_evaluations(name: str, is_dashed: bool = False) -> list[Curve]:
        return [Curve(colour, evaluated(run, name), is_dashed) for run, colour in coloured]

    def of_steps(name: str) -> list[Curve]:
        return [
            Curve(colour, thinned((entry["step"], entry.get(name)) for entry in run.metrics))
            for run, colour in coloured
        ]

    intervals = [
        Curve(colour, [*evaluated(run, "accuracy_low"), *evaluated(run, "accuracy_high")[::-1]], is_area=True)
        for run, colour in coloured
    ]
    accuracy = [*intervals, *of_evaluations("baseline", is_dashed=True), *of_evaluations("accuracy")]
    keys = dict.fromkeys(key for run in runs for entry in run.metrics for key in entry if not key.startswith("eval_"))
    parts = {key: f"Reward: {key.removesuffix(REWARD_SUFFIX)}" for key in keys if key.endswith(REWARD_SUFFIX)}
    return {
        "Accuracy, with the baseline dashed": chart(accuracy, is_share=True),
        **{title: chart(of_evaluations(name)) for name, title in _scores(runs).items()},
        "Evaluation loss": chart(of_evaluations("loss")),
        **{title: chart(of_steps(name)) for name, title in ({"reward": ""} | parts | ROLLOUT_METRICS).items()},
        "Training loss": chart(of_steps("loss")),
        "Gradient norm": chart(of_steps("grad_norm")),
        "Seconds a step": chart(of_steps("seconds")),
    }


def _breakdown(run: RunRecord) -> Table:
    metrics = run.shown["figures"]
    scores = {name: title for name, title in _scores([run]).items() if f"eval_{name}" in metrics}
    rows = []
    for suffix in (key.removeprefix("eval_samples") for key in metrics if key.startswith("eval_samples/")):
        baseline = metrics.get(f"eval_baseline{suffix}")
        row = [suffix[1:], f"{metrics[f'eval_samples{suffix}']:,}", _accuracy(metrics, suffix)]
        row.append("" if baseline is None else f"{baseline:.1%}")
        keys = (f"eval_{name}{suffix}" for name in ("loss", *scores))
        rows.append(row + [f"{metrics[key]:.3g}" if key in metrics else "" for key in keys])
    return [["", "samples", "accuracy", "baseline", "loss", *scores.values()], *rows] if len(rows) > 1 else []


def _time(run: RunRecord) -> dict[str, Any]:
    total = sum(line.get("seconds", 0) for line in run.metrics)
    if not total:
        return {}
    shares = {phase: sum(line.get(key) or 0 for line in run.metrics) / total for key, phase in _PHASES.items()}
    shares["Other", "#bbb"] = max(1 - sum(shares.values()), 0)
    peak = max(line.get("peak_memory_gib", 0) for line in run.metrics)
    return {"shares": shares, "total": tqdm.format_interval(total), "peak": peak}


def _dropped(run: RunRecord) -> Table:
    keys = "id", "split", "place", "reason"
    counts = Counter(tuple(str(line.get(key, "")) for key in keys) for line in run.skipped)
    return [[*keys, "times"], *([*values, str(times)] for values, times in counts.most_common())]
