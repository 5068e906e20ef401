"""The commands, as a user types them."""

import os
import pty
import re
import shutil
import subprocess
import sys
import termios

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import vidllm
from support.data import ROWS, source
from support.launching import ROOT, command, run
from support.ranks import free_port
from support.runs import OFFLOAD, assert_same_run, read_lines


@pytest.fixture(scope="module")
def expected(train, configure):
    return train(1, configure())


def test_deepspeed_launcher_and_what_it_records(config_file, expected, tmp_path):
    overrides = (
        f"output_dir={tmp_path}",
        *OFFLOAD,
        "log={tensorboard: true, wandb: tests}",
        "checkpoint={every: 1, keep: 2}",
    )
    done = run(command("deepspeed", config_file, *overrides), env=os.environ | {"WANDB_MODE": "offline"})
    metrics = read_lines(tmp_path / "metrics.jsonl")
    assert_same_run(metrics, expected)
    # 8 frames of 9 tokens, a newline and the text; then text alone.
    assert [(row["samples"], row["frames"]) for row in metrics] == [(2, 8), (2, 0), (2, 2), (2, 8)]
    assert all(row["tokens"] > row["labelled_tokens"] + 9 * row["frames"] for row in metrics)
    assert all(row["seconds"] >= row["data_wait"] >= 0 and row["peak_memory_gib"] > 0 for row in metrics)
    assert sorted(path.name for path in tmp_path.glob("*checkpoint*")) == ["checkpoint-3", "checkpoint-4"]
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["zero"]["offload_params"] == "cpu"
    assert yaml.safe_load((tmp_path / "deepspeed.json").read_text())["zero_optimization"]["stage"] == 3

    line = r"step 4/4  loss \d\.\d{4}  [\d,]+ tokens/s  00:00 left\n"
    log = (tmp_path / "train.log").read_text()
    assert len(re.findall(line, done.stdout)) == len(re.findall(line, log)) == 1
    ours = ("step", "Saved", "Training", "Indexing", "Loading", "Preparing", "Videos are sampled", "Of 50,984 weights")
    others = [text for text in done.stdout.splitlines() if not text.startswith(ours)]
    assert [text for text in others if not re.search(r"real_accelerator|\.\.\. \d+ s$", text)] == []
    assert not done.stderr and "wandb" in log and "\r" not in done.stdout

    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx([row["loss"] for row in metrics])
    [offline] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert repr(metrics[-1]["loss"]).encode()[:12] in offline.read_bytes()


@pytest.mark.exhaustive
def test_a_terminal_gets_a_progress_bar(config_file, expected, tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    subprocess.run(command("vidllm", config_file, f"output_dir={tmp_path}"), stdout=theirs, stderr=theirs, check=True)
    screen = os.read(ours, 1 << 16).decode()
    assert re.search(r"\r100%\|.+\| 4/4  loss \d\.\d{4}  [\d,]+ tokens/s  00:00 left", screen)
    assert "step 4/4" not in screen
    assert_same_run(read_lines(tmp_path / "metrics.jsonl"), expected)


PROGRAM = """
import json, sys
import vidllm

config = vidllm.load_config(sys.argv[1], sys.argv[2:])
with vidllm.Trainer(config) as trainer:
    next(trainer.steps())
    trainer.save()
result = vidllm.train(config)
vidllm.export_model(result.checkpoint, "out")
with open("figures.jsonl", "a") as file:
    file.write(json.dumps(vidllm.evaluate("out", config)) + "\\n")
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Return a folder into which the wheel is unpacked."""
    checkout = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "configs", checkout / "configs")
    shutil.copytree(ROOT / "vidllm", checkout / "vidllm", symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    run([sys.executable, "-c", "from setuptools import build_meta; build_meta.build_wheel('dist')"], cwd=checkout)
    shutil.unpack_archive(next(checkout.glob("dist/*.whl")), checkout / "site", "zip")
    return checkout / "site"


def test_the_wheel_has_all_the_packages_files_and_its_version(site):
    own_files = {path.relative_to(ROOT) for path in ROOT.glob("vidllm/**/*.*") if "__pycache__" not in path.parts}
    recipes = {f"vidllm/recipes/{path.name}" for path in ROOT.glob("configs/*.yaml")}
    assert [name for name in own_files | recipes if not (site / name).is_file()] == []
    version = run([sys.executable, "-m", "vidllm", "--version"], cwd=site).stdout.split()[1]
    assert (site / f"vidllm-{version}.dist-info").is_dir()


@pytest.mark.exhaustive
def test_a_program_under_a_launcher_trains_and_exports_from_the_wheel(config_file, expected, data, site, tmp_path):
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run([sys.executable, "-c", "import vidllm; print(vidllm.__file__)"], **away).stdout
    (tmp_path / "program.py").write_text(PROGRAM)
    overrides = "output_dir=run", source(tmp_path, ROWS[:3], data, "eval"), "eval.max_new_tokens=0"
    launcher = ["torchrun", "--nproc-per-node=2", f"--master-port={free_port()}"]
    run([*launcher, "program.py", config_file, *overrides], **away)
    metrics, figures = read_lines(tmp_path / "run/metrics.jsonl"), read_lines(tmp_path / "figures.jsonl")
    assert_same_run(metrics, expected)
    assert figures == [figures[0]] * 2 and figures[0]["eval_loss"] == pytest.approx(metrics[-1]["eval_loss"], rel=2e-3)


@pytest.mark.exhaustive
def test_the_chat_command_prints_only_the_answer(train, configure, data):
    train(1, config := configure("train.steps=1"))
    said = run(
        ["vidllm", "chat", config.output_dir, "--video", data / "3s.mp4", "--prompt", "why?", "--max-new-tokens", 9]
    )
    assert said.stdout == vidllm.load(config.output_dir).chat(data / "3s.mp4", "why?", 9) + "\n"
    assert re.fullmatch(r"(Loading .*\.\.\. \d+ s\n)*", said.stderr)


@pytest.mark.exhaustive
def test_the_python_pages_examples_run_in_a_notebook(config_file, data, tmp_path):
    import nbclient
    import nbformat

    page = (ROOT / "docs/python.md").read_text()
    plugin, *_ = blocks = re.findall(r"```python\n(.*?)```", page.partition("## Plug-ins")[2], re.DOTALL)
    (tmp_path / "my_plugins.py").write_text("\n".join(blocks))
    (tmp_path / "train.txt").write_text("1s.mp4|why?|red\n3s.mp4|what moves?|a ball\n")
    (tmp_path / "videos").symlink_to(data)
    settings = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    settings |= {"base": str(config_file), "output_dir": "runs/mine", "eval": settings["eval"] | {"max_new_tokens": 3}}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))
    cells = re.findall(
        r"```python\n(.*?)```", page.partition("## Plug-ins")[0].replace("steps=100", "steps=3"), re.DOTALL
    )
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.execute(notebook, cwd=tmp_path, kernel_name="python3")
    assert "register_connector" in plugin and "eval_word_recall" in read_lines(tmp_path / "runs/mine/metrics.jsonl")[-1]
    assert len(read_lines(tmp_path / "runs/second/metrics.jsonl")) > 1 and (tmp_path / "my-model/vidllm.json").is_file()
