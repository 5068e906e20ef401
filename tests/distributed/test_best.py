"""EvaluationSchedule before the first step and at a stop, class probabilities, the best checkpoint and ending early."""

import json
from functools import partial

import pytest
import torch

import vidllm
from support.data import llava_row, source
from support.faults import stopping_after
from support.reference import Reference
from support.runs import OFFLOAD, assert_same_run, read_lines

pytestmark = pytest.mark.nccl

CLASSES = ["blue", "red ball"]
LABELLED = [llava_row(n, f"{s}s.mp4", "<video>\nwhy?", CLASSES[n % 2]) for n, s in enumerate((1, 3, 5, 9, 1))]


def figures_of(run, name):
    return json.loads((run / f"eval/{name}.figures.json").read_text())


@pytest.mark.parametrize("more", [OFFLOAD, ("train.sequence_parallel=2",), ("train.kernels=plain",)])
def test_before_training_each_class_has_plain_torchs_probability(train, configure, data, tmp_path, more):
    config = configure(source(tmp_path, LABELLED, data, "eval"), "eval.max_new_tokens=2", "train.steps=1", *more)
    assert [row["step"] for row in train(2, config)] == [1]
    reference = Reference(config)

    def log_probability(row, answer):
        row = llava_row(0, row["video"], "<video>\nwhy?", answer)
        return -reference.loss([row], data) * (reference.sequence(row, data)[1] != -100).sum()

    for row, line in zip(LABELLED, read_lines(config.output_dir / "eval/step-0.jsonl"), strict=True):
        expected = torch.stack([log_probability(row, answer) for answer in CLASSES]).log_softmax(0)
        assert torch.tensor([line["probabilities"][own] for own in CLASSES]).log() == pytest.approx(
            expected.detach(), abs=1e-3
        )
    assert figures_of(config.output_dir, "step-0")["figures"]["eval_baseline"] == 3 / 5


def test_the_best_checkpoint_and_the_early_end_survive_stops(train, configure, data, tmp_path):
    """Training teaches one answer and evaluation wants another, so the first evaluation is the best."""
    taught, wanted = (
        [llava_row(n, "1s.mp4", "<video>\nwhy?", own) for n in range(2)] for own in ("red", "a ball moves")
    )
    settings = [source(tmp_path, taught, data), source(tmp_path, wanted, data, "eval"), "train.steps=20"]
    settings += ["eval={every: 2, max_new_tokens: 0, best: loss, patience: 2}", "checkpoint={every: 1, keep: 1}"]
    unbroken = train(1, configure(*settings))
    losses = [row["eval_loss"] for row in unbroken if "eval_loss" in row]
    best = 2 * losses.index(min(losses)) + 2
    assert len(unbroken) == best + 4 < 20

    config, run = configure(*settings, f"output_dir={tmp_path / 'run'}"), tmp_path / "run"
    for count, stop in ((2, best - 1), (1, best + 1), (2, None), (1, None)):
        metrics = train(count, config, partial(stopping_after, stop))
    assert_same_run(metrics, unbroken)
    assert "eval_loss" in metrics[best - 2] and not figures_of(run, f"step-{best - 1}")["scheduled"]
    assert {own.name for own in run.glob("checkpoint-*")} == {f"checkpoint-{best}", f"checkpoint-{best + 4}"}
    vidllm.export_model(run / "best", tmp_path / "model")
    assert vidllm.evaluate(tmp_path / "model", config)["eval_loss"] == pytest.approx(min(losses), rel=1e-3)

    for model in (run / "best", run):
        vidllm.evaluate(model, config, run / "eval/mine.jsonl")
    first, second = figures_of(run, "mine.1"), figures_of(run, "mine")
    assert (first["model"], second["model"]) == (str(run / f"checkpoint-{best}"), str(run / f"checkpoint-{best + 4}"))
    assert [own["figures"]["eval_loss"] for own in (first, second)] == pytest.approx(
        [min(losses), losses[-1]], rel=1e-3
    )
    assert first["data"]["eval"][0]["path"] == str(tmp_path / "eval.json")
