"""The fused layers and their Triton kernels against transformers' own, on a GPU or in Triton's interpreter."""

import copy
import itertools
import os
import subprocess
import sys
from unittest import mock

import torch
import torch.nn.functional as F
import transformers as tf

from support import tiny
from support.linear import relative_errors
from vidllm.config import ModelConfig
from vidllm.families.loading import family_of
from vidllm.families.spec import resolve_model_spec
from vidllm.model.fused_layers import fuse_layers
from vidllm.model.ops.attention import PACKED
from vidllm.model.ops.linear_attention import pack_linear_attention
from vidllm.model.ops.norms import Norm, residual_and_normalised, rotated
from vidllm.types import AttentionLayout

COMPOSED = ["llama", "mistral", "qwen2", "qwen3-untied", "qwen3-moe", "mixtral"]
RELEASED = [
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen2_5_omni",
    "gemma4",
    "gemma4_moe",
    "gemma4_unified",
]
TOWERS = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen2_5_omni", "gemma4"]


def interpreted(code):
    """Run code with this module's names in Triton's interpreter, which a process must choose before its imports."""
    variables = {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    script = f"from support.fused import *\nprepare_the_interpreter()\n{code}"
    result = subprocess.run([sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def prepare_the_interpreter():
    """Liger's activations do not run in it, and neither does the GPU's own tanh."""
    import triton.language as tl

    for name, value in {
        "vidllm.model.ops.norm_kernels.multiprocessors": lambda _: 1,
        "vidllm.model.ops.branch_kernels.multiprocessors": lambda _: 8,
        "vidllm.vision.gate_kernel.multiprocessors": lambda _: 2,
        "vidllm.vision.gate_kernel._tanh": lambda values: 2 / (1 + tl.exp(-2 * values)) - 1,
        "vidllm.families.qwen_vision.has_kernels": lambda _: True,
        "vidllm.families.models.gemma4.has_kernels": lambda _: True,
        "liger_kernel.ops.LigerSiLUMulFunction.apply": lambda gate, up: F.silu(gate) * up,
        "liger_kernel.ops.LigerGELUMulFunction.apply": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    }.items():
        mock.patch(name, value).start()


def family_in(folder):
    return family_of(resolve_model_spec(ModelConfig(init_from=folder), False))


def _errors(fused, plain, inputs, dtype):
    """Of the outputs and of the inputs' gradients, against fp64."""

    def results(function, own_dtype):
        leaves = [tensor.to(dtype).to(own_dtype).requires_grad_() for tensor in copy.deepcopy(inputs)]
        outputs = function(*leaves)
        torch.manual_seed(1)
        weights = [torch.randn(output.shape, device=output.device).to(dtype).to(own_dtype) for output in outputs]
        return [*outputs, *torch.autograd.grad(outputs, leaves, weights)]

    return relative_errors(results(fused, dtype), results(plain, torch.float64))


def norm_errors(rows, width, device="cpu", dtype=torch.float32):
    def plain(hidden, added, weight):
        return hidden + added, F.rms_norm(hidden + added, [width], weight + 1, 0.1)

    def fused(hidden, added, weight):
        return residual_and_normalised(Norm(weight, 0.1, 1), hidden, added)

    return _errors(
        fused, plain, [*torch.randn(2, 1, rows, width, device=device), torch.randn(width, device=device)], dtype
    )


def rotation_errors(tokens, width, turned, axes, device="cpu", dtype=torch.float32):
    """The heads lie apart, as Qwen3.5's queries do."""
    cos, sin = torch.randn(2, 1, tokens, 1, turned, device=device).to(dtype)

    def plain(both, weight):
        head, rest = F.rms_norm(both[..., :width], [width], weight, 0.1).split([turned, width - turned], -1)
        first, second = head.unflatten(-1, (axes, 2, -1)).unbind(-2)
        return [torch.cat([head * cos + torch.stack([-second, first], -2).flatten(-3) * sin, rest], -1)]

    def fused(both, weight):
        return [rotated(Norm(weight, 0.1), both[..., :width], (cos[:, :, 0], sin[:, :, 0]), axes)]

    return _errors(
        fused, plain, [torch.randn(2, tokens, 3, 2 * width, device=device), torch.randn(width, device=device)], dtype
    )


def frame_errors(lengths, width, device="cpu", dtype=torch.float32):
    from vidllm.model.ops.frame_kernel import attend_within

    parts = torch.randn(3, sum(lengths), 2, width, device=device).to(dtype)
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], device=device, dtype=torch.int32)
    each = (F.scaled_dot_product_attention(*own.transpose(1, 2), scale=0.2) for own in parts.double().split(lengths, 1))
    return relative_errors(
        [attend_within(*parts, bounds, max(lengths), 0.2)], [torch.cat(list(each), 1).transpose(0, 1)]
    )


def gate_errors(rows, inputs, outputs, shift=0, device="cpu", dtype=torch.float32):
    """`shift` is added to the gate. Far below zero, the activation is a small difference of large terms."""
    from vidllm.vision.gate_kernel import gated_product

    layers = torch.nn.ModuleList(torch.nn.Linear(inputs, outputs) for _ in range(2)).requires_grad_(False)
    layers[0].bias += shift
    hidden = torch.randn(rows, inputs).to(device, dtype)
    found = gated_product(layers.to(device, dtype), hidden, outputs + -outputs % 16)
    gate, up = (layer(hidden.double()) for layer in layers.double())
    assert not found[:, outputs:].any()
    return relative_errors([found[:, :outputs]], [F.silu(gate) * up])


def _with_random_norms(model):
    """Norms begin as ones or zeros, and biases as zeros, which would hide a mistake."""
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.3 * torch.randn_like(weight)
    return model


def llm_errors(source, device="cpu"):
    """Of the logits and every gradient in fp32. `source` is a tiny LLM's name, or a released model's folder."""
    torch.manual_seed(0)
    if source in tiny.LLMS:
        plain = tf.AutoModelForCausalLM.from_config(tiny.LLMS[source](8))
    else:
        plain = family_in(source).load_llm(torch.float32)
    plain.set_attn_implementation(PACKED)
    fused = copy.deepcopy(_with_random_norms(plain).to(device))
    before = dict(vars(modeling := sys.modules[type(plain.model).__module__]))
    fuse_layers(fused, packs=True)
    ids = torch.randint(8, (1, 12), device=device)

    def results(llm):
        pack_linear_attention(llm.model.layers)
        logits = llm(ids, attention_layout=AttentionLayout((9, 3)), use_cache=False).logits
        return [logits, *torch.autograd.grad(logits.square().sum(), list(llm.parameters()), materialize_grads=True)]

    with mock.patch.object(type(plain.model.norm), "forward", side_effect=AssertionError("It is not fused.")):
        found = results(fused)
    assert all(vars(modeling)[name] is value for name, value in before.items())
    expected = results(plain)
    least = 1e-3 * max(own.norm() for own in expected[1:])  # A router of one expert has a gradient of 0.
    return [float((one - other).norm() / max(other.norm(), least)) for one, other in zip(found, expected, strict=True)]


def tower_error(folder, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    plain = _with_random_norms(family_in(folder).load_tower(torch.float32)).requires_grad_(False)
    fused = family_in(folder).load_tower(dtype).requires_grad_(False).to(device)
    fused.load_state_dict(plain.state_dict())
    fused.compile_kernels()
    pixels = torch.rand(2, 3, 24, 48)
    block = fused.blocks[0]
    norm = type(getattr(block, "norm1", None) or block.input_layernorm)
    with torch.no_grad():
        with mock.patch.object(norm, "forward", side_effect=AssertionError("It is not fused.")):
            found = fused(pixels.to(device, dtype)).cpu()
        return relative_errors([found], [plain(pixels)])[0]


def adamw_errors(device, dtype, count):
    """Return how far the kernel's weights and state are from torch's after some steps, with a rate that changes."""
    from vidllm.distributed.zero.adam_kernel import adamw_step

    torch.manual_seed(count)
    expected = torch.randn(count, device=device)
    room = torch.full((count + 2,), 7, dtype=dtype, device=device)
    master, weights, state = expected.clone(), room[1:-1], {}
    optimizer = torch.optim.AdamW([expected], betas=(0.8, 0.999), eps=1e-4, weight_decay=0.1)
    [group] = optimizer.param_groups
    for rate, factor in [(0, 1.0), (0.3, 1e-4), (0.1, 0.5), (1.0, 1.0)]:
        gradient, group["lr"] = torch.randn(count, device=device).to(dtype), rate
        adamw_step(master, weights, gradient, factor, state, group)
        expected.grad = gradient.float() * factor
        optimizer.step()
    assert room[0] == room[-1] == 7 and state["step"] == 4
    torch.testing.assert_close(weights, master.to(dtype))
    pairs = [(master, expected), *((state[key], optimizer.state[expected][key]) for key in ("exp_avg", "exp_avg_sq"))]
    return max(float((found - right).norm() / right.norm()) for found, right in pairs)


def merger_errors(folder, device="cpu", dtype=torch.float32):
    """Return how far the fused mergers' output and gradients are from the plain ones' in fp32."""
    torch.manual_seed(0)
    family = family_in(folder)
    plain = _with_random_norms(family.new_connector()).to(device)
    fast = family.new_connector().to(device, dtype)
    fast.load_state_dict(plain.state_dict())
    fast.use_fused_kernels()
    features = torch.randn(3, 1, 50, family.dims.vision_dim, device=device)
    results = []
    for connector, own in [(fast, features.to(dtype)), (plain, features.clone())]:
        tokens = connector(own.requires_grad_(), [None] * 3)
        weights = [weight for name, weight in connector.named_parameters() if "merger" in name]
        results.append([tokens, *torch.autograd.grad(tokens.float().sin().sum(), [own, *weights])])
    return [float((found - right).norm() / right.norm()) for found, right in zip(*results, strict=True)]
