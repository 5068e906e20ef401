"""QLoRA against plain peft on a base that transformers has quantised with bitsandbytes."""

import functools
import logging
import re

import peft
import pytest
import torch
import transformers as tf

import vidllm
from support import ranks as ranks_module
from support.data import ROWS, source
from support.faults import stopping_after
from support.questions import DPO, PAIRS
from support.reference import Reference
from support.runs import LORA, OFFLOAD, assert_same_run, exhaustive
from support.stock import Stock, run_the_cards_example
from vidllm.errors import VidllmError
from vidllm.families.spec import resolve_model_spec
from vidllm.model.quantization import BYTES_PER_WEIGHT, count_quantized

pytestmark = pytest.mark.nccl

NF4 = LORA, "model.quantize=nf4"
IN_4_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def plain_peft(config):
    reference = Reference(config)
    quantization = tf.BitsAndBytesConfig(**IN_4_BITS, bnb_4bit_compute_dtype=torch.float32)
    llm = tf.AutoModelForCausalLM.from_pretrained(config.model.llm, quantization_config=quantization, device_map="cpu")
    torch.manual_seed(config.seed)
    settings = peft.LoraConfig(r=4, lora_alpha=8, target_modules=r".*\.[a-z]+_proj")
    reference.llm = peft.inject_adapter_in_model(settings, llm).train()
    return reference


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        pytest.param(2, (), marks=pytest.mark.smoke),
        (2, ("train.offload_activations=true", "train.tile_tokens=7", "train.sequence_parallel=2", OFFLOAD[0])),
        (1, ("train.kernels=plain", "zero.stage=0")),
    ],
)
def test_steps_equal_those_of_plain_peft(train, configure, plain, model, count, settings):
    llm = f"model.llm={model('qwen2')}"
    metrics = train(count, config := configure(llm, *NF4, *settings))
    assert_same_run(metrics, plain_peft(config).train())
    assert metrics[0]["loss"] != pytest.approx(plain(llm, LORA)[0][0], rel=1e-3)


def test_the_weights_take_half_a_byte_and_no_part_in_zero(configure, ranks):
    [said] = ranks(1).run(ranks_module.train, config := configure(*NF4, "train.steps=1"))
    llm = vidllm.load(config.output_dir, "cpu").loaded.model.llm
    assert not [name for name, _ in llm.named_parameters() if re.search(r"_proj\.(base_layer\.)?weight", name)]
    held = sum(
        own.quantized._packed.nbytes + own.quantized._state.absmax.nbytes
        for own in llm.modules()
        if "quantized" in vars(own)
    )
    assert held == pytest.approx(BYTES_PER_WEIGHT * count_quantized(llm), rel=1e-2)
    assert '"stage": 2' in (config.output_dir / "deepspeed.json").read_text()
    assert f"The LLM holds {count_quantized(llm):,} in NF4" in said


def test_adapters_that_move_to_the_original_weights_get_a_warning(configure, train, warnings):
    train(1, first := configure(*NF4, "train.steps=1"))
    for more, count in {"": 0, "quantize: null, lora: null": 0, "quantize: null": 1}.items():
        resolve_model_spec(configure(f"model={{init_from: {first.output_dir}, {more}}}").model, train_llm=True)
        assert sum("were trained on 4-bit weights" in own for own in warnings) == count


def test_it_resumes_exports_and_starts_later_stages(train, configure, data, tmp_path, caplog):
    evaluation = source(tmp_path, ROWS, data, "eval"), "eval.max_new_tokens=0"
    config = configure(*NF4, *evaluation, "model.connector={type: mlp, stride: 1}")
    train(2, config, functools.partial(stopping_after, 2))
    assert_same_run(metrics := train(1, config), plain_peft(config).train())
    loss = pytest.approx(metrics[-1]["eval_loss"], rel=1e-3)
    for name, adapter in {"merged": False, "adapter": True}.items():
        with caplog.at_level(logging.INFO, "vidllm.export"):
            vidllm.export_model(config.output_dir, tmp_path / name, adapter)
        assert vidllm.evaluate(tmp_path / name, config)["eval_loss"] == loss
        change = re.search(r"would move by ([\d.]+)% of their", (tmp_path / name / "README.md").read_text())
        assert 1 < float(change[1]) < 100
    for lora in ([], ["model.lora=null"]):  # The adapters train on, or are merged into the values that they know.
        start = f"model={{init_from: {config.output_dir}}}", *lora, "train.steps=1", "train.batch_size=8"
        assert train(1, configure(*start))[0]["loss"] == loss


@pytest.mark.parametrize("name", ["qwen3_vl", *exhaustive("qwen2_5_vl", "qwen3_5", "internvl", "smolvlm")])
def test_a_released_models_exports_give_the_trained_loss_in_transformers(train, released, model, data, tmp_path, name):
    settings = source(tmp_path, ROWS, data, "eval"), "eval.max_new_tokens=0", "train.steps=2", "train.lr={llm: 1e-2}"
    loss = pytest.approx(train(2, config := released(name, *NF4, *settings))[-1]["eval_loss"], rel=1e-3)
    vidllm.export_model(config.output_dir, tmp_path / "merged")
    vidllm.export_model(config.output_dir, tmp_path / "adapter", adapter=True)
    stock = Stock(model(name))
    # bitsandbytes' kernel for inference on a CPU does not take such small layers.
    card = run_the_cards_example(tmp_path / "adapter", model(name), data / "5s.mp4", up_to="output =")
    stock.model = card["model"].to("cpu").train()
    with torch.no_grad():
        assert [own.loss(ROWS, data).item() for own in (Stock(tmp_path / "merged"), stock)] == [loss] * 2


def test_bf16_and_dpo(train, configure, data, tmp_path):
    settings = *NF4, source(tmp_path, PAIRS, data), *DPO, "train.steps=2"
    assert_same_run(train(2, configure(*settings, "train.precision=bf16")), train(1, configure(*settings)), 5e-2)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ((NF4[1],), "weights of 4 bits cannot train"),
        ((*NF4, *OFFLOAD), "goes with neither zero.offload_params nor NVMe"),
        ((*NF4, "model.llm=mixtral"), "does not cover the experts"),
        ((*NF4, "model.llm=gpt2"), "needs linear layers"),
    ],
)
def test_what_cannot_work_is_refused(train, configure, model, settings, problem):
    with pytest.raises(VidllmError, match=problem):
        train(1, configure(*(f"model.llm={model(own[10:])}" if "model.llm=" in own else own for own in settings)))
