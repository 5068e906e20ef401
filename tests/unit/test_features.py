"""Sources of features give the tower's own, for inputs of any size, and encode each frame once."""

import concurrent.futures
import contextlib
import math
from unittest import mock

import pytest
import torch
import transformers as tf

from support import tiny
from support.faults import FRAME_BYTES
from support.media import as_input
from support.runs import family_and_strategy
from vidllm import StreamingEncoder, load_tower
from vidllm.pipeline.training_loader import PendingBatch
from vidllm.vision.features import FeaturePrefetcher, TowerFeatures


def visual(frames, seed=0, height=tiny.EDGE, width=tiny.EDGE):
    return as_input(tiny.pictures(frames, seed, height, width))


@pytest.fixture
def encoder(model):
    return StreamingEncoder(load_tower(model("siglip")))


@pytest.fixture
def upcoming():
    return [(visual(2, seed),) for seed in range(3)]


def prefetch(encoder, upcoming, frames, spare=math.inf):
    with contextlib.closing(
        FeaturePrefetcher(TowerFeatures(encoder), encoder, frames * FRAME_BYTES, lambda: spare)
    ) as prefetcher:
        with prefetcher.prefetching(upcoming):
            pass
        return prefetcher


def test_inputs_of_different_sizes_get_the_librarys_features_and_gradients(model):
    inputs = visual(3), visual(2, 1), visual(5, 2, 24, 56), visual(1, 3)
    encoder = StreamingEncoder(load_tower(model("dinov2")), chunk_frames=2)
    trained, source = encoder.unfreeze(), TowerFeatures(encoder)
    features = source.features(inputs)
    sum((number * own.square()).mean() for number, own in enumerate(features, 1)).backward()
    source.backward(features, inputs)

    stock, processor = (
        tf.AutoModel.from_pretrained(model("dinov2")),
        tf.AutoImageProcessor.from_pretrained(model("dinov2")),
    )
    for number, (own, found) in enumerate(zip(inputs, features, strict=True), 1):
        pixels = processor(list(own.pixels), do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values
        expected = stock(pixels, output_hidden_states=True).hidden_states[-2][:, 1:]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        (number * expected.square()).mean().backward()
    assert [own.shape[1] for own in features] == [25, 25, 21, 25]
    for name, weight in trained.items():
        torch.testing.assert_close(
            weight.grad, stock.get_parameter(name.removeprefix("model.")).grad, atol=1e-5, rtol=1e-3
        )


def test_each_frame_is_encoded_once_and_for_its_own_micro_batch(encoder, upcoming):
    expected = [encoder(inputs[0].pixels) for inputs in upcoming]
    with mock.patch.object(encoder, "_encode", wraps=encoder._encode) as calls:
        prefetcher = prefetch(encoder, upcoming, frames=4)
        assert calls.call_count == 2
        assert all(prefetcher.features(upcoming[number])[0].equal(expected[number]) for number in (2, 0, 1))
        assert calls.call_count == 3


def test_nothing_is_encoded_ahead_if_only_the_features_themselves_would_fit(encoder, upcoming):
    with mock.patch.object(encoder, "_encode", wraps=encoder._encode) as calls:
        prefetch(encoder, upcoming, frames=100, spare=100 * FRAME_BYTES)
    assert calls.call_count == 0


def test_micro_batches_that_run_out_of_memory_are_left_to_their_own_step(encoder, upcoming):
    expected, real = [encoder(inputs[0].pixels) for inputs in upcoming], mock.DEFAULT
    outcomes = [real, torch.OutOfMemoryError(), real, real]
    with mock.patch.object(encoder, "_encode", wraps=encoder._encode, side_effect=outcomes) as calls:
        prefetcher = prefetch(encoder, upcoming, frames=100)
        assert all(prefetcher.features(inputs)[0].equal(own) for inputs, own in zip(upcoming, expected, strict=True))
    assert calls.call_count == len(outcomes)


def test_a_workers_error_waits_for_its_own_step():
    future = concurrent.futures.Future()
    batch = PendingBatch([None], [lambda: future], [0])
    assert not batch.is_ready()
    future.set_exception(OSError())
    assert not batch.is_ready()


@pytest.mark.parametrize(("trains", "expected"), [(False, [8, 2]), (True, [4, 4, 2])])
def test_a_frozen_tower_counts_a_pair_of_frames_as_one(released, trains, expected):
    family = family_and_strategy(released("qwen3_vl"))[0]
    encoder, size = StreamingEncoder(family.load_tower(torch.float32), chunk_frames=4), family.preprocessing.resize
    if trains:
        encoder.unfreeze()
    with mock.patch.object(encoder, "_encode", wraps=encoder._encode) as calls:
        encoder.encode_each([visual(10, 0, size.height, size.width)])
    assert [len(call.args[0]) for call in calls.call_args_list] == expected
