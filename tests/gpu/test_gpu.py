"""The fast path on a GPU against plain torch in fp32. Run with `make test-gpu`."""

import contextlib
import functools
import math
import os
import shutil
import time
from itertools import pairwise
from unittest import mock

import pytest
import torch

import vidllm
from support import ranks as ranks_module
from support import tiny
from support.attention import check_attention, check_kept_attention
from support.data import ROWS
from support.faults import prefetching
from support.media import as_input
from support.ranks import Job
from support.reference import Reference
from support.runs import OFFLOAD, assert_same_run, read_lines
from vidllm.export.exporter import export_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and VIDLLM_TEST_GPU=1")
ROWS_VARY = "train.batch_size=5", "train.max_tokens=150"
ROUNDING = {"fp32": 2e-3, "fp16": 2e-2, "bf16": 5e-2}
SOMETIMES = 7.3  # A clip that some updates' norms pass and some do not.


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("lengths", [[2500, 1030, 700, 2], [1024], [5, 1500, 40]])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float16, 2e-3), (torch.float32, 1e-4)])
def test_attention_kernels(lengths, window, dtype, tolerance):
    check_attention(lengths, window, "cuda", dtype, tolerance)


@pytest.mark.parametrize("lengths", [[2500, 1030, 700, 2], [1024], [[1030, 5, 9], 7]])
def test_attention_in_groups_of_heads(lengths):
    for groups in (2, 1, 2):
        check_attention(lengths, None, "cuda", torch.bfloat16, 1e-2, head_groups=groups)


@pytest.mark.parametrize(("lengths", "calls"), [([2500, 1030, 700, 2], 3), ([1024], 1), ([40, 5], 1)])
def test_kept_attention(lengths, calls):
    assert check_kept_attention(lengths, "cuda", torch.bfloat16, 1e-2) == [6 * calls, 4 * calls]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("llm", ["llama", "qwen2", "qwen3-untied", "mistral"])
def test_fused_kernels(train, configure, plain, model, llm, precision):
    settings = f"model.llm={model(llm)}", *ROWS_VARY
    metrics = train(1, configure(*settings, f"train.precision={precision}", *OFFLOAD))
    assert_same_run(metrics, plain(*settings), ROUNDING[precision])


@pytest.mark.parametrize("zero", [["zero.stage=0"], ["zero.stage=1"], ["zero.stage=2", OFFLOAD[0]], [], OFFLOAD])
def test_fp16(train, configure, plain, tmp_path, zero):
    (tmp_path / "scale.json").write_text('{"fp16": {"initial_scale_power": 8, "loss_scale": 256}}')
    metrics = train(1, configure(*ROWS_VARY, *zero, "train.precision=fp16", f"zero.config={tmp_path / 'scale.json'}"))
    assert_same_run(metrics, plain(*ROWS_VARY), ROUNDING["fp16"])


def test_fp16_finds_its_loss_scale(train, configure):
    metrics = train(1, configure("train.precision=fp16", "train.batch_size=8", "train.steps=16", *OFFLOAD))
    assert metrics[-1]["loss"] < 0.7 * metrics[0]["loss"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "connector", ["{type: mlp}", "{type: perceiver, clip_frames: 2, heads: 1}", "{type: llama_vid, bert: BERT}"]
)
def test_lora_and_generation_with_offload(train, configure, plain, model, data, connector, precision):
    settings = f"model.connector={connector.replace('BERT', model('bert'))}", "model.lora={rank: 4}", *ROWS_VARY
    settings += "train.lr={connector: 1e-3, llm: 1e-3}", "train.steps=3"
    evaluation = f"data.eval=[{{path: {data / 'train.json'}}}]", "eval={every: 2, max_new_tokens: 5}"
    config = configure(*settings, *evaluation, *OFFLOAD, "train.recompute=true", f"train.precision={precision}")
    metrics, reference = train(1, config), Reference(configure(*settings))
    assert_same_run(metrics, reference.train(), ROUNDING[precision])
    assert metrics[-1]["eval_loss"] == pytest.approx(reference.loss(ROWS, data).item(), rel=ROUNDING[precision])
    if precision == "fp32":
        predictions = read_lines(config.output_dir / "eval/step-3.jsonl")
        assert [row["prediction"] for row in predictions] == [reference.answer(row, data, 5) for row in ROWS]


