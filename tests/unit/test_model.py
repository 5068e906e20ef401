"""The model's maths, without an engine: the loss and every gradient equal plain torch's, one sample at a time."""

import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from support import tiny
from support.data import ROWS
from support.reference import Reference
from support.runs import LORA
from support.unsharded import CPU, Unsharded, assert_same_gradients
from vidllm.data.batching.packing import collate, dummy_micro_batch
from vidllm.model.activations.policy import ActivationPolicy
from vidllm.model.connectors.chunked import ChunkedConnector
from vidllm.model.ops import attention
from vidllm.model.ops.kv_cache import KVCache
from vidllm.types import FrameGroup, FramePlan, VisualInput


def assert_equals_plain_torch(config, data):
    """Return the number of micro-batches."""
    ours, reference = Unsharded(config), Reference(config)
    loss, micro_batches = ours.backward()
    (expected := reference.loss(ROWS, data)).backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert_same_gradients(ours.model.connector, reference.connector)
    assert_same_gradients(ours.model.llm, reference.llm)
    return micro_batches


@pytest.mark.parametrize(
    "llm",
    ["llama", "llama-untied", "qwen2", "qwen3-untied", "mistral", "mistral-untied", "gemma2", "lfm2", "mixtral", "phi"],
)
def test_llm_architectures(configure, model, data, llm):
    config = configure(f"model.llm={model(llm)}", "train.recompute=true", "train.tile_tokens=40")
    # Capped attention and convolutions over tokens cannot be packed.
    assert assert_equals_plain_torch(config, data) == (len(ROWS) if llm in ("gemma2", "lfm2") else 1)


def test_routers_with_jitter_train_whatever_the_tiles(configure, model, data):
    jitter = "model.llm_config={router_jitter_noise: 1.0e-9}"  # So little that the reference need not draw the same.
    config = configure(f"model.llm={model('mixtral')}", jitter, "train.recompute=true", "train.tile_tokens=40")
    assert_equals_plain_torch(config, data)


@pytest.mark.parametrize("tower", ["clip", "dinov2", "open_clip"])
def test_towers(configure, model, data, tower):
    assert_equals_plain_torch(configure(f"model.tower={'open_clip:' * (tower == 'open_clip')}{model(tower)}"), data)


@pytest.mark.parametrize(
    ("connector", "more"),
    [
        ("{stride: 1}", ["video.timestamps=true"]),
        ("{stride: 2}", [LORA, "train.kernels=plain"]),
        ("{stride: 3}", ["train.lr.llm=null"]),
        ("{stride: 7}", ["video.connector_frames=1"]),
        ("{type: perceiver, tokens: 3, heads: 2, clip_frames: 2}", ["video.timestamps=true"]),
        ("{type: perceiver, tokens: 2, heads: 1, clip_frames: 3, layers: 1}", [LORA, "video.connector_frames=2"]),
        ("{type: llama_vid, bert: BERT, queries: 3, grid: 2}", ["video.timestamps=true"]),
        ("{type: llama_vid, bert: BERT, freeze_qformer: true}", [LORA, "train.max_tokens=90"]),
    ],
)
def test_connectors(configure, model, data, connector, more):
    assert_equals_plain_torch(configure(f"model.connector={connector.replace('BERT', model('bert'))}", *more), data)


def test_other_forward_passes_may_come_before_a_backward_pass(configure):
    def gradients(interleaved):
        ours, losses = Unsharded(configure()), []
        before = {module: dict(vars(module)) for module in ours.model.modules()}
        for examples, policy in [
            (ours.examples[:3], ActivationPolicy(2, 0, 7)),
            (ours.examples[3:], ActivationPolicy(1)),
        ]:
            batch = collate(examples)
            features = ours.source.features(batch.visual_inputs)
            losses.append(ours.model(batch, features, lambda *_, policy=policy: policy).log_probs.sum())
            assert {module: vars(module) for module in before} == before
            if interleaved:
                ours.model.logits(batch, features, cache=KVCache(batch.attention.lengths, CPU))
            else:
                losses.pop().backward()
        for loss in losses:
            loss.backward()
        return ours.model

    assert_same_gradients(gradients(interleaved=True), gradients(interleaved=False))


@pytest.mark.parametrize("name", [None, "qwen3_vl", "qwen3_5"])
def test_the_policy_that_saves_most_gives_the_same_gradients(configure, released, name):
    plain, saving = (Unsharded(released(name) if name else configure()) for _ in range(2))
    saving.choose_policy = lambda *_: ActivationPolicy(99, 99, 7, head_groups=4)
    assert saving.backward() == pytest.approx(plain.backward(), rel=1e-5)
    assert_same_gradients(saving.model, plain.model)


