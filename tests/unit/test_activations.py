"""The estimate of activation memory against what torch saves and a GPU allocated, and the policy that follows."""

import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st

from support.runs import OFFLOAD, family_and_strategy
from support.tiny import QWEN_7B
from vidllm.config import TrainConfig
from vidllm.data.batching.packing import dummy_micro_batch
from vidllm.model.activations.policy import ActivationMemoryEstimator, ActivationPolicy, PolicyChooser
from vidllm.model.fast_path import FastPath
from vidllm.model.ops.experts import fuse_experts

FUSED = FastPath(max_tokens=16384, loss_tile_tokens=1024, fused_kernels=True, router_loss=False)
PLAIN = FastPath(max_tokens=None, loss_tile_tokens=None, fused_kernels=False, router_loss=False)


@given(st.integers(2, 10**6), st.floats(0, 200))
def test_a_micro_batch_saves_no_more_memory_than_it_must(tokens, gib):
    estimator, room = ActivationMemoryEstimator.of(QWEN_7B, FUSED, 2, head_trains=True), gib * 2**30
    policy = estimator.cheapest(tokens, 100, room, TrainConfig())
    assert estimator.peak_bytes(tokens, 100, policy) <= room or policy[:2] == (28, 28)
    if policy.offloaded_layers:
        assert estimator.peak_bytes(tokens, 100, policy._replace(offloaded_layers=policy.offloaded_layers - 1)) > room
    elif policy.checkpointed_layers:
        fewer = policy.checkpointed_layers - 1
        assert estimator.peak_bytes(tokens, 100, ActivationPolicy(fewer, kept_attention_layers=fewer)) > room
    if (kept := policy.kept_attention_layers) < policy.checkpointed_layers and not policy.offloaded_layers:
        assert estimator.peak_bytes(tokens, 100, policy._replace(kept_attention_layers=kept + 1)) > room
    assert not estimator.cheapest(tokens, 100, room, TrainConfig(recompute=True)).kept_attention_layers
    assert estimator.cheapest(tokens, 100, room, TrainConfig(recompute=False)) == ActivationPolicy()
    assert estimator.cheapest(tokens, 100, room, TrainConfig(offload_activations=True))[:2] == (28, 28)


@pytest.mark.parametrize("tile", [None, 8192, 100_000])
def test_without_room_a_micro_batch_gets_its_smallest_policy(tile):
    estimator, train = ActivationMemoryEstimator.of(QWEN_7B, FUSED, 2, head_trains=False), TrainConfig(tile_tokens=tile)
    policy = estimator.cheapest(200_000, 100, 0, train)
    peaks = [estimator.peak_bytes(200_000, 100, own) for own in estimator._policies(train)]
    assert estimator.peak_bytes(200_000, 100, policy) == min(peaks)
    assert (policy.mlp_tile_tokens, policy.head_groups) == {None: (3542, 4), 8192: (2048, 4), 100_000: (25_000, 1)}[
        tile
    ]


# Four layers of the 7B model with LoRA, in bf16 and with fused kernels: the GB that an H200 allocated.
@pytest.mark.parametrize(
    ("tokens", "label_tokens", "policy", "measured"),
    [
        (25_000, 100, ActivationPolicy(0), 14.21),
        (25_000, 6000, ActivationPolicy(0), 15.11),
        (25_000, 100, ActivationPolicy(2), 6.56),
        (25_000, 100, ActivationPolicy(3), 6.46),
        (25_000, 1700, ActivationPolicy(4), 6.46),
        (25_000, 100, ActivationPolicy(4, 4, 14169), 4.30),
        (100_000, 100, ActivationPolicy(4, 0, 14169), 10.56),
        (100_000, 100, ActivationPolicy(4, 4, 14169), 9.33),
    ],
)
def test_the_estimate_is_a_little_over_what_was_measured(tokens, label_tokens, policy, measured):
    estimator = replace(ActivationMemoryEstimator.of(QWEN_7B, FUSED, 2, head_trains=False), depth=4)
    assert measured <= estimator.peak_bytes(tokens, label_tokens, policy) / 1e9 <= 1.06 * measured


