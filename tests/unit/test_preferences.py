"""Preference pairs are read in the forms in which they are published."""

import shutil

import pytest

from support.data import as_lines, source, turns
from support.questions import DPO, PAIRS
from vidllm.cli.preview import preview
from vidllm.config import SourceConfig
from vidllm.data.annotations.records.field_mapping import ReadOptions
from vidllm.data.dataset import Dataset
from vidllm.errors import VidllmError
from vidllm.families.defaults import resolved_config
from vidllm.families.spec import resolve_model_spec

ASKED = [{"from": "human", "value": "<video>\nwhy?"}]
FORMS = {
    "ms-swift": {"messages": turns("red", "<video>\nwhy?"), "rejected_response": "blue", "videos": ["9s.mp4"]},
    "ms-swift's messages": {
        "messages": turns("red", "<video>\nwhy?"),
        "rejected_messages": turns("blue", "<video>\nwhy?"),
        "videos": ["9s.mp4"],
    },
    "LLaMA-Factory": {
        "conversations": ASKED,
        "chosen": {"from": "gpt", "value": "red"},
        "rejected": {"from": "gpt", "value": "blue"},
        "videos": ["9s.mp4"],
    },
    "Alpaca": {"instruction": "why?", "input": "", "chosen": "red", "rejected": "blue", "video": "9s.mp4"},
    "LLaVA-NeXT": {"prompt": "why?", "chosen": "red", "rejected": "blue", "video": "9s.mp4"},
    "TRL": {
        "prompt": turns("", "why?")[:1],
        "chosen": turns("red")[1:],
        "rejected": turns("blue")[1:],
        "video": "9s.mp4",
    },
    "whole conversations": {"chosen": turns("red", "why?"), "rejected": turns("blue", "why?"), "video": "9s.mp4"},
}


@pytest.fixture
def index(data, tmp_path):
    shutil.copytree(data, tmp_path, dirs_exist_ok=True)

    def run(content, name="a.jsonl", preferences="required", **settings):
        (tmp_path / name).write_text(content if isinstance(content, str) else as_lines(content))
        return Dataset(
            [SourceConfig(path=str(tmp_path / name), **settings)], 0, "data.train", options=ReadOptions(preferences)
        )

    return run


def sides(pair):
    """Return each side's file names and turns. A star marks an answer that is scored."""
    assert not pair.error, pair.error
    return [
        [media.files[0].name for media in own.media] + ["*" * m.is_trained_on + m.content for m in own.messages]
        for own in (pair, pair.rejected)
    ]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_pair(index, form):
    dataset = index([FORMS[form]])
    assert sides(dataset[0]) == [["9s.mp4", "<video>\nwhy?", "*red"], ["9s.mp4", "<video>\nwhy?", "*blue"]]
    assert dataset.warnings == [] and dataset.fingerprint == index([FORMS["LLaVA-NeXT"]]).fingerprint


def test_llava_hounds_true_answer_is_not_the_chosen_one(index):
    dataset = index([FORMS["LLaVA-NeXT"] | {"answer": "green", "chosen_score": 5.0}])
    assert sides(dataset[0])[0][-1] == "*red" and "ignore: [answer, chosen_score]" in dataset.warnings[0]


def test_named_fields_of_a_table(index):
    fields = {"chosen": "Good", "rejected": "Bad", "rejected_video": "Other", "options": "Options"}
    table = """video,question,Options,Good,Bad,Other
9s.mp4,why?,"['red', 'blue']",red,blue,
9s.mp4,why?,"['a', 'b']",b,,3s.mp4
"""
    first, second = map(sides, index(table, "a.csv", fields=fields))
    assert [side[-1] for side in first] == ["*A", "*B"]
    assert [(side[0], side[-1]) for side in second] == [("9s.mp4", "*B"), ("3s.mp4", "*B")]


def test_answers_count_from_the_first_turn_that_differs(index):
    def talk(*answers):
        return [turn for answer in answers for turn in turns(answer, "and?")]

    records = [
        {"messages": talk("a", "b", "c"), "rejected_response": "x"},
        {"messages": talk("a", "b", "c"), "rejected_messages": talk("a", "x", "c")},
        {"messages": talk("a", "b"), "video": "9s.mp4", "rejected_videos": ["3s.mp4"]},
        {"messages": talk("a") + talk("")[:1], "chosen": talk("b")[1:] + talk("c"), "rejected": "x"},
    ]
    scored = [["".join(text[1:] for text in side if text[0] == "*") for side in sides(own)] for own in index(records)]
    assert scored == [["c", "x"], ["bc", "xc"], ["b", "b"], ["bc", "x"]]


