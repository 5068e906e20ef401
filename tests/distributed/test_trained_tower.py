"""A tower that trains outside the engine gives what end-to-end training in plain torch does."""

import contextlib
import functools
import math
import shutil
from unittest import mock

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import vidllm
from support.data import ROWS, llava_row, source
from support.faults import poisoned, stopping_after
from support.reference import Reference, stock_losses
from support.runs import (
    LORA,
    OFFLOAD,
    assert_same_run,
    exhaustive,
    in_three_jobs,
)
from vidllm.export.exporter import export_model

pytestmark = pytest.mark.nccl

RATES = "train.lr={connector: 1e-2, llm: 3e-3, tower: 5e-3}"
UNEVEN = "train.batch_size=5", "train.max_tokens=90", "train.steps=3"


def test_uneven_ranks_under_offload_equal_stock_onevision(train, configure, data, tmp_path):
    train(1, start := configure("train.steps=1"))
    export_model(start.output_dir, tmp_path / "stock")
    rows = [ROWS[0], ROWS[1], ROWS[5], ROWS[7]]
    settings = f"model={{init_from: {tmp_path / 'stock'}}}", source(tmp_path, rows, data), "train.weight_decay=0"
    metrics = train(3, configure(*settings, RATES, *OFFLOAD, "train.batch_size=4", "train.steps=3", "train.clip=0.5"))

    model = tf.AutoModelForImageTextToText.from_pretrained(tmp_path / "stock")
    processor = tf.AutoProcessor.from_pretrained(tmp_path / "stock")
    rate = {"vision_tower": 5e-3, "multi_modal_projector": 1e-2, "image_newline": 1e-2}
    groups = [{"params": [p], "lr": rate.get(name.split(".")[1], 3e-3)} for name, p in model.named_parameters()]
    optimizer, expected = torch.optim.AdamW(groups, eps=1e-5, weight_decay=0), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := stock_losses(model, processor, rows, data).mean()).backward()
        expected.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()))
        optimizer.step()
    assert_same_run(metrics, expected)


@pytest.mark.parametrize(
    ("tower", "more"),
    [
        pytest.param("clip", ["zero.stage=0"], marks=pytest.mark.smoke),
        ("dinov2", ["zero.stage=1", "train.clip=0"]),
        ("open_clip", ["zero.stage=2", OFFLOAD[0]]),
        ("open_clip-timm", ["model.connector={type: perceiver, tokens: 3, heads: 1, clip_frames: 2}"]),
        ("siglip", ["train.lr={tower: 1e-2, connector: null}", *OFFLOAD]),
        ("siglip", ["train.lr={tower: 1e-2, connector: null}", "zero.stage=2"]),
    ],
)
@pytest.mark.one_case
def test_any_tower_and_stage(train, configure, model, tower, more):
    name = f"model.tower={'open_clip:' * tower.startswith('open_clip')}{model(tower)}"
    config = configure(name, RATES, *UNEVEN, *more)
    assert_same_run(train(2, config), Reference(config).train())


@contextlib.contextmanager
def comparing_replicas():
    from vidllm.distributed import collectives
    from vidllm.training.step import TrainStep

    real = TrainStep.__call__

    def step(self, *arguments):
        result = real(self, *arguments)
        weights = torch.nn.utils.parameters_to_vector(self.loaded.encoder.tower.parameters()).detach().float()
        assert weights.isfinite().all()
        assert len(set(collectives.all_gather_object(weights.cpu().numpy().tobytes(), "replicas"))) == 1
        return result

    with mock.patch.object(TrainStep, "__call__", step), poisoned([2]):
        yield


def test_replicas_stay_identical_in_bf16_and_skip_with_the_engine(train, configure):
    config = configure(RATES, "train.precision=bf16", "train.batch_size=8", *OFFLOAD)
    first, skipped, same, last = train(2, config, comparing_replicas)
    assert math.isnan(skipped["grad_norm"]) and first["loss"] > skipped["loss"] == same["loss"] > last["loss"]


