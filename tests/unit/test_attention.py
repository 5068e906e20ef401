"""Packed attention against a dense mask. With VIDLLM_TEST_GPU, test_gpu.py runs this on the GPU's kernels too."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st

from support.architectures import assert_packing_changes_nothing, tiny_config
from support.attention import check_attention, check_kept_attention, check_wide_attention, conversations_of, layout_of
from support.runs import exhaustive
from vidllm.errors import VidllmError
from vidllm.model.ops import attention, attention_calls, attention_shapes
from vidllm.model.ops.attention import packed_attention
from vidllm.model.ops.attention_calls import Rows, plan_calls
from vidllm.model.ops.attention_shapes import mask_elements, mask_shapes, padded_length
from vidllm.model.traits import PACKABLE, LlmTraits
from vidllm.types import AttentionLayout


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("lengths", [[9], [30, 7, 2], [2, 11, 11]])
def test_attention_stays_inside_each_sample(lengths, window):
    check_attention(lengths, window)


@pytest.mark.parametrize(("groups", "calls"), [(1, 1), (2, 2), (4, 2)])
def test_groups_of_heads_change_nothing(groups, calls):
    check_attention([[1030, 5, 9], 7, [4, 2, 3]], None, head_groups=groups)
    with mock.patch.object(attention, "_sdpa", wraps=attention._sdpa) as kernel:
        check_attention([30], 5, head_groups=groups)
    assert [call.args[0][0].shape[1] for call in kernel.call_args_list] == [4 // calls] * calls


@given(st.integers(1, 10**6))
def test_padding_is_small(length):
    assert length <= padded_length(length) <= max(length * 1.03125, length + 255)


def test_padding_leaves_few_lengths():
    assert len({padded_length(length) for length in range(1, 16385)}) == 64


USUAL = ["gemma3_text", "gpt2", "olmo2", "phi3", "qwen3_moe", "deepseek_v3"]


@pytest.mark.parametrize("model_type", [*USUAL, *exhaustive(*sorted(PACKABLE - {*USUAL}))])
def test_each_packable_architecture_gives_packed_samples_their_own_logits(model_type):
    if model_type not in tf.CONFIG_MAPPING or not LlmTraits(config := tiny_config(model_type)).can_pack():
        assert model_type not in USUAL
        pytest.skip("this version of transformers lacks the architecture, or gives it no attention function")
    assert_packing_changes_nothing(config)


@pytest.mark.parametrize("model_type", ["doge", "bert"], ids=["a mask of its own", "not causal"])
def test_other_attention_is_never_packed_and_never_made_causal(model_type):
    config = tiny_config(model_type)
    assert not LlmTraits(config).can_pack()
    with pytest.raises(VidllmError, match="not plain causal attention"):
        assert_packing_changes_nothing(config)


def test_layers_that_keep_attention_do_not_recompute_it():
    assert check_kept_attention([100, 30]) == [2 * 6, 2 * 4]


def test_attention_with_dropout_is_recomputed_with_the_same_random_numbers():
    without, with_keeping = check_kept_attention([100, 30], dropout=0.3)
    assert without == with_keeping


BRANCHED = st.lists(st.integers(2, 30) | st.lists(st.integers(1, 30), min_size=3, max_size=5), min_size=1, max_size=4)


@given(
    BRANCHED,
    st.none() | st.integers(2, 50),
    st.sampled_from([1, 10, 1024]),
    st.sampled_from([1, 30, 2048]),
    st.booleans(),
)
def test_a_branch_attends_to_its_prefix_and_itself(sequences, window, long, masked, padded):
    with (
        mock.patch.multiple("vidllm.model.ops.attention_shapes", LONG=long, _MASKED_TOKENS=masked),
        mock.patch("vidllm.model.ops.attention_calls.mask_shapes", lambda *own: mask_shapes(*own[:2], padded)),
    ):
        plan_calls.cache_clear()
        check_attention(sequences, window)


@given(BRANCHED, st.sampled_from([0, 1.15, 100]))
def test_later_tokens_may_be_a_sequences_padding(sequences, most_held):
    def as_on_a_gpu(layout, kernels, *more):
        return plan_calls.__wrapped__(layout, kernels._replace(flash=True, long=1), *more)

    with (
        mock.patch.object(attention, "plan_calls", as_on_a_gpu),
        mock.patch.multiple(attention_calls, padded_length=lambda length: length + 3, _MOST_HELD=most_held),
        mock.patch.multiple(attention_shapes, padded_length=lambda length, **_: length + 5, LONG=10),
    ):
        check_attention(sequences, None)


@pytest.mark.parametrize(("first", "is_view"), [(90, True), (50, False)])
def test_padding_makes_no_copy_unless_that_saves_memory(first, is_view):
    whole = torch.randn(100, 2, 8)
    pieces = [Rows.of(range(first), size=first + 2), Rows.of(range(first, 100), size=102 - first)]
    one, other = attention_calls.cut(whole, pieces)
    assert (one.data_ptr() == whole.data_ptr()) == is_view
    assert torch.equal(torch.cat([one[:-2], other[:-2]]), whole)


@given(BRANCHED, st.none() | st.integers(2, 50), st.sampled_from([1, 1024]), st.integers(1, 12))
def test_the_last_layer_attends_for_the_positions_that_are_read(sequences, window, long, last):
    with mock.patch("vidllm.model.ops.attention_shapes.LONG", long):
        plan_calls.cache_clear()
        check_attention(sequences, window, last=last)


def test_the_last_layer_skips_a_video():
    parts = torch.randn(3, 1, 2, 100, 8)
    options = {"attention_layout": layout_of([60, 40]), "read_positions": np.array([50, 58, 62])}
    is_computed = packed_attention(None, *parts, None, **options)[0][0].flatten(1).any(1)
    assert is_computed.tolist() == [False] * 50 + [True] * 50


@given(st.integers(1, 70), st.sampled_from([1, 2]), st.sampled_from([1.0, 0.2]), st.sampled_from([1, 10**4, 10**7]))
def test_wide_attention_in_blocks(tokens, key_heads, scaling, scores):
    with mock.patch("vidllm.model.ops.wide_attention._SCORES", scores):
        check_wide_attention(tokens, key_heads, scaling, width=8)


@pytest.mark.parametrize("prefix", [80, 7000])
def test_the_masks_grow_in_step_with_the_questions(prefix):
    fewer, more = (mask_elements(layout_of([[prefix, *[20] * count]])) for count in (2000, 8000))
    assert more < 4.2 * fewer


@given(BRANCHED)
def test_a_layout_counts_each_pair_of_tokens_once(sequences):
    layout, conversations = layout_of(sequences), conversations_of(sequences)
    assert [[*prefix, *own] for prefix, own in layout.conversations()] == conversations
    assert layout.squared_length == len({(a, b) for own in conversations for a in own for b in own})
    assert layout.longest_conversation == max(map(len, conversations))


def test_branches_keep_their_attention_through_recomputation():
    assert check_kept_attention([[1030, 5, 9], 7, [4, 2, 3]]) == [24, 16]


@given(
    st.lists(st.tuples(st.integers(0, 6), st.integers(1, 9), st.booleans()), min_size=1, max_size=8), st.integers(1, 14)
)
def test_a_frames_tokens_see_each_other_within_the_window(pieces, window):
    """Each piece is some text, a frame, and whether its sequence ends there."""
    lengths, spans = [0], []
    for text, frame, ends in pieces:
        spans.append((sum(lengths) + text, sum(lengths) + text + frame))
        lengths[-1] += text + frame
        lengths += [0] * ends
    layout = AttentionLayout(tuple(filter(None, lengths)), two_way=tuple(spans))
    count = sum(lengths)
    allowed = torch.block_diag(*(torch.ones(length, length).tril() for length in layout.lengths)).bool()
    for start, end in spans:
        allowed[start:end, start:end] = True
    query, key, value = (torch.randn(1, heads, count, 8, requires_grad=True) for heads in (4, 2, 2))
    found = packed_attention(
        torch.nn.Module(), query, key, value, None, attention_layout=layout, sliding_window=window
    )[0]
    expected = F.scaled_dot_product_attention(query, key, value, allowed.triu(1 - window), enable_gqa=True).transpose(
        1, 2
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(output.square().sum(), (query, key, value)) for output in (found, expected))
    )
