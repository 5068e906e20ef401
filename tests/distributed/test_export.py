"""An export is the trained model, and needs nothing else."""

import json
import re
import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import vidllm
from support.data import ROWS
from support.reference import stock_loss
from support.runs import LORA, OFFLOAD, exhaustive
from vidllm.export import onevision
from vidllm.export.exporter import export_model


@pytest.mark.parametrize(
    ("llm", "tower", "more"),
    [
        ("llama", "siglip", []),
        ("qwen2", "clip", ["model.llm_config={rope_scaling: {rope_type: linear, factor: 4.0}}"]),
        *exhaustive(("mistral-untied", "clip-vision", ["model.tower_layer=-1", "train.lr.llm=null"])),
        ("qwen3-untied", "siglip", [LORA]),
        ("mixtral", "siglip", []),
        *exhaustive(("llama", "open_clip-squash", [])),
        ("llama", "open_clip-timm", ["model.tower_layer=1"]),
    ],
)
@pytest.mark.one_case
def test_stock_transformers_gives_the_trainers_loss(train, configure, model, data, tmp_path, llm, tower, more):
    rows = [ROWS[0], ROWS[1], ROWS[5], ROWS[7]]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    config = configure(
        *(f"model.llm={model(llm)}", f"model.tower={model(tower)}", *OFFLOAD, *more),
        *(f"data.train=[{{path: {tmp_path / 'rows.json'}, media_root: {data}}}]", "train.batch_size=4"),
        *("train.steps=3", "checkpoint.every=2"),
    )
    metrics = train(2, config)
    assert export_model(config.output_dir / "checkpoint-2", tmp_path / "out") == "onevision"
    vocabulary = tf.AutoConfig.from_pretrained(model(llm)).vocab_size
    assert stock_loss(tmp_path / "out", rows, data, vocabulary) == pytest.approx(metrics[2]["loss"], rel=1e-3)
    assert metrics[2]["loss"] < 0.98 * metrics[0]["loss"]
    # Spare rows are used, and none is ever taken away.
    grown = tf.AutoConfig.from_pretrained(tmp_path / "out").text_config.vocab_size - vocabulary
    assert grown == (0 if "qwen" in llm else 2)


@pytest.mark.parametrize(
    ("tower", "more", "kind"),
    [
        ("siglip", [], "onevision"),
        *exhaustive(("siglip", ["model.connector.stride=3", "train.lr.llm=null"], "bundle")),
        ("dinov2", [LORA], "bundle"),
        ("open_clip-longest", [], "bundle"),
        ("clip", ["model.connector={type: perceiver, tokens: 3, heads: 1, clip_frames: 2}"], "bundle"),
        ("clip", ["model.connector={type: llama_vid, bert: BASES/bert}", "video.timestamps=true"], "bundle"),
        *exhaustive(("clip", ["model.connector={type: llama_vid, bert: BASES/instructblip}"], "bundle")),
    ],
)
@pytest.mark.one_case
def test_an_export_stands_alone_and_continues_the_training(train, configure, model, data, tmp_path, tower, more, kind):
    weight_refs = tmp_path / "bases"
    for name in ("llama", tower, "bert", "instructblip"):
        shutil.copytree(model(name), weight_refs / name)
    more = [override.replace("BASES", str(weight_refs)) for override in more]
    video = [override for override in more if override.startswith("video.")]
    same_rows = ["train.batch_size=8", *OFFLOAD]
    config = configure(
        f"model.llm={weight_refs / 'llama'}",
        f"model.tower={weight_refs / tower}",
        *more,
        *same_rows,
        "train.steps=2",
        "checkpoint.every=1",
    )
    expected = train(2, config)[1]["loss"]
    answer = vidllm.load(config.output_dir / "checkpoint-1").chat(data / "5s.mp4", "what is it?", 8)
    assert export_model(config.output_dir / "checkpoint-1", tmp_path / "first") == kind
    moved = (tmp_path / "first").rename(tmp_path / "llava-qwen-lora")
    shutil.rmtree(weight_refs)
    shutil.rmtree(config.output_dir)

    assert vidllm.load(moved).chat(data / "5s.mp4", "what is it?", 8) == answer
    again = train(2, configure(f"model={{init_from: {moved}}}", *video, *same_rows, "train.steps=1"))
    # The two rows that a stock export adds to this vocabulary of 300 take their share of the softmax.
    assert again[0]["loss"] == pytest.approx(expected, rel=2e-3 if kind == "onevision" else 1e-5)