@pytest.mark.parametrize("tower", ["siglip", *exhaustive("open_clip-squash")])
def test_it_is_saved_resumed_and_exported(train, configure, unbroken, model, data, tmp_path, tower):
    settings = RATES, f"model.tower={model(tower)}"
    jobs = [(2, OFFLOAD), (2, OFFLOAD), (1, ["zero.stage=2"])] if tower == "siglip" else [(1, ()), (1, ()), (1, ())]
    assert_same_run(in_three_jobs(train, configure, tmp_path / "run", settings, jobs), unbroken(*settings), 1e-4)
    assert export_model(tmp_path / "run", tmp_path / "out") == "onevision"
    frames = vidllm.read_video(data / "1s.mp4", size=(40, 40)).frames
    encode = functools.cache(lambda name: vidllm.StreamingEncoder(vidllm.load_tower(name))(frames))
    torch.testing.assert_close(encode(tmp_path / "out"), encode(tmp_path / "run/checkpoint-6/tower"))
    assert (encode(tmp_path / "out") - encode(model(tower))).abs().mean() > 1e-2


def test_an_adapter_export_brings_the_trained_tower(train, configure, data, tmp_path):
    train(1, config := configure(RATES, LORA, "train.steps=1"))
    answer = vidllm.load(config.output_dir).chat(data / "1s.mp4", "why?", 5)
    export_model(config.output_dir, tmp_path / "out", adapter=True)
    shutil.rmtree(config.output_dir)
    assert vidllm.load(tmp_path / "out").chat(data / "1s.mp4", "why?", 5) == answer


@pytest.mark.parametrize("tower", ["siglip", *exhaustive("open_clip", "dinov2")])
@pytest.mark.exhaustive
def test_adapters_on_the_tower_and_new_tokens_resume_and_export(train, configure, model, data, tmp_path, tower):
    rows = [llava_row("when", "3s.mp4", "<video>\nwhen?", "<t0> and <t1>"), *ROWS[3:6]]
    settings = f"model.tower={model(tower)}", "model.lora={rank: 2, tower: true}", "model.add_tokens=[<t0>, <t1>]"
    settings += source(tmp_path, rows, data), source(tmp_path, rows, data, "eval"), "eval.max_new_tokens=0"
    settings += ("train.lr={connector: 1e-2, llm: 1e-2, tower: 1e-2}",)
    train(2, config := configure(*settings), functools.partial(stopping_after, 2))
    assert_same_run(metrics := train(1, config), train(1, configure(*settings)))
    stored = load_file(config.output_dir / "checkpoint-4/adapter/adapter_model.safetensors")
    assert all(weight.any() for weight in stored.values()) and any(".tower." in name for name in stored)
    assert not (config.output_dir / "checkpoint-4/tower").exists()
    for adapter in (False, True):
        vidllm.export_model(config.output_dir, out := tmp_path / str(adapter), adapter)
        assert vidllm.evaluate(out, config)["eval_loss"] == pytest.approx(metrics[-1]["eval_loss"], rel=1e-3)


@contextlib.contextmanager
def counting_frames(file, spare_bytes=math.inf):
    from vidllm.vision.streaming import StreamingEncoder

    encode = StreamingEncoder._encode

    def counted(self, pixels):
        with file.open("a") as stream:
            print(len(pixels), file=stream)
        return encode(self, pixels)

    with (
        mock.patch.object(StreamingEncoder, "_encode", counted),
        mock.patch("vidllm.model.activations.policy.free_memory", lambda _: spare_bytes),
    ):
        yield


@pytest.mark.parametrize(
    ("settings", "spare_bytes", "passes"),
    [
        (["video.chunk_frames=64"], math.inf, 1),
        (["video.chunk_frames=64", "data.cache=CACHE", LORA, "zero.config=null"], math.inf, 1),
        (["video.chunk_frames=64", "train.recompute=true"], math.inf, 2),
        (["video.chunk_frames=64"], 1, 2),
    ],
)
def test_a_micro_batch_of_one_chunk_is_encoded_once_if_there_is_room(
    train, configure, tmp_path, settings, spare_bytes, passes
):
    config = configure(RATES, "train.batch_size=5", *(one.replace("CACHE", str(tmp_path / "c")) for one in settings))
    metrics = train(1, config, functools.partial(counting_frames, tmp_path / "log", spare_bytes))
    _, *chunks = map(int, (tmp_path / "log").read_text().split())  # The first call finds the weights that train.
    assert sum(chunks) == passes * sum(step["frames"] for step in metrics)
    assert_same_run(metrics, Reference(config).train())
