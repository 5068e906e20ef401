"""Balanced sources, folds, and the stretches of one recording."""

import json
from collections import Counter

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from support.data import llava_row, source
from vidllm import load_config
from vidllm.cli import inputs
from vidllm.cli.init import init
from vidllm.config.schema import HoldoutConfig
from vidllm.data.batching.sampler import GlobalBatchSampler, SourceInfo
from vidllm.data.dataset import GroupedDataset
from vidllm.data.holdout import Groups, choose_held_out
from vidllm.data.splits import History, read_splits
from vidllm.errors import VidllmError
from vidllm.scoring.tasks import Expectations, find_tasks


@given(st.lists(st.integers(1, 40), min_size=2, max_size=5), st.sampled_from([0.5, 1, 2.5]), st.integers(0, 9))
def test_each_epoch_of_a_balanced_source_has_its_classes_equally_often(sizes, weight, seed):
    classes = np.repeat(np.arange(len(sizes)), sizes)
    count = max(round(len(classes) * weight), 1)
    sampler = GlobalBatchSampler(
        [SourceInfo(3), SourceInfo(len(classes), weight, None, classes)], count + 3, seed, True, 3, None
    )
    for step in (1, 2, 3):
        drawn = Counter(sampler.indices(step))
        times = np.array([drawn[3 + number] for number in range(len(classes))])
        assert times.sum() == count and np.ptp(np.bincount(classes, times)) <= 1
        assert all(np.ptp(times[classes == name]) <= 1 for name in range(len(sizes)))


def test_balance_takes_the_classes_after_the_holdout_and_keeps_bad_records_in_sight(configure, data, tmp_path):
    rows = [llava_row(n, "", f"why {n}?", "Yes." if n < 2 else "yes" if n < 4 else "no") for n in range(24)]
    settings = source(tmp_path, [*rows, {"id": "bad"}], data), "data.holdout=0.25"
    plain, balanced = (inputs.splits(configure(*settings, f"data.train.0.balance={flag}")) for flag in (False, True))
    assert plain.train.fingerprint != balanced.train.fingerprint and len(balanced.eval.dataset) == 6
    sampler = GlobalBatchSampler(GroupedDataset(balanced.train, 1).balanced_parts(), 19, 0, True, 1, None)
    assert Counter(balanced.train[n].answer[:1].lower() for n in sampler.indices(1)) == {"y": 9, "n": 9, "": 1}
    with pytest.raises(VidllmError, match="balance is for answers that are classes"):
        GroupedDataset(inputs.splits(configure("data.train.0.balance=true")).train, 1).balanced_parts()


@given(
    st.lists(st.tuples(st.integers(0, 25), st.sampled_from("ab")), max_size=80), st.integers(2, 5), st.integers(0, 9)
)
def test_each_group_is_held_out_in_exactly_one_fold(records, folds, seed):
    names, answers = zip(*records, *[(30 + n, "a") for n in range(5)], strict=True)
    groups = Groups(np.array(names), list(answers), np.zeros(len(names), int))
    settings = (HoldoutConfig(folds=folds, fold=fold + 1, seed=seed) for fold in range(folds))
    held = np.array([choose_held_out(groups, np.zeros(len(names), bool), one) for one in settings])
    assert (held.sum(0) == 1).all() and held.any(1).all()
    assert all(not {*groups.names[flags]} & {*groups.names[~flags]} for flags in held)


def test_folds_share_out_a_rare_class():
    answers = ["rare"] * 5 + ["common"] * 45
    groups = Groups(np.arange(50), answers, np.zeros(50, int))
    for fold in range(1, 6):
        held = choose_held_out(groups, np.zeros(50, bool), HoldoutConfig(folds=5, fold=fold))
        assert (held[:5].sum(), held.sum()) == (1, 10)
    with pytest.raises(VidllmError, match="videos or groups are only 50"):
        choose_held_out(groups, np.zeros(50, bool), HoldoutConfig(folds=51))


