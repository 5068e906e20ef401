import re
import subprocess
import sys
from pathlib import Path

import pytest

from vidllm.config import Config, PerceiverConfig
from vidllm.config.loading import as_config, load_config, to_yaml
from vidllm.errors import VidllmError
from vidllm.training.preflight import check_run


@pytest.fixture
def load(tmp_path):
    def run(text, *overrides):
        (tmp_path / "run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "run.yaml", overrides)

    return run


def test_scientific_notation_is_a_number(load):
    config = load("train: {lr: {llm: 1e-5}, max_tokens: 1e4}\nmodel: {llm_config: {rope_theta: 1e6}}", "train.eps=1e-6")
    assert (config.train.lr.llm, config.train.max_tokens, config.train.eps) == (1e-5, 10000, 1e-6)
    assert config.model.llm_config == {"rope_theta": 1e6}
    assert config.train.lr.connector is None


def test_overrides_reach_lists_and_replace_mappings(load):
    text = "data: {train: [{path: a}, {path: b}]}\nmodel: {connector: {type: mlp, stride: 3}, lora: null}"
    config = load(
        text,
        "data.train.1.path=c",
        "data.train[0].media_root=m",
        "model.connector={type: perceiver}",
        "model.lora.rank=4",
    )
    assert [(source.path, source.media_root) for source in config.data.train] == [("a", "m"), ("c", None)]
    assert (config.model.connector.type, config.model.lora.rank) == ("perceiver", 4)


@pytest.mark.parametrize(
    "text", ["0123", "2026_01_02", "12:30", "run #2", "1e3", "1.10", "*.json", "{a,b}.json", "[v2]a", "a: b"]
)
def test_an_override_keeps_the_text_that_was_typed(load, text):
    config = load("data: {train: [{path: a}]}", f"output_dir={text}", f"data.train.0.path={text}", f"log.wandb={text}")
    assert (config.output_dir.name, config.data.train[0].path, config.log.wandb) == (text, text, text)
    assert load(to_yaml(config)) == config


def test_text_stays_text_in_files_and_mappings_and_numbers_are_decimal(load):
    text = "output_dir: 0123\nseed: 010\nlog: {wandb: a}\nmodel: {llm_config: {rope_theta: 1e6, use_cache: no}}"
    config = load(text, "data.train=[{path: 1.10, name: no, ignore: [007]}]", "train.steps=0100", "log.wandb=null")
    [source] = config.data.train
    assert (config.output_dir.name, source.path, source.name, source.ignore) == ("0123", "1.10", "no", ["007"])
    assert (config.seed, config.train.steps, config.log.wandb) == (10, 100, None)
    assert config.model.llm_config == {"rope_theta": 1e6, "use_cache": False}
    assert load("seed: 3", "output_dir='a b'", "log.wandb=run-${seed}").log.wandb == "run-3"


def test_merge_keys_and_thousands_of_sources(load):
    text = "data:\n  train:\n  - &first {path: a, name: 01, weight: 2}\n" + "  - {<<: *first, path: b}\n" * 2500
    sources = load(text).data.train
    assert (len(sources), sources[-1].path, sources[-1].name, sources[-1].weight) == (2501, "b", "01", 2)


@pytest.mark.parametrize(
    ("text", "overrides", "frozen"),
    [
        ("", ["train.lr.llm=1e-4"], ["connector"]),
        ("", ["train.lr={connector: 1e-4}"], ["llm"]),
        ("", ["train.lr.llm=1e-4", "train.lr.connector=null"], []),
        ("train: {lr: {llm: 1e-5}}", ["train.lr.llm=1e-4"], []),
        ("", ["train.steps=3"], []),
    ],
)
def test_an_override_that_drops_a_default_rate_says_so(load, warnings, text, overrides, frozen):
    load(text, *overrides)
    assert [re.search(r"the (\w+) is frozen", warning)[1] for warning in warnings] == frozen


def test_the_saved_config_reads_back_the_same(load):
    config = load("model: {connector: {type: llama_vid}, lora: {}}\ntrain: {eps: 1e-9}\nzero: {offload_params: cpu}")
    assert load(to_yaml(config)).model_dump() == config.model_dump()


def test_a_windows_editor_changes_nothing(load):
    assert load(b"\xef\xbb\xbfseed: 3\r\ntrain:\r\n  steps: 4\r\n") == load("seed: 3\ntrain: {steps: 4}")


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("train: {lr: {conector: 1e-3}}", [], "train.lr.conector is not a setting. Did you mean train.lr.connector?"),
        ("", ["train.max_steps=3"], "Did you mean train.steps?"),
        ("", ["trian.steps=3"], "trian is not a setting. Did you mean train?"),
        ("", ["model.tower=[]"], "model.tower list should have at least 1 item, not 0."),
        ("max_frames: 3", [], "Did you mean video.max_frames?"),
        ("data: {train: [{path: a, mediaroot: b}]}", [], "Did you mean data.train.0.media_root?"),
        ("model: {connector: {strid: 3}}", [], "Did you mean model.connector.stride?"),
        ("model: {connector: {type: perceiver, stride: 3}}", [], "belongs to another connector type"),
        ("model: {connector: {type: qformer}}", [], "The known ones are mlp, perceiver, llama_vid"),
        ("train: {steps: many}", [], "train.steps should be a valid integer, not 'many'"),
        ("train: {steps: true}", [], "train.steps should be a number, not True"),
        ("train: {batch_size: 0}", [], "train.batch_size should be greater than 0"),
        ("train: {lr: 1e-5}", [], "train.lr should be a mapping of settings"),
        ("train: {lr: {llm: .nan}}", [], "train.lr.llm should be greater than or equal to 0, not nan"),
        ("train: {lr: {}}", [], "nothing to train"),
        ("train: {steps: 3, epochs: 1}", [], "both steps and epochs"),
        ("zero: {offload_params: gpu}", [], "should be 'none', 'cpu' or 'nvme', not 'gpu'"),
        ("data: {train: [{media_root: a}]}", [], "data.train.0.path is required"),
        ("seed: 1\nseed: 2", [], "run.yaml:2: not valid YAML: found duplicate key"),
        ("seed: 1\ntrain:\n\tsteps: 2", [], "run.yaml:3: not valid YAML: the line has a tab"),
        ("train:\n  steps: 2,\n", [], "Remove the trailing comma"),
        ("output_dir: 'a',\nseed: 1", [], "run.yaml:1: not valid YAML: the line has a trailing comma"),
        ("train.steps: 5", [], "dotted key, which only an override may have. In a file, nest it: train: {steps: ...}"),
        ("train: {lr.llm: 5}", [], "nest it: lr: {llm: ...}"),
        ("extends: other.yaml", [], "The settings here are base, checkpoint,"),
        ("data: {train: [{path: *.json}]}", [], "Put a value that starts with * in quotes"),
        ("data: {train: [{path: a, templates: {video: {{ b }}}}]}", [], "Put a template in quotes"),
        ("data:\n  train:\n  - templates:\n      video: {{ id }}.mp4", [], "Put a template in quotes"),
        ("log: {wandb: no}", [], "or null to turn it off"),
        ("", ["output_dir=${{ a }}"], "write \\${ for those characters"),
        ("a: &a [*a]", [], "nested over 64 levels"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30)), [], "aliases"),
        ("model: {chat_template_kwargs: {tokenize: true}}", [], "not an argument that you can set"),
        ("seed: !!python/object/apply:os.getpid []", [], "not valid YAML"),
        ("seed: ${nowhere}", [], "nowhere"),
        ("- a", [], "holds a list"),
        ("seed: 1".encode("utf-16"), [], "not UTF-8"),
        ("a: " + "[" * 2000 + "]" * 2000, [], "run.yaml"),
        ("", ["--steps"], "Write key.path=value"),
        ("data: {train: []}", ["data.train.3.path=a"], "Cannot apply"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes_are_explained(load, text, overrides, message):
    with pytest.raises(VidllmError) as caught:
        load(text, *overrides)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train.0.path={data}/trian.json", "Did you mean train.json?"),
        ("data.train.0.media_root={data}/nowhere", "data.train.0.media_root"),
        ("model.llm={data}/nowhere", "model.llm"),
        ("model.chat_template=nowhere.jinja", "model.chat_template"),
        ("model.tower=null", "needs model.llm and model.tower"),
    ],
)
def test_wrong_paths_are_explained(configure, data, override, message):
    with pytest.raises(VidllmError) as caught:
        check_run(configure(override.format(data=data)))
    assert message in str(caught.value)


