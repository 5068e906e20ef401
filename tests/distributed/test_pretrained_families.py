"""Released models train on real ranks as their stock classes do, and come back out as those classes."""

import functools
import json
import re
import shutil

import peft
import pytest
import torch
import transformers as tf

import vidllm
from support.data import ROWS, llava_row, source
from support.families import ONE_OF_EACH, in_bf16, some, stock_class
from support.faults import stopping_after
from support.runs import OFFLOAD, assert_same_run, exhaustive, read_lines
from support.stock import Stock, run_the_cards_example
from vidllm.cli.init import init

pytestmark = pytest.mark.nccl

ALL_PARTS = "train.lr={connector: 1e-2, llm: 3e-3, tower: 1e-3}"
TIME_TOKENS = [f"<t{number}>" for number in range(8)]  # More than Qwen's spare rows.
WITH_TIMES = [
    llava_row("when", "3s.mp4", "<video>\nwhen after <t0>?", "<t2> and <t7>"),
    llava_row("text", "", "why?", "it is <t2>"),
    *ROWS[4:6],
]


@pytest.mark.parametrize("name", some(*ONE_OF_EACH))
def test_two_ranks_with_offload_train_evaluate_and_export_as_the_stock_model(
    train, released, model, data, tmp_path, name
):
    rows = [ROWS[0], ROWS[1], ROWS[4], ROWS[6], ROWS[7]]
    config = released(name, *OFFLOAD, source(tmp_path, rows, data, "eval"), "eval.max_new_tokens=4")
    stock = Stock(model(name))
    metrics = train(2, config)
    assert_same_run(metrics, stock.train(config))
    with torch.no_grad():
        assert metrics[-1]["eval_loss"] == pytest.approx(stock.loss(rows, data).item(), rel=1e-3)

    out = tmp_path / "out"
    assert vidllm.export_model(config.output_dir, out) == "transformers"
    assert str(config.output_dir) not in (out / "config.json").read_text()
    exported, chat = Stock(out, as_stored=True), vidllm.load(out, "cpu")
    assert type(exported.model) is type(stock.model)
    with torch.no_grad():
        assert exported.loss(rows, data).item() == pytest.approx(metrics[-1]["eval_loss"], rel=1e-3)
    answers = [chat.loaded.processor.chat.decode(exported.answer(row, data, 4)) for row in rows]
    assert [line["prediction"] for line in read_lines(config.output_dir / "eval" / "step-4.jsonl")] == answers
    assert chat.chat(data / "9s.mp4", "what is in the video?", 4) == answers[0]


@pytest.mark.parametrize("name", some("qwen2_5_vl", "smolvlm"))
@pytest.mark.one_case
def test_a_trained_tower_resumes_on_other_ranks_without_the_original(train, released, model, data, tmp_path, name):
    original = shutil.copytree(model(name), tmp_path / "original")
    settings = f"model.init_from={original}", ALL_PARTS, "video.fps=2", "video.max_frames=5"
    train(2, config := released(name, *settings), functools.partial(stopping_after, 2))
    shutil.move(original, tmp_path / "moved")
    again = released(name, *settings, f"output_dir={config.output_dir}", f"model.init_from={tmp_path / 'moved'}")
    stock = Stock(model(name), fps=2, max_frames=5)
    assert_same_run(train(1, again), stock.train(config))

    shutil.rmtree(tmp_path / "moved")
    vidllm.export_model(config.output_dir, tmp_path / "out")
    with torch.no_grad():
        loss = Stock(tmp_path / "out", fps=2, max_frames=5).loss(ROWS, data)
        assert loss.item() == pytest.approx(stock.loss(ROWS, data).item(), rel=1e-3)
    assert 4 <= len(Stock(tmp_path / "out", as_stored=True).sampled(data / "9s.mp4")[0]) <= 5