def clips(stride, video="9s.mp4"):
    starts = range(0, 600, stride)
    return [llava_row(n, video, "why?", "red") | {"start": n, "end": n + 4, "period": n // 200} for n in starts]


def seconds(dataset):
    return {(m.files[0].name, second) for s in dataset for m in s.media for second in range(int(m.start), int(m.end))}


@pytest.mark.parametrize("stride", [4, 2])
@pytest.mark.parametrize(
    ("holdout", "videos"),
    [("0.2", 1), ("{by: period}", 1), ("{stretch: 60}", 2), ("{folds: 3, fold: 2, by: period}", 2)],
)
def test_stretches_are_held_out_and_no_moment_is_on_both_sides(configure, data, tmp_path, holdout, videos, stride):
    rows = [row for video in ["9s.mp4", "5s.mp4"][:videos] for row in clips(stride, video)]
    config = configure(source(tmp_path, rows, data), f"data.holdout={holdout}", "data.train.0.ignore=[period]")
    splits = inputs.splits(config)
    held = splits.eval.dataset
    assert not splits.eval.is_trained_on and 0.1 < len(held) / len(rows) < 0.4
    assert not seconds(held) & seconds(splits.train)
    assert stride == 2 or len(held) + len(splits.train) == len(rows)
    assert len({*splits.eval.groups}) <= 5

    again = read_splits(config, History(splits.trained), to_train=False)
    assert again.eval.dataset.fingerprint == held.fingerprint
    others = [llava_row(name, name, "why?", "red") for name in ("9s.mp4", "3s.mp4")]
    later = read_splits(configure(source(tmp_path, others, data, "eval")), History(splits.trained), to_train=False)
    assert [sample.id for sample in later.eval.dataset] == ["3s.mp4"]


def test_several_recordings_stay_whole_unless_asked(configure, data, tmp_path):
    rows = [row for video in ["9s.mp4", "5s.mp4", "3s.mp4"] for row in clips(40, video)]
    splits = inputs.splits(configure(source(tmp_path, rows, data), "data.holdout=0.3", "data.train.0.ignore=[period]"))
    assert len({sample.media[0].files for sample in splits.eval.dataset}) == 1 and len(splits.eval.dataset) == 15


@pytest.mark.parametrize(
    ("answers", "clip", "best", "times_from"),
    [
        (["fall", "walk"], {}, "accuracy", None),
        (["fall", *["walk"] * 5], {"start": 60, "end": 64}, "balanced_accuracy", "clip"),
        (["puck, referee", "puck", "referee"], {}, "f1", None),
        ([f"{number}.5" for number in range(30)], {}, "mae", None),
        ([{"fight": True}, {"fight": False}], {}, "field_accuracy", None),
        (["1 to 3 seconds"], {"start": 60, "end": 64}, "iou", "clip"),
        (["61 to 63 seconds"], {"start": 60, "end": 64}, "iou", None),
    ],
)
def test_init_writes_the_metric_and_the_times_that_suit_the_answers(model, tmp_path, answers, clip, best, times_from):
    rows = [{"video": f"{n}.mp4", "question": "what?", "answer": answers[n % len(answers)]} | clip for n in range(60)]
    for row in rows:
        (tmp_path / row["video"]).write_text(row["video"])
    (tmp_path / "a.json").write_text(json.dumps(rows))
    init(tmp_path / "run.yaml", "clips", model("smolvlm"), {"path": str(tmp_path / "a.json")}, True, [])
    written = yaml.safe_load((tmp_path / "run.yaml").read_text())
    assert (written["eval"]["best"], written["video"].get("times_from")) == (best, times_from)


def class_folders(root, counts):
    for name, count in counts.items():
        (root / name).mkdir(parents=True)
        for number in range(count):
            (root / name / f"{number}.mp4").write_text(f"{root} {name} {number}")
    return {"path": str(root), "question": "what?"}


def test_folders_and_named_classes_are_classes_whatever_their_commas(model, tmp_path):
    names = ["fall, backward", "fall, forward", "walk"]
    source = class_folders(tmp_path / "clips", dict.fromkeys(names, 10))
    assert "The classes are: fall, backward;" in init(tmp_path / "a.yaml", "clips", model("smolvlm"), source, True, [])
    splits = inputs.splits(load_config(tmp_path / "a.yaml"))
    assert Expectations(splits.eval.dataset, find_tasks(splits.train)).classes(splits.eval.dataset[0]) == names

    rows = [{"video": f"clips/{name}/{n}.mp4", "question": "what?", "answer": name} for name in names for n in range(9)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    listed = {"path": str(tmp_path / "a.json")}
    assert "sets of: backward, fall" in init(tmp_path / "b.yaml", "clips", model("smolvlm"), listed, True, [])
    [task] = find_tasks(inputs.splits(load_config(tmp_path / "b.yaml")).train, names)
    assert (task.classes, task.labels, task.longest_answer) == (names, [], len(names[0]))


def test_init_warns_of_a_class_that_is_not_evaluated(model, tmp_path, caplog):
    class_folders(tmp_path / "clips/val", {"walk": 9})
    source = class_folders(tmp_path / "clips/train", {"fall": 2, "walk": 20}) | {"path": str(tmp_path / "clips")}
    init(tmp_path / "a.yaml", "clips", model("smolvlm"), source, True, [])
    assert "The evaluation has no sample of fall" in caplog.text
    assert load_config(tmp_path / "a.yaml").eval.best == "balanced_accuracy"


def test_init_cuts_folds_from_the_training_folder_alone(model, tmp_path):
    class_folders(tmp_path / "clips/val", {"fall": 4, "walk": 4})
    source = class_folders(tmp_path / "clips/train", {"fall": 6, "walk": 6}) | {"path": str(tmp_path / "clips")}
    said = init(tmp_path / "a.yaml", "clips", model("smolvlm"), source, True, ["data.holdout={folds: 3}"])
    config = load_config(tmp_path / "a.yaml")
    assert (config.folds, config.data.eval) == (3, []) and "val is left aside" in said


@pytest.mark.parametrize(("count", "best"), [(5, "mae"), (2, "accuracy")])
def test_init_takes_the_error_for_counts(model, tmp_path, count, best):
    source = class_folders(tmp_path / "clips", dict.fromkeys(map(str, range(count)), 10)) | {"question": "How many?"}
    init(tmp_path / "a.yaml", "clips", model("smolvlm"), source, True, [])
    assert load_config(tmp_path / "a.yaml").eval.best == best
