"""The benchmark's bookkeeping. It times nothing here."""

import contextlib
import importlib
import json

import pytest

from support.launching import ROOT


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    return importlib.import_module("bench")


def test_a_mistyped_run_is_refused_with_the_names(bench, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["bench.py", "short train.max_tokens=9", "shrot"])
    with pytest.raises(SystemExit):
        bench.main()
    assert "no run 'shrot'. The runs are clips-smol, " in capsys.readouterr().err


def test_only_the_last_updates_count_and_a_run_that_died_has_no_figures(bench, tmp_path):
    task = {"name": "a", "llm": "1.5b", "options": [], "folder": tmp_path, "steps": [[9], [1], [2]], "measured": 2}
    task["questions"] = 1
    metrics = [{"seconds": seconds, "peak_memory_gib": 10 * seconds} for seconds in (50, 1, 3)]
    result = bench.summarise(task, metrics)
    assert (result["complete"], result["seconds"], result["peak GiB"]) == (True, 2, 30)
    assert result["tokens/s"] == (3 * 196 + 2 * 151) / 4
    result = json.loads(json.dumps(bench.summarise(task, metrics[:1]), allow_nan=False))
    assert (result["complete"], result["seconds"], result["TFLOP/s"]) == (False, None, None)


@pytest.mark.parametrize(
    ("run", "steps", "fails"),
    [("short-peer", 8, False), ("short-peer", 7, True), ("curve-peer", 5, False), ("curve-peer", 1, True)],
)
def test_a_run_that_ends_early_fails_unless_it_is_a_curve(bench, monkeypatch, tmp_path, run, steps, fails):
    monkeypatch.setattr("sys.argv", ["bench.py", "--toy", f"--work={tmp_path}", f"--results={tmp_path}/results", run])
    monkeypatch.setattr(bench, "start_job", lambda *_: None)
    monkeypatch.setattr(bench, "finish_job", lambda *_: [{"seconds": 1, "peak_memory_gib": 1}] * steps)
    with pytest.raises(SystemExit, match="ended early") if fails else contextlib.nullcontext():
        bench.main()
    assert json.loads((tmp_path / "results").read_text())["complete"] == (steps == 8)
