"""The plot of memory against frames shows what the newest benchmark runs measured."""

import json
import runpy

import pytest
from matplotlib.figure import Figure

from support.launching import ROOT


@pytest.fixture
def plot(tmp_path, monkeypatch):
    def draw(*runs):
        results, drawn = tmp_path / "bench.jsonl", []
        lines = [{"run": run, "each": {"frames": [8, 32, 128, 1024], "peak_memory_gib": peaks}} for run, peaks in runs]
        results.write_text("".join(json.dumps(line) + "\n" for line in lines))
        monkeypatch.setattr("sys.argv", ["plot.py", str(tmp_path / "memory.svg"), "--results", str(results)])
        monkeypatch.setattr(Figure, "savefig", lambda figure, _: drawn.extend(figure.axes[0].lines))
        runpy.run_path(ROOT / "scripts/benchmarks/plot.py", run_name="__main__")
        return {line.get_label(): line.get_xydata().tolist() for line in drawn}

    return draw


def test_the_newest_runs_are_drawn_without_their_warm_up_and_say_where_they_ended(plot):
    assert plot(("curve", [9, 9, 9, 9]), ("curve-peer", [1, 40, 70]), ("curve", [1, 2, 3, 4])) == {
        "vidllm": [[32, 2], [128, 3], [1024, 4]],
        "transformers' Trainer, tuned (ended at 1,024 frames)": [[32, 40], [128, 70]],
    }


def test_a_missing_run_is_named(plot, capsys):
    with pytest.raises(SystemExit):
        plot(("curve", [1, 2, 3, 4]))
    assert "Run bench.py curve-peer first" in capsys.readouterr().err
