"""Pretrained weights reach partitioned modules whole, or every rank gets an error."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from support.runs import OFFLOAD, assert_same_run, built_weights
from vidllm.artifacts.tensors import read_config
from vidllm.errors import VidllmError


def assert_equal_weights(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(torch.as_tensor(found[name]), torch.as_tensor(tensor).detach().float()), name


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("llm", ["qwen2", "llama-untied", "mixtral"])
def test_gathered_weights_equal_stock_transformers(ranks, configure, model, llm, precision):
    config = configure(f"model.llm={model(llm)}", f"train.precision={precision}", *OFFLOAD)
    (first, empty), (second, _) = ranks(2).run(built_weights, config)
    stock = tf.AutoModelForCausalLM.from_pretrained(
        model(llm), dtype={"fp32": "float32", "bf16": "bfloat16"}[precision]
    )
    assert empty == len(first["llm"]) + len(first["connector"])
    assert_equal_weights(first["llm"], dict(stock.named_parameters()))
    assert_equal_weights(second["buffers"], dict(stock.named_buffers()))


def test_a_new_connector_depends_on_the_seed_alone(ranks, configure):
    def connector(count, *overrides):
        return ranks(count).run(built_weights, configure(*overrides))[0][0]["connector"]

    plain = connector(1, "zero.stage=0")
    assert_equal_weights(connector(2, *OFFLOAD), plain)
    assert_equal_weights(connector(3), plain)
    assert (connector(1, "zero.stage=0", "seed=1")["newline"] != plain["newline"]).all()


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda weights: weights.pop("model.norm.weight"), r"lacks weights: model\.norm\.weight"),
        (
            lambda weights: weights.update({"model.norm.weight": torch.ones(7)}),
            r"model\.norm\.weight is \[7\], not \[32\]",
        ),
        (
            lambda weights: weights.update({"lm_head.weight": weights["model.embed_tokens.weight"] + 1}),
            "tied but different",
        ),
    ],
    ids=["missing", "misshapen", "untied"],
)
def test_a_bad_weight_is_an_error_on_every_rank(train, configure, model, tmp_path, spoil, message, stage):
    folder = shutil.copytree(model("llama"), tmp_path / "llm")
    weights = load_file(folder / "model.safetensors")
    spoil(weights)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(VidllmError, match=message):
        train(2, configure(f"model.llm={folder}", f"zero.stage={stage}"))


def test_a_cut_off_weight_file_is_named(train, configure, model, tmp_path):
    file = shutil.copytree(model("llama"), tmp_path / "llm") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(VidllmError, match="Cannot read the weights in"):
        train(2, configure(f"model.llm={file.parent}"))


def test_sharded_and_pickled_files_train_alike(train, configure, model, tmp_path):
    stock = tf.AutoModelForCausalLM.from_pretrained(model("llama"))
    no_weights = shutil.ignore_patterns("*.safetensors")
    sharded, pickled = (shutil.copytree(model("llama"), tmp_path / name, ignore=no_weights) for name in "ab")
    stock.save_pretrained(sharded, max_shard_size="20KB")
    torch.save(stock.state_dict(), pickled / "pytorch_model.bin")
    expected = train(2, configure("train.steps=1"))
    for folder in (sharded, pickled):
        assert_same_run(train(2, configure("train.steps=1", f"model.llm={folder}")), expected, 1e-6)


def test_llm_config_overrides_keep_the_rest_of_rope(model, tmp_path):
    from vidllm.model.llm import causal_lm_config

    config = json.loads(Path(model("qwen2"), "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 1e6
    (tmp_path / "config.json").write_text(json.dumps(config))
    changed = causal_lm_config(
        read_config(tmp_path), {"rope_scaling": {"type": "linear", "factor": 4.0}, "max_position_embeddings": 99}
    )
    assert changed.rope_parameters == {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e6}
    assert changed.max_position_embeddings == 99
    with pytest.raises(VidllmError, match="Did you mean max_position_embeddings"):
        causal_lm_config(read_config(tmp_path), {"max_position_embedings": 99})