@pytest.mark.parametrize("clip", [0.1, SOMETIMES, 1000])
def test_the_overlapped_optimizer_with_rows_rates_and_evaluation_that_vary(train, configure, data, clip):
    settings = *ROWS_VARY, "train.schedule=cosine", "train.warmup=2", "train.steps=6", f"train.clip={clip}"
    evaluation = f"data.eval=[{{path: {data / 'train.json'}}}]", "eval={every: 4, max_new_tokens: 2}"
    config = configure(*settings, *evaluation, "train.precision=bf16", *OFFLOAD)
    metrics = train(1, config)
    assert "reflow" in (config.output_dir / "deepspeed.json").read_text() and len({row["rows"] for row in metrics}) > 1
    assert_same_run(metrics, Reference(config).train(), ROUNDING["bf16"])
    clipped = [row["grad_norm"] > clip for row in metrics]
    assert (len(set(pairwise(clipped)) & {(True, False), (False, True)}) == 2) == (clip == SOMETIMES)
    serial = configure(*settings, "train.precision=bf16", "zero.overlap_optimizer=false", *OFFLOAD)
    assert_same_run(metrics, train(1, serial), 1e-2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_offloaded_activations_and_tiles(train, configure, plain, precision):
    policy = "train.offload_activations=true", "train.tile_tokens=16", f"train.precision={precision}"
    assert_same_run(train(1, configure(*ROWS_VARY, *policy)), plain(*ROWS_VARY), ROUNDING[precision])


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_trained_tower(train, configure, plain, tmp_path, precision):
    (tmp_path / "scale.json").write_text('{"fp16": {"loss_scale": 256}}')
    settings = *ROWS_VARY, "train.lr={connector: 1e-3, llm: 1e-3, tower: 1e-3}"
    config = configure(*settings, *OFFLOAD, f"train.precision={precision}", f"zero.config={tmp_path / 'scale.json'}")
    assert_same_run(train(1, config), plain(*settings), ROUNDING[precision])


def test_a_trained_tower_follows_fp16s_loss_scale(train, configure, plain):
    settings = "train.batch_size=8", "train.lr={connector: 1e-3, llm: 1e-3, tower: 1e-3}"
    metrics = train(1, configure(*settings, "train.precision=fp16", "train.steps=16"))
    applied = [row | {"step": n} for n, row in enumerate((r for r in metrics if math.isfinite(r["grad_norm"])), 1)]
    assert metrics[0]["nonfinite_updates"] == 1
    assert_same_run(applied[:4], plain(*settings), ROUNDING["fp16"])


@contextlib.contextmanager
def lagging(log):
    """Hold up every layer and every chunk of the tower, so that a stream that fails to wait reads stale memory."""
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    def slowed(real):
        return lambda *arguments, **keywords: (torch.cuda._sleep(20_000_000), real(*arguments, **keywords))[1]

    with (
        prefetching(100, log),
        mock.patch.object(LlamaDecoderLayer, "forward", slowed(LlamaDecoderLayer.forward)),
        mock.patch.object(vidllm.StreamingEncoder, "_encode", slowed(vidllm.StreamingEncoder._encode)),
    ):
        yield


@pytest.mark.parametrize("zero", [["zero.config=null"], OFFLOAD[1:], OFFLOAD])
def test_streams_wait_for_each_other(train, configure, plain, tmp_path, zero):
    metrics = train(1, configure(*ROWS_VARY, *zero), functools.partial(lagging, tmp_path / "log"))
    assert_same_run(metrics, plain(*ROWS_VARY), ROUNDING["fp32"])


@pytest.mark.parametrize("zero", [["zero.config=null"], []])
def test_two_ranks_whose_hosts_run_ahead(train, configure, plain, tmp_path, zero):
    metrics = train(2, configure(*ROWS_VARY, *zero), functools.partial(lagging, tmp_path / "log"))
    assert_same_run(metrics, plain(*ROWS_VARY), ROUNDING["fp32"])


@contextlib.contextmanager
def forbidding_waits():
    """Make it an error to wait for the GPU before the optimizer's step, once DeepSpeed has recorded its calls."""
    from vidllm.distributed.zero.engine import Engine

    begin, step = Engine.begin, Engine.step

    def strict_begin(self, rates):
        torch.cuda.set_sync_debug_mode("error" if self._steps >= 3 else "default")
        begin(self, rates)

    def lax_step(self):
        torch.cuda.set_sync_debug_mode("default")
        return step(self)

    with mock.patch.object(Engine, "begin", strict_begin), mock.patch.object(Engine, "step", lax_step):
        yield


def test_the_host_does_not_wait_for_the_gpu_within_an_update(train, configure, plain):
    config = configure(*ROWS_VARY, "zero.config=null", "train.precision=bf16")
    assert_same_run(train(1, config, forbidding_waits), plain(*ROWS_VARY), ROUNDING["bf16"])


def fused_tower_error(name, dtype):
    frames = tiny.pictures(5, height=tiny.EDGE, width=tiny.EDGE)
    expected = vidllm.StreamingEncoder(vidllm.load_tower(name))(frames)
    encoder = vidllm.StreamingEncoder(vidllm.load_tower(name, dtype=dtype).cuda(), chunk_frames=3, compiled=True)
    with mock.patch.object(encoder.tower, "forward", side_effect=AssertionError("It is not fused.")):
        return float((encoder(frames).cpu() - expected).norm() / expected.norm())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 2e-3), (torch.float32, 1e-5)])