def with_adapter(original, adapter):
    """Return the original model with an adapter, by transformers and plain peft."""
    stock = Stock(original)
    stock.processor = tf.AutoProcessor.from_pretrained(adapter)
    if (tokens := len(stock.processor.tokenizer)) > stock.model.get_input_embeddings().num_embeddings:
        stock.model.resize_token_embeddings(tokens)
    stock.model = peft.PeftModel.from_pretrained(stock.model, adapter, is_trainable=True)
    return stock


@pytest.mark.parametrize("name", some("qwen3_vl"))
@pytest.mark.exhaustive
def test_adapters_on_both_sides_and_new_tokens_train_as_in_plain_peft(train, released, model, data, tmp_path, name):
    """The first stage's adapter is the second's start, and the reference's too."""
    rows = source(tmp_path, WITH_TIMES, data), source(tmp_path, WITH_TIMES, data, "eval"), "eval.max_new_tokens=0"
    lora = "model.lora={rank: 4, alpha: 8, tower: true}", f"model.add_tokens={json.dumps(TIME_TOKENS)}"
    first = released(name, *rows, *lora, ALL_PARTS, "train.steps=2", *OFFLOAD)
    train(2, first, functools.partial(stopping_after, 1))
    loss = pytest.approx(train(1, first)[-1]["eval_loss"], rel=1e-3)
    assert vidllm.export_model(first.output_dir, tmp_path / "adapter", adapter=True) == "adapter"
    vidllm.export_model(first.output_dir, tmp_path / "merged")
    stock = with_adapter(model(name), tmp_path / "adapter")
    with torch.no_grad():
        assert stock.loss(WITH_TIMES, data).item() == loss
        assert Stock(tmp_path / "merged").loss(WITH_TIMES, data).item() == loss
    card = run_the_cards_example(tmp_path / "adapter", model(name), data / "3s.mp4")
    said = vidllm.load(tmp_path / "adapter", "cpu").chat(data / "3s.mp4", "What happens in this video?", 2)
    assert card["answer"] == said
    assert len(stock.processor.tokenizer.encode("<t2><t7>")) == 2
    for exported in ("adapter", "merged"):
        assert vidllm.evaluate(tmp_path / exported, first)["eval_loss"] == loss

    second = released(name, *rows, f"model.init_from={first.output_dir}", ALL_PARTS, "train.steps=2")
    assert_same_run(metrics := train(2, second), stock.train(second))
    in_one_chunk = "video.chunk_frames=1000", "zero.config=null", f"output_dir={tmp_path / 'kept'}"
    kept = released(name, *rows, f"model.init_from={first.output_dir}", ALL_PARTS, "train.steps=2", *in_one_chunk)
    assert_same_run(train(1, kept), [(step["loss"], step["grad_norm"]) for step in metrics if "loss" in step])
    in_full = released(name, *rows, f"model.init_from={first.output_dir}", "model.lora=null", "train.steps=2")
    assert_same_run(metrics := train(1, in_full), Stock(tmp_path / "merged").train(in_full))
    assert vidllm.evaluate(in_full.output_dir, in_full)["eval_loss"] == pytest.approx(
        metrics[-1]["eval_loss"], rel=1e-3
    )


@pytest.mark.parametrize("name", some("qwen2_vl"))
@pytest.mark.parametrize(("rates", "saved"), [("{llm: 1e-2}", 0), *exhaustive(("{llm: 1e-2, tower: 1e-2}", 1))])
def test_an_adapter_holds_only_what_has_changed(train, released, model, data, tmp_path, name, rates, saved):
    settings = source(tmp_path, ROWS, data, "eval"), "eval.max_new_tokens=0", "train.steps=1"
    [metrics] = train(1, config := released(name, "model.lora={rank: 2}", f"train.lr={rates}", *settings))
    vidllm.export_model(config.output_dir, out := tmp_path / "adapter", adapter=True)
    modules = peft.LoraConfig.from_pretrained(out).modules_to_save or []
    assert sum("audio" not in module for module in modules) == saved
    with torch.no_grad():
        assert with_adapter(model(name), out).loss(ROWS, data).item() == pytest.approx(metrics["eval_loss"], rel=1e-3)
    assert vidllm.evaluate(out, config)["eval_loss"] == pytest.approx(metrics["eval_loss"], rel=1e-3)


