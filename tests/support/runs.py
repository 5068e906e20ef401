"""Settings for runs, and ways to compare them."""

import functools
import json
from pathlib import Path

import pytest
import torch

import vidllm
from support.faults import stopping_after
from vidllm.families.loading import family_of
from vidllm.families.spec import resolve_model_spec

NVME = ("zero.offload_optimizer=nvme", "zero.offload_params=nvme")


LORA = "model.lora={rank: 4, alpha: 8}"


OFFLOAD = ("zero.offload_optimizer=cpu", "zero.offload_params=cpu")


WHOLE = "zero={}"
"""In place of the tests' DeepSpeed file. A frozen LLM, or one with LoRA, then stays whole."""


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
    from vidllm.training.build import build_model

    gpu = torch.cuda.is_available()
    model = build_model(*family_and_strategy(config, gpu), config.seed, 4, torch.device("cuda" if gpu else "cpu"))
    empty = sum(parameter.numel() == 0 for parameter in model.parameters())
    parts = {"llm": vidllm.gather_weights(model.llm), "connector": vidllm.gather_weights(model.connector)}
    parts["buffers"] = dict(model.llm.named_buffers())
    return {part: {name: t.float().cpu().numpy() for name, t in held.items()} for part, held in parts.items()}, empty


def family_and_strategy(config, gpu=False):
    from vidllm.distributed.collectives import world_size
    from vidllm.distributed.zero.config import with_user_file
    from vidllm.training.strategy import Strategy

    family = family_of(resolve_model_spec(config.model, True))
    return family, Strategy.choose(*with_user_file(config), family, world_size(), gpu)


def exhaustive(*cases):
    """Mark parametrised cases that add only a combination of what others cover. `make test-exhaustive` runs them."""
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.exhaustive) for case in cases
    ]
