"""Every connector, with and without LoRA, against one plain process."""

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import vidllm
from support.data import ROWS
from support.reference import Reference
from support.runs import LORA, OFFLOAD, assert_same_run, built_weights
from vidllm.export.exporter import export_model

pytestmark = pytest.mark.nccl

CONNECTORS = {
    "mlp": "{type: mlp}",
    "perceiver": "{type: perceiver, tokens: 3, heads: 1, clip_frames: 2}",
    "llama_vid": "{type: llama_vid, bert: BERT, queries: 3, grid: 2}",
}
UNEVEN = "train.batch_size=5", "train.max_tokens=90", "train.steps=3", "video.connector_frames=2"


@pytest.fixture
def connector(request, model):
    return f"model.connector={CONNECTORS[request.param].replace('BERT', model('bert'))}"


@pytest.mark.parametrize(
    ("connector", "more"),
    [
        ("mlp", ["video.timestamps=true", *OFFLOAD]),
        ("perceiver", [LORA, "train.recompute=true", *OFFLOAD]),
        pytest.param("llama_vid", [LORA, "video.timestamps=true"], marks=pytest.mark.smoke),
        # Ranks have other numbers of chunks, and below stage 3 the order of their gradients must still agree.
        ("llama_vid", ["zero.stage=2"]),
        ("perceiver", ["zero.stage=1"]),
    ],
    indirect=["connector"],
)
def test_uneven_ranks_equal_one_process(train, configure, connector, more):
    config = configure(connector, *more, *UNEVEN)
    assert_same_run(train(2, config), Reference(config).train())


def test_an_instructblip_qformer_is_loaded_whole(ranks, train, configure, model):
    connector = f"model.connector={{type: llama_vid, bert: {model('instructblip')}, freeze_qformer: true}}"
    config = configure(connector, *UNEVEN, *OFFLOAD)
    assert_same_run(train(2, config), Reference(config).train())
    stock = tf.InstructBlipForConditionalGeneration.from_pretrained(model("instructblip"))
    trained = load_file(config.output_dir / "checkpoint-3/connector/model.safetensors")
    assert torch.equal(trained["queries"], stock.query_tokens)
    for name, tensor in stock.qformer.state_dict().items():
        assert torch.equal(trained[f"qformer.{name}"], tensor), name
    start = ranks(1).run(built_weights, config)[0][0]["connector"]
    assert not torch.equal(trained["key.weight"], torch.as_tensor(start["key.weight"]))


def test_lora_moves_every_adapter_and_exports_for_peft(train, configure, model, data, tmp_path):
    config = configure(LORA, "train.lr={llm: 1e-2, connector: null}", "train.recompute=true", "train.steps=2", *OFFLOAD)
    reference = Reference(config)
    assert_same_run(train(2, config), reference.train())
    assert export_model(config.output_dir, tmp_path / "out", adapter=True) == "bundle"
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "adapter",
        "connector",
        "vidllm.json",
        "README.md",
        "trained_media.npy",
    }
    ups = [t for name, t in load_file(tmp_path / "out/adapter/adapter_model.safetensors").items() if "lora_B" in name]
    assert len(ups) == 2 * 7 and all(up.abs().min() > 0 for up in ups)

    base = tf.AutoModelForCausalLM.from_pretrained(model("llama"))
    stock, ids = peft.PeftModel.from_pretrained(base, tmp_path / "out/adapter"), torch.arange(20)[None]
    torch.testing.assert_close(stock(ids).logits, reference.llm(ids).logits, rtol=1e-3, atol=1e-3)
    assert vidllm.load(tmp_path / "out").chat(data / "1s.mp4", "why?", 6) == reference.answer(ROWS[5], data, 6)
