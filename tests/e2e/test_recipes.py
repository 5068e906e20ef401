"""Every shipped recipe runs, with tiny models and data put in by override."""

import json

import open_clip
import pytest
from typer.testing import CliRunner

from support.data import source
from support.families import FAMILIES
from support.launching import ROOT
from support.questions import PAIRS, QUESTIONS, plain_dpo
from support.reference import Reference
from support.rollouts import TIME_R1, VIDEO_R1
from support.runs import assert_same_run, exhaustive, read_lines
from support.stock import Stock
from vidllm.cli import app
from vidllm.config.loading import load_config
from vidllm.export.exporter import export_model

SMALL = "train.steps=2", "train.batch_size=4", "log.tensorboard=false"
# What the references do.
IN_ORDER = "data.shuffle=false", "train.precision=fp32", "train.warmup=0", "train.schedule=constant", "train.eps=1e-5"
# In each chain, a recipe starts from the one before it.
CHAINS = [
    ["llava_stage1", "llava_stage2"],
    ["llama_vid_stage1", "llama_vid_stage2", "llama_vid_stage3"],
    *(
        [name]
        for name in [
            "onevision_video",
            "llava_video",
            "apollo",
            "finetune_onevision",
            "lora_24gb",
            "qlora",
            "open_clip",
            "hearing",
        ]
    ),
    ["nvme"],
]


@pytest.fixture(scope="module")
def onevision(train, configure, tmp_path_factory):
    train(1, config := configure("train.steps=1"))
    export_model(config.output_dir, folder := tmp_path_factory.mktemp("onevision"))
    return folder


def chain_case(chain):
    marks = [] if chain == CHAINS[0] else [pytest.mark.nvme if chain == ["nvme"] else pytest.mark.exhaustive]
    return pytest.param(chain, marks=marks, id=chain[-1])


@pytest.mark.parametrize("chain", list(map(chain_case, CHAINS)))
def test_two_steps_equal_those_of_plain_torch(train, model, onevision, data, tmp_path, chain):
    start, before = onevision, None
    for name in chain:
        recipe = load_config(file := ROOT / f"configs/{name}.yaml")
        overrides = [f"output_dir={tmp_path / name}", f"data.train=[{{path: {data / 'train.json'}}}]", "data.workers=1"]
        if recipe.model.init_from:
            assert before is None or before.output_dir.match(recipe.model.init_from)
            overrides.append(f"model.init_from={start}")
        else:
            if from_open_clip := recipe.model.towers[0].startswith("open_clip:"):
                assert open_clip.is_pretrained_cfg(*recipe.model.tower.partition(":")[2].split("/"))
            overrides += [
                f"model.llm={model('qwen2')}",
                f"model.tower={model('open_clip' if from_open_clip else 'clip')}",
            ]
            overrides += [
                f"model.audio_tower={model('whisper')}",
                "video.num_frames=null",
                "data.holdout=null",
                "data.cache=null",
                "train.epochs=null",
            ] * (name == "hearing")
            overrides += [f"model.connector.bert={model('instructblip')}"] * ("llama_vid" in name)
        config = load_config(file, [*overrides, *SMALL, *IN_ORDER])
        metrics = train(2, config)
        # The reference starts only from separate parts in transformers' format.
        if recipe.model.init_from or recipe.model.quantize or from_open_clip:
            plain = ["zero={stage: 0}", "train.kernels=plain", f"output_dir={tmp_path / 'plain' / name}"]
            assert_same_run(metrics, train(1, load_config(file, [*overrides, *SMALL, *IN_ORDER, *plain])))
        else:
            assert_same_run(metrics, Reference(config).train())
        assert {key[3:] for key in metrics[0] if key[:3] == "lr_"} == set(recipe.train.lr.model_dump(exclude_none=True))
        start, before = tmp_path / name, recipe


FAMILY_RECIPES = [
    f"{name}_{kind}"
    for name in FAMILIES
    if name not in ("qwen3_5_moe", "glm4v_moe", "glm46v", "gemma4_moe", "gemma4_unified", "minicpmv4_7")
    for kind in ("lora", "full")
]


