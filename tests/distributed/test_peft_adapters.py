"""An adapter that another trainer has saved with peft is the model that peft makes of it."""

import json
import shutil

import peft
import pytest
import torch

import vidllm
from support.data import ROWS, source
from support.experts import STACKED
from support.runs import assert_same_run, exhaustive
from support.stock import Stock

IN_THE_LLM = r".*language_model.*\.(q|v|down)_proj"
IN_ATTENTION = r".*language_model.*\.(q|v)_proj"
KINDS = {
    "plain": {"target_modules": IN_THE_LLM},
    "rslora": {"target_modules": IN_THE_LLM, "use_rslora": True},
    "dora": {"target_modules": IN_THE_LLM, "use_dora": True},
    "patterns": {"target_modules": IN_THE_LLM, "rank_pattern": {"q_proj": 3}, "alpha_pattern": {"v_proj": 1}},
    "everywhere": {"target_modules": "all-linear", "exclude_modules": ["lm_head"]},
    "whole-modules": {"target_modules": IN_THE_LLM, "modules_to_save": ["merger"]},
    "experts": {"target_modules": IN_ATTENTION, "target_parameters": STACKED},
    "one-stack": {"target_modules": IN_ATTENTION, "target_parameters": STACKED[:1]},
    "experts-by-pattern": {
        "target_modules": IN_ATTENTION,
        "target_parameters": STACKED,
        "rank_pattern": {"down_proj": 1},
        "alpha_pattern": {"gate_up_proj": 2},
    },
}


def write_adapter(base, folder, kind):
    """Return the stock model with a random adapter, which is saved in the folder."""
    torch.manual_seed(0)
    stock = Stock(base)
    stock.model = peft.get_peft_model(stock.model, peft.LoraConfig(r=2, lora_alpha=5, **KINDS[kind]))
    for weight in (weight for weight in stock.model.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    stock.model.save_pretrained(folder)
    return stock


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("qwen3_vl", "plain"),
        ("qwen3_vl", "everywhere"),
        *exhaustive(*(("qwen3_vl", kind) for kind in ("rslora", "dora", "patterns", "whole-modules"))),
        *exhaustive(*(("qwen3_vl_moe", kind) for kind in ("experts", "one-stack", "experts-by-pattern"))),
        *exhaustive(("qwen2_5_vl", "everywhere")),
        *exhaustive(("internvl", "everywhere"), ("smolvlm", "everywhere"), ("qwen3_5", "everywhere")),
    ],
)
@pytest.mark.one_case
def test_it_evaluates_answers_trains_and_exports(train, released, model, data, tmp_path, name, kind):
    stock = write_adapter(model(name), adapter := tmp_path / "adapter", kind)
    with torch.no_grad():
        loss = pytest.approx(stock.loss(ROWS, data).item(), rel=1e-4)
        assert Stock(model(name)).loss(ROWS, data).item() != loss
    config = released(name, f"model.init_from={adapter}", "train.steps=1", "train.batch_size=8", "train.lr={llm: 0}")
    assert train(1, config)[0]["loss"] == loss
    evaluated = released(name, source(tmp_path, ROWS, data, "eval"), "eval.max_new_tokens=0")
    assert vidllm.evaluate(adapter, evaluated)["eval_loss"] == loss
    vidllm.export_model(config.output_dir, tmp_path / "out")
    with torch.no_grad():
        assert Stock(tmp_path / "out").loss(ROWS, data).item() == loss

    assistant = vidllm.load(adapter, "cpu")
    answer = assistant.loaded.processor.chat.decode(stock.answer(ROWS[0], data, 4))
    assert assistant.chat(data / "9s.mp4", "what is in the video?", 4) == answer
    records = {"path": data / "train.json"}
    assert vidllm.predict(adapter, records, tmp_path / "out.jsonl", max_new_tokens=4)[0]["prediction"] == answer.strip()


@pytest.mark.parametrize(("name", "kind"), [("qwen3_vl", "plain"), ("qwen3_vl_moe", "experts")])
def test_plain_lora_trains_on_as_in_peft(train, released, model, tmp_path, name, kind):
    stock = write_adapter(model(name), tmp_path, kind)
    config = released(name, f"model.init_from={tmp_path}", "train.lr={llm: 1e-2}")
    assert_same_run(train(2, config), stock.train(config))


def test_a_base_on_another_machine_is_named_or_found_beside_it(model, tmp_path):
    write_adapter(model("qwen3_vl"), adapter := tmp_path / "adapter", "plain")
    answer, file = vidllm.load(adapter, "cpu").chat(None, "why?", 3), adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "/elsewhere/base"}))
    with pytest.raises(vidllm.VidllmError, match="a peft adapter for /elsewhere/base, which is not here"):
        vidllm.load(adapter, "cpu")
    shutil.copytree(model("qwen3_vl"), tmp_path / "base")
    assert vidllm.load(adapter, "cpu").chat(None, "why?", 3) == answer
    shutil.copytree(model("qwen2_vl"), tmp_path / "base", dirs_exist_ok=True)
    with pytest.raises(vidllm.VidllmError, match="has weights that vidllm cannot put into"):
        vidllm.load(adapter, "cpu")
