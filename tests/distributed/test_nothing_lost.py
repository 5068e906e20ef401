"""No command overwrites a user's file, runs code from a checkpoint, or passes on a secret."""

import json
import os
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vidllm
from support.data import Trap, write_classes
from support.faults import stopping_after
from support.runs import read_lines
from vidllm.artifacts.checkpoints import checksum
from vidllm.cli.init import init
from vidllm.cli.preview import preview
from vidllm.config import Config
from vidllm.config.loading import load_config, to_yaml
from vidllm.distributed.launchers import use_local_kernel_cache
from vidllm.errors import VidllmError, without_secrets
from vidllm.report.page import write_report


@pytest.fixture(scope="module")
def run(train, configure, data):
    evaluated = f"data.eval=[{{path: {data / 'train.json'}}}]", "eval={every: 1, best: loss, max_new_tokens: 0}"
    config = configure(*evaluated, "checkpoint={every: 1, keep: 1}")
    train(1, config, partial(stopping_after, 3))
    return config


def copy_of(run, folder, *overrides):
    shutil.copytree(run.output_dir, folder / "run", symlinks=True)
    return load_config(folder / "run/config.yaml", [f"output_dir={folder / 'run'}", *overrides])


@pytest.mark.parametrize("name", ["config.yaml", "deepspeed.json", "metrics.jsonl"])
def test_a_run_keeps_the_users_files_in_its_folder(configure, tmp_path, name):
    (tmp_path / name).write_text("# Mine.\n")
    with pytest.raises(VidllmError, match=f"its own {name} .* one of yours"):
        vidllm.train(configure(f"output_dir={tmp_path}"))
    assert (tmp_path / name).read_text() == "# Mine.\n"


def test_pages_and_results_replace_only_their_own_kind(run, tmp_path):
    mine = tmp_path / "train.json"
    mine.write_text("[]")
    (tmp_path / "link").symlink_to(mine)
    commands = {
        "preview": lambda out: preview(run, out, 1),
        "report": lambda out: write_report([run.output_dir], out, 0),
        "evaluation": lambda out: vidllm.evaluate(run.output_dir, run, out),
    }
    for name, command in commands.items():
        for out in (mine, tmp_path / "link"):
            with pytest.raises(VidllmError, match=f"exists, and is not an? {name}"):
                command(out)
        command(tmp_path / name)
        command(tmp_path / name)
    assert mine.read_text() == "[]" and (tmp_path / "evaluation.1").is_file()


@pytest.mark.parametrize("count", [1, 2])
def test_resuming_runs_no_pickled_code(train, run, tmp_path, count):
    config = copy_of(run, tmp_path)
    checkpoint = config.output_dir / "checkpoint-3"
    [file] = checkpoint.glob("engine/*optim_states.pt")
    torch.save(Trap(str(tmp_path / "sprung")), file)
    manifest = json.loads((checkpoint / "vidllm.json").read_text())
    manifest["checksums"][f"engine/{file.name}"] = checksum(file)
    (checkpoint / "vidllm.json").write_text(json.dumps(manifest))
    with pytest.raises(VidllmError, match="could run code"):
        train(count, config)
    assert not (tmp_path / "sprung").exists()


def test_best_is_a_checkpoint_that_exists_after_its_metric_changes(ranks, run, tmp_path):
    config = copy_of(run, tmp_path, "eval.best_is=highest")
    [result] = ranks(1).run(vidllm.train, config)
    losses = {line["step"]: line["eval_loss"] for line in read_lines(config.output_dir / "metrics.jsonl")}
    kept = [step for step in losses if (config.output_dir / f"checkpoint-{step}").is_dir()]
    assert max(losses, key=losses.get) not in kept
    assert result.best == (config.output_dir / "best").resolve()
    assert result.best.name == f"checkpoint-{max(kept, key=losses.get)}"


def test_a_new_run_in_the_folder_has_no_best_of_the_old_one(train, run, tmp_path):
    config = copy_of(run, tmp_path, "eval.best=null", "checkpoint.keep=4")
    for checkpoint in config.output_dir.glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    train(1, config)
    assert not (config.output_dir / "best").is_symlink()
    assert "The last, at step 4" in write_report([config.output_dir], tmp_path / "page.html", 0).read_text()


def test_an_export_goes_into_the_working_folder_or_through_a_link_and_clears_a_killed_one(run, tmp_path, monkeypatch):
    for name in ("here", "target", ".target.abcd1234/export", ".target.of-yours/notes"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "link").symlink_to("target")
    monkeypatch.chdir(tmp_path / "here")
    for out in (".", tmp_path / "link"):
        vidllm.export_model(run.output_dir, out)
        assert Path(out, "vidllm.json").is_file()
    assert sorted(path.name for path in tmp_path.iterdir()) == [".target.of-yours", "here", "link", "target"]


def test_init_on_a_full_disk_leaves_no_file(tmp_path, model):
    clips = write_classes(tmp_path / "clips", {"red": 3, "blue": 3})
    write = partial(init, tmp_path / "run.yaml", "clips", model("qwen3_vl"), {"path": str(clips)}, True, [])
    full = mock.patch.object(Path, "write_bytes", lambda path, _: path.touch() or Path("/dev/full").write_text("x"))
    with full, pytest.raises(VidllmError, match="No space"):
        write()
    assert [path.name for path in tmp_path.iterdir()] == ["clips"]
    write()


@given(st.lists(st.sampled_from(["\\", "${", "x", "}", "???", "$"]), min_size=1, max_size=6).map("".join))
def test_a_runs_config_loads_whatever_its_question(tmp_path_factory, question):
    file = tmp_path_factory.mktemp("config") / "config.yaml"
    file.write_text(to_yaml(Config(data={"train": [{"path": "clips", "question": question}]})))
    assert load_config(file).data.train[0].question == question


def test_the_secrets_in_a_url_are_masked_and_nothing_else():
    url = "https://me:hunter2@example.org/a@b/{0..9}.tar?X-Amz-Signature=abc&v=1&token=def"
    masked = "https://***@example.org/a@b/{0..9}.tar?X-Amz-Signature=***&v=1&token=***"
    assert without_secrets(f"Cannot read {url} now") == f"Cannot read {masked} now"
    assert str(VidllmError(url)) == masked
    assert masked in to_yaml(Config(data={"train": [{"path": url}]}))


def test_tritons_cache_is_a_local_folder_of_the_users_unless_it_is_set(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(os, "environ", {"TRITON_CACHE_DIR": "mine"})
    use_local_kernel_cache()
    assert os.environ.pop("TRITON_CACHE_DIR") == "mine"
    use_local_kernel_cache()
    folder = Path(os.environ["TRITON_CACHE_DIR"])
    assert folder.parent == tmp_path and folder.stat().st_mode & 0o777 == 0o700