@pytest.mark.parametrize("name", [FAMILY_RECIPES[0], *exhaustive(*FAMILY_RECIPES[1:])])
def test_a_pretrained_models_recipe_trains_as_its_transformers_class(train, model, data, tmp_path, name):
    tiny_model = model(name.rpartition("_")[0])
    overrides = [f"output_dir={tmp_path}", f"data.train=[{{path: {data / 'train.json'}}}]", "data.workers=1"]
    overrides += [f"model.init_from={tiny_model}", *SMALL, *IN_ORDER, "video={}"]
    config = load_config(ROOT / f"configs/{name}.yaml", overrides)
    assert_same_run(train(2, config), with_adapters(Stock(tiny_model), config).train(config))


def with_adapters(reference, config):
    if lora := config.model.lora:
        reference.add_adapters(lora, config.seed)
    return reference


@pytest.mark.parametrize(("name", "rows"), [("shared_questions", QUESTIONS), ("dpo", PAIRS)])
def test_the_recipes_that_share_a_video_start_at_the_reference_loss(train, model, data, tmp_path, name, rows):
    overrides = [f"output_dir={tmp_path}", source(tmp_path, rows, data), "data.workers=1", *SMALL, *IN_ORDER]
    overrides += ["train.batch_size=6", f"model.init_from={model('qwen3_vl')}", "video={}"]
    config = load_config(ROOT / f"configs/{name}.yaml", overrides)
    reference = plain_dpo(config) if name == "dpo" else Stock(model("qwen3_vl"))
    assert train(2, config)[0]["loss"] == pytest.approx(reference.loss(rows, data).item(), rel=1e-4)


RL_RECORDS = {"video_r1": VIDEO_R1, "time_r1": TIME_R1, "grpo": {"video": "3s.mp4", "question": "Why?", "answer": "so"}}


@pytest.mark.parametrize("name", ["time_r1", *exhaustive("video_r1", "grpo", "distill")])
def test_the_recipes_that_sample_read_their_records_and_take_steps(train, model, data, tmp_path, name):
    (tmp_path / "records.json").write_text(json.dumps([RL_RECORDS.get(name, {"video": "3s.mp4"})] * 4))
    overrides = [f"output_dir={tmp_path / 'run'}", *SMALL, *IN_ORDER, "data.workers=1", "log.rollouts_every=1"]
    overrides += [f"data.train.0.path={tmp_path / 'records.json'}", f"data.train.0.media_root={data}", "video={}"]
    overrides += [f"model.init_from={model('qwen2_5_vl')}", "train.objective.max_new_tokens=4", "train.epochs=null"]
    overrides += ["data.holdout=null", "data.cache=null"]
    overrides += [f"train.objective.teacher={model('qwen2_5_vl')}"] * (name == "distill")
    config = load_config(ROOT / f"configs/{name}.yaml", overrides)
    assert [(row["records"], row["skipped"]) for row in train(1, config)] == [(4, 0)] * 2
    lines = read_lines(config.output_dir / "rollouts/step-1.jsonl")
    assert len(lines) == 4 * config.train.objective.answers_each
    if "_r1" in name:
        assert lines[0]["question"].endswith("</answer>.") and lines[0]["format_reward"] == 0
        assert ("B. blue" if name == "video_r1" else "A ball rolls.") in lines[0]["question"]
        assert (
            "format: 1 in 4 records"
            in CliRunner()
            .invoke(
                app, ["check", "--config", str(config.output_dir / "config.yaml"), "train.objective.max_new_tokens=99"]
            )
            .stdout
        )


def test_no_recipe_is_left_out():
    names = {file.stem for file in (ROOT / "configs").glob("*.yaml")}
    assert names == {
        "base",
        "clips",
        "demo",
        "released_lora",
        "released_full",
        "shared_questions",
        *("dpo", "distill", *RL_RECORDS),
        *FAMILY_RECIPES,
        *(name for chain in CHAINS for name in chain),
    }
