"""Saving memory changes no loss, and running out of it is explained."""

import contextlib
import functools
import itertools
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from support.reference import Reference
from support.runs import LORA, OFFLOAD, assert_same_run
from vidllm.errors import VidllmError
from vidllm.model.activations.policy import ActivationPolicy, PolicyChooser

pytestmark = pytest.mark.nccl


@pytest.mark.parametrize(
    ("llm", "more"),
    [("llama", [*OFFLOAD, "train.recompute=true"]), ("qwen3-untied", [LORA]), ("mixtral", ["train.recompute=true"])],
)
def test_tiles_whose_number_differs_between_ranks(train, configure, model, llm, more):
    config = configure(f"model.llm={model(llm)}", "train.tile_tokens=7", "train.steps=2", *more)
    assert_same_run(train(3, config), Reference(config).train())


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

    real, counts = PolicyChooser.__call__, itertools.count(collectives.rank())

    def choose(self, batch, features):
        tokens, estimator = len(batch.input_ids), self.estimator
        layers = next(counts) % 4
        policy = ActivationPolicy(layers, kept_attention_layers=layers * estimator.can_keep_attention)
        room = estimator.peak_bytes(tokens, len(batch.target_ids), policy)
        with mock.patch(
            "vidllm.model.activations.policy.free_memory", return_value=room - 4 * tokens * estimator.hidden + 1
        ):
            chosen = real(replace(self, gathered_weights=0), batch, features)
        with log.with_suffix(f".{collectives.rank()}").open("a") as stream:
            print(chosen.checkpointed_layers, file=stream)
        return chosen

    with mock.patch.object(PolicyChooser, "__call__", choose):
        yield


@pytest.mark.parametrize("more", [OFFLOAD, [LORA], ["zero.stage=2"]], ids=["offload", "lora", "stage2"])
@pytest.mark.one_case
def test_ranks_that_recompute_different_layers(train, configure, model, tmp_path, more):
    config = configure(f"model.llm={model('deep')}", "train.batch_size=5", "train.max_tokens=100", *more)
    metrics = train(2, config, functools.partial(memory_that_differs, tmp_path / "log"))
    assert_same_run(metrics, Reference(config).train())
    first, second = ((tmp_path / f"log.{rank}").read_text().split() for rank in range(2))
    assert all(own != other for own, other in zip(first, second, strict=True)) and {*first} == {"0", "1", "2", "3"}
