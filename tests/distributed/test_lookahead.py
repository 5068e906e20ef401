"""Encoding the next update's frames during the optimizer's step changes nothing. Only a GPU does so by itself."""

import concurrent.futures
import contextlib
import functools
from unittest import mock

import pytest
import torch

from support import tiny
from support.faults import FRAME_BYTES, looking_ahead
from support.reference import Reference
from support.runs import assert_same_run
from vidllm import StreamingEncoder, load_tower
from vidllm.config import TrainConfig
from vidllm.data.batching.workers import PendingBatch
from vidllm.training.lookahead import Lookahead, room_ahead


@pytest.mark.parametrize(("count", "room"), [(1, 100), (1, 9), (2, 9)])
def test_rows_encoded_ahead_give_the_same_run(train, configure, data, tmp_path, count, room):
    evaluation = f"data.eval=[{{path: {data / 'train.json'}}}]", "eval={every: 2, max_new_tokens: 1}"
    config = configure("train.batch_size=5", "train.max_tokens=100", *evaluation)
    metrics = train(count, config, functools.partial(looking_ahead, room, tmp_path / "log"))
    assert_same_run(metrics, Reference(config).train())
    ahead = list(map(int, (tmp_path / "log").read_text().split()))
    assert 0 < max(ahead) <= room
    if room == 100:
        assert ahead == [*(row["frames"] for row in metrics[1:]), 0]


@pytest.fixture
def encoder(model):
    return StreamingEncoder(load_tower(model("siglip")))


@pytest.fixture
def rows():
    return [mock.Mock(frames=(tiny.pictures(2, seed, tiny.EDGE, tiny.EDGE),)) for seed in range(3)]


def test_each_frame_is_encoded_once_and_for_its_own_row(encoder, rows):
    expected = [encoder(*row.frames) for row in rows]
    with (
        mock.patch.object(encoder, "_encode", wraps=encoder._encode) as calls,
        contextlib.closing(Lookahead(encoder, 4 * FRAME_BYTES, 0)) as lookahead,
    ):
        with lookahead.encoding(rows):
            pass
        assert calls.call_count == 2
        assert all(lookahead.features(rows[number]).equal(expected[number]) for number in (2, 0, 1))
        assert calls.call_count == 3


@pytest.mark.parametrize(("spare", "encoded"), [(-1, 0), (0, 3)])
def test_the_steps_own_memory_comes_first(encoder, rows, spare, encoded):
    step, features, tower = 4e9, 100 * FRAME_BYTES, 36 * encoder.chunk_frames * FRAME_BYTES
    with (
        mock.patch("vidllm.training.lookahead.free_memory", return_value=step + features + tower + spare),
        mock.patch.object(encoder, "_encode", wraps=encoder._encode) as calls,
        contextlib.closing(Lookahead(encoder, 100 * FRAME_BYTES, 10**9)) as lookahead,
        lookahead.encoding(rows),
    ):
        pass
    assert calls.call_count == encoded


def test_rows_that_run_out_of_memory_are_left_to_their_own_update(encoder, rows):
    expected, real = [encoder(*row.frames) for row in rows], mock.DEFAULT
    outcomes = [real, torch.OutOfMemoryError(), real, real]
    with (
        mock.patch.object(encoder, "_encode", wraps=encoder._encode, side_effect=outcomes) as calls,
        contextlib.closing(Lookahead(encoder, 100 * FRAME_BYTES, 0)) as lookahead,
    ):
        with lookahead.encoding(rows):
            pass
        assert all(lookahead.features(row).equal(features) for row, features in zip(rows, expected, strict=True))
    assert calls.call_count == len(outcomes)


def test_a_trained_tower_waits_for_its_step():
    assert room_ahead(TrainConfig()) > 0 == room_ahead(TrainConfig(lr={"connector": 1e-3, "tower": 1e-5}))


def test_a_workers_error_waits_for_its_own_update():
    future = concurrent.futures.Future()
    batch = PendingBatch([None], [future], [0])
    assert not batch.is_ready()
    future.set_exception(OSError())
    assert not batch.is_ready()
