"""Settings for runs, and ways to compare them."""

import functools
import json
from pathlib import Path

import pytest

from support.faults import stopping_after

NVME = ("zero.offload_optimizer=nvme", "zero.offload_params=nvme")


LORA = "model.lora={rank: 4, alpha: 8}"


OFFLOAD = ("zero.offload_optimizer=cpu", "zero.offload_params=cpu")


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_same_run(metrics, expected, tolerance=1e-3):
    """`expected` is another run's metrics, or a list of losses and gradient norms."""
    expected = [(row["loss"], row["grad_norm"]) if isinstance(row, dict) else row for row in expected]
    assert [row["step"] for row in metrics] == list(range(1, len(expected) + 1))
    assert [row["loss"] for row in metrics] == pytest.approx([loss for loss, _ in expected], rel=tolerance)
    assert [row["grad_norm"] for row in metrics] == pytest.approx([norm for _, norm in expected], rel=tolerance)


# Shuffled, into a second epoch, through warm-up and decay, and with rates and decay that differ between groups.
RUN = "train.steps=6", "train.batch_size=3", "data.shuffle=true", "train.schedule=cosine", "train.warmup=3"


def in_three_jobs(train, configure, folder, settings, jobs):
    for stop, (count, zero) in zip((2, 4, None), jobs, strict=True):
        config = configure(*RUN, *settings, *zero, f"output_dir={folder}")
        metrics = train(count, config, functools.partial(stopping_after, stop))
        assert len(metrics) == (stop or 6) and not (folder / "STOP").exists()
    return metrics


def built_weights(config):
    """Build as the trainer does, and return the gathered weights and how many parameters are partitioned."""
    from vidllm.distributed.zero import setup, weights
    from vidllm.distributed.zero.config import resolve
    from vidllm.families.composed import Assembly
    from vidllm.families.resolve import resolve_model_spec
    from vidllm.training.build import build_model

    model = build_model(Assembly(resolve_model_spec(config.model, True)), config, resolve(config)[1], setup.device())
    empty = sum(parameter.numel() == 0 for parameter in model.parameters())
    parts = {"llm": weights.gather_weights(model.llm), "connector": weights.gather_weights(model.connector)}
    parts["buffers"] = dict(model.llm.named_buffers())
    return {
        part: {name: tensor.float().numpy() for name, tensor in held.items()} for part, held in parts.items()
    }, empty
