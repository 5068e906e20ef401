"""Metrics for each kind of answer, against their definitions counted out by hand."""

import itertools
import json
import statistics
from types import SimpleNamespace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from vidllm.artifacts.manifest import Task
from vidllm.config import EvalConfig, TrainConfig
from vidllm.evaluation.evaluator import Evaluator
from vidllm.evaluation.metrics import Evaluation
from vidllm.objectives.base import Objective
from vidllm.report.task_charts import task_charts, threshold_tables
from vidllm.scoring.answer_kinds import is_correct, overlap_scores
from vidllm.training.evaluation_schedule import BestTracker
from vidllm.types import Message, Sample

CHAT = SimpleNamespace(opens_thought=False, token_ids=list)


class Samples(list):
    def up_to(self, count):
        return self[:count]


def evaluator_of(references, question="What is there?", tasks=(), **settings):
    samples = Samples(
        Sample(n, "", "s", (Message("user", question), Message("assistant", reference)), number=n)
        for n, reference in enumerate(references)
    )
    data = SimpleNamespace(dataset=samples, groups=range(len(samples)))
    loaded = SimpleNamespace(processor=SimpleNamespace(chat=CHAT))
    return Evaluator(data, tasks, EvalConfig(**settings), 0, loaded, Objective(TrainConfig()))


def evaluate(*answers, question="What is there?", tasks=(), untrained=None):
    """Each is a reference, what the model says, and perhaps the classes' probabilities."""
    evaluator = evaluator_of([reference for reference, *_ in answers], question, tasks)
    lines = [
        evaluator._line(sample, {"loss": 1, "labelled_tokens": 1}, said, dict(*shares)).line
        for sample, (_, said, *shares) in zip(evaluator.data.dataset, answers, strict=True)
    ]
    evaluation = Evaluation(json.loads(json.dumps(lines)), [], evaluator.objective, untrained and untrained.predictions)
    json.dumps(evaluation, allow_nan=False)
    return evaluation


def picked(evaluation, *names):
    return [evaluation[f"eval_{name}"] for name in names]


@given(st.lists(st.tuples(*[st.sampled_from(["cat", "dog", "eel"])] * 2, *[st.integers(1, 4)] * 3), min_size=6))
def test_classes(rows):
    names = sorted({row[0] for row in rows})
    assume(len(names) > 1)
    shares = [{name: w / sum(row[2:]) for name, w in zip(names, row[2:], strict=False)} for row in rows]
    found = evaluate(*[(row[0], row[1], of) for row, of in zip(rows, shares, strict=True)])
    recalls, f1s, aucs, precisions = [], [], [], []
    for name in names:
        hits = sum(true == said == name for true, said, *_ in rows)
        recalls.append(hits / sum(row[0] == name for row in rows))
        f1s.append(2 * hits / sum((row[0] == name) + (row[1] == name) for row in rows))
        own, others = ([s[name] for s, row in zip(shares, rows, strict=True) if (row[0] == name) == b] for b in (1, 0))
        aucs.append(statistics.fmean((a > b) + (a == b) / 2 for a, b in itertools.product(own, others)))
        precisions.append(statistics.fmean(sum(a >= t for a in own) / sum(a >= t for a in own + others) for t in own))
    expected = list(map(statistics.fmean, (recalls, f1s, aucs, precisions)))
    assert picked(found, "balanced_accuracy", "f1", "auc", "average_precision") == pytest.approx(expected)
    assert picked(found, f"auc/class={names[0]}", f"f1/class={names[0]}") == pytest.approx([aucs[0], f1s[0]])


def test_a_model_that_finds_the_rare_class_is_not_called_no_better_than_the_baseline():
    def rows(true, said, count):
        return [(true, said, {"fall": 0.9, "walk": 0.1} if said == "fall" else {"fall": 0.2, "walk": 0.8})] * count

    found = evaluate(
        *rows("fall", "fall", 19), *rows("fall", "walk", 1), *rows("walk", "walk", 160), *rows("walk", "fall", 20)
    )
    assert found["eval_accuracy"] < found["eval_baseline"] and found.is_encouraging
    assert "balanced accuracy is 91.9%" in found.verdict
    rare, common = threshold_tables(found.predictions)
    assert common[0][0] == "threshold for walk"
    assert rare == [
        ["threshold for fall", "precision", "recall", "F1"],
        ["0.55", "48.7%", "95.0%", "64.4%"],
        ["0.1", "10.0%", "100.0%", "18.2%"],
    ]
    assert not evaluate(*rows("fall", "walk", 20), *rows("walk", "walk", 180)).is_encouraging


