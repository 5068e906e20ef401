"""The released families' fast path on a GPU, against their stock classes on the CPU. Run with `make test-gpu`."""

import pytest
import torch
import torch.nn.functional as F

from support.families import FAMILIES
from support.runs import OFFLOAD, assert_same_run
from support.stock import Stock
from vidllm.model.ops.frame_attention import frame_attention

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and VIDLLM_TEST_GPU=1")


@pytest.mark.parametrize("name", FAMILIES)
def test_bf16_with_fused_kernels_and_a_trained_tower(train, released, model, name):
    settings = "train.precision=bf16", "train.steps=2", "train.batch_size=4", "train.offload_activations=true"
    config = released(name, *settings, "train.lr={connector: 1e-4, llm: 1e-4, tower: 1e-4}", *OFFLOAD)
    assert_same_run(train(1, config), Stock(model(name)).train(config), 5e-2)


@pytest.mark.parametrize("lengths", [[880] * 3, [64, 64, 24, 64, 8]])
@pytest.mark.parametrize("width", [64, 72, 80])
def test_the_towers_attention(lengths, width):
    parts = torch.randn(3, 1, 2, sum(lengths), width, device="cuda").bfloat16().requires_grad_()
    bounds = F.pad(torch.tensor(lengths).cumsum(0), (1, 0)).to("cuda", torch.int32)
    found = frame_attention(None, *parts, cu_seq_lens_q=bounds, max_length_q=max(lengths), scaling=width**-0.5)[0]
    each = [F.scaled_dot_product_attention(*own) for own in parts.float().split(lengths, 3)]
    expected, weights = torch.cat(each, 2).transpose(1, 2), torch.randn_like(found)
    gradients = [torch.autograd.grad((own * weights).sum(), parts)[0].float() for own in (found, expected)]
    for one, other in [(found, expected), gradients]:
        assert (one - other).norm() < 2e-2 * other.norm()
