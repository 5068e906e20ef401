"""Experts, NVMe, missing tools, a user's DeepSpeed file and non-finite gradients."""

import contextlib
import functools
import json
import math
import os
from unittest import mock

import deepspeed
import pytest

from support.faults import before_each_step, poisoned
from support.reference import Reference
from support.runs import NVME, OFFLOAD, assert_same_run, family_and_strategy, read_lines
from vidllm.config import Config
from vidllm.distributed.zero import compat
from vidllm.distributed.zero.config import with_user_file
from vidllm.distributed.zero.setup import check_machine
from vidllm.errors import VidllmError


@pytest.mark.parametrize("zero", [OFFLOAD, ["zero.stage=2"]])
def test_ranks_that_use_different_experts(train, configure, model, zero):
    # One of 16 experts a token, and a third rank whose dummy micro-batch has two tokens.
    config = configure(f"model.llm={model('mixtral')}", "train.recompute=true", *zero)
    assert_same_run(train(3, config), Reference(config).train())


def requiring_swap_files(disk):
    def check(_, step):
        assert step == 1 or (any(disk.rglob("*param.tensor.swp")) and any(disk.rglob("optimizer/*/*.swp")))

    return before_each_step(check)


@pytest.mark.nvme
def test_nvme_offload_trains_resumes_and_refuses_other_ranks(train, configure, model, tmp_path):
    shared = (
        f"model.llm={model('wide')}",
        f"output_dir={tmp_path / 'run'}",
        f"zero.nvme_path={tmp_path / 'disk'}",
        *NVME,
    )
    train(2, configure(*shared, "train.steps=2"), functools.partial(requiring_swap_files, tmp_path / "disk"))
    assert list((tmp_path / "disk").iterdir()) == []
    with pytest.raises(VidllmError, match=r"Continue it on 2 ranks .* model\.init_from="):
        train(3, configure(*shared))
    assert_same_run(train(2, configure(*shared)), Reference(configure(*shared)).train())


def test_missing_tools_are_named(monkeypatch, tmp_path):
    (compiler := tmp_path / "c++").write_text("#!/bin/sh\nexit 1\n")
    compiler.chmod(0o755)
    with mock.patch.dict(os.environ, CXX=str(compiler)), pytest.raises(VidllmError, match="install libaio-dev"):
        check_machine(Config(zero={"offload_params": "nvme"}))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(VidllmError, match="pip install ninja"):
        check_machine(Config(zero={"offload_optimizer": "cpu"}))
    compiler.unlink()
    with pytest.raises(VidllmError, match=r"install g\+\+"):
        check_machine(Config(zero={"offload_optimizer": "cpu"}))


USERS_FILE = {
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "bf16": {"enabled": True},
    "train_batch_size": 64,
    "gradient_accumulation_steps": "auto",
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-5, "betas": "auto"}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto"}},
    "steps_per_prnt": 10,
    "nebula": {"enabled": False},
    "zero_optimization": {
        "stage": 3,
        "cpu_offload": True,
        "cpu_offload_params": True,
        "reduce_bucket_size": 1e6,
        "stage3_prefetch_bucket_size": 921.6,
        "stage3_param_persitance_threshold": 1e4,
        "stage3_gather_fp16_weights_on_model_save": True,
    },
}


