"""The built-in rewards, the records that they are published with, and what `check` and `plan` say of such a run."""

import json
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from support.data import ROWS, llava_row, source
from support.rollouts import PLUGIN, RECORDS, TIME_R1, VIDEO_R1, distill, grpo
from vidllm import plugins
from vidllm.cli import app
from vidllm.cli.init import init
from vidllm.cli.pack import pack
from vidllm.config import GrpoConfig
from vidllm.config.loading import load_config
from vidllm.data.splits import History, read_splits
from vidllm.errors import VidllmError
from vidllm.objectives.choice import build_objective
from vidllm.objectives.grpo.losses import advantages_of
from vidllm.objectives.grpo.rewards import Rewards
from vidllm.types import Message, Prediction, Sample

CHOICE = "Which?\nA. red\nB. blue\nC. green"
THOUGHT = "<think>It is 3 or 4, from 1 to 2 s.</think>\n"


def earned(name, text, reference, question="What?", length=1, opens_thought=False, closes_thought=False):
    rewards = Rewards(
        GrpoConfig(rewards={name: 2}, max_new_tokens=100),
        SimpleNamespace(opens_thought=opens_thought, closes_thought=closes_thought),
    )
    sample = Sample(0, "here", "", (Message("user", question), Message("assistant", reference)))
    found = rewards(rewards.prediction(sample, text, length))
    assert found["reward"] == 2 * found.get(f"{name}_reward", 0)
    return found.get(f"{name}_reward")


@pytest.mark.parametrize(
    ("name", "text", "reference", "expected"),
    [
        ("accuracy", THOUGHT + "<answer>B</answer>", "<answer>B</answer>", 1),
        ("accuracy", "B. blue", "B", 1),
        ("accuracy", "A or B", "B", 0),
        ("accuracy", "A. red\nB. blue\nC. green", "B", 0),
        ("accuracy", "<answer>B</answer><answer>A</answer>", "B", 0),
        ("accuracy", "<think>The answer is B", "B", 0),
        ("accuracy", "", "B", 0),
        ("rouge_l", "A B C", "B", None),
        ("number", "B", "B", None),
        ("iou", "1 to 2", "B", None),
    ],
)
def test_a_choice_earns_only_if_it_is_the_one_right_option(name, text, reference, expected):
    assert earned(name, text, reference, CHOICE) == expected


@pytest.mark.parametrize(
    ("name", "text", "reference", "expected"),
    [
        ("accuracy", "no fight", "fight", 0),
        ("accuracy", "Fight.", "fight", 1),
        ("number", THOUGHT + "<answer>3.0</answer>", "<answer>3</answer>", 1),
        ("number", "There are 1,200 of them.", "1200", 1),
        ("number", "0.334", "0.33", 1),
        ("number", ".5", "0.50 m", 1),
        ("number", "-3", "3", 0),
        ("number", "Three.", "3", 1),
        *(("number", text, "3", 0) for text in ("3 or more", "not 3", "3e5", "two 3 four", "at least 3")),
        *(("number", "2", text, None) for text in ("Player 2", "2D printer")),
        ("accuracy", "1,000.0", "1000", 1),
        ("accuracy", "2.51", "2.5", 0),
        ("rouge_l", "yes no", "yes", None),
        ("rouge_l", "-3", "3", None),
        ("iou", "None.", "none", 1),
        ("iou", "1 to 2", "none", 0),
        ("number", "3 or 4", "3", 0),
        ("number", "3-4", "3", 0),
        ("number", "9" * 400, "3", 0),
        ("number", "3", "Then 3 men walk in.", None),
        ("regression", "9", "12", 0.75),
        ("regression", "40", "12", 0),
        ("regression", "0", "0", 1),
        ("regression", "0.1", "0", 0),
        ("iou", THOUGHT + "<answer>2 to 6</answer>", "4.0 to 8.0", 1 / 3),
        ("iou", "from 00:04 until 00:08", "[4, 8]", 1),
        ("iou", "6 to 2", "2 to 6", 0),
        ("iou", "0 to 4 or 4 to 8 or 8 to 12", "4 to 8", 1 / 3),
        ("iou", "never", "4 to 8", 0),
        ("rouge_l", "a man runs", "a tall man runs home", 0.75),
        ("rouge_l", "<think>a tall man runs home</think>", "a tall man runs home", 0),
        ("format", THOUGHT + "<answer>x</answer>", "x", 1),
        ("format", THOUGHT + "<answer>x</answer> And more.", "x", 0),
        ("format", THOUGHT + "<answer>x</answer><answer>y</answer>", "x", 0),
        ("format", THOUGHT * 2 + "<answer>x</answer>", "x", 0),
        ("format", "<answer>x</answer>", "x", 0),
    ],
)
def test_each_reward(name, text, reference, expected):
    assert earned(name, text, reference) == pytest.approx(expected)