def test_a_rejected_video_replaces_one_inside_a_turn_and_keeps_the_bounds(index):
    content = [{"type": "video", "video": "9s.mp4"}, {"type": "text", "text": "why?"}]
    [pair] = index([{"messages": turns("red", content), "rejected_videos": ["5s.mp4"], "start": 1, "end": 2}])
    assert [(m.files[0].name, m.start, m.end) for m in pair.media + pair.rejected.media] == [
        ("9s.mp4", 1, 2),
        ("5s.mp4", 1, 2),
    ]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"rejected": ""}, "it has no rejected answer, which the objective needs"),
        ({"rejected": " "}, "in its rejected conversation, it has no answer to learn"),
        ({"chosen": None}, "it has no answer to learn"),
        ({"chosen": True}, "its chosen is true, but a pair needs both its answers"),
        ({"rejected": ["a", "b"]}, "in its rejected conversation, its rejected is a list of 2"),
        ({"prompt": "<video>", "rejected_videos": ["1s.mp4", "3s.mp4"]}, "1 <video> tag but 2 videos"),
    ],
)
def test_a_bad_half_makes_the_pair_bad(index, change, problem):
    good, bad = index([FORMS["LLaVA-NeXT"], FORMS["LLaVA-NeXT"] | change])
    assert not good.error and problem in bad.error and not bad.messages


@pytest.mark.parametrize("rejected", [["a", "b"], [*turns("a")[1:], *turns("b")[1:]]])
def test_several_rejected_answers_get_advice_that_works(index, rejected):
    record = FORMS["ms-swift"] | {"rejected_response": rejected}
    assert "`fields: {rejected: rejected_response.0}`" in index([FORMS["ms-swift"], record])[1].error
    assert sides(index([record], fields={"rejected": "rejected_response.0"})[0])[1][-1] == "*a"
    if isinstance(rejected[0], str):
        assert [sides(pair)[1][-1] for pair in index([record], for_each="rejected_response")] == ["*a", "*b"]


def test_what_teaches_nothing_is_said(index):
    assert "the same chosen and rejected answer" in index([FORMS["LLaVA-NeXT"] | {"rejected": "red"}]).warnings[0]
    with pytest.raises(VidllmError, match="it has no rejected answer"):
        index([{"question": "why?", "answer": "red"}])


def test_supervised_training_reads_no_pair_and_says_so(index):
    dataset = index([FORMS["ms-swift"]], preferences="unread")
    assert dataset[0].rejected is None and "only with `train.objective: {type: dpo}`" in dataset.warnings[0]
    dataset = index([FORMS["LLaVA-NeXT"]], preferences="unread", fields={"chosen": "chosen", "rejected": "rejected"})
    assert dataset[0].messages[-1].content == "red" and "fields.rejected is read only" in dataset.warnings[0]


def test_another_rejected_answer_is_other_data(index):
    assert index([FORMS["TRL"]]).fingerprint != index([FORMS["LLaVA-NeXT"] | {"rejected": "green"}]).fingerprint


def test_the_preview_shows_both_answers(configure, data, tmp_path):
    page = preview(configure(source(tmp_path, PAIRS[2:4], data), *DPO), tmp_path, 2).read_text()
    assert "<mark>two&lt;" in page and "<mark>one green&lt;" in page and "<mark>a ball" not in page
    assert page.count("<img") == 3 + 5 + 1


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ("{type: ppo}", "train.objective should be {type: NAME}, with sft, dpo, grpo or distill"),
        ("dpo", "train.objective should be {type: NAME}, with sft, dpo, grpo or distill, not 'dpo'"),
        ("{beta: 0.1}", "train.objective.beta is not a setting. It belongs to another objective type"),
        ("{type: dpo, beta: 0}", "train.objective.beta should be greater than 0"),
    ],
)
def test_a_wrong_objective_is_refused(configure, setting, problem):
    with pytest.raises(VidllmError) as error:
        configure(f"train.objective={setting}")
    assert problem in str(error.value)


def test_the_default_rates_suit_dpo(configure):
    config = configure("train={objective: {type: dpo}}")
    assert resolved_config(config, resolve_model_spec(config.model, True)).train.lr.model_dump(exclude_none=True) == {
        "connector": 5e-7,
        "llm": 5e-7,
    }
