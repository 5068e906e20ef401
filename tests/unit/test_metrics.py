"""The figures of an evaluation, and what it concludes from them."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vidllm.config import EvalConfig, TrainConfig
from vidllm.errors import VidllmError
from vidllm.evaluation.metrics import Evaluation
from vidllm.evaluation.significance import wilson_interval
from vidllm.objectives.base import Objective
from vidllm.plugins import register_scorer
from vidllm.scoring.answer_kinds import class_of, option_answers, overlap_scores
from vidllm.scoring.answers import final_answer
from vidllm.training.evaluation_schedule import BestTracker

HIT = {"iou": 1}


SFT = Objective(TrainConfig())


def lines(**counts):
    """Each key is the true class, an underscore and the predicted one."""
    pairs = [key.split("_") for key, count in counts.items() for _ in range(count)]
    return [
        {"source": "s", "loss": 1, "labelled_tokens": 1, "prediction": said, "reference": true, "correct": said == true}
        | {"class": true, "predicted_class": said if said in "ab" else "(other)", "likeliest": "a"}
        | {"probabilities": {"a": 0.6, "b": 0.4}, "fields": {"kind": f"of {true}"}}
        for true, said in pairs
    ]


@given(st.integers(1, 5000), st.floats(0, 1))
def test_the_intervals_ends_are_where_the_score_test_just_rejects(total, share):
    right = round(share * total)
    for end in wilson_interval(right, total):
        assert abs(right / total - end) == pytest.approx(1.96 * math.sqrt(end * (1 - end) / total), abs=1e-4)


def test_classes_get_a_confusion_table_and_fields_their_own_figures():
    figures = Evaluation(lines(a_a=5, a_b=1, b_b=2, b_a=1, b_x=1), [], SFT)
    assert figures.confusion == {"a": {"a": 5, "b": 1, "(other)": 0}, "b": {"a": 1, "b": 2, "(other)": 1}}
    assert [figures[f"eval_{name}/class={own}"] for name in ("precision", "recall") for own in "ab"] == pytest.approx(
        [5 / 6, 2 / 3, 5 / 6, 2 / 4]
    )
    assert (figures["eval_accuracy"], figures["eval_baseline"], figures["eval_likeliest_accuracy"]) == (0.7, 0.6, 0.6)
    assert (figures["eval_accuracy/kind=of b"], figures["eval_samples/kind=of b"]) == (0.5, 4)
    assert figures.describe(EvalConfig()).splitlines()[3].split() == ["b", "1", "2", "1", "66.7%", "50.0%"]


@pytest.mark.parametrize(
    ("counts", "said"),
    [
        ({"a_a": 90, "b_a": 10}, "is no better than"),
        ({"a_a": 17, "a_b": 13, "b_b": 17, "b_a": 13}, "no better, beyond chance"),
        ({"a_a": 25, "a_b": 5, "b_b": 25, "b_a": 5}, "is better than"),
    ],
)
def test_the_verdict(counts, said):
    figures = Evaluation(lines(**counts), [], SFT)
    assert said in figures.verdict and figures.beats_baseline == (said == "is better than")


@pytest.mark.parametrize(
    ("prediction", "reference", "question", "expected"),
    [
        ("From 4 to 8 seconds.", "2.0 - 6.0 seconds", "", {"iou": 1 / 3}),
        ("0:30-1:30", "00:00:00 to 00:01:00", "", {"iou": 1 / 3}),
        ("[1, 2]", "[1, 5]", "When does he jump?", {"iou": 1 / 4}),
        ("I cannot say.", "2s to 6s", "", {"iou": 0}),
        ("3 to 4", "3 to 4", "How many are there?", {}),
        ("A dog runs home.", "The dog slowly runs to its home", "", {"rouge_l": 2 * 3 / (4 + 7)}),
        ("一只狗在跑", "一只猫在跑", "", {"rouge_l": 4 / 5}),
        ("red", "red", "", {}),
        ("<think>From 0 to 2 seconds it is shut.</think><answer>4 to 8 seconds</answer>", "4 to 8 seconds", "", HIT),
        ("It starts at 4 seconds and ends at 8 seconds.", "<think>0 to 2 s?</think>4 to 8 seconds", "", HIT),
        ('```json\n{"start_time": "00:04", "end_time": "00:08"}\n```', '{"end": 8, "start": 4}', "", HIT),
        ('{"start": 50, "end": 60}', '{"start": 2, "end": 6}', "", {"iou": 0}),
        ("between 4 and 8 s", "starts at 4 seconds and ends at 8 seconds", "", HIT),
        ("<4.0 seconds> to <8.0 seconds>", "[[4, 8]]", "When?", HIT),
        ("0 to 3 seconds", "0 to 3 seconds, 10 to 40 seconds", "", {"iou": 3 / 33}),
        ("10-40, 0-3", "0 to 3 seconds, 10 to 40 seconds", "", HIT),
        ('[{"start": 10, "end": 40}, {"start": 0, "end": 3}]', "[[0, 3], [10, 40]]", "When?", HIT),
        ("2 to 5 seconds", "none", "", {"iou": 0}),
        ("None.", "none", "When does he jump?", HIT),
        ("[100, 200, 900, 950]", "[100, 200, 300, 400]", "Where is the ball at 3 seconds?", {}),
        ("[100, 200]", "[100, 200]", "Where is the ball at 3 seconds?", {}),
        ("<think>The man opens the red door?</think>A cat sleeps.", "The man opens the red door.", "", {"rouge_l": 0}),
    ],
)
def test_spans_get_their_iou_and_captions_rouge_l(prediction, reference, question, expected):
    assert overlap_scores(prediction, reference, question) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("reference", "other"), [("B", "A"), ("(B)", "(A)"), ("B. a dog", "A. a cat"), ("a dog", "a cat")]
)
def test_the_other_options_are_written_as_the_reference_is(reference, other):
    assert option_answers("Which?\nA. a cat\nB. a dog", reference) == {"A": other, "B": reference}


def test_the_best_step_and_patience():
    best = BestTracker(EvalConfig(best="accuracy", patience=2), {})
    seen = []
    for step, (accuracy, loss) in enumerate([(0.5, 3), (math.nan, 0), (0.7, 2), (0.7, 1), (0.6, 0.5)], 1):
        best.add(step, {"eval_accuracy": accuracy, "eval_loss": loss})
        seen.append((best.step, best.has_lost_patience))
    assert seen == [(1, False), (1, False), (3, False), (4, False), (4, True)]
    assert BestTracker(EvalConfig(best="eval_loss"), {1: {"eval_loss": 2}, 2: {"eval_loss": 1}}).step == 2
    with pytest.raises(VidllmError, match="accuracy"):
        BestTracker(EvalConfig(best="acuracy"), {}).check({"eval_accuracy": 1, "eval_loss": 1})


def exchanges(source, question, **counts):
    answers = [answer for answer, count in counts.items() for _ in range(count)]
    known = {"source": source, "question": question, "loss": 1, "labelled_tokens": 1, "correct": True}
    return [known | {"id": n, "prediction": answer, "reference": answer} for n, answer in enumerate(answers)]


@pytest.mark.parametrize(
    "parts",
    [
        [("pos", "Fight?", {"yes": 1}), ("neg", "Fight?", {"no": 9})],
        [("pos", "Is it a fight?", {"yes": 2}), ("neg", "Do they fight?", {"no": 9}), ("neg", "Fight?", {"no": 9})],
        [("rain", "Rain?", {"yes": 9, "no": 1}), ("colour", "Colour?", {"red": 9, "blue": 1})],
        [("one", "Rain?", {"yes": 9, "no": 1}), ("one", "Colour?", {"red": 9, "blue": 1})],
    ],
)
def test_the_baseline_is_that_of_each_task_however_the_sources_cut_it(parts):
    lines = [line for source, question, counts in parts for line in exchanges(source, question, **counts)]
    assert Evaluation(lines, [], SFT)["eval_baseline"] == 0.9


def test_the_interval_counts_videos_and_not_questions():
    each = [line | {"group": number} for number, line in enumerate(lines(a_a=4, b_b=4, b_a=2))]
    once, often = Evaluation(each, [], SFT), Evaluation(each * 50, [], SFT)
    assert often["eval_accuracy_low"] == pytest.approx(once["eval_accuracy_low"]) == wilson_interval(8, 10)[0]
    assert "10 videos or groups cannot tell them apart" in often.verdict


@pytest.mark.parametrize(
    ("gained", "lost", "said", "p_value"),
    [(6, 0, "Training beat", 2 / 2**6), (5, 1, "not been shown", 14 / 2**6), (0, 7, "fell behind", 2 / 2**7)],
)
def test_the_verdict_compares_with_the_untrained_model_video_by_video(gained, lost, said, p_value):
    after = [line | {"group": line["id"]} for line in exchanges("s", "Fight?", yes=20, no=20)]
    before = [line | {"correct": number >= gained} for number, line in enumerate(after)]
    after = [line | {"correct": number < 40 - lost} for number, line in enumerate(after)]
    figures = Evaluation(after * 3, [], SFT, untrained=before)
    assert said in figures.verdict and figures["eval_p_value"] == pytest.approx(p_value)
    assert figures.is_encouraging == (said == "Training beat")


def test_a_scorer_cannot_take_a_built_in_figures_name():
    scored = [line | {"iou": 1, "rouge_l": 1} for line in lines(a_a=1)]
    for key in [*Evaluation(scored, [], SFT, is_trained_on=True), "eval_p_value"]:
        with pytest.raises(VidllmError, match="cannot be registered"):
            register_scorer(key.removeprefix("eval_").partition("/")[0])


def test_a_scorer_cannot_take_the_name_of_an_objectives_metric(configure):
    register_scorer("reward_margin")(lambda _: 1)
    with pytest.raises(VidllmError, match="one of the objective's metrics"):
        configure("train.objective.type=dpo", "eval.scorers=reward_margin")


@pytest.mark.parametrize(
    ("answer", "expected"),
    [("no-ball", "no-ball"), ("No.", "no"), ("Cat", "Cat"), ("cat.", "cat"), ("cafe\u0301", "café")],
)
def test_classes_that_look_alike_are_told_apart(answer, expected):
    assert class_of(answer, {name: name for name in ("no", "no-ball", "Cat", "cat", "café")}, "") == expected


def test_reasoning_that_was_cut_off_is_no_answer():
    assert final_answer("Yes, it seems so at", is_thinking=True) == final_answer("<think>Yes, it") == ""
    assert final_answer("Yes, it seems so.</think>\n\nno", is_thinking=True) == "no"
