"""Saving memory changes no loss, and running out of it is explained."""

import contextlib
import functools
import itertools
import json
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.reference import Reference
from support.runs import LORA, OFFLOAD, assert_same_run
from support.tiny import QWEN_7B
from vidllm.errors import VidllmError
from vidllm.model.activations.policy import ActivationMemoryEstimator, ActivationPolicy


@pytest.mark.parametrize(
    ("llm", "more"),
    [("llama", [*OFFLOAD, "train.recompute=true"]), ("qwen3-untied", [LORA]), ("mixtral", ["train.recompute=true"])],
)
def test_tiles_whose_number_differs_between_ranks(train, configure, model, llm, more):
    config = configure(f"model.llm={model(llm)}", "train.tile_tokens=7", "train.steps=2", *more)
    assert_same_run(train(3, config), Reference(config).train())


@given(st.integers(2, 10**6), st.floats(0, 200))
def test_a_row_gives_up_no_more_than_it_must(tokens, gib):
    estimator, room = ActivationMemoryEstimator.of(QWEN_7B, 2, fused=True, tileable=True), gib * 2**30
    policy = estimator.choose(tokens, 100, room)
    assert estimator.peak(tokens, 100, policy) <= room or policy[:2] == (28, 28)
    if policy.offloaded_layers:
        assert estimator.peak(tokens, 100, policy._replace(offloaded_layers=policy.offloaded_layers - 1)) > room
    elif policy.checkpointed_layers:
        assert estimator.peak(tokens, 100, ActivationPolicy(policy.checkpointed_layers - 1)) > room
    assert estimator.choose(tokens, 100, room, recompute=False) == ActivationPolicy()
    assert estimator.choose(tokens, 100, room, offload=True)[:2] == (28, 28)


# Four layers of the 7B model with LoRA, in bf16 and with fused kernels: the GB that an H200 allocated for a row.
@pytest.mark.parametrize(
    ("tokens", "labelled", "policy", "measured"),
    [
        (25_000, 100, ActivationPolicy(0), 14.21),
        (25_000, 6000, ActivationPolicy(0), 15.11),
        (25_000, 100, ActivationPolicy(2), 6.56),
        (25_000, 100, ActivationPolicy(3), 6.46),
        (25_000, 1700, ActivationPolicy(4), 6.46),
        (25_000, 100, ActivationPolicy(4, 4, 14169), 4.30),
        (100_000, 100, ActivationPolicy(4, 0, 14169), 10.56),
        (100_000, 100, ActivationPolicy(4, 4, 14169), 9.33),
    ],
)
def test_the_footprint_is_a_little_over_what_was_measured(tokens, labelled, policy, measured):
    estimator = replace(ActivationMemoryEstimator.of(QWEN_7B, 2, fused=True, tileable=True, head_trains=False), depth=4)
    assert measured <= estimator.peak(tokens, labelled, policy) / 1e9 <= 1.06 * measured


@contextlib.contextmanager
def recording_reserves(file):
    from vidllm.training import build, trainer

    with (
        mock.patch.object(build, "VideoLLM", wraps=build.VideoLLM) as model,
        mock.patch.object(trainer, "Lookahead", wraps=trainer.Lookahead) as lookahead,
    ):
        yield
    file.write_text(json.dumps([model.call_args.args[-1], lookahead.call_args.args[-1]]))


def test_the_trainer_reserves_for_the_sizes_in_a_deepspeed_file(train, configure, tmp_path):
    sizes = {"stage3_max_live_parameters": 3000, "stage3_prefetch_bucket_size": 200, "sub_group_size": 10**6}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": sizes}))
    config = configure(f"zero.config={tmp_path}/ds.json", "train.steps=1", *OFFLOAD)
    train(1, config, functools.partial(recording_reserves, tmp_path / "reserves"))
    assert json.loads((tmp_path / "reserves").read_text()) == [3200, 10**6]


@contextlib.contextmanager
def out_of_memory():
    with mock.patch("vidllm.model.video_llm.VideoLLM.forward", side_effect=torch.OutOfMemoryError):
        yield


def test_running_out_of_memory_names_the_sample_and_the_settings(train, configure):
    with pytest.raises(VidllmError) as caught:
        train(1, configure("train.batch_size=1", "zero.offload_params=cpu"), out_of_memory)
    assert re.search(r"Out of GPU memory .* \d+ tokens; samples long \(.*train\.json:2\)", str(caught.value))
    assert "zero.offload_optimizer=cpu" in str(caught.value) and "offload_params" not in str(caught.value)


@contextlib.contextmanager
def memory_that_differs(log):
    """Each rank has room for another number of layers' activations, and for another in each micro-batch."""
    from vidllm.distributed import collectives

    real, counts = ActivationMemoryEstimator.choose, itertools.count(collectives.rank())

    def choose(self, tokens, labelled, room, *settings):
        chosen = real(
            self, tokens, labelled, self.peak(tokens, labelled, ActivationPolicy(next(counts) % 4)), *settings
        )
        with log.with_suffix(f".{collectives.rank()}").open("a") as stream:
            print(chosen.checkpointed_layers, file=stream)
        return chosen

    with mock.patch.object(ActivationMemoryEstimator, "choose", choose):
        yield


@pytest.mark.parametrize("more", [OFFLOAD, [LORA], ["zero.stage=2"]], ids=["offload", "lora", "stage2"])
def test_ranks_that_recompute_different_layers(train, configure, model, tmp_path, more):
    config = configure(f"model.llm={model('deep')}", "train.batch_size=5", "train.max_tokens=100", *more)
    metrics = train(2, config, functools.partial(memory_that_differs, tmp_path / "log"))
    assert_same_run(metrics, Reference(config).train())
    first, second = ((tmp_path / f"log.{rank}").read_text().split() for rank in range(2))
    assert all(own != other for own, other in zip(first, second, strict=True)) and {*first} == {"0", "1", "2", "3"}