@pytest.mark.parametrize("head_dim", [16, 64, 128], ids="heads of {} in a width of 64".format)
def test_a_layers_estimate_is_close_to_what_autograd_saves(head_dim):
    def saved_and_estimated(depth):
        sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 4}
        config, storages = tf.LlamaConfig(vocab_size=8, num_hidden_layers=depth, head_dim=head_dim, **sizes), {}
        llm = tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: storages.update({t.untyped_storage().data_ptr(): t}), id
        ):
            llm(torch.zeros(1, 512, dtype=torch.long), use_cache=False)
        weights = {weight.untyped_storage().data_ptr() for weight in llm.parameters()}
        saved = sum(t.untyped_storage().nbytes() for pointer, t in storages.items() if pointer not in weights)
        estimator = ActivationMemoryEstimator.of(config, PLAIN, 2, head_trains=False)
        return torch.tensor([saved, estimator.peak_bytes(512, 1, ActivationPolicy())])

    saved, estimated = (saved_and_estimated(2) - saved_and_estimated(1)).tolist()
    assert saved <= estimated <= 1.25 * saved


def test_room_is_left_for_the_weights_that_a_deepspeed_file_lets_zero_gather(configure, tmp_path):
    def checkpointed_layers(live):
        sizes = {"stage3_max_live_parameters": live, "stage3_prefetch_bucket_size": 0}
        (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": sizes}))
        config = configure(f"zero.config={tmp_path}/ds.json", *OFFLOAD)
        strategy = family_and_strategy(config)[1]
        choose = PolicyChooser(strategy.activations, config.train, "cpu", strategy.zero.gathered_weights(10**9))
        with mock.patch("vidllm.model.activations.policy.free_memory", return_value=10**6):
            return choose(dummy_micro_batch(), []).checkpointed_layers

    assert (checkpointed_layers(10**5), checkpointed_layers(10**6)) == (0, 2)


@pytest.mark.parametrize(
    ("settings", "ahead"), [([], True), (["train.lr.tower=1e-5"], False), (["train.kernels=plain"], False)]
)
def test_only_a_frozen_tower_on_the_fast_path_encodes_ahead(configure, settings, ahead):
    assert (family_and_strategy(configure(*settings), gpu=True)[1].prefetch_bytes > 0) == ahead


WIDE = {"vocab_size": 64, "hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
GEMMA = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 4, "moe_intermediate_size": 128}
GEMMA |= {"hidden_size_per_layer_input": 0, "global_head_dim": 128}


@pytest.mark.parametrize(
    ("kind", "sizes", "fused"),
    [
        ("qwen2", {}, False),
        ("qwen3_vl_text", {}, False),
        ("qwen3_5_text", LINEAR, False),
        ("qwen3_vl_moe_text", EXPERTS, False),
        ("qwen3_vl_moe_text", EXPERTS, True),
        ("gemma4_text", GEMMA, False),
        ("gemma4_text", GEMMA, True),
    ],
)
def test_the_estimate_for_a_layer_is_about_what_autograd_saves(kind, sizes, fused):
    def saved_and_estimated(depth):
        config = tf.AutoConfig.for_model(kind, **WIDE, **sizes, intermediate_size=512, num_hidden_layers=depth)
        decoder, saved = tf.AutoModel.from_config(config, dtype=torch.bfloat16), {}
        fuse_experts(decoder.layers if fused else [], compiles=False)

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            _graph = decoder(torch.zeros(1, 256, dtype=torch.long), use_cache=False)
        for weight in decoder.parameters():
            saved.pop(weight.untyped_storage().data_ptr(), None)
        estimator = ActivationMemoryEstimator.of(
            config, FastPath(None, None, False, False, fused_experts=fused), 2, head_trains=False
        )
        return np.array([sum(saved.values()), estimator.peak_bytes(256, 1, ActivationPolicy())])

    saved, estimated = saved_and_estimated(2) - saved_and_estimated(1)
    assert 0.95 < estimated / saved < 1.3
