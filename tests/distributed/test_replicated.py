"""A frozen LLM, or one with LoRA, stays whole on every rank, and trains as it does under ZeRO-3 and in plain torch."""

import json
import math
from functools import partial
from unittest import mock

import pytest
import torch
from deepspeed.runtime.fp16.loss_scaler import CreateLossScaler
from hypothesis import given
from hypothesis import strategies as st

from support.faults import poisoned, replaying
from support.runs import LORA, OFFLOAD, WHOLE, assert_same_run, exhaustive, in_three_jobs, read_lines
from vidllm.distributed import collectives
from vidllm.distributed.replicated_engine import _LossScaler
from vidllm.model.replayed_decoder import padded_lengths
from vidllm.training.memory_plan import MemoryPlanner, with_changes

UNEVEN = "train.batch_size=5", "train.max_tokens=100"
TOWER = "model.lora={rank: 4, tower: true}", "train.lr={connector: 1e-2, llm: 3e-3, tower: 1e-3}"


def stage_of(config):
    return json.loads((config.output_dir / "deepspeed.json").read_text())["zero_optimization"]["stage"]


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (1, (LORA, *UNEVEN)),
        (3, (LORA, "train.clip=0.01", "train.weight_decay=5")),
        (2, ("train.lr={connector: 1e-2}", *UNEVEN)),
        *exhaustive(
            (2, (LORA, "train.sequence_parallel=2")),
            (2, (LORA, "train.clip=0", "train.recompute=true", "train.kernels=plain")),
            (2, ("train.lr={connector: 1e-2, tower: 1e-3}", *UNEVEN)),
        ),
    ],
)
def test_it_equals_plain_torch(train, configure, plain, count, settings):
    assert_same_run(train(count, config := configure(WHOLE, *settings)), plain(*settings))
    assert stage_of(config) == 0 and not [*config.output_dir.rglob("*.pt")]


@pytest.mark.parametrize(
    ("settings", "stage"),
    [
        (("zero={stage: 3}", LORA), 3),
        ((WHOLE,), 3),
        *exhaustive((("zero={stage: 1}", LORA), 1), ((WHOLE, LORA, OFFLOAD[0]), 3)),
    ],
)
def test_a_stage_offload_or_full_training_gets_deepspeed(train, configure, settings, stage):
    train(1, config := configure(*settings, "train.steps=1"))
    assert stage_of(config) == stage and [*config.output_dir.rglob("*.pt")]


def test_weights_that_do_not_fit_are_sharded(train, configure):
    train(2, config := configure(WHOLE, LORA, "train.steps=1", "train.gpu_memory=0.0001"))
    assert stage_of(config) == 3


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("settings", "jobs"),
    [
        (TOWER, [(2, ()), (1, [WHOLE]), (2, ())]),
        *exhaustive(
            ((LORA,), [(2, [WHOLE]), (3, [WHOLE]), (2, ["zero.stage=2"])]),
            (TOWER, [(1, [WHOLE]), (2, ["zero.stage=0"]), (1, [WHOLE])]),
            (("train.lr={connector: 1e-2}",), [(2, ["zero.stage=1"]), (2, [WHOLE]), (2, OFFLOAD)]),
        ),
    ],
)
def test_a_run_goes_on_in_either_engine(train, configure, unbroken, tmp_path, settings, jobs):
    assert_same_run(in_three_jobs(train, configure, tmp_path, settings, jobs), unbroken(*settings), 1e-4)


def test_a_non_finite_step_is_skipped_by_all_ranks(train, configure):
    config = configure(WHOLE, LORA, "train.batch_size=8", "train.steps=3", "train.precision=bf16")
    metrics = train(2, config, partial(poisoned, [2], "vidllm.distributed.replicated_engine.ReplicatedEngine"))
    assert [row["nonfinite_updates"] for row in metrics] == [0, 1, 1] and math.isnan(metrics[1]["grad_norm"])
    assert metrics[2]["loss"] == metrics[1]["loss"] < metrics[0]["loss"]
    assert read_lines(config.output_dir / "checkpoint-3/engine/layout.json")[0]["steps"] == 2


@pytest.mark.parametrize("name", ["qwen3_vl", *exhaustive("smolvlm", "qwen2_5_vl")])
def test_replayed_steps_equal_plain_ones(train, released, tmp_path, name):
    settings = WHOLE, LORA, *UNEVEN, "train.lr={connector: 1e-3, llm: 3e-3}"
    metrics = train(2, released(name, *settings), partial(replaying, tmp_path / "log"))
    assert_same_run(metrics, train(1, released(name, *settings, "train.kernels=plain")))
    assert (tmp_path / "log").read_text().count("g") >= 6


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=40))
def test_padded_micro_batches_have_few_shapes_and_little_padding(lengths):
    padded = padded_lengths(lengths)
    assert [*padded[: len(lengths)]] == lengths and min(padded) > 0 and len(padded) in (8, 16, 32, 64)
    assert sum(padded) % 128 == 0 and sum(padded) <= max(1.125 * (sum(lengths) + 32), sum(lengths) + 160)
    assert sum(padded) % 2 ** (sum(padded).bit_length() - 4) == 0


@given(st.lists(st.sampled_from([0, 0, 1, 1000, 1001, 2001]), max_size=8))
def test_the_loss_scale_moves_as_deepspeeds_does(good_runs):
    from deepspeed.runtime.precision_config import DeepSpeedFP16Config

    defaults, ours = DeepSpeedFP16Config(enabled=True), _LossScaler()
    theirs = CreateLossScaler(torch.float16, 0, True, defaults.dynamic_loss_scale_args())
    with mock.patch("deepspeed.comm.get_rank", lambda: 1):
        for has_overflowed in [flag for count in good_runs for flag in [*[False] * count, True]]:
            ours.update(has_overflowed)
            theirs.update_scale(has_overflowed)
            assert ours.scale == theirs.cur_scale


def on_unlike_machines():
    def settled(self, config, *_):
        return with_changes(config, {"train.max_tokens": (10, 10**4)[collectives.rank()]})

    return mock.patch.object(MemoryPlanner, "settled", settled)


def test_ranks_that_would_choose_other_micro_batches_still_train_on_each_sample_once(train, configure, plain):
    settings = WHOLE, LORA, "train.batch_size=7", "train.steps=3"
    assert_same_run(train(2, configure(*settings), on_unlike_machines), plain(*settings))