def test_a_users_deepspeed_file(train, configure, tmp_path, caplog):
    (tmp_path / "ds.json").write_text(json.dumps(USERS_FILE), encoding="utf-8-sig")
    config = configure(f"zero.config={tmp_path / 'ds.json'}")
    zero, settings = (sharding := family_and_strategy(config)[1].zero).options, sharding.deepspeed
    assert (zero.stage, zero.offload_optimizer, zero.offload_params) == (3, "cpu", "cpu")
    assert settings["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"]
    assert settings["zero_optimization"]["stage3_prefetch_bucket_size"] == 921
    for warning in [
        "train_batch_size is 64, but train.batch_size is 2",
        "optimizer.params.lr is 3e-05, but train.lr.llm is 0.003",
        "scheduler.type is WarmupDecayLR, but train.schedule is constant",
        "bf16.enabled is true, but train.precision is fp32",
        "Did you mean steps_per_print?",
        "nebula is dropped",
        "Did you mean stage3_param_persistence_threshold?",
    ]:
        assert warning in caplog.text
    assert "auto" not in caplog.text
    assert_same_run(train(2, config), Reference(config).train())

    zero = with_user_file(configure(f"zero.config={tmp_path / 'ds.json'}", "zero.stage=2"))[0].zero
    assert (zero.stage, zero.offload_optimizer, zero.offload_params) == (2, "cpu", "none")
    assert "offload_param is dropped: stage 2" in caplog.text
    with pytest.raises(VidllmError, match=r"needs zero\.stage 3"):
        with_user_file(configure("zero.stage=2", "zero.offload_params=cpu"))


@contextlib.contextmanager
def forbidding_large_copies(whole):
    """After each step a large weight is its own shard if `whole`, and else empty."""
    from vidllm.distributed.zero.engine import Engine

    real = Engine.step

    def step(self):
        norm = real(self)
        large = [weight for weight in self.model.parameters() if weight.ds_numel > 100_000]
        assert large
        for weight in large:
            assert weight.data_ptr() == weight.ds_tensor.data_ptr() if whole else not weight.numel()
        return norm

    with mock.patch.object(Engine, "step", step):
        yield


@pytest.mark.parametrize("sequential", [False, True])
def test_one_rank_holds_its_weights_once(train, configure, model, tmp_path, sequential):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage3_allgather_sequential": sequential}}))
    config = configure(f"model.llm={model('wide')}", f"zero.config={tmp_path / 'ds.json'}", "train.steps=2")
    metrics = train(1, config, functools.partial(forbidding_large_copies, not sequential))
    assert_same_run(metrics, Reference(config).train())


@contextlib.contextmanager
def clipping_as_on_a_gpu(poisoned_calls):
    def initialize(**arguments):
        engine, *others = real(**arguments)
        assert len(engine.optimizer.fp16_groups) > 2
        compat.speed_up_clipping(engine.optimizer)
        return engine, *others

    real = deepspeed.initialize
    with mock.patch.object(deepspeed, "initialize", initialize), poisoned(poisoned_calls):
        yield


def test_a_gpus_one_norm_of_all_groups_clips_alike_and_finds_a_nan(train, configure):
    config = configure("zero.stage=3", "train.batch_size=8", "train.steps=3", "train.clip=0.01")
    *metrics, last = train(2, config, functools.partial(clipping_as_on_a_gpu, [3]))
    assert_same_run(metrics, Reference(config).train()[:2])
    assert last["nonfinite_updates"] == 1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("zero", [["zero.stage=0"], ["zero.stage=1"], ["zero.stage=2", OFFLOAD[0]], OFFLOAD])
def test_a_non_finite_step_is_skipped_by_all_ranks(train, configure, zero, precision):
    shared = "train.batch_size=8", "train.steps=3", f"train.precision={precision}", *zero
    metrics = train(2, configure(*shared), functools.partial(poisoned, [2]))
    assert [row["nonfinite_updates"] for row in metrics] == [0, 1, 1] and math.isnan(metrics[1]["grad_norm"])
    # Every update has the same samples, so one that changes nothing is followed by the same loss.
    assert metrics[2]["loss"] == metrics[1]["loss"] < metrics[0]["loss"]


def test_many_non_finite_steps_stop_the_run(train, configure):
    config = configure("train.max_nonfinite=2", "checkpoint.every=1")
    with pytest.raises(VidllmError, match="2 steps in a row had non-finite gradients"):
        train(2, config, functools.partial(poisoned, [2, 3]))
    assert len(read_lines(config.output_dir / "metrics.jsonl")) == 3
    assert (config.output_dir / "checkpoint-1").exists()
