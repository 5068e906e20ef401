"""Augmentation keeps the second law, and stays out of evaluation."""

import functools

import pytest

from support.faults import stopping_after
from support.runs import LORA, RUN, WHOLE, assert_same_run, read_lines

AUGMENT = "video.augment={crop: 0.6, flip: true, colour: 0.3, time: true}"
pytestmark = pytest.mark.nccl


@pytest.mark.one_case
@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        (("train.lr.tower=1e-3",), ("video.chunk_frames=3", "data.cache=CACHE")),
        ((LORA, WHOLE, "video.augment.time=false"), ("data.cache=CACHE", "data.workers=0")),
        ((), ("train.sequence_parallel=2",)),
    ],
)
def test_ranks_chunks_the_cache_and_a_stop_change_nothing(train, unbroken, configure, tmp_path, settings, changes):
    expected = unbroken(AUGMENT, *settings)
    changes = [change.replace("CACHE", str(tmp_path / "cache")) for change in changes]
    config = configure(*RUN, AUGMENT, *settings, *changes)
    train(2, config, functools.partial(stopping_after, 3))
    assert_same_run(train(2, config), expected)
    assert expected[0]["loss"] != pytest.approx(unbroken()[0]["loss"], rel=1e-4)


def test_evaluation_has_none_and_may_use_cached_features(train, configure, data, tmp_path):
    settings = f"data.eval=[{{path: {data / 'train.json'}}}]", "train.steps=1", "eval.max_new_tokens=0"
    settings += (f"data.cache={tmp_path}",)
    plain, augmented = configure(*settings), configure(*settings, AUGMENT)
    first, second = (train(1, config)[0] for config in (plain, augmented))
    assert first["loss"] != pytest.approx(second["loss"], rel=1e-4) and not second["cached_frames"]
    losses = [[line["loss"] for line in read_lines(c.output_dir / "eval/step-0.jsonl")] for c in (plain, augmented)]
    assert losses[0] == losses[1]
