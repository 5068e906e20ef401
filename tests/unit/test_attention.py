"""Packed attention against a dense mask. With VIDLLM_TEST_GPU, test_gpu.py runs this on the GPU's kernels too."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.attention import check_attention
from vidllm.model.ops.attention import padded_length


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("lengths", [[9], [30, 7, 2], [2, 11, 11]])
def test_attention_stays_inside_each_sample(lengths, window):
    check_attention(lengths, window)


@given(st.integers(1, 10**6))
def test_padding_is_small(length):
    assert length <= padded_length(length) <= max(length * 1.125, length + 255)


def test_padding_leaves_few_lengths():
    assert len({padded_length(length) for length in range(1, 16385)}) == 32
