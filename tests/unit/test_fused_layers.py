"""The fused layers in Triton's interpreter, which needs no GPU."""

import random

import pytest
import torch
from torch import nn

from support.fused import COMPOSED, RELEASED, TOWERS, interpreted, merger_errors
from vidllm.model.ops.linear import project_each

pytest.importorskip("liger_kernel")


@pytest.mark.exhaustive
def test_the_kernels():
    interpreted(
        """
for rows, width in [(1, 8), (700, 24), (9, 2100)]:
    assert max(norm_errors(rows, width)) < 1e-5
for sizes in [(70, 32, 32, 1), (5, 72, 72, 1), (3, 64, 16, 1), (4, 24, 24, 2)]:
    assert max(rotation_errors(*sizes)) < 1e-5, sizes
for lengths, width in [([130, 130], 64), ([64, 24, 8], 80), ([70, 1], 72)]:
    assert max(frame_errors(lengths, width)) < 1e-5, width
for sizes in [(1, 8, 20), (300, 72, 260), (128, 128, 128)]:
    assert max(gate_errors(*sizes)) < 1e-5, sizes
"""
    )


@pytest.mark.parametrize("is_all", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_fused_llm_has_every_gradient_of_the_plain_one(model, is_all):
    sources = [*COMPOSED, *map(model, RELEASED)] if is_all else [model("qwen3_vl")]
    interpreted(f"for source in {sources}:\n    assert (worst := max(llm_errors(source))) < 1e-4, (source, worst)")


@pytest.mark.parametrize("count", [1, pytest.param(6, marks=pytest.mark.exhaustive)])
def test_branches_attend_in_one_call(count):
    interpreted(
        f"""
import random
from support.attention import check_branch_kernels, check_joined_branches, check_kept_attention, joining_branches
with joining_branches():  # Three layers, of which two keep the results of their three calls.
    assert check_kept_attention([[6, 2, 3], 7]) == [18, 12]
check_joined_branches([[70, 5, 9], 7, [4, 2, 3]], last=2)
check_branch_kernels([[3, 1, 2]] * 4, 8, 8, 16)  # So many programs that no walk is cut.
random.seed(0)
for _ in range({count}):
    lengths = [1, 2, 63, 64, 65, 128, random.randint(1, 300)]
    sequences = [random.choices(lengths, k=random.randint(2, 5)) for _ in range(random.randint(1, 3))]
    check_branch_kernels(sequences, *random.choice([(1, 1, 16), (4, 2, 32), (7, 1, 24)]))
    check_joined_branches([5, *sequences], head_groups=random.randint(1, 2))
"""
    )


@pytest.mark.exhaustive
def test_a_fused_tower_equals_the_plain_one(model):
    interpreted(
        f"""
for is_hopper, folder in itertools.product([False, True], {list(map(model, TOWERS))}):
    with mock.patch("vidllm.vision.fused.suits_hopper_kernels", return_value=is_hopper):
        assert (error := tower_error(folder)) < 1e-4, (is_hopper, folder, error)
"""
    )


@pytest.mark.parametrize("tokens", [0, 5])
@pytest.mark.parametrize("seed", range(12))
def test_projections_of_one_input(tokens, seed):
    """Narrow layers share their backward products, wherever they stand and whatever of them trains."""
    draw = random.Random(seed)
    widths = draw.choices([1, 2, 3, 12], k=draw.randint(1, 4))
    layers = nn.ModuleList(nn.Linear(8, width, bias=draw.random() < 0.7) for width in widths)
    share = draw.choice([0, 0.5, 1])
    trained = [weight for weight in layers.parameters() if weight.requires_grad_(draw.random() < share).requires_grad]
    inputs = torch.randn(1, tokens, 8, requires_grad=True)
    leaves = [inputs, *trained]

    def results(outputs):
        return [*outputs, *torch.autograd.grad(torch.cat(outputs, 2).square().sum(), leaves)]

    torch.testing.assert_close(results(project_each(inputs, layers)), results([layer(inputs) for layer in layers]))


@pytest.mark.exhaustive
def test_adamw_in_one_kernel_is_torchs():
    interpreted("assert max(adamw_errors('cpu', torch.float16, count) for count in (1, 2048, 5001)) < 1e-6")


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl", "qwen3_omni_moe"])
def test_mergers_with_folded_norms_have_every_gradient_of_the_plain_ones(model, name):
    assert 0 < max(merger_errors(model(name))) < 1e-5
    assert max(merger_errors(model(name), dtype=torch.bfloat16)) < 2e-2
