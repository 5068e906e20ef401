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
from support.launching import ROOT, command, run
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
    ours = ("step", "Saved", "Training", "Indexing", "Loading", "Preparing")
    assert [
        text for text in done.stdout.splitlines() if not text.startswith(ours) and "real_accelerator" not in text
    ] == []
    assert not done.stderr and "wandb" in log and "\r" not in done.stdout

    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx([row["loss"] for row in metrics])
    [offline] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert repr(metrics[-1]["loss"]).encode()[:12] in offline.read_bytes()


def test_a_terminal_gets_a_progress_bar(config_file, expected, tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    subprocess.run(command("vidllm", config_file, f"output_dir={tmp_path}"), stdout=theirs, stderr=theirs, check=True)
    screen = os.read(ours, 1 << 16).decode()
    assert re.search(r"\r100%\|.+\| 4/4  loss \d\.\d{4}  [\d,]+ tokens/s  00:00 left", screen)
    assert "step 4/4" not in screen
    assert_same_run(read_lines(tmp_path / "metrics.jsonl"), expected)


def test_a_wheel_trains_exports_and_answers_outside_the_checkout(config_file, expected, data, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "vidllm", source / "vidllm")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, source])
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert str(tmp_path) in run([sys.executable, "-c", "import vidllm; print(vidllm.__file__)"], **away).stdout

    run(command("torchrun", config_file, "output_dir=run"), **away)
    assert_same_run(read_lines(tmp_path / "run/metrics.jsonl"), expected)
    run([sys.executable, ROOT / "scripts/export.py", "run", "out"], **away)
    said = run(["vidllm", "chat", "out", "--video", data / "3s.mp4", "--prompt", "why?", "--max-new-tokens", 9], **away)
    assert (said.stdout, said.stderr) == (vidllm.load(tmp_path / "run").chat(data / "3s.mp4", "why?", 9) + "\n", "")
