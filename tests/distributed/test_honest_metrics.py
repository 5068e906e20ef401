"""What a model was trained on is never scored as held out, and its class probabilities agree with what it says."""

import shutil
from pathlib import Path

import pytest

import vidllm
from support import tiny
from support.data import ROWS, llava_row, source, write_classes
from support.runs import read_lines
from support.templates import MAY_THINK
from vidllm.cli import inputs
from vidllm.report.page import write_report

SPLITS = {"train": "clips", "eval": "test"}
LEARN = "train.lr={llm: 1e-2, connector: 1e-2}", "train.batch_size=4", "train.weight_decay=0"


def held_out(evaluation):
    return {Path(line["media"][0]["files"][0]).read_bytes() for line in evaluation}


def test_renamed_and_added_clips_bring_no_trained_one_into_the_holdout(train, configure, tmp_path):
    clips = write_classes(tmp_path / "clips", {"red": 8, "blue": 8})
    settings = f"data.train=[{{path: {clips}, question: 'why?'}}]", "train.steps=1", "eval.max_new_tokens=1"
    train(1, first := configure(*settings, "data.holdout=0.25"))
    held = held_out(read_lines(first.output_dir / "eval/step-1.jsonl"))
    trained = {file.read_bytes() for file in clips.rglob("*.mp4")} - held
    assert (len(held), len(trained)) == (4, 12)
    vidllm.export_model(first.output_dir, tmp_path / "out")

    for name in ("red", "blue"):
        (clips / name).rename(clips / name.title())
    assert held_out(vidllm.evaluate(first.output_dir, first).predictions) == held
    for number in range(6):
        tiny.write_video(clips / f"Red/new-{number}.mp4", 1, seed=500 + number)
    for start in (first.output_dir, tmp_path / "out"):
        more = *settings, "data.holdout={fraction: 0.3, seed: 7}", f"model={{init_from: {start}}}"
        train(1, later := configure(*more))
        offline = vidllm.evaluate(start, configure(*more[:-1])).predictions
        for lines in (read_lines(later.output_dir / "eval/step-1.jsonl"), offline):
            assert len(lines) >= 5 and held_out(lines).isdisjoint(trained)

    everything = configure(f"data.eval=[{{path: {clips}, question: 'why?'}}]", "eval.max_new_tokens=1")
    assert len(found := held_out(vidllm.evaluate(tmp_path / "out", everything).predictions)) == 10
    assert found.isdisjoint(trained)


def test_evaluation_asks_the_trained_question_about_all_trained_classes(train, configure, tmp_path):
    clips = write_classes(tmp_path / "clips", dict.fromkeys(["red", "blue", "green", "two"], 3))
    (tmp_path / "test").mkdir()
    for name in ("red", "blue"):
        (tmp_path / "test" / name).mkdir()
        shutil.move(clips / name / "0.mp4", tmp_path / "test" / name)
    sources = [f"data.{key}=[{{path: {tmp_path / name}}}]" for key, name in SPLITS.items()]
    train(1, config := configure(*sources, "train.steps=1", "eval.max_new_tokens=1"))
    during = read_lines(config.output_dir / "eval/step-1.jsonl")
    for line in (*during, *vidllm.evaluate(config.output_dir, config).predictions):
        assert line["question"].endswith("one of: blue, green, red, two.")
        assert line["probabilities"].keys() == {"red", "blue", "green", "two"}
    (tmp_path / "test/red").rename(tmp_path / "test/reds")
    assert "the classes reds, which data.train lacks" in inputs.splits(config).warnings[0]


def test_the_report_compares_with_the_untrained_model_only_on_the_same_data(train, configure, data, tmp_path):
    settings = source(tmp_path, ROWS[:2], data), "eval.max_new_tokens=1"
    train(1, first := configure(*settings, source(tmp_path, ROWS[4:6], data, "eval"), "train.steps=1"))
    assert "before training" in write_report([first.output_dir], tmp_path / "page.html", 0).read_text()
    train(1, configure(*settings, source(tmp_path, ROWS[6:], data, "eval"), f"output_dir={first.output_dir}"))
    assert "before training" not in write_report([first.output_dir], tmp_path / "page.html", 0).read_text()


@pytest.mark.parametrize(
    ("answers", "is_thinking"),
    [
        ({"red": "Red.", "blue": "Blue."}, False),
        ({"red": "it is red, and then", "blue": "it is blue, and then"}, False),
        ({"red": "<think>a ball moves</think>red", "blue": "<think>it is two</think>blue"}, True),
    ],
)
@pytest.mark.one_case
def test_the_likeliest_class_is_the_one_that_the_model_names(train, released, data, tmp_path, answers, is_thinking):
    videos = {"red": "1s.mp4", "blue": "3s.mp4"}
    rows = [llava_row(name, videos[name], "<video>\nwhy?", answer) for name, answer in answers.items()] * 2
    (template := tmp_path / "template.jinja").write_text(MAY_THINK)
    thinking = f"model.chat_template={template}", "model.chat_template_kwargs={enable_thinking: true}"
    config = released("qwen3_vl", source(tmp_path, rows, data), *LEARN, "train.steps=40", *thinking * is_thinking)
    assert train(1, config)[-1]["loss"] < 0.05
    records = {"path": tmp_path / "train.json", "media_root": str(data)}
    lines = vidllm.predict(config.output_dir, records, tmp_path / "out.jsonl", classes=[*videos], max_new_tokens=40)
    for line in lines:
        assert line["id"] in line["prediction"].lower() and line["probabilities"][line["id"]] > 0.8
    if is_thinking:
        cut = vidllm.predict(config.output_dir, records, tmp_path / "cut.jsonl", classes=[*videos], max_new_tokens=2)
        assert not any("probabilities" in line for line in cut)


def test_an_evaluation_with_many_bad_samples_gives_no_figures(configure, model, data, tmp_path):
    rows = [llava_row(number, "1s.mp4" if number < 4 else "gone.mp4", "why?", "red") for number in range(8)]
    settings = source(tmp_path, rows, data, "eval"), "eval.max_new_tokens=0"
    with pytest.raises(vidllm.VidllmError, match=r"data\.max_skipped"):
        vidllm.evaluate(model("smolvlm"), configure(*settings))
    figures = vidllm.evaluate(model("smolvlm"), configure(*settings, "data.max_skipped=0.5"))
    assert (figures["eval_samples"], figures["eval_skipped"]) == (4, 4)