@pytest.mark.parametrize("write", [lambda labels: ", ".join(labels) or "none", json.dumps])
def test_sets_of_labels_count_in_any_order(write):
    pairs = [
        (["fight", "referee"], ["Referee", "fight"]),
        (["fight"], ["fight", "crowd"]),
        (["referee", "crowd"], ["crowd"]),
        (["crowd"], ["crowd", "dragon"]),
        ([], []),
        (["fight", "referee"], ["fight", "referee"]),
    ]
    found = evaluate(*[(write(true), write(said)) for true, said in pairs * 2])
    assert [line["correct"] for line in found.predictions[:6]] == [True, False, False, False, True, True]
    assert not found.confusion and "eval_rouge_l" not in found
    assert picked(found, "f1", "micro_f1") == pytest.approx([(1 + 4 / 5 + 4 / 5) / 3, 2 * 7 / (8 + 9)])
    assert picked(found, "recall/class=referee", "precision/class=crowd") == pytest.approx([2 / 3, 2 / 3])


def test_the_training_says_that_a_few_answers_are_sets():
    task = Task(prompt="<video>\nWhat is there?", labels=["fight", "referee"], share=1)
    assert evaluate(("fight, referee", "referee, fight"), tasks=[task])["eval_accuracy"] == 1


@pytest.mark.parametrize(
    ("references", "question"),
    [
        (["tench, Tinca tinca", "goldfish, Carassius auratus"], "What is it?"),
        (["Yes, he falls", "Yes, he jumps", "No, he sits"], "What happens?"),
        (["sit, stand", "stand, sit", "sit, walk"], "List the actions in order."),
        (["10, 20", "10, 30", "20, 30"], "Where?"),
    ],
)
def test_other_answers_with_commas_are_no_sets(references, question):
    found = evaluate(*[(reference, reference, {}) for reference in references * 4], question=question)
    assert not any("labels" in line for line in found.predictions)


@given(
    st.lists(
        st.tuples(st.integers(-500, 500), st.integers(-500, 500)),
        min_size=3,
        unique_by=(lambda p: p[0], lambda p: p[1]),
    )
)
def test_numbers(pairs):
    found = evaluate(*[(f"{true / 4} m", f"About {said / 4:.3f} metres.") for true, said in pairs])
    true, said = ([value / 4 for value in side] for side in zip(*pairs, strict=True))
    errors = [abs(a - b) for a, b in zip(true, said, strict=True)]
    ranks = [[sorted(side).index(value) for value in side] for side in (true, said)]
    expected = statistics.fmean(errors), statistics.fmean(e * e for e in errors) ** 0.5
    expected += statistics.correlation(true, said), statistics.correlation(*ranks)
    assert picked(found, "mae", "rmse", "pearson", "spearman") == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("longest", "given", "limit"), [(5, None, 64), (400, None, 500), (3000, None, 1024), (400, 15, 15), (400, 0, 0)]
)
def test_an_answer_may_be_as_long_as_the_references(caplog, longest, given, limit):
    assert evaluator_of(["a", "a" * longest], max_new_tokens=given)._token_limit == limit
    assert (f"50.0% of the references have more than {limit:,} tokens" in caplog.text) == (0 < limit < longest)


def test_a_class_with_no_sample_has_no_recall():
    task = Task(prompt="<video>\nWhat is there?", classes=["fall", "walk"], share=1)
    found = evaluate(*[("walk", "walk", {"fall": 0.1, "walk": 0.9})] * 9, tasks=[task])
    assert "eval_recall/class=fall" not in found
    assert found.describe(EvalConfig()).splitlines()[2].split() == ["fall", "0", "0", "-", "-"]


@pytest.mark.parametrize(("question", "by_error"), [("How many fall?", True), ("Which class is it?", False)])
def test_counts_are_judged_by_their_error_and_numbered_classes_are_not(question, by_error):
    def off_by(error):
        return [(str(n % 9), str((n + error) % 9), dict.fromkeys("012345678", 1 / 9)) for n in range(90)]

    found = evaluate(*off_by(1), question=question, untrained=evaluate(*off_by(4), question=question))
    assert ("median" in found.verdict, "Training beat" in found.verdict) == (by_error, by_error)


