"""The fused layers and their kernels on a GPU. Run with `make test-gpu`."""

import pytest
import torch

from support import fused
from support.attention import check_attention, check_wide_attention

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and VIDLLM_TEST_GPU=1")
needs_hopper = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9, reason="needs a Hopper GPU"
)
PRECISIONS = [(torch.bfloat16, 1e-2), (torch.float32, 1e-5)]


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize(("rows", "width"), [(1, 2048), (9001, 576), (1300, 3584), (7, 8192)])
def test_a_norm_after_a_sum(rows, width, dtype, tolerance):
    assert max(fused.norm_errors(rows, width, "cuda", dtype)) < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("sizes", [(3001, 128, 128, 1), (70, 256, 64, 1), (70, 72, 72, 2), (1, 512, 512, 1)])
def test_a_norm_before_a_rotation(sizes, dtype, tolerance):
    assert max(fused.rotation_errors(*sizes, "cuda", dtype)) < tolerance


@pytest.mark.parametrize("lengths", [[880] * 3, [64, 64, 24, 64, 8], [1, 129]])
@pytest.mark.parametrize("width", [64, 72, 80])
def test_a_frozen_towers_attention(lengths, width):
    assert max(fused.frame_errors(lengths, width, "cuda", torch.bfloat16)) < 1e-2


@needs_hopper
@pytest.mark.parametrize("sizes", [(5001, 1280, 3420), (1, 1280, 3420), (300, 72, 20)])
@pytest.mark.parametrize(("shift", "dtype"), [(0, torch.bfloat16), (-6, torch.bfloat16), (0, torch.float16)])
def test_a_gated_product(sizes, shift, dtype):
    assert max(fused.gate_errors(*sizes, shift, "cuda", dtype)) < 1e-2


@pytest.mark.parametrize(("tokens", "key_heads", "scaling"), [(2301, 1, 0.04), (5, 2, 0.04), (800, 2, 0.1)])
def test_wide_attention(tokens, key_heads, scaling):
    check_wide_attention(tokens, key_heads, scaling, 512, "cuda", torch.bfloat16, 1e-2)


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("lengths", [[2500, 1030, 700, 2], [700], [[1030, 5, 90], 7]])
def test_attention_for_the_last_positions(lengths, window):
    check_attention(lengths, window, "cuda", torch.bfloat16, 1e-2, last=40)


@pytest.mark.parametrize("name", fused.COMPOSED + fused.RELEASED)
def test_an_llm_has_every_gradient_of_the_plain_one(model, name):
    assert max(fused.llm_errors(name if name in fused.COMPOSED else model(name), "cuda")) < 1e-4


@pytest.mark.parametrize("name", fused.TOWERS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float32, 1e-4)])
def test_the_towers(model, name, dtype, tolerance):
    assert fused.tower_error(model(name), "cuda", dtype) < tolerance


@pytest.mark.parametrize("count", [1, 2048, 100_003])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_adamw_in_one_kernel(dtype, count):
    assert fused.adamw_errors("cuda", dtype, count) < 1e-6


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl"])
def test_mergers_with_folded_norms(model, name):
    assert max(fused.merger_errors(model(name), "cuda", torch.bfloat16)) < 2e-2
