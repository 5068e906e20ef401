"""Lay the report out. All text that comes from a run is escaped, and the page's policy allows no script or request."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from html import escape

from tqdm import tqdm

from vidllm.evaluation.figures import class_table
from vidllm.report.charts import COLOURS, Curve, Points, chart, thinned
from vidllm.report.mistakes import worst_mistakes
from vidllm.report.runs import Line, RunRecord

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<title>vidllm report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 80rem; margin: 2rem auto; padding: 0 1rem; color: #1c2024 }
h2 { border-top: 1px solid #ccd; padding-top: 1rem; margin-top: 2rem }
h3, h4 { margin: .4rem 0; overflow-wrap: anywhere }
.table { overflow-x: auto; margin: .5rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .2rem 1rem .2rem 0; border-bottom: 1px solid #e4e6ec }
td { max-width: 26rem; overflow-wrap: break-word }
.columns { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(21rem, 100%), 1fr)); gap: 1rem 2rem }
.columns > * { min-width: 0; margin: 0 }
.charts, .cards { grid-template-columns: repeat(auto-fill, minmax(min(21rem, 100%), 1fr)) }
figcaption { font-weight: 600 }
svg text { font-size: 11px; fill: #566 }
.legend { display: inline-block }
.key { display: inline-block; width: .8em; height: .8em; border-radius: .2em; margin-right: .3em }
.bar { display: flex; height: 1.3rem }
article { background: #f5f6f8; padding: .4rem .7rem }
.frames { display: grid; grid-template-columns: repeat(4, 1fr); gap: .2rem }
img { width: 100% }
dl { display: grid; grid-template-columns: auto 1fr; gap: 0 .7rem; margin: .4rem 0 }
dd { margin: 0; white-space: pre-wrap; overflow-wrap: anywhere }
dt, .note { color: #566 }
</style>
<h1>Training report</h1>
"""
_PHASES = {
    "data_wait": ("Waiting for data", "#c44e52"),
    "tower_seconds": ("Tower", "#55a868"),
    "llm_seconds": ("Connector and LLM", "#4c72b0"),
    "optimizer_seconds": ("Optimizer", "#ccb974"),
}
_SCORES = {"rouge_l": "ROUGE-L", "iou": "IoU", "reward_accuracy": "Preference accuracy"}
_MOST_ROWS = 50


def page(runs: Sequence[RunRecord], mistakes: int) -> str:
    """Return the HTML of the report."""
    names = [_legend(colour, run.name) for run, colour in zip(runs, COLOURS, strict=False)]

    def side_by_side(title: str, content: Callable[[RunRecord], str]) -> str:
        if not any(parts := [content(run) for run in runs]):
            return ""
        titles = [f"<h3>{name}</h3>" * (len(runs) > 1) for name in names]
        columns = "".join(f"<section>{own}{part}</section>" for own, part in zip(titles, parts, strict=True))
        return f"<h2>{title}</h2><div class=columns>{columns}</div>"

    def cards(run: RunRecord) -> str:
        content = worst_mistakes(run.predictions, mistakes) if run.predictions else ""
        return content and f'<div class="columns cards">{content}</div>'

    sections = [
        _overview(runs, names),
        f'<h2>Curves</h2><p>{" &nbsp; ".join(names)}</p><div class="columns charts">{_charts(runs)}</div>',
        side_by_side("Classes", _classes),
        side_by_side("By source and field", _breakdown),
        side_by_side("Where the steps' time went", _time),
        side_by_side("Dropped samples", _dropped),
        side_by_side("The worst mistakes", cards),
    ]
    return _HEAD + "\n".join(sections)


def _overview(runs: Sequence[RunRecord], names: list[str]) -> str:
    facts = [_facts(run) for run in runs]
    titles = dict.fromkeys(title for own in facts for title in own)
    rows = [[title, *(own.get(title, "") for own in facts)] for title in titles]
    for key in dict.fromkeys(key for run in runs for key in run.settings if key != "output_dir"):
        if len({*(values := [str(run.settings.get(key)) for run in runs])}) > 1:
            rows.append([key, *values])
    data_sets = {run.shown["data"]["fingerprint"] for run in runs if "data" in run.shown}
    caution = "<p><b>These runs were evaluated on different data.</b></p>" * (len(data_sets) > 1)
    return _table(["", *names], rows) + caution


def _facts(run: RunRecord) -> dict[str, str]:
    figures, first = run.shown["figures"], run.results.get(0, {})
    fingerprints = {own.get("data", {}).get("fingerprint") for own in (first, run.shown)}
    before = first.get("figures", {}) if len(fingerprints) == 1 else {}
    facts = {
        "Model": str(run.settings.get("model.init_from") or run.settings.get("model.llm")),
        "Steps": f"{run.metrics[-1]['step'] if run.metrics else 0:,}",
    }
    if not figures:
        return facts | {"Evaluation": "None. Only data.holdout or data.eval can show whether the model has learnt."}
    which = "last" if run.shown_step == max(run.results) else "best"
    facts["Evaluation"] = f"The {which}, at step {run.shown_step:,}, on {figures['eval_samples']:,} samples"
    if verdict := run.shown.get("verdict"):
        facts["Verdict"] = verdict
    if "eval_accuracy" in figures:
        facts["Accuracy (95% interval)"] = _accuracy(figures)
    if "eval_baseline" in figures:
        facts["Majority baseline"] = f"{figures['eval_baseline']:.1%}"
    if "eval_accuracy" in before:
        facts["Accuracy before training"] = _accuracy(before)
    for name, title in ({"loss": "Evaluation loss"} | _scores([run])).items():
        if (key := f"eval_{name}") in figures:
            facts[title] = f"{figures[key]:.3g}" + (f", from {before[key]:.3g}" if key in before else "")
    return facts