def test_a_template_that_opens_the_reasoning_leaves_the_format_earnable():
    assert earned("format", "Hm.</think><answer>x</answer>", "x", opens_thought=True) == 1
    assert earned("accuracy", "x", "x", opens_thought=True) == 0
    assert earned("format", "<answer>x</answer>", "x", closes_thought=True) == 1


def test_length_falls_over_the_last_fifth_of_the_limit():
    assert [earned("length", "x", "x", length=n) for n in (1, 80, 90, 100)] == pytest.approx([0, 0, -0.5, -1])


def test_a_plug_ins_scorer_comes_before_a_built_in_reward(monkeypatch):
    monkeypatch.setitem(plugins.SCORERS._entries, "length", lambda prediction: len(prediction.text))
    assert earned("length", "four", "x") == 4


@given(st.text("<>/ thinkanswer0123.-,to\n", max_size=60), st.sampled_from(["B", "3", "1 to 2", "a man runs", ""]))
def test_any_answer_gets_rewards_within_their_range(text, reference):
    for name in ("accuracy", "format", "iou", "number", "regression", "rouge_l"):
        assert 0 <= (earned(name, text, reference) or 0) <= 1


@given(st.floats(-1e6, 1e6), st.integers(2, 64), st.sampled_from(["grpo", "dr_grpo"]))
def test_equal_rewards_have_no_advantage_whatever_their_rounding(reward, count, loss):
    assert advantages_of([reward] * count, GrpoConfig(loss=loss)) == [0] * count


def samples_of(configure, tmp_path, data, records, *settings):
    splits = read_splits(
        configure(source(tmp_path, records, data), *settings or [grpo(rewards={"format": 1})]), History()
    )
    return list(splits.train), splits.warnings


ASKED = [{"role": "user", "content": "<video>Why?"}]


@pytest.mark.parametrize(
    ("record", "id_", "question", "answer"),
    [
        (VIDEO_R1, 7, "<video>\nWhich?\nA. red\nB. blue", "<answer>B</answer>"),
        (VIDEO_R1 | {"problem_type": "numerical", "options": [], "solution": "4"}, 7, "<video>\nWhich?", "4"),
        (TIME_R1, "q1", r'<video>\n.*"A ball rolls."\n.* in seconds.*', "1.0 to 2.5"),
        ({"problem": "<video>Why?", "answer": "B", "videos": ["3s.mp4"]}, 0, "<video>Why?", "B"),
        ({"messages": ASKED, "videos": ["3s.mp4"], "solution": 3}, 0, "<video>Why?", "3"),
        (
            {"messages": [*ASKED, {"role": "assistant", "content": "Hm."}], "videos": ["3s.mp4"], "solution": "B"},
            0,
            "<video>Why?",
            "B",
        ),
        ({"messages": ASKED, "videos": ["3s.mp4"]}, 0, "<video>Why?", ""),
        ({"prompt": ASKED, "video": "3s.mp4", "solution": "B"}, 0, "<video>Why?", "B"),
        ({"question": "Why?", "video": "3s.mp4"}, 0, "<video>\nWhy?", ""),
    ],
)
def test_published_records_need_no_settings(configure, tmp_path, data, record, id_, question, answer):
    [sample], warnings = samples_of(configure, tmp_path, data, [record])
    assert (sample.error, sample.id, sample.answer, warnings) == (None, id_, answer, [])
    assert sample.question == question or re.fullmatch(question, sample.question)
    [video] = sample.media
    assert (video.files[0].path.endswith("/3s.mp4"), video.start, video.end) == (True, None, None)
    assert Prediction("", "", "", sample).fields == record


def test_time_r1s_bounds_cut_a_file_that_is_longer_than_they(configure, tmp_path, data):
    cut = TIME_R1 | {"video_start": 1, "video_end": 2.5}
    [sample, bad], _ = samples_of(configure, tmp_path, data, [cut, TIME_R1 | {"timestamp": [2, 1]}])
    assert (sample.media[0].start, sample.media[0].end) == (1, 2.5) and "its timestamp is [2, 1]" in bad.error


def test_what_sft_reads_is_read_alike(configure, tmp_path, data):
    as_sft, _ = samples_of(configure, tmp_path, data, ROWS, "seed=0")
    found, _ = samples_of(configure, tmp_path, data, ROWS)
    assert [(sample.messages, sample.media) for sample in found] == [(s.messages, s.media) for s in as_sft]


def test_an_instruction_follows_the_last_question_of_any_record(configure, tmp_path, data):
    records = [ROWS[6], VIDEO_R1, {"messages": ASKED, "videos": ["3s.mp4"]}]
    plain, _ = samples_of(configure, tmp_path, data, records)
    found, _ = samples_of(
        configure, tmp_path, data, records, grpo(rewards={"format": 1}), "data.train.0.instruction=Be brief."
    )
    assert [sample.question for sample in found] == [f"{sample.question}\nBe brief." for sample in plain]
    assert found[0].messages[:2] == plain[0].messages[:2]