def test_the_policys_groups_of_heads_reach_attention(configure):
    ours = Unsharded(configure())
    ours.choose_policy = lambda *_: ActivationPolicy(2, head_groups=2)
    with mock.patch.object(attention, "_sdpa", wraps=attention._sdpa) as kernel:
        ours.backward()
    assert {call.args[0][0].shape[1] for call in kernel.call_args_list} == {tiny.SIZES["num_attention_heads"] // 2}


def test_a_checkpointed_layer_runs_each_tile_of_its_mlp_only_twice(configure):
    ours, rows = Unsharded(configure("train.recompute=true", "train.tile_tokens=7")), []
    projection = ours.model.llm.model.layers[0].mlp.up_proj
    projection.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    ours.backward()
    assert (max(rows), sum(rows)) == (7, 2 * sum(len(example.input_ids) for example in ours.examples))


def test_the_llm_gets_the_batchs_positions(configure):
    ours = Unsharded(configure())
    batch, llm = collate(ours.examples[1:3]), Reference(configure()).llm
    batch = replace(batch, position_ids=batch.position_ids * 3)
    expected = [
        llm(
            torch.tensor(ids)[None],
            position_ids=3 * torch.arange(len(ids))[None],
            attention_mask=torch.ones(1, len(ids)),
        ).logits[0]
        for ids in (example.input_ids for example in ours.examples[1:3])
    ]
    torch.testing.assert_close(
        ours.model.logits(batch, []), torch.cat(expected)[batch.logit_positions], atol=1e-4, rtol=1e-4
    )


def test_a_dummy_micro_batch_gives_every_weight_a_gradient_of_zero(configure, model):
    ours = Unsharded(configure(f"model.connector={{type: llama_vid, bert: {model('bert')}}}"))
    ours.model(dummy_micro_batch(), []).log_probs.sum().backward()
    assert all(weight.grad is not None and not weight.grad.any() for weight in ours.model.parameters())


class PerPatch(torch.nn.Linear):
    def forward(self, features, groups):
        return super().forward(features[:, 0])


def test_inputs_of_different_sizes_get_their_own_numbers_of_tokens():
    features = [torch.randn(frames, patches, 4) for frames, patches in [(3, 6), (2, 6), (5, 2), (1, 6)]]
    groups = tuple(FrameGroup(number, (frame,)) for number, own in enumerate(features) for frame in range(len(own)))
    chunked = ChunkedConnector(PerPatch(4, tiny.HIDDEN), torch.zeros(1, 6, 4, device=CPU), chunk_frames=2)
    inputs = tuple(VisualInput(FramePlan(times=(0.0,) * len(own), size=(8, 8))) for own in features)
    batch = replace(dummy_micro_batch(), frame_groups=groups, visual_inputs=inputs)
    tokens = chunked(torch.zeros(()), features, batch)
    expected = np.concatenate([own.flatten(0, 1) for own in features]) @ chunked.connector.weight.detach().numpy().T
    torch.testing.assert_close(tokens, torch.from_numpy(expected) + chunked.connector.bias)


@torch.no_grad()
def test_llama_vid_computes_the_papers_tokens(configure, model):
    connector = f"model.connector={{type: llama_vid, bert: {model('bert')}, queries: 3, grid: 2}}"
    own, questions = Reference(configure(connector)).connector, ["why", "how many red ball moves"]
    groups = [FrameGroup(0, (0,), question) for question in questions]
    frames = torch.randn(2, 1, 25, 24, generator=torch.Generator().manual_seed(0))
    tokens = own(frames, groups)
    for [patches], question, found in zip(frames, questions, tokens, strict=True):
        ids = own.tokenizer(question, return_tensors="pt").input_ids
        guided = own.qformer(ids, query_embeds=own.queries, encoder_hidden_states=own.norm(patches)[None])[0][0, :3]
        attention = (own.query(guided) @ own.key(patches).T / math.sqrt(24)).softmax(-1)
        pooled = F.adaptive_avg_pool2d(patches.T.reshape(24, 5, 5), 2).flatten(1).T
        expected = torch.cat([own.context((attention @ patches).mean(0))[None], own.content(pooled)])
        torch.testing.assert_close(found, expected)
    swapped = own(frames, groups[::-1])
    assert torch.equal(swapped[:, 1:], tokens[:, 1:]) and not torch.equal(swapped[:, 0], tokens[:, 0])
