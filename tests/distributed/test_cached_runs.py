"""Runs with `data.cache` have the losses of runs without it, and their metrics say where the time went."""

import functools

import pytest

import vidllm
from support.data import ROWS, source
from support.faults import prefetching
from support.runs import assert_same_run

pytestmark = pytest.mark.nccl


@pytest.mark.parametrize("rates", ["{connector: 1e-2, llm: 3e-3}", "{connector: 1e-2, tower: 1e-3}"])
def test_a_second_run_on_other_ranks_takes_everything_from_the_cache(train, configure, plain, data, tmp_path, rates):
    settings = f"train.lr={rates}", f"data.cache={tmp_path / 'cache'}", source(tmp_path, ROWS, data, "eval")
    first = train(2, configure(*settings, "eval={max_new_tokens: 0, before_training: false}"))
    patch = None if "tower" in rates else functools.partial(prefetching, 100, tmp_path / "log")
    second = train(1, config := configure(*settings, "eval.max_new_tokens=0"), patch)
    for metrics in (first, second):
        assert_same_run(metrics, plain(settings[0]))
    assert [row["cached_frames"] for row in first] == [0] * 4
    assert [row["cached_frames"] for row in second] == [row["frames"] for row in first]
    for evaluated in (second[-1], vidllm.evaluate(config.output_dir, config)):
        assert evaluated["eval_loss"] == pytest.approx(first[-1]["eval_loss"], rel=1e-3)
    for row in second:
        parts = [row[key] for key in ("tower_seconds", "llm_seconds", "optimizer_seconds", "data_wait")]
        assert min(parts) > 0 and sum(parts) <= row["seconds"]
