"""FP8, fused adapters and linear attention on a GPU. Run with `make test-gpu`."""

import pytest
import torch

from support.linear import delta_rule_errors, linear_errors
from support.runs import OFFLOAD, assert_same_run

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
    for more in [[], ["model.lora={rank: 4}", *OFFLOAD, "train.recompute=true"]]:
        settings = "train.precision=bf16", "train.batch_size=5", "train.lr={connector: 1e-3, llm: 1e-3}", *more
        in_fp8, in_bf16 = train(2, configure(*settings, "train.fp8=true")), train(2, configure(*settings))
        assert_same_run(in_fp8, in_bf16, 0.1)
        assert in_fp8[0]["loss"] != in_bf16[0]["loss"]


def test_the_delta_rule():
    assert max(delta_rule_errors("cuda", torch.bfloat16, 700)) < 2e-2
