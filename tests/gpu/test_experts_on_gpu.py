"""A mixture's fused experts on a GPU. Run with `make test-gpu`."""

import pytest
import torch

from support.experts import experts_errors, mixture
from support.runs import LORA, assert_same_run
from vidllm.model.ops.experts import fuse_experts

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and VIDLLM_TEST_GPU=1")


@pytest.mark.parametrize(("rank", "activation"), [(None, "silu"), (4, "silu"), (16, "silu"), (4, "gelu_pytorch_tanh")])
@pytest.mark.parametrize("tokens", [1, 37, 4099])
def test_every_gradient_is_that_of_the_loop_over_experts(tokens, rank, activation):
    """The most tokens are enough for the compiled activation and sums."""
    sizes = {"experts": 32, "chosen": 8, "hidden": 128, "inner": 256, "activation": activation}
    assert max(experts_errors("cuda", torch.bfloat16, tokens, rank, compiles=True, **sizes)) < 2e-2


@pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability()[0] not in (9, 10),
    reason="torch's grouped product loops on the host",
)
def test_a_layer_never_waits_for_the_gpu():
    block = mixture().to("cuda", torch.bfloat16).model.layers[0].mlp
    fuse_experts([block], compiles=False)
    hidden = torch.randn(1, 99, 32, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        block(hidden).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert hidden.grad.isfinite().all()


@pytest.mark.parametrize(
    ("name", "more"), [("qwen3_vl_moe", []), ("qwen3_vl_moe", [LORA]), ("qwen3_5_moe", [LORA]), ("gemma4_moe", [])]
)
def test_two_ranks_equal_the_plain_path(train, released, name, more):
    settings = "train.steps=2", "train.precision=bf16", *more
    plain = train(1, released(name, *settings, "train.kernels=plain"))
    assert_same_run(train(2, released(name, *settings)), plain, 5e-2)
