"""LLMs that need more than a plain config: composite ones, RoPE by layer type, and mixtures of experts."""

import pytest
import torch
import transformers as tf

from support import tiny
from support.data import ROWS
from support.linear import check_fp8_on_two_ranks, fp8_on_any_device
from support.reference import Reference
from support.runs import OFFLOAD, assert_same_run
from vidllm.errors import VidllmError
from vidllm.export.exporter import export_model

VISION = {"hidden_size": 16, "intermediate_size": 16}


def qwen3_5(vocabulary):
    linear = {
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    }
    text = tiny.SIZES | linear | {"vocab_size": vocabulary, "layer_types": ["linear_attention", "full_attention"]}
    vision = VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": tiny.HIDDEN}
    return tf.Qwen3_5Config(text_config=text | {"head_dim": 32}, vision_config=vision)


def llama4(vocabulary):
    text = tiny.SIZES | {"vocab_size": vocabulary, "head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 2}
    vision = VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "vision_output_dim": 16}
    return tf.Llama4Config(
        text_config=text, vision_config=vision | {"projector_input_dim": 16, "projector_output_dim": 16}
    )


@pytest.mark.parametrize(("make", "kind"), [(qwen3_5, "onevision"), (llama4, "bundle")])
def test_the_text_part_of_a_composite_model_trains_and_exports(train, configure, tmp_path, make, kind):
    torch.manual_seed(0)
    tiny.tokenizer().save_pretrained(tmp_path / "llm")
    tf.AutoModelForImageTextToText.from_config(make(len(tiny.tokenizer()))).save_pretrained(tmp_path / "llm")
    config = configure(f"model.llm={tmp_path / 'llm'}", "train.steps=2")
    assert_same_run(train(2, config), Reference(config).train())
    assert export_model(config.output_dir, tmp_path / "out") == kind


@pytest.mark.parametrize(
    ("llm", "count", "more"),
    [
        ("mixtral", 3, [*OFFLOAD, "train.recompute=true", "train.tile_tokens=16"]),
        ("qwen3-moe", 2, ["train.batch_size=5"]),
    ],
)
def test_the_balancing_loss_is_the_stock_models_on_any_ranks(train, configure, model, data, llm, count, more):
    settings = f"model.llm={model(llm)}", "train.steps=3", *more
    config = configure(*settings, "train.router_aux_loss=5")
    metrics, first = train(count, config), Reference(config).router_loss(ROWS[: config.train.batch_size], data)
    assert_same_run(metrics, Reference(config).train())
    assert metrics[0]["router_aux_loss"] == pytest.approx(first.item(), rel=1e-4)
    assert metrics[0]["grad_norm"] != pytest.approx(Reference(configure(*settings)).train()[0][1], rel=0.01)


def test_the_balancing_loss_is_refused_for_an_llm_without_experts(train, configure):
    with pytest.raises(VidllmError, match="no load-balancing loss for llama models"):
        train(2, configure("train.router_aux_loss=0.01"))


def test_fp8_with_torchaos_reference_kernels(train, configure):
    check_fp8_on_two_ranks(train, configure, fp8_on_any_device)