def _scores(runs: Sequence[RunRecord]) -> dict[str, str]:
    scorers = (str(value) for run in runs for key, value in run.settings.items() if key.startswith("eval.scorers."))
    return _SCORES | {name: name for name in scorers}


def _accuracy(figures: Line, suffix: str = "") -> str:
    value, low, high = (figures.get(f"eval_accuracy{end}{suffix}") for end in ("", "_low", "_high"))
    return "" if value is None else f"{value:.1%}" + ("" if low is None else f" ({low:.1%} to {high:.1%})")


def _charts(runs: Sequence[RunRecord]) -> str:
    coloured = list(zip(runs, COLOURS, strict=False))

    def evaluated(run: RunRecord, name: str) -> Points:
        return thinned((step, own["figures"].get(f"eval_{name}")) for step, own in run.results.items())

    def of_evaluations(name: str, is_dashed: bool = False) -> list[Curve]:
        return [Curve(colour, evaluated(run, name), is_dashed) for run, colour in coloured]

    def of_steps(name: str) -> list[Curve]:
        return [Curve(colour, thinned((own["step"], own.get(name)) for own in run.metrics)) for run, colour in coloured]

    intervals = [
        Curve(colour, [*evaluated(run, "accuracy_low"), *evaluated(run, "accuracy_high")[::-1]], is_area=True)
        for run, colour in coloured
    ]
    accuracy = [*intervals, *of_evaluations("baseline", is_dashed=True), *of_evaluations("accuracy")]
    charts = [
        chart("Accuracy, with the baseline dashed", accuracy, is_share=True),
        *(chart(title, of_evaluations(name)) for name, title in _scores(runs).items()),
        chart("Evaluation loss", of_evaluations("loss")),
        chart("Training loss", of_steps("loss")),
        chart("Gradient norm", of_steps("grad_norm")),
        chart("Seconds a step", of_steps("seconds")),
    ]
    return "".join(charts)


def _classes(run: RunRecord) -> str:
    if not run.shown.get("confusion"):
        return ""
    header, *rows = class_table(run.shown["confusion"], run.shown["figures"])
    return _table(map(escape, header), rows)


def _breakdown(run: RunRecord) -> str:
    figures, rows = run.shown["figures"], []
    scores = {name: title for name, title in _scores([run]).items() if f"eval_{name}" in figures}
    for suffix in (key.removeprefix("eval_samples") for key in figures if key.startswith("eval_samples/")):
        baseline, others = (figures.get(f"eval_baseline{suffix}"), [f"eval_{n}{suffix}" for n in ("loss", *scores)])
        row = [suffix[1:], f"{figures[f'eval_samples{suffix}']:,}", _accuracy(figures, suffix)]
        row.append("" if baseline is None else f"{baseline:.1%}")
        rows.append(row + [f"{figures[key]:.3g}" if key in figures else "" for key in others])
    header = ["", "samples", "accuracy", "baseline", "loss", *map(escape, scores.values())]
    return _table(header, rows) if len(rows) > 1 else ""


def _time(run: RunRecord) -> str:
    if not (total := sum(line.get("seconds", 0) for line in run.metrics)):
        return ""
    phases = {phase: sum(line.get(key) or 0 for line in run.metrics) for key, phase in _PHASES.items()}
    phases["Other", "#bbb"] = max(total - sum(phases.values()), 0)
    bar = "".join(f'<span style="flex: {own / total:.4f}; background: {c}"></span>' for (_, c), own in phases.items())
    keys = " &nbsp; ".join(_legend(c, f"{title} {own / total:.0%}") for (title, c), own in phases.items() if own)
    peak = max(line.get("peak_memory_gib", 0) for line in run.metrics)
    totals = (
        f"{tqdm.format_interval(total)} in all, without loading, evaluating and saving. Peak memory {peak:.1f} GiB."
    )
    return f"<div class=bar>{bar}</div><p>{keys}</p><p class=note>{totals}</p>"


def _dropped(run: RunRecord) -> str:
    keys = "id", "split", "place", "reason"
    counts = Counter(tuple(str(line.get(key, "")) for key in keys) for line in run.skipped)
    if not counts:
        return "<p>None.</p>"
    more = f"<p class=note>skipped.jsonl has {len(counts) - _MOST_ROWS:,} more.</p>" * (len(counts) > _MOST_ROWS)
    return _table([*keys, "times"], [[*own, str(times)] for own, times in counts.most_common(_MOST_ROWS)]) + more


def _table(header_html: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    head = "".join(f"<th>{cell}" for cell in header_html)
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}" for cell in row) for row in rows)
    return f"<div class=table><table><tr>{head}{body}</table></div>"


def _legend(colour: str, text: str) -> str:
    return f'<span class=legend><span class=key style="background: {colour}"></span>{escape(text)}</span>'
