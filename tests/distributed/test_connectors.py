"""Every connector, with and without LoRA, against one plain process."""

import math

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from safetensors.torch import load_file

import vidllm
from support.data import ROWS
from support.reference import Reference
from support.runs import LORA, OFFLOAD, assert_same_run, built_weights
from vidllm.export import export

CONNECTORS = {
    "mlp": "{type: mlp}",
    "perceiver": "{type: perceiver, tokens: 3, heads: 1, clip_frames: 2}",
    "llama_vid": "{type: llama_vid, bert: BERT, queries: 3, grid: 2}",
}
UNEVEN = "train.batch_size=5", "train.max_tokens=90", "train.steps=3", "video.connector_frames=2", *OFFLOAD


@pytest.fixture
def connector(request, model):
    return f"model.connector={CONNECTORS[request.param].replace('BERT', model('bert'))}"


@pytest.mark.parametrize("more", [["video.timestamps=true"], [LORA, "train.recompute=true"]], ids=["full", "lora"])
@pytest.mark.parametrize("connector", CONNECTORS, indirect=True)
def test_uneven_ranks_under_offload_equal_one_process(train, configure, connector, more):
    config = configure(connector, *more, *UNEVEN)
    assert_same_run(train(2, config), Reference(config).train())


def test_an_instructblip_qformer_is_loaded_whole(ranks, train, configure, model):
    connector = f"model.connector={{type: llama_vid, bert: {model('instructblip')}, freeze_qformer: true}}"
    config = configure(connector, *UNEVEN)
    assert_same_run(train(2, config), Reference(config).train())
    stock = tf.InstructBlipForConditionalGeneration.from_pretrained(model("instructblip"))
    trained = load_file(config.output_dir / "checkpoint-3/connector/model.safetensors")
    assert torch.equal(trained["queries"], stock.query_tokens)
    for name, tensor in stock.qformer.state_dict().items():
        assert torch.equal(trained[f"qformer.{name}"], tensor), name
    start = ranks(1).run(built_weights, config)[0][0]["connector"]
    assert not torch.equal(trained["key.weight"], torch.as_tensor(start["key.weight"]))


@pytest.mark.parametrize("connector", ["llama_vid"], indirect=True)
@torch.no_grad()
def test_llama_vid_computes_the_papers_tokens(configure, connector):
    own, questions = Reference(configure(connector)).connector, ["why", "how many red ball moves"]
    frames = torch.randn(2, 1, 25, 24, generator=torch.Generator().manual_seed(0))
    tokens = own(frames, questions)
    for [patches], question, found in zip(frames, questions, tokens, strict=True):
        ids = own.tokenizer(question, return_tensors="pt").input_ids
        guided = own.qformer(ids, query_embeds=own.queries, encoder_hidden_states=own.norm(patches)[None])[0][0, :3]
        attention = (own.query(guided) @ own.key(patches).T / math.sqrt(24)).softmax(-1)
        pooled = F.adaptive_avg_pool2d(patches.T.reshape(24, 5, 5), 2).flatten(1).T
        expected = torch.cat([own.context((attention @ patches).mean(0))[None], own.content(pooled)])
        torch.testing.assert_close(found, expected)
    swapped = own(frames, questions[::-1])
    assert torch.equal(swapped[:, 1:], tokens[:, 1:]) and not torch.equal(swapped[:, 0], tokens[:, 0])


@pytest.mark.parametrize("connector", ["perceiver"], indirect=True)
@torch.no_grad()
def test_the_perceiver_sees_the_order_of_a_clips_frames(configure, connector):
    own, clip = Reference(configure(connector)).connector, torch.randn(1, 2, 25, 24)
    assert own(clip, [""]).shape == (1, 3, 32)
    assert (own(clip, [""]) - own(clip.flip(1), [""])).abs().max() > 1e-4


def test_lora_moves_every_adapter_and_exports_for_peft(train, configure, model, data, tmp_path):
    config = configure(LORA, "train.lr={llm: 1e-2}", "train.recompute=true", "train.steps=2", *OFFLOAD)
    reference = Reference(config)
    assert_same_run(train(2, config), reference.train())
    assert export(config.output_dir, tmp_path / "out", adapter=True) == "bundle"
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"adapter", "connector", "vidllm.json", "README.md"}
    ups = [t for name, t in load_file(tmp_path / "out/adapter/adapter_model.safetensors").items() if "lora_B" in name]
    assert len(ups) == 2 * 7 and all(up.abs().min() > 0 for up in ups)

    base = tf.AutoModelForCausalLM.from_pretrained(model("llama"))
    stock, ids = peft.PeftModel.from_pretrained(base, tmp_path / "out/adapter"), torch.arange(20)[None]
    torch.testing.assert_close(stock(ids).logits, reference.llm(ids).logits, rtol=1e-3, atol=1e-3)
    assert vidllm.load(tmp_path / "out").chat(data / "1s.mp4", "why?", 6) == reference.answer(ROWS[5], data, 6)