def test_numbers_are_judged_against_the_median_which_stands_in_for_no_number():
    silent = evaluate(*[(str(n), "I cannot say.") for n in range(21)])
    assert picked(silent, "mae", "unread_numbers", "pearson") == [silent["eval_mae_baseline"], 1, 0]
    assert "no better" in silent.verdict
    near = evaluate(*[(str(n), str(n + 0.5)) for n in range(21)], untrained=silent)
    assert near["eval_accuracy"] == 0 and near.is_encouraging
    assert "better than always giving the median" in near.verdict and "Training beat" in near.verdict
    history = {1: {"eval_mae": 2, "eval_loss": 1}, 2: {"eval_mae": 1, "eval_loss": 2}}
    assert BestTracker(EvalConfig(best="mae"), history).step == 2


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("3.5", ["3.50", "+3.5", "The answer is 3.500."], ["35", "3.5 m", "-3.5", "3.5 or 4"]),
        ("1,200 kg", ["1200kg", "1200.0 KG"], ["1.2 kg", "1200 g"]),
        (
            '{"a": 1, "b": {"c": ["x", "y"]}}',
            ['{"b":{"c":["y","X"]},"a":1.0}', 'Here:\n```json\n{"a":1,"b":{"c":["x","y"]}}\n```'],
            ['{"a": true, "b": {"c": ["x", "y"]}}', '{"a": 1}', '{"a": 1, "b": {"c": ["x", "y"]}, "d": 0}', "[" * 5000],
        ),
        ("[1, 2]", ["[1.0,2]", "<think>[2, 1]</think>[1, 2]"], ["[2, 1]"]),
    ],
)
def test_spellings_of_one_value(reference, right, wrong):
    assert [said for said in right if not is_correct(said, reference, "What?")] == []
    assert [said for said in wrong if is_correct(said, reference, "What?")] == []


def test_each_field_of_an_object():
    def text(fight, people):
        return json.dumps({"is__fight": fight, "seen": {"people": people}})

    found = evaluate((text(True, 2), text(True, 2)), (text(True, 4), text(True, 7)), (text(False, 3), "{broken"))
    assert picked(found, "accuracy", "valid_json", "field_accuracy") == pytest.approx([1 / 3, 2 / 3, 1 / 2])
    by_field = "field_accuracy/field=is__fight", "field_accuracy/field=seen.people", "field_mae/field=seen.people"
    assert picked(found, *by_field) == pytest.approx([2 / 3, 1 / 3, 1])
    assert "eval_rouge_l" not in found


def test_each_span_is_found_at_most_once():
    found = evaluate(
        ("0 to 10 seconds, 10 to 20 seconds", "0 to 16 seconds"),
        ("0 to 4 seconds, 30 to 40 seconds", "30 to 40 seconds, 0 to 1.5 seconds, 50 to 60 seconds"),
        ("none", "1 to 2 seconds"),
        question="When do they fight?",
    )
    assert [line["span_ious"] for line in found.predictions] == [[10 / 16, 0], [1.5 / 4, 1], []]
    assert picked(found, "recall_at_0.3", "recall_at_0.5", "recall_at_0.7") == [3 / 4, 2 / 4, 1 / 4]
    assert found["eval_precision_at_0.5"] == 2 / 5


@pytest.mark.parametrize(
    ("answers", "title"),
    [
        (
            [("$a<b>$", "_猫", {"$a<b>$": 0.4, "_猫": 0.6}), ("_猫", "_猫", {"$a<b>$": 0.1, "_猫": 0.9})],
            "Precision against",
        ),
        ([("a<b>, c", "c"), ("c", "c")], "F1 of each label"),
        ([("1.5", "2"), ("3.25", "no")], "Answers against references"),
        ([('{"$\\\\frac<b>$": 1}', "{}")], "Accuracy of each field"),
        ([("1 to 2 seconds", "1 to 3 seconds")], "Recall of spans"),
    ],
)
def test_each_kind_has_its_plot_in_which_names_stay_text(answers, title):
    found = evaluate(*answers * 3)
    charts = task_charts(found.predictions, found)
    assert any(name.startswith(title) for name in charts) and "<b>" not in "".join(charts.values())


@pytest.mark.parametrize(
    ("said", "reference", "scores"),
    [("2.1 km/h", "2.3 km/h", {}), ("[]", "[]", {"iou": 1}), ("none", "[]", {"iou": 1}), ("kqz", "[]", {"iou": 0})],
)
def test_a_quantity_is_no_caption_and_noise_is_no_empty_list(said, reference, scores):
    assert overlap_scores(said, reference, "When, or how fast?") == scores
