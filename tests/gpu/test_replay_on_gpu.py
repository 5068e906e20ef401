"""Small steps that are replayed as CUDA graphs equal plain ones. Run with `make test-gpu`."""

from functools import partial
from unittest import mock

import pytest
import torch

from support.data import ROWS, source
from support.faults import replaying
from support.runs import LORA, WHOLE, assert_same_run, exhaustive, read_lines

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and VIDLLM_TEST_GPU=1")
# Micro-batches of several sizes, each of which comes again with other samples in it.
VARYING = "train.batch_size=5", "train.max_tokens=200", "train.steps=6", "data.shuffle=true"
RATES = "train.lr={connector: 1e-4, llm: 1e-3}"


@pytest.mark.parametrize(
    ("count", "name", "more"),
    [
        (1, "qwen3_vl", [LORA, RATES]),
        (1, "smolvlm", [LORA, "train.lr={llm: 1e-3}"]),
        (1, "mistral", ["train.lr={connector: 1e-3}"]),
        (1, "qwen2", [LORA, RATES, "model.quantize=nf4"]),
        (2, "qwen3_vl", [LORA, RATES]),
        *exhaustive((1, "qwen2_5_vl", [LORA, RATES]), (3, "internvl", [LORA, RATES])),
    ],
)
def test_graphs_equal_the_plain_path(train, released, configure, model, data, tmp_path, count, name, more):
    if "model.quantize=nf4" in more:
        pytest.importorskip("bitsandbytes")
    evaluation = source(tmp_path, ROWS[:5], data, "eval"), "eval={every: 3, max_new_tokens: 8}"
    make = partial(released, name) if "vl" in name else partial(configure, f"model.llm={model(name)}")
    config = make(WHOLE, *VARYING, *evaluation, *more, "train.precision=bf16")
    metrics = train(count, config, partial(replaying, tmp_path / "log"))
    taken = (tmp_path / "log").read_text()
    assert taken.count("p") == count and taken.count("g") >= 5
    unrecorded = partial(mock.patch, "vidllm.training.strategy.Strategy.replayed_tokens", return_value=0)
    assert_same_run(metrics, train(count, make(WHOLE, *VARYING, *more, "train.precision=bf16"), unrecorded), 2e-2)
    expected = train(count, make(WHOLE, *VARYING, *evaluation, *more, "train.kernels=plain"))
    assert_same_run(metrics, expected, 5e-2)
    assert metrics[-1]["eval_loss"] == pytest.approx(expected[-1]["eval_loss"], rel=2e-2)


def test_dropout_draws_anew_in_each_replay(train, configure, tmp_path):
    settings = WHOLE, "train.batch_size=8", "train.precision=bf16", "train.lr={connector: 0, llm: 0}"
    config = configure(*settings, "model.lora={rank: 4, dropout: 0.5}")
    metrics = train(1, config, partial(replaying, tmp_path / "log"))
    assert (tmp_path / "log").read_text() == "pggg"
    assert len({row["grad_norm"] for row in metrics}) == 4 and len({row["loss"] for row in metrics}) == 1


def test_fp16_finds_its_loss_scale(train, configure):
    train(1, config := configure(WHOLE, LORA, "train.precision=fp16", "train.batch_size=8", "train.steps=20"))
    metrics = read_lines(config.output_dir / "metrics.jsonl")
    assert metrics[-1]["loss"] < 0.9 * metrics[0]["loss"]
