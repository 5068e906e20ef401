"""FP8, fused adapters and linear attention on a GPU. Run with `make test-gpu`."""

import pytest
import torch

from support.data import source
from support.families import make_released
from support.linear import (
    check_fp8_on_two_ranks,
    delta_rule_errors,
    linear_attention_errors,
    linear_errors,
    past_flas_guard,
)
from support.questions import QUESTIONS, SHARED
from support.runs import assert_same_run
from vidllm.model.ops import fp8
from vidllm.model.ops.fused_linear_attention import FusedKernels
from vidllm.types import AttentionLayout

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and VIDLLM_TEST_GPU=1")
needs_fp8 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9), reason="needs FP8"
)


@needs_fp8
def test_fp8_differs_by_its_rounding():
    for adapters, tokens in [(False, 37), (True, 37), (False, 4096)]:
        errors = linear_errors("cuda", torch.bfloat16, adapters, in_fp8=True, tokens=tokens)
        assert min(errors[:2]) > 0.01 and max(errors) < 0.12


@needs_fp8
def test_fp8_on_two_ranks(train, configure):
    check_fp8_on_two_ranks(train, configure)


def test_the_delta_rule():
    assert max(delta_rule_errors("cuda", torch.bfloat16, 700)) < 2e-2


@needs_fp8
@pytest.mark.parametrize("shape", [(1, 16), (37, 160), (257, 1040)])
@pytest.mark.parametrize("dtype", [fp8.VALUES, fp8.GRADIENTS])
def test_the_casts_are_torchaos(shape, dtype):
    def both(matrix):
        plain = fp8.quantize(matrix, dtype)
        return [own.matrix.float().cpu() for own in (plain, fp8.quantize_transposed(matrix, dtype, plain.scale))]

    matrix = torch.randn(shape).bfloat16()
    assert all(map(torch.equal, both(matrix.cuda()), both(matrix)))
    for bad in (torch.inf, torch.nan):
        matrix[0, 3] = bad
        assert all(own.isnan().any() for own in both(matrix.cuda()))


@pytest.mark.timeout(900)  # The kernels are tuned first.
@pytest.mark.parametrize(
    "layout", [AttentionLayout((700, 2, 131)), AttentionLayout((900, 70, 12), ((100, 1, 65), (), (5, 5)))]
)
def test_fused_linear_attention_has_every_gradient_of_the_plain_layer(layout):
    with past_flas_guard():
        assert max(linear_attention_errors(FusedKernels(), "cuda", torch.bfloat16, layout)) < 3e-2


@pytest.mark.timeout(900)
@pytest.mark.parametrize("more", [(), SHARED], ids=["packed", "shared questions"])
def test_fused_linear_attention_on_two_ranks_equals_the_plain_path(train, released, data, tmp_path, more):
    sizes = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    wide = make_released("qwen3_5", tmp_path / "model", lambda config: config.text_config.update(sizes))
    settings = f"model.init_from={wide}", source(tmp_path, QUESTIONS, data), "train.steps=2", "train.precision=bf16"
    plain = train(1, released("qwen3_5", *settings, *more, "train.kernels=plain"))
    assert_same_run(train(2, released("qwen3_5", *settings, *more), past_flas_guard), plain, 5e-2)