@pytest.mark.parametrize("name", some("qwen3_5"))
@pytest.mark.exhaustive
def test_new_tokens_start_as_the_mean_and_train_with_the_whole_llm(train, released, model, data, tmp_path, name):
    config = released(
        name, source(tmp_path, WITH_TIMES, data), f"model.add_tokens={json.dumps(TIME_TOKENS)}", "train.steps=2"
    )
    stock = Stock(model(name))
    before = len(stock.processor.tokenizer)
    stock.processor.tokenizer.add_tokens(TIME_TOKENS)
    stock.model.resize_token_embeddings(before + len(TIME_TOKENS))
    per_layer = [module for key, module in stock.model.named_modules() if key.endswith("embed_tokens_per_layer")]
    for module in (stock.model.get_input_embeddings(), stock.model.get_output_embeddings(), *per_layer):
        module.weight.data[before:] = module.weight.data[:before].mean(0)
    train(2, config, functools.partial(stopping_after, 1))
    assert_same_run(train(1, config), stock.train(config))
    vidllm.export_model(config.output_dir, tmp_path / "out")
    with torch.no_grad():
        expected = stock.loss(WITH_TIMES, data).item()
        assert Stock(tmp_path / "out").loss(WITH_TIMES, data).item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", some("qwen3_vl_moe"))
@pytest.mark.exhaustive
def test_bf16_trains_and_exports(train, released, model, tmp_path, name):
    balance = ["train.router_aux_loss=0.001"] if name.startswith("qwen") and "moe" in name else []
    base = in_bf16(model(name), tmp_path / "base")
    config = released(
        name,
        f"model.init_from={base}",
        "train.precision=bf16",
        "train.steps=1",
        "train.batch_size=8",
        *balance,
        *OFFLOAD,
    )
    [metrics], [(loss, _)] = train(2, config), Stock(model(name)).train(config)
    assert metrics["loss"] == pytest.approx(loss, rel=2e-2) and ("router_aux_loss" in metrics) == bool(balance)
    vidllm.export_model(config.output_dir, tmp_path / "out")
    assert stock_class(tmp_path / "out").from_pretrained(tmp_path / "out").dtype == torch.bfloat16


@pytest.mark.parametrize(("name", "more"), [("smolvlm", []), *exhaustive(("qwen3_vl", ["model.quantize=nf4"]))])
def test_what_init_writes_for_a_gpu_trains_every_part(train, model, data, tmp_path, name, more):
    rows = [{"video": str(data / f"{seconds}s.mp4"), "label": f"c{seconds % 4}"} for seconds in (1, 3, 5, 9)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    given = f"output_dir={tmp_path / 'run'}", f"data.cache={tmp_path / 'cache'}", "data.holdout=null", "train.epochs=4"
    source = {"path": str(tmp_path / "a.json"), "question": "what?"}
    init(tmp_path / "run.yaml", "clips", model(name), source, False, [*given, *more, "train.precision=fp32"], 24)
    metrics = train(1, vidllm.load_config(tmp_path / "run.yaml"))
    assert metrics[-1]["loss"] < metrics[0]["loss"]
    vidllm.export_model(tmp_path / "run", tmp_path / "out")
    before, after = (
        stock_class(model(name)).from_pretrained(one).state_dict() for one in (model(name), tmp_path / "out")
    )
    changed = " ".join(key for key, weight in after.items() if not torch.equal(weight, before[key]))
    assert all(re.search(part, changed) for part in ("(vision_model|visual).*attn", "connector|merger", "q_proj"))
