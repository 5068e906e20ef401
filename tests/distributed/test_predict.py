"""`vidllm predict`, and sampling."""

import json
import shutil
from unittest import mock

import pytest
from PIL import Image
from typer.testing import CliRunner

import vidllm
from support import tiny
from support.data import QUESTION, as_lines, llava_row
from support.runs import read_lines
from support.stock import Stock
from vidllm.artifacts.atomic import exclusively
from vidllm.artifacts.manifest import Task
from vidllm.cli import app
from vidllm.families.loading import open_model
from vidllm.inference.runner import Runner
from vidllm.vision.streaming import StreamingEncoder

NAMES = ["1s.mp4", "3s.mp4", "5s.mp4", "sub/9s.mp4"]


@pytest.fixture
def clips(data, tmp_path):
    (tmp_path / "clips/sub").mkdir(parents=True)
    for name in NAMES:
        shutil.copy(data / name.removeprefix("sub/"), tmp_path / "clips" / name)
    (tmp_path / "clips/0 cut.mp4").write_bytes((data / "3s.mp4").read_bytes()[:300])
    return tmp_path / "clips"


def predict(model, records, out, options):
    return vidllm.predict(model, records, out, **options)


def test_a_folder_on_two_ranks_gets_the_stock_answers_and_lists_its_bad_file(ranks, model, clips, tmp_path):
    options = {"prompt": QUESTION, "max_new_tokens": 4, "batch_size": 2, "classes": ["red", "blue"]}
    ranks(2).run(predict, model("qwen2_vl"), clips, tmp_path / "out.jsonl", options)
    bad, *lines = read_lines(tmp_path / "out.jsonl")
    assert (bad["id"], bad["prediction"]) == ("0 cut.mp4", None) and "cut.mp4" in bad["error"]
    stock = Stock(model("qwen2_vl"))
    answers = [stock.answer(llava_row(0, name, f"<video>{QUESTION}", "red"), clips, 4) for name in NAMES]
    expected = [
        *zip(NAMES, map(str.strip, stock.processor.batch_decode(answers, skip_special_tokens=True)), strict=True)
    ]
    assert [(line["id"], line["prediction"]) for line in lines] == expected
    assert [sum(line["probabilities"].values()) for line in lines] == pytest.approx([1] * 4)


def test_it_goes_on_after_an_interruption_with_the_same_draws(model, clips, tmp_path, monkeypatch, warnings):
    options = {"prompt": QUESTION, "system": "a ball", "max_new_tokens": 5, "temperature": 1.5, "seed": 3}
    whole = vidllm.predict(model("smolvlm"), clips, tmp_path / "whole.jsonl", **options)
    assert "0 cut.mp4" in warnings[-1]
    real, answered, out = Runner.answers, [], tmp_path / "out.jsonl"

    def answers(self, *more):
        examples = self._questions
        if len(answered) == 2:
            answered.append("interrupted")
            raise KeyboardInterrupt
        answered.extend(example.sample.id for example in examples)
        assert all(example.sample.messages[0][:2] == ("system", "a ball") for example in examples)
        return real(self, *more)

    monkeypatch.setattr(Runner, "answers", answers)
    with pytest.raises(KeyboardInterrupt):
        vidllm.predict(model("smolvlm"), clips, out, batch_size=1, **options)
    out.write_bytes(out.read_bytes() + b'{"id": "5s')
    assert vidllm.predict(model("smolvlm"), clips, out, **options) == whole == read_lines(out)
    assert answered == [*NAMES[:2], "interrupted", *NAMES[2:]]
    with pytest.raises(vidllm.VidllmError, match="holds other answers"):
        vidllm.predict(model("smolvlm"), clips, out, **options | {"prompt": "why?"})
    assert read_lines(out) == whole


def test_the_command_answers_records_and_encodes_each_video_once(model, data, tmp_path, monkeypatch):
    asked = [(n, f"{1 + 2 * (n % 2)}s.mp4") for n in range(6)]
    rows = [{"id": n, "clip": name, "question": "why? " * (n + 1), "choices": ["red", "blue"]} for n, name in asked]
    (tmp_path / "in.jsonl").write_text(as_lines(rows))
    real, encoded = StreamingEncoder._encode_same_size, []
    monkeypatch.setattr(StreamingEncoder, "_encode_same_size", lambda *given: encoded.append(1) or real(*given))
    arguments = ["predict", model("smolvlm"), str(tmp_path / "in.jsonl"), str(tmp_path / "out.jsonl")]
    arguments += ["--media-root", str(data), "--source", "{fields: {video: clip, options: choices}}"]
    arguments += ["--probabilities", "--max-new-tokens", "3", "--batch-size", "1"]
    assert "6 answers" in CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    assert len(encoded) == 2
    lines, assistant = read_lines(tmp_path / "out.jsonl"), vidllm.load(model("smolvlm"))
    for row, line in zip(rows, lines, strict=True):
        assert line["prediction"] == assistant.chat(data / row["clip"], f"{row['question']}\nA. red\nB. blue", 3)
        assert [*line["probabilities"]] == ["A", "B"] and line["files"] == [str(data / row["clip"])]


