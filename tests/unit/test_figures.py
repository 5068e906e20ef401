"""The figures of an evaluation, and what it concludes from them."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vidllm.config import EvalConfig
from vidllm.errors import VidllmError
from vidllm.evaluation.answer_kinds import option_answers, overlap_scores
from vidllm.evaluation.figures import Evaluation, wilson_interval
from vidllm.training.checkpoint.best import BestTracker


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
    figures = Evaluation(lines(a_a=5, a_b=1, b_b=2, b_a=1, b_x=1), [])
    assert figures.confusion == {"a": {"a": 5, "b": 1, "(other)": 0}, "b": {"a": 1, "b": 2, "(other)": 1}}
    assert [figures[f"eval_{name}/class={own}"] for name in ("precision", "recall") for own in "ab"] == pytest.approx(
        [5 / 6, 2 / 3, 5 / 6, 2 / 4]
    )
    assert (figures["eval_accuracy"], figures["eval_baseline"], figures["eval_likeliest_accuracy"]) == (0.7, 0.6, 0.6)
    assert (figures["eval_accuracy/kind=of b"], figures["eval_samples/kind=of b"]) == (0.5, 4)
    assert figures.describe().splitlines()[3].split() == ["b", "1", "2", "1", "66.7%", "50.0%"]


@pytest.mark.parametrize(
    ("counts", "said"),
    [
        ({"a_a": 90, "b_a": 10}, "is no better than"),
        ({"a_a": 17, "a_b": 13, "b_b": 17, "b_a": 13}, "no better, beyond chance"),
        ({"a_a": 25, "a_b": 5, "b_b": 25, "b_a": 5}, "is better than"),
    ],
)
def test_the_verdict(counts, said):
    figures = Evaluation(lines(**counts), [])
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