@pytest.mark.parametrize("start", ["", *exhaustive("checkpoint-2")])
def test_stage_two_starts_from_stage_ones_weights(train, configure, start):
    shared = "train.batch_size=8", *OFFLOAD
    unbroken = train(2, configure(*shared, "train.lr={connector: 1e-2}", "train.steps=3"))
    first = configure(*shared, "train.lr={connector: 1e-2}", "train.steps=2")
    train(2, first)
    assert not (first.output_dir / "checkpoint-2/llm").exists()
    second = train(3, configure(*shared, f"model.init_from={first.output_dir / start}", "train.steps=1"))
    assert second[0]["loss"] == pytest.approx(unbroken[2]["loss"], rel=1e-5)
    assert second[0]["grad_norm"] > 2 * unbroken[2]["grad_norm"]  # The LLM trains now.


def test_init_from_refuses_what_contradicts_it(train, configure, model):
    first = configure("train.lr={connector: 1e-2}", "train.steps=1")
    train(1, first)
    for override, message in [
        (f"model.llm={model('mistral')}", "built on other weights"),
        ("model.connector={type: perceiver}", "has a mlp connector"),
    ]:
        with pytest.raises(vidllm.VidllmError, match=message):
            train(2, configure(f"model.init_from={first.output_dir}", override))


@pytest.fixture(scope="module")
def trained(train, configure):
    config = configure("train.steps=2")
    train(1, config)
    return config.output_dir


def test_an_export_with_other_logits_is_not_written(trained, tmp_path, monkeypatch):
    real = onevision._assemble

    def without_newline(config, vision, connector, *rest):
        return real(config, vision, connector | {"newline": 0 * connector["newline"]}, *rest)

    monkeypatch.setattr(onevision, "_assemble", without_newline)
    with pytest.raises(vidllm.VidllmError, match="logits differ"):
        export_model(trained, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.smoke
def test_the_cards_examples_run_and_agree(trained, data, tmp_path, capsys):
    export_model(trained, tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    capsys.readouterr()
    answers = []
    for block in re.findall(r"```python\n(.*?)```", card, re.DOTALL):
        exec(block.replace("path/to/model", str(tmp_path / "out")).replace("video.mp4", str(data / "5s.mp4")), {})
        answers.append(capsys.readouterr().out)
    assert len(answers) == 2 and answers[0] == answers[1] and "Still images" in card


@pytest.mark.parametrize(
    ("llm", "precision", "reason"),
    [
        ("phi", "bf16", "no place for lm_head.bias"),
        ("phi", "fp32", "no place for lm_head.bias"),
        ("gpt2", "fp32", "tie"),
    ],
)
def test_an_llm_that_the_stock_class_cannot_hold_becomes_a_bundle(
    train, configure, model, tmp_path, caplog, llm, precision, reason
):
    train(1, config := configure(f"model.llm={model(llm)}", f"train.precision={precision}", "train.steps=1"))
    with caplog.at_level("INFO", "vidllm"):
        assert export_model(config.output_dir, tmp_path / "out") == "bundle" and reason in caplog.text
    saved, exported = (
        load_file(folder / "llm/model.safetensors") for folder in (config.output_dir / "checkpoint-1", tmp_path / "out")
    )
    assert saved.keys() == exported.keys() and all(torch.equal(saved[name], exported[name]) for name in saved)


def test_files_have_ordinary_permissions_and_the_card_names_no_local_path(trained, model, tmp_path):
    export_model(trained, tmp_path / "out")
    (tmp_path / "ordinary").touch()
    files = [
        file for folder in (tmp_path / "out", trained / "checkpoint-2") for file in folder.rglob("*") if file.is_file()
    ]
    assert {file.stat().st_mode for file in files} == {(tmp_path / "ordinary").stat().st_mode}
    card = (tmp_path / "out/README.md").read_text()
    assert "<code>llama</code>" in card and model("llama") not in card


def test_export_overwrites_nothing(tmp_path):
    (tmp_path / "precious").touch()
    with pytest.raises(vidllm.VidllmError, match="not empty"):
        export_model("anything", tmp_path)
    with pytest.raises(vidllm.VidllmError, match="is not a run folder"):
        export_model(tmp_path, tmp_path / "out")
