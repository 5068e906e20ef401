"""Evaluation counts each sample once, gives a single process's text, and leaves the training as it was."""

import json

import pytest
from typer.testing import CliRunner

from support.data import ROWS, llava_row, source
from support.faults import refusing_fetches_in_evaluation, wanting_graphs_with_no_room_to_gather, with_no_room_to_gather
from support.reference import Reference
from support.runs import LORA, OFFLOAD, assert_same_run, exhaustive, read_lines
from vidllm.cli import app
from vidllm.export.exporter import export_model

pytestmark = pytest.mark.nccl


@pytest.mark.parametrize(
    ("count", "rows", "more"),
    [
        (3, [0, 1, 2, 4, 6], [*OFFLOAD, LORA, "eval.batch_size=1"]),
        (3, [0, 1, 2, 4, 6], [*OFFLOAD, "model.connector={type: llama_vid, bert: BERT}", "train.max_tokens=120"]),
        (2, [7], OFFLOAD),
        (2, [0, 1, 5], ["zero.stage=2"]),
    ],
)
@pytest.mark.one_case
def test_sharded_evaluation_equals_a_single_process(train, configure, model, data, tmp_path, count, rows, more):
    rows, more = [ROWS[number] for number in rows], [part.replace("BERT", model("bert")) for part in more]
    config = configure(
        source(tmp_path, rows, data, "eval"), "eval={every: 1, max_new_tokens: 7}", "train.steps=2", *more
    )
    metrics, reference = train(count, config), Reference(config)
    assert_same_run(metrics, reference.train())
    assert metrics[-1]["eval_loss"] == pytest.approx(reference.loss(rows, data).item(), rel=1e-3)
    expected = [(row["id"], reference.answer(row, data, 7), row["conversations"][-1]["value"]) for row in rows]
    found = read_lines(config.output_dir / "eval/step-2.jsonl")
    assert [(row["id"], row["prediction"], row["reference"]) for row in found] == expected


@pytest.mark.parametrize(
    ("name", "count", "more"),
    [
        ("qwen3_5", 2, []),
        *exhaustive(
            ("qwen3_vl", 3, OFFLOAD),
            ("qwen3_vl", 4, ["train.sequence_parallel=2"]),
            ("smolvlm", 2, ["train.kernels=plain"]),
        ),
    ],
)
def test_weights_that_fit_are_gathered_once_and_others_stay_in_lockstep(
    train, released, data, tmp_path, name, count, more
):
    rows = [ROWS[0], ROWS[2], llava_row("again", "9s.mp4", "<video>\nwhy?", "red"), ROWS[6], ROWS[5]]
    settings = source(tmp_path, rows, data, "eval"), "eval={max_new_tokens: 5, batch_size: 2, classes: [red, a ball]}"
    evaluations = []
    for ranks, patch in [(1, None), (count, refusing_fetches_in_evaluation), (count, with_no_room_to_gather)]:
        config = released(name, *settings, "train.steps=1", *(more if ranks > 1 else []))
        train(ranks, config, patch)
        evaluations.append(read_lines(config.output_dir / "eval/step-1.jsonl"))
    for alone, *sharded in zip(*evaluations, strict=True):
        for line in sharded:
            assert line["prediction"] == alone["prediction"]
            assert line["loss"] == pytest.approx(alone["loss"], rel=2e-3)
            assert line["probabilities"] == pytest.approx(alone["probabilities"], abs=2e-3)


def test_evaluating_changes_no_bit_of_a_run_with_dropout(train, configure, data):
    shared = "model.lora={rank: 4, dropout: 0.3}", *OFFLOAD
    evaluation = f"data.eval=[{{path: {data / 'train.json'}}}]", "eval={every: 2, max_new_tokens: 2}"
    assert_same_run(train(2, configure(*shared, *evaluation)), train(2, configure(*shared)), tolerance=0)


def test_the_command_scores_each_source_of_a_checkpoint_or_export(train, configure, config_file, data, tmp_path):
    config = configure("train.steps=1", "train.lr={connector: 0}", source(tmp_path, ROWS[:2], data))
    train(1, config)
    said = Reference(config).answer(ROWS[5], data, 3)
    right, wrong = (llava_row(n, "1s.mp4", "<video>\nwhy?", text) for n, text in enumerate([said.upper(), "red"]))
    for name, rows in {"a": [right, wrong, llava_row(2, "gone.mp4", "why?", "red")], "b": [right]}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
    sources = [{"path": str(tmp_path / f"{name}.json"), "media_root": str(data), "name": name} for name in "ab"]
    settings = [f"output_dir={config.output_dir}", f"data.eval={json.dumps(sources)}", "eval.max_new_tokens=3"]
    export_model(config.output_dir, tmp_path / "out")
    for model in ([], [str(tmp_path / "out")]):
        done = CliRunner().invoke(
            app, ["eval", *model, "--config", str(config_file), *settings], catch_exceptions=False
        )
        figures = json.loads(done.stdout)
        assert [figures[f"eval_accuracy{suffix}"] for suffix in ("", "/a", "/b")] == [2 / 3, 1 / 2, 1]
        assert (figures["eval_samples"], figures["eval_skipped"]) == (3, 1)
        assert figures["eval_loss/b"] == pytest.approx(Reference(config).loss([right], data).item(), rel=2e-3)


@pytest.mark.nccl
def test_one_rank_whose_weights_stay_offloaded_records_no_graph(train, configure, data, tmp_path):
    settings = source(tmp_path, ROWS[:3], data, "eval"), "eval.max_new_tokens=8", "train.steps=1", *OFFLOAD
    train(1, offloaded := configure(*settings), wanting_graphs_with_no_room_to_gather)
    train(1, gathered := configure(*settings))
    found, expected = (
        [line["prediction"] for line in read_lines(run.output_dir / "eval/step-1.jsonl")]
        for run in (offloaded, gathered)
    )
    assert found == expected
