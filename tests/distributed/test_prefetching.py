"""Encoding the next step's frames during the optimizer's step changes nothing. Only a GPU does so by itself."""

import contextlib
import functools
from unittest import mock

import pytest

from support.faults import prefetching
from support.reference import Reference
from support.runs import assert_same_run
from vidllm.pipeline import training_loader

pytestmark = pytest.mark.nccl


@pytest.mark.parametrize(("count", "room"), [(1, 100), (2, 9)])
def test_micro_batches_encoded_ahead_give_the_same_run(train, configure, data, tmp_path, count, room):
    evaluation = f"data.eval=[{{path: {data / 'train.json'}}}]", "eval={every: 2, max_new_tokens: 1}"
    config = configure("train.batch_size=5", "train.max_tokens=100", *evaluation)
    metrics = train(count, config, functools.partial(prefetching, room, tmp_path / "log"))
    assert_same_run(metrics, Reference(config).train())
    ahead = list(map(int, (tmp_path / "log").read_text().split()))
    assert 0 < max(ahead) <= room
    if room == 100:
        assert ahead == [*(row["frames"] for row in metrics[1:]), 0]


@contextlib.contextmanager
def counting_packings(log):

    with (
        prefetching(100, log),
        mock.patch.object(training_loader, "pack_groups", wraps=training_loader.pack_groups) as pack,
    ):
        yield
    log.write_text(str(pack.call_count))


def test_each_steps_batch_is_packed_once(train, configure, tmp_path):
    metrics = train(1, configure(), functools.partial(counting_packings, tmp_path / "log"))
    assert int((tmp_path / "log").read_text()) == len(metrics)