@pytest.mark.parametrize("override", ["train.stepz=3", "data.train.0.path=nowhere.json"])
def test_a_mistake_is_reported_before_torch_is_imported(config_file, tmp_path, override):
    command = [sys.executable, "-X", "importtime", "-m", "vidllm", "train", "--config", config_file, override]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    said = [line for line in done.stderr.splitlines() if not line.startswith("import time:")]
    assert (done.returncode, len(said)) == (1, 1)
    assert " torch" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_config_changes_its_base(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "train: {batch_size: 3, clip: 2, lr: {connector: 1, llm: 1}}\nseed: ${train.batch_size}"
    )
    (tmp_path / "b.yaml").write_text("base: a.yaml\ntrain: {batch_size: 5, lr: {llm: 0.5}}")
    config = load_config(tmp_path / "b.yaml")
    assert (config.seed, config.train.clip, config.train.lr.connector, config.train.lr.llm) == (5, 2, None, 0.5)
    (tmp_path / "a.yaml").write_text("base: b.yaml")
    with pytest.raises(VidllmError, match="circle"):
        load_config(tmp_path / "b.yaml")


def test_a_config_that_was_changed_in_python_is_checked_and_keeps_what_was_left_unset():
    config = Config(model={"connector": PerceiverConfig()})
    config.output_dir, config.train.lr.tower, config.data.train = "runs/x", 1e-6, [{"path": "a.json"}]
    checked = as_config(config)
    assert checked.output_dir == Path("runs/x").absolute() and checked.data.train[0].path == "a.json"
    assert checked.train.lr.model_dump() == {"connector": 1e-3, "llm": 1e-5, "tower": 1e-6}
    assert checked.model.connector == PerceiverConfig(type="perceiver")
    assert checked.model.model_fields_set == {"connector"} and not checked.video.model_fields_set
    assert Config().train.lr.tower is None
    config.train.lr.llm = -1
    with pytest.raises(VidllmError, match=r"train\.lr\.llm should be greater than or equal to 0"):
        as_config(config)
    with pytest.raises(VidllmError, match=r"Did you mean train\.steps"):
        as_config({"train": {"step": 1}})
