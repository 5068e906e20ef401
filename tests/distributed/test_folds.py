"""Cross-validation, metrics from plug-ins, and the paired test of two runs."""

import contextlib
import functools
import json

import pytest

import vidllm
from support.data import write_classes
from support.faults import before_each_step, stopping_after
from support.runs import LORA, WHOLE, read_lines
from vidllm.report.page import write_report

PLUGIN = """
import vidllm

@vidllm.register_metric("surest_red")
def surest_red(predictions):
    return max(prediction.probabilities["red"] for prediction in predictions) + len(predictions)
"""


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("folds")
    clips = write_classes(folder / "clips", {"red": 6, "blue": 3})
    (folder / "plugin.py").write_text(PLUGIN)
    return (
        *(f"data.train=[{{path: {clips}, question: 'why?', balance: true}}]", f"data.cache={folder / 'cache'}"),
        *(
            "data.holdout={folds: 3}",
            "train.steps=3",
            "data.shuffle=true",
            LORA,
            WHOLE,
            f"plugins=[{folder / 'plugin.py'}]",
        ),
        "eval={max_new_tokens: 1, classes: [red, blue], metrics: [surest_red], best: auc}",
    )


def stopping_the_whole(run, fold, last):
    def stop(loop, step):
        if (loop._run.config.data.holdout.fold, step) == (fold, last):
            (run / "STOP").touch()

    return before_each_step(stop)


@pytest.mark.parametrize(("step", "steps_taken"), [(2, [2]), (3, [3, 1])])
def test_a_stop_file_in_the_whole_runs_folder_is_never_lost(train, configure, settings, step, steps_taken):
    config = configure(*settings)
    run = config.output_dir
    with contextlib.suppress(FileNotFoundError):
        train(1, config, functools.partial(stopping_the_whole, run, 1, step))
    assert [read_lines(fold / "metrics.jsonl")[-1]["step"] for fold in sorted(run.glob("fold-*"))] == steps_taken
    assert not (run / "STOP").exists()


def test_folds_stop_and_resume_and_pool_each_clip_once(ranks, train, configure, settings, tmp_path):
    config = configure(*settings)
    run = config.output_dir
    with contextlib.suppress(FileNotFoundError):
        train(2, config, functools.partial(stopping_after, 1))
    assert [path.name for path in run.glob("fold-*")] == ["fold-1"]
    with pytest.raises(vidllm.VidllmError, match="have not all ended"):
        write_report([run], tmp_path / "report.html", 0)
    pooled = train(2, config)[-1]

    by_fold = [read_lines(run / f"fold-{fold}/eval/step-3.jsonl") for fold in (1, 2, 3)]
    lines = [line for of_fold in by_fold for line in of_fold]
    assert len({line["id"] for line in lines}) == pooled["eval_samples"] == 9
    assert [sorted(line["reference"] for line in of_fold) for of_fold in by_fold] == [["blue", "red", "red"]] * 3
    red, blue = ([line["probabilities"]["red"] for line in lines if line["reference"] == c] for c in ("red", "blue"))
    assert pooled["eval_auc"] == pytest.approx(sum(a > b for a in red for b in blue) / 18)
    assert pooled["eval_loss/fold=2"] == pytest.approx(read_lines(run / "fold-2/metrics.jsonl")[-1]["eval_loss"])
    assert pooled["eval_surest_red"] == pytest.approx(max(red + blue) + 9)
    last = read_lines(run / "fold-3/metrics.jsonl")
    assert last[0]["cached_frames"] == last[0]["frames"] and (run / "fold-3/best").exists()
    assert last[-1]["eval_surest_red"] == pytest.approx(max(line["probabilities"]["red"] for line in by_fold[2]) + 3)
    assert train(1, config)[-1] == pooled

    alone = configure(*settings, "data.holdout.fold=2")
    assert train(1, alone)[-1]["loss"] == pytest.approx(read_lines(run / "fold-2/metrics.jsonl")[-1]["loss"], rel=1e-3)
    page = write_report([run, alone.output_dir], tmp_path / "report.html", 0).read_text()
    assert "last, pooled, on 9 samples" in page and "fold=3" in page and "Precision against recall" in page
    assert "has not been shown to differ" in page and "better on 0 and worse on 0 of 3 videos" in page
    with pytest.raises(vidllm.VidllmError, match="holds a cross-validation"):
        vidllm.train(configure(*settings, "data.holdout=0.3", f"output_dir={run}"))


def test_one_rank_begins_in_an_empty_folder_and_each_fold_is_a_run(train, configure, settings):
    config = configure(*settings, "data.holdout={folds: 2}", "train.steps=2", "eval.every=1")
    pooled = train(1, config)
    assert [row["eval_samples"] for row in pooled] == [9, 9]
    second = read_lines(config.output_dir / "fold-2/metrics.jsonl")[-1]
    assert pooled[-1]["eval_surest_red/fold=2"] == pytest.approx(second["eval_surest_red"])
    assert vidllm.evaluate(config.output_dir / "fold-2", config)["eval_loss"] == pytest.approx(
        second["eval_loss"], 1e-4
    )
    with pytest.raises(vidllm.VidllmError, match="is a cross-validation, with a model for each fold"):
        vidllm.evaluate(config.output_dir, config)
    own, of_fold = (vidllm.load_config(config.output_dir / name) for name in ("config.yaml", "fold-1/config.yaml"))
    assert (own.model, own.video, own.folds) == (of_fold.model, of_fold.video, 2)


def test_the_report_tells_a_better_run_from_a_worse_one(tmp_path):
    for name, right in [("weak", 20), ("strong", 27)]:
        (tmp_path / name / "eval").mkdir(parents=True)
        lines = [{"id": n, "source": "s", "reference": "a", "prediction": "a", "correct": n < right} for n in range(30)]
        (tmp_path / name / "eval/step-1.jsonl").write_text("\n".join(map(json.dumps, lines)))
        (tmp_path / name / "metrics.jsonl").write_text('{"step": 1, "eval_loss": 1, "eval_samples": 30}')
        (tmp_path / name / "config.yaml").write_text("seed: 0")
    page = write_report([tmp_path / "weak", tmp_path / "strong"], tmp_path / "report.html", 0).read_text()
    assert "strong is better than weak: it is better on 7 and worse on 0 of 30 videos or groups (p = 0.016)" in page


@pytest.mark.parametrize(
    ("holdout", "said"),
    [("{folds: 3, fraction: 0.5}", "both folds and a fraction"), ("{fold: 2}", "not so many folds")],
)
def test_settings_in_conflict(configure, holdout, said):
    with pytest.raises(vidllm.VidllmError, match=said):
        configure(f"data.holdout={holdout}")