def test_a_folder_needs_a_prompt_and_a_file_of_the_users_is_not_overwritten(model, clips, tmp_path):
    with pytest.raises(vidllm.VidllmError, match="--prompt"):
        vidllm.predict(model("smolvlm"), clips, tmp_path / "out.jsonl")
    (mine := tmp_path / "mine.jsonl").write_text(json.dumps({"id": 1}))
    with pytest.raises(vidllm.VidllmError, match="Name another file"):
        vidllm.predict(model("smolvlm"), clips, mine, prompt=QUESTION)
    assert json.loads(mine.read_text()) == {"id": 1}


def test_answers_about_other_videos_or_of_another_model_are_never_returned(model, data, tmp_path):
    for day, video in {"monday": "1s.mp4", "tuesday": "3s.mp4"}.items():
        (tmp_path / day).mkdir()
        shutil.copy(data / video, tmp_path / day / "cam0.mp4")
    mine, out = shutil.copytree(model("qwen2_vl"), tmp_path / "model"), tmp_path / "out.jsonl"

    def answers(day):
        return vidllm.predict(mine, tmp_path / day, out, prompt=QUESTION, max_new_tokens=1)

    def assert_refused(day, reason="holds other answers"):
        with pytest.raises(vidllm.VidllmError, match=reason):
            answers(day)
        assert read_lines(out) == first

    first = answers("monday")
    out.write_text(f"\n{out.read_text()}\n")
    assert answers("monday") == first
    with exclusively(tmp_path / ".out.jsonl.about"):
        assert_refused("monday", "Another job")
    assert_refused("tuesday")
    shutil.copy(data / "3s.mp4", tmp_path / "monday/cam0.mp4")
    assert_refused("monday")
    shutil.copy(data / "1s.mp4", tmp_path / "monday/cam0.mp4")
    assert answers("monday") == first
    shutil.copy(data / "5s.mp4", tmp_path / "monday/added.mp4")
    with mock.patch.object(Runner, "answers", autospec=True, side_effect=Runner.answers) as answering:
        assert answers("monday")[1:] == [first[0] | {"number": 1}]
    assert [example.sample.id for example in answering.call_args.args[0]._questions] == ["added.mp4"]
    first = read_lines(out)
    shutil.copytree(model("qwen2_5_vl"), mine, dirs_exist_ok=True)
    assert_refused("monday")


def test_an_export_knows_its_question_and_classes_and_answers_each_still(train, configure, tmp_path):
    for number, picture in enumerate(tiny.pictures(6)):
        (folder := tmp_path / "stills" / ("red", "blue")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / f"{number}.png")
    train(1, config := configure(f"data.train=[{{path: {tmp_path / 'stills'}, question: 'why?'}}]", "train.steps=1"))
    vidllm.export_model(config.output_dir, out := tmp_path / "out")
    lines = vidllm.predict(out, tmp_path / "stills", tmp_path / "default.jsonl", max_new_tokens=2)
    told = {"prompt": "why?", "classes": ["blue", "red"], "max_new_tokens": 2}
    assert len(lines) == 6 and lines == vidllm.predict(out, tmp_path / "stills", tmp_path / "told.jsonl", **told)
    assert all(line["probabilities"].keys() == {"red", "blue"} for line in lines)


@pytest.mark.parametrize(("longest", "limit"), [(9, 256), (700, 700), (5000, 1024)])
def test_an_answer_may_be_as_long_as_those_of_the_training(model, data, tmp_path, monkeypatch, longest, limit):
    manifest = open_model(model("smolvlm"))
    manifest.tasks = [Task(prompt="<video>\nwhat?", share=1, longest_answer=longest)]
    monkeypatch.setattr("vidllm.prediction.predict.open_model", lambda _: manifest)
    monkeypatch.setattr(Runner, "answers", lambda _, limit, decoding: [str(limit)])
    assert vidllm.predict(model("smolvlm"), data / "1s.mp4", tmp_path / "out.jsonl")[0]["prediction"] == str(limit)


def test_chat_samples_repeatably_with_a_seed(model, data):
    def chat(*options):
        asked = ["--video", str(data / "1s.mp4"), "--prompt", "why?", "--max-new-tokens", "8"]
        return CliRunner().invoke(app, ["chat", model("smolvlm"), *asked, *options], catch_exceptions=False).stdout

    first, again, other = (chat("--temperature", "2", "--seed", seed) for seed in "112")
    assert other != first == again != chat() == chat("--temperature", "2", "--top-k", "1")