def test_the_fused_tower(ranks, model, dtype, tolerance):
    assert ranks(1).run(fused_tower_error, model("siglip"), dtype)[0] < tolerance


def tower_memory(name, counts):
    encoder, peaks = vidllm.StreamingEncoder(vidllm.load_tower(name).cuda()), []
    encoder.unfreeze()
    for count in counts:
        frames = tiny.pictures(count, height=tiny.EDGE, width=tiny.EDGE)
        features = encoder(frames)
        features.grad = torch.ones_like(features)
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        encoder.backward_each([features], [as_input(frames)])
        peaks.append(torch.cuda.max_memory_allocated() - held)
    return peaks


def test_the_towers_activations_do_not_grow_with_the_video(ranks, model):
    [(_, short, long)] = ranks(1).run(tower_memory, model("siglip"), [32, 32, 512])
    assert 0 < short == long


def test_save_kill_resume_export_and_chat(train, configure, data, tmp_path):
    # With offloaded weights DeepSpeed has a linear layer of its own, whose other rounding 22 steps in bf16 amplify.
    settings = "train.precision=bf16", "train.steps=30", "train.lr={connector: 1e-3, llm: 3e-4}", OFFLOAD[0]
    config = configure(*settings, "checkpoint.every=4")
    [process] = Job(1, config).processes
    while not (config.output_dir / "checkpoint-8").exists():
        assert process.is_alive()
        time.sleep(0.01)
    process.kill()
    process.join()
    assert not (config.output_dir / "checkpoint-30").exists()
    unbroken = train(1, configure(*settings))
    other_layout = configure(
        *settings,
        f"output_dir={shutil.copytree(config.output_dir, tmp_path / 'copy')}",
        "zero.stage=2",
    )
    assert_same_run(train(1, other_layout), unbroken, 2e-2)
    assert_same_run(train(1, config), unbroken, 2e-2)
    export_model(config.output_dir, tmp_path / "out")
    answers = [vidllm.load(path).chat(data / "5s.mp4", "why?", 4) for path in (config.output_dir, tmp_path / "out")]
    assert answers[0] == answers[1]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_balancing_loss(train, configure, plain, model, precision):
    settings = f"model.llm={model('qwen3-moe')}", "train.router_aux_loss=1", "train.steps=2", *ROWS_VARY
    metrics = train(1, configure(*settings, f"train.precision={precision}", "train.recompute=true"))
    assert_same_run(metrics, plain(*settings), ROUNDING[precision])


def train_and_tell_cores(config):
    """Return the cores of Reflow's workers, and those that the main thread has before and during the run."""
    from vidllm.distributed.zero.engine import Engine

    real, seen, before = Engine.step, [], os.sched_getaffinity(0)

    def step(self):
        seen.append((self._engine.optimizer._worker_cpu_affinity_mask, before, os.sched_getaffinity(0)))
        return real(self)

    ranks_module.train(config, lambda: mock.patch.object(Engine, "step", step))
    return seen[-1]


def test_two_ranks_share_out_reflows_cores_and_keep_their_own(ranks, configure, plain):
    config = configure(*ROWS_VARY, *OFFLOAD, "train.precision=bf16")
    (first, *own), (second, *_) = ranks(2).run(train_and_tell_cores, config)
    assert first and second and not first & second and own[0] == own[1]
    assert_same_run(read_lines(config.output_dir / "metrics.jsonl"), plain(*ROWS_VARY), ROUNDING["bf16"])
