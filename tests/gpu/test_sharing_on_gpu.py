"""Shared prefixes and DPO on a GPU's kernels. Run with `make test-gpu`."""

import math

import pytest
import torch

from support.attention import check_attention, check_branch_kernels, check_kept_attention
from support.data import source
from support.questions import DPO, PAIRS, QUESTIONS, SEPARATE, SHARED, plain_dpo
from support.rollouts import RECORDS, STEPS, GrpoOracle, grpo
from support.runs import LORA, OFFLOAD, WHOLE, assert_same_run
from support.stock import Stock

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and VIDLLM_TEST_GPU=1")
IS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
MIXED = [[2100, 160, 1, 130], 40, [300, 20, 9], 1030, 7, 2, [1100, 900, 800, 700, 5]]


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float16, 2e-3), (torch.float32, 1e-4)])
def test_branches(window, dtype, tolerance):
    check_attention(MIXED, window, "cuda", dtype, tolerance)


@pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize("sizes", [(16, 8, 128), (28, 4, 128), (9, 3, 64), (4, 4, 80)])
@pytest.mark.parametrize("sequences", [[[5000, 100, 100], [1, 1, 700], [128, 64, 64]], [[300, *range(1, 130)]]])
def test_the_kernels_for_branches(sequences, sizes):
    check_branch_kernels(sequences, *sizes, "cuda", torch.bfloat16, 1e-2)


@pytest.mark.parametrize("sequences", [[[1024, 128, 128]], [[128, 64, 64]], [1280]])
def test_the_layout_of_the_outputs_gradient_does_not_matter(sequences):
    """These need no padding, whose backward pass would copy the gradient. cuDNN keeps the first strides of a shape."""
    for layout in (
        lambda own: own,
        lambda own: own.transpose(1, 2).contiguous().transpose(1, 2),
        lambda own: torch.cat([own, own], -1)[..., : own.shape[-1]],
    ):
        check_attention(sequences, None, "cuda", torch.bfloat16, 1e-2, layout)


def test_kept_attention():
    assert check_kept_attention([[1030, 5, 9], 7, [4, 2, 3]], "cuda", torch.bfloat16, 1e-2) == [24, 16]


def test_shared_questions_in_bf16(train, released, model, data, tmp_path):
    settings = source(tmp_path, QUESTIONS, data), "train.steps=1", "train.precision=bf16"
    expected = Stock(model("qwen3_vl")).train(released("qwen3_vl", *settings, SEPARATE))
    assert_same_run(train(1, released("qwen3_vl", *settings, *SHARED)), expected, 5e-2)


@pytest.mark.parametrize("zero", [(), OFFLOAD], ids=["on the GPU", "offload"])
def test_dpo_in_bf16(train, released, data, tmp_path, zero):
    settings = source(tmp_path, PAIRS, data), *DPO, "train.steps=2", "train.lr={connector: 1e-4, llm: 1e-4}"
    metrics = train(1, config := released("qwen3_vl", *settings, "train.precision=bf16", *zero))
    assert_same_run(metrics, plain_dpo(config).train(config), 5e-2)
    assert metrics[0]["dpo_loss"] == pytest.approx(math.log(2), abs=1e-2)


def test_dpo_on_two_ranks_equals_the_plain_path(train, released, data, tmp_path):
    settings = source(tmp_path, PAIRS, data), *DPO, "train.steps=2", "train.lr={connector: 1e-4, llm: 1e-4}"
    plain = train(1, released("qwen3_vl", *settings, "train.precision=bf16", "train.kernels=plain"))
    assert_same_run(train(2, released("qwen3_vl", *settings, "train.precision=bf16")), plain, 5e-2)


@pytest.mark.parametrize(
    ("count", "settings"), [(1, [LORA, WHOLE, "train.lr={llm: 1e-4}"]), (2, ["train.lr={connector: 1e-5, llm: 1e-5}"])]
)
def test_grpo_in_bf16(train, released, data, tmp_path, count, settings):
    pytest.importorskip("trl")
    objective = grpo(beta=0.1, max_new_tokens=12)
    config = released("qwen3_vl", source(tmp_path, RECORDS, data), *STEPS, objective, *settings, "train.precision=bf16")
    for ours, theirs in zip(train(count, config), GrpoOracle(config).follow(), strict=True):
        assert (ours["grad_norm"], ours["entropy"]) == pytest.approx((theirs["grad_norm"], theirs["entropy"]), rel=5e-2)
