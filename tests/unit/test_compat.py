"""Each private attribute that vidllm relies on still exists, and is used nowhere but in the compat modules."""

import ast
import datetime
import inspect
import pkgutil
import re

import pytest
import torch
import transformers as tf
from torch.distributed import distributed_c10d

from support import tiny
from support.launching import ROOT
from vidllm.compat import patched
from vidllm.compat import torch as torch_compat
from vidllm.compat import transformers as transformers_compat

DEEPSPEED = {
    "runtime.engine.DeepSpeedEngine": ["module_state_dict", "_get_all_zero_checkpoints"],
    "runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3": [
        *("fp32_partitioned_groups_flat", "_swappable_optimizer_subgroup", "optimizer_swapper", "loss_scaler"),
        *("reduce_and_partition_stream", "parameter_offload", "get_param_id", "fp16_groups"),
    ],
    "runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer": ["_relink_hp_params_optimizer_state", "loss_scaler"],
    "runtime.fp16.fused_optimizer.FP16_Optimizer": ["loss_scale_config"],
    "runtime.reflow.reflow_stage3.ReflowOptimizer_Stage3": ["_reflow_checkpoint_visits"],
    "runtime.swap_tensor.optimizer_utils.OptimizerSwapper": ["swap_params_info"],
    "runtime.swap_tensor.optimizer_utils.OptimizerStateSwapInfo": ["get_swap_paths"],
    "runtime.zero.parameter_offload.DeepSpeedZeRoOffload": [
        "get_param_coordinator",
        "fwd_pre_hook",
        "forward_hooks",
        "backward_hooks",
    ],
    "runtime.zero.partitioned_param_coordinator.PartitionedParameterCoordinator": [
        "__allgather_stream",
        "__max_ongoing_fetch_events",
        "fetch_sub_module",
    ],
    "runtime.zero.partition_parameters.Init": ["param_id"],
    "utils.groups": ["_WORLD_GROUP", "_release_process_group_references"],
    "utils.nvtx": ["enable_nvtx"],
    "comm.comm": ["cdb"],
    "ops": ["__compatible_ops__"],
}


@pytest.mark.parametrize("path", DEEPSPEED)
def test_deepspeeds_attributes_exist(path):
    owner, ours = pkgutil.resolve_name(f"deepspeed.{path}"), (ROOT / "vidllm/distributed/zero/compat.py").read_text()
    for name in DEEPSPEED[path]:
        assert name in ours
        assert hasattr(owner, name) or re.search(rf"self\.{name}(: [^=]+)? = ", inspect.getsource(owner)), name


def test_torchs_attributes_exist():
    inputs, weight, bias = torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)
    expected = torch.nn.functional.gelu(inputs @ weight.T + bias)
    torch.testing.assert_close(torch_compat.linear_gelu(inputs, weight, bias), expected, atol=1e-3, rtol=0)
    assert torch_compat.norm_of_all([torch.tensor([3.0]).bfloat16(), torch.tensor([[4.0]]).bfloat16()]) == 5
    assert hasattr(torch.distributed.ProcessGroup, "_get_sequence_number_for_group")
    assert hasattr(distributed_c10d, "_get_default_store")
    assert (folder := torch_compat.folder_with_plain_lock("cpu_adam")) is None or folder.name == "cpu_adam"
    before = distributed_c10d._get_default_timeout("gloo")
    with torch_compat.default_group_timeout(week := datetime.timedelta(days=7)):
        assert distributed_c10d._get_default_timeout("gloo") == distributed_c10d._get_default_timeout("nccl") == week
    assert distributed_c10d._get_default_timeout("gloo") == before


def test_transformers_attributes_exist():
    llm, called = tf.AutoModelForCausalLM.from_config(tiny.LLMS["llama"](8)), []
    assert list(transformers_compat.decoder_layer_class_names(llm)) == [type(llm.model.layers[0]).__name__]
    with transformers_compat.saving_on_any_rank():
        assert "should_save_on_this_rank" in inspect.getsource(llm.save_pretrained)
    assert transformers_compat.takes_attention_function(type(llm))
    tf.AttentionInterface.register(
        "counted", lambda _, query, *__, **___: (called.append(1) or query.transpose(1, 2), None)
    )
    with transformers_compat.generating(llm, "counted"):
        llm(torch.zeros(1, 2, dtype=torch.long))
    assert called == [1, 1] and transformers_compat.attention_implementation(llm) == "sdpa"


def test_a_patch_of_an_attribute_that_is_gone_fails():
    with pytest.raises(AttributeError), patched(torch.nn.Identity(), "renamed", 1):
        pass


def test_other_modules_use_no_private_attribute_of_another_object():
    found = []
    for file in (ROOT / "vidllm").rglob("*.py"):
        for node in () if "compat" in str(file.relative_to(ROOT)) else ast.walk(ast.parse(file.read_text())):
            private = isinstance(node, ast.Attribute) and re.fullmatch(r"_[a-zA-Z]\w*", node.attr)
            if (
                private
                and ast.unparse(node.value) not in ("self", "cls", "super()")
                and node.attr not in ("_replace", "_asdict", "_fields", "_exit")
            ):
                found.append(f"{file.name}: {ast.unparse(node)}")
    assert found == []


def test_the_torch_delta_rules_are_found_under_transformers_wrappers():
    from transformers.models.qwen3_5 import modeling_qwen3_5

    from vidllm.compat.transformers import _undecorated

    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
        code = _undecorated(getattr(modeling_qwen3_5, name)).__code__
        assert (code.co_name, code.co_filename) == (name, modeling_qwen3_5.__file__)
