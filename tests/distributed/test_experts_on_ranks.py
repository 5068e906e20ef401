"""Mixtures of experts on real ranks: their adapters, and what ZeRO-3 gathers and holds of them."""

import contextlib
import functools
import json
from unittest import mock

import peft
import pytest
import torch

import vidllm
from support.data import ROWS, source
from support.faults import stopping_after
from support.reference import Reference
from support.runs import LORA, OFFLOAD, WHOLE, assert_same_run, exhaustive
from support.stock import Stock
from vidllm.model.video_llm import VideoLLM

pytestmark = pytest.mark.nccl


@pytest.mark.parametrize(
    ("llm", "more"),
    [("mixtral", OFFLOAD), *exhaustive(("qwen3-moe", [WHOLE]), ("mixtral", ["train.kernels=plain"]))],
)
def test_adapters_on_experts_train_and_resume_as_pefts(train, configure, model, llm, more):
    config = configure(f"model.llm={model(llm)}", LORA, *more)
    train(2, config, functools.partial(stopping_after, 1))
    assert_same_run(train(3, config), Reference(config).train())


@pytest.mark.parametrize("name", ["qwen3_vl_moe", *exhaustive("qwen3_5_moe")])
def test_peft_loads_the_exported_adapter(train, released, model, data, tmp_path, name):
    settings = source(tmp_path, ROWS, data, "eval"), "eval.max_new_tokens=0", "train.steps=2", "train.lr={llm: 3e-2}"
    config = released(name, "model.lora={rank: 2, dropout: 0.1}", *settings)
    loss = pytest.approx(train(1, config)[-1]["eval_loss"], rel=1e-4)
    vidllm.export_model(config.output_dir, tmp_path / "adapter", adapter=True)
    vidllm.export_model(config.output_dir, tmp_path / "merged")
    stock = Stock(model(name))
    stock.model = peft.PeftModel.from_pretrained(stock.model, tmp_path / "adapter").requires_grad_(False)
    assert stock.loss(ROWS, data).item() == loss
    assert Stock(tmp_path / "merged").loss(ROWS, data).item() == loss
    for weight in (weight for key, weight in stock.model.named_parameters() if ".experts.lora_B" in key):
        weight.zero_()
    assert stock.loss(ROWS, data).item() != loss


def test_a_run_that_began_without_adapters_on_experts_goes_on_without(train, configure, model):
    settings = f"model.llm={model('qwen3-moe')}", LORA
    attention = "model.lora.targets=[q_proj, k_proj, v_proj, o_proj]"
    config = configure(*settings)
    train(1, config, as_before_experts_had_adapters)
    [manifest] = config.output_dir.glob("checkpoint-*/vidllm.json")
    stored = json.loads(manifest.read_text())
    del stored["model"]["lora_on_experts"]
    manifest.write_text(json.dumps(stored))
    assert_same_run(train(1, config), Reference(configure(*settings, attention)).train())


@contextlib.contextmanager
def as_before_experts_had_adapters():
    with mock.patch("vidllm.model.expert_lora.add_expert_adapters"), stopping_after(1):
        yield


@contextlib.contextmanager
def watching_the_experts():
    """Require that a forward pass gathers each stacked weight once, and that autograd holds no copy of one."""
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

    name = "_PartitionedParameterCoordinator__all_gather_params"
    gather, forward, gathered = getattr(PartitionedParameterCoordinator, name), VideoLLM.forward, []

    def counting(self, weights, *more, **options):
        gathered.extend(id(weight) for weight in weights if weight.ds_status.name == "NOT_AVAILABLE")
        return gather(self, weights, *more, **options)

    def watched(self, *given, **options):
        gathered.clear()
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
            output = forward(self, *given, **options)
        stacked = [weight for key, weight in self.named_parameters() if ".experts." in key]
        assert len(stacked) == 4 and [gathered.count(id(weight)) for weight in stacked] == [1] * 4
        assert {id(tensor) for tensor in saved if tensor.ndim == 3 and len(tensor) == 16} <= {*map(id, stacked)}
        return output

    with (
        mock.patch.object(PartitionedParameterCoordinator, name, counting),
        mock.patch.object(VideoLLM, "forward", watched),
    ):
        yield


def test_a_layers_experts_are_gathered_once_and_released(train, configure, model):
    config = configure(f"model.llm={model('mixtral')}", "train.steps=2", *OFFLOAD)
    assert_same_run(train(2, config, watching_the_experts), Reference(config).train())