def test_shards_keep_the_fields_and_the_records_without_an_answer(configure, tmp_path, data):
    records = [VIDEO_R1, {"messages": ASKED, "videos": ["3s.mp4"], "Mine": {"a": [1]}}]
    objective = grpo(rewards={"format": 1})
    pack(configure(source(tmp_path, records, data), objective), tmp_path / "shards", False, 100)
    [folder] = {path.parent for path in (tmp_path / "shards").rglob("*.tar")}
    packed = read_splits(configure(f"data.train=[{{path: {folder}}}]", objective), History()).train
    assert [(json.loads(sample.record), sample.answer) for sample in packed] == [
        *zip(records, [VIDEO_R1["solution"], ""], strict=True)
    ]


def command(name, config_file, *settings):
    return CliRunner().invoke(app, [name, "--config", str(config_file), *settings], catch_exceptions=False)


def test_check_scores_the_references(config_file, tmp_path, data):
    tagged = "<video>\nwhy? Put it between <answer> and </answer>."
    rows = [llava_row("a", "1s.mp4", tagged, "3"), llava_row("b", "3s.mp4", "why?", "red"), llava_row("c", "", "why?")]
    done = command(
        "check",
        config_file,
        source(tmp_path, rows, data),
        grpo(rewards={"accuracy": 1, "format": 1, "number": 1, "iou": 1}, max_new_tokens=64),
    )
    said = (
        "earn a reward of 2 on average:",
        "format: 0.5 in 2 records",
        "number: 1 in 1 record",
        "iou: applies to no record",
    )
    assert all(text in done.stdout for text in said), done.stdout
    assert done.exit_code == 1 and "id c: it has no answer, which the reward accuracy needs" in done.stdout


@pytest.mark.parametrize("rewards", [{"iou": 1}, {"format": 1}, {"accuracy": -1}, {"length": 1}])
def test_check_refuses_rewards_that_the_right_answer_does_not_earn(config_file, rewards):
    with pytest.raises(VidllmError, match=r"In 8 of 8 records the right answer earns nothing.* The first is long at"):
        command("check", config_file, grpo(rewards=rewards))


def test_check_cuts_the_references_off_as_sampling_would(config_file):
    with pytest.raises(VidllmError, match="the right answer earns nothing"):
        command("check", config_file, grpo(rewards={"accuracy": 1}, max_new_tokens=1))


def test_a_reward_without_a_weight_makes_no_record_usable(config_file, tmp_path, data):
    rows = [llava_row("c", "", "why?")]
    done = command(
        "check", config_file, source(tmp_path, rows, data), PLUGIN, grpo(rewards={"accuracy": 1, "fickle": 0})
    )
    assert done.exit_code == 1 and "id c: it has no answer" in done.stdout


def test_init_keeps_how_a_recipe_asks(tmp_path, data, model):
    (tmp_path / "a.json").write_text(json.dumps([TIME_R1 | {"video": f"{n}s.mp4"} for n in (3, 5, 9)]))
    given = {"path": str(tmp_path / "a.json"), "media_root": str(data)}
    init(tmp_path / "run.yaml", "time_r1", model("qwen2_5_vl"), given, True, ["data.holdout=0.3"])
    config = load_config(tmp_path / "run.yaml")
    assert "<answer>" in config.data.train[0].instruction and config.eval.best == "reward"


def test_frames_are_not_packed_for_two_models(configure, model, tmp_path):
    with pytest.raises(VidllmError, match="the teacher takes frames of its own"):
        pack(configure(distill(model("smolvlm"))), tmp_path / "shards", True, 100)


def test_check_runs_a_plug_in_on_the_records_fields(config_file, tmp_path, data):
    rows = [RECORDS[0], ROWS[1]]
    with pytest.raises(VidllmError, match=r"letters raises KeyError \('Scale'\) on the record text at"):
        command("check", config_file, source(tmp_path, rows, data), PLUGIN, grpo())


def test_an_unknown_reward_is_refused_with_the_names(configure):
    with pytest.raises(VidllmError, match=r"rewards: there is no scorer 'acuracy'\. Did you mean accuracy"):
        configure(grpo(rewards={"acuracy": 1}))


def test_the_share_of_sampled_records_is_on_policy(configure, model):
    config = configure(distill(model("smolvlm"), on_policy=0.3))
    objective = build_objective(config.train)
    objective._config = config
    answered = Message("user", "Why?"), Message("assistant", "So.")
    draws = [
        [objective._is_sampled(step, Sample(0, "", "", answered, number=n)) for n in range(100)] for step in range(30)
    ]
    assert sum(map(sum, draws)) / 3000 == pytest.approx(0.3, abs=0.025) and len(set(map(tuple, draws))) == 30
