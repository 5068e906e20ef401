"""vidllm as a library: it trains, exports and evaluates inside a user's process, and leaves that process as it was."""

import contextlib
import functools
import io
import json
import logging
import os
import shutil
import signal
import sys
import threading
import time
import types
from itertools import islice
from typing import AnyStr, Generic
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import vidllm
from support import plugin
from support.data import ROWS, source
from support.faults import stopping_after
from support.ranks import in_new_process
from support.reference import Reference
from support.runs import OFFLOAD, assert_same_run, read_lines
from vidllm.cli import main

pytestmark = pytest.mark.nccl


def state_of_the_process():
    return {
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "output": [sys.stdout, sys.stderr, os.fstat(1).st_ino, os.fstat(2).st_ino],
        "logging": [list(logging.getLogger("vidllm").handlers), logging.getLogger("vidllm").level],
        "random": torch.random.get_rng_state().tolist(),
    }


def leftovers():
    return {
        "environment": {k: v for k, v in os.environ.items() if k.startswith(("PATH", "MASTER", "OMP")) or "RANK" in k},
        "group": dist.group.WORLD,
        "linear": torch.nn.functional.linear,
        "generic modules": types.new_class("Later", (torch.nn.Module, Generic[AnyStr])).__parameters__,
        "children": [child for child in psutil.Process().children() if "decoder_process" in " ".join(child.cmdline())],
        "threads": [thread.name for thread in threading.enumerate() if "vidllm" in thread.name],
    }


def a_users_program(configs, own_group):
    if own_group:
        dist.init_process_group(
            "nccl" if torch.cuda.is_available() else "gloo", store=dist.HashStore(), rank=0, world_size=1
        )
    before, results = state_of_the_process() | leftovers(), []
    for config in configs:
        with vidllm.Trainer(config) as trainer:
            yielded = []
            for metrics in trainer.steps():
                assert state_of_the_process().items() <= before.items()
                yielded.append(metrics)
        assert state_of_the_process() | leftovers() == before
        results.append((yielded, trainer.result))
    return results


@pytest.mark.parametrize("own_group", [pytest.param(False, marks=pytest.mark.smoke), True])
@pytest.mark.one_case
def test_two_runs_in_one_process_leave_it_as_it_was(configure, plain, own_group):
    configs = [configure("zero.config=null"), configure(*(OFFLOAD if own_group else ["zero.stage=2"]))]
    for config, (yielded, result) in zip(configs, in_new_process(a_users_program, configs, own_group), strict=True):
        assert_same_run(yielded, plain())
        assert yielded == read_lines(config.output_dir / "metrics.jsonl")
        assert result == vidllm.TrainResult(yielded[-1], config.output_dir / "checkpoint-4", 4, finished=True)


def surviving_errors(bad, good):
    with pytest.raises(vidllm.VidllmError, match="samples were dropped"):
        vidllm.train(bad)
    with pytest.raises(vidllm.VidllmError, match="only inside its block"):
        next(vidllm.Trainer(good).steps())
    with vidllm.Trainer(good) as trainer:
        with (
            pytest.raises(vidllm.VidllmError, match="Another job is running"),
            mock.patch("vidllm.distributed.heartbeat._LOCK_SECONDS", 0),
        ):
            vidllm.train(good)
        next(trainer.steps())
        trainer.save()
        with (
            mock.patch("vidllm.distributed.zero.engine.Engine.step", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            next(trainer.steps())
        with pytest.raises(vidllm.VidllmError, match="interrupted"):
            trainer.save()
    with torch.no_grad():
        return vidllm.train(good), vidllm.train(good.output_dir / "config.yaml")


@pytest.mark.exhaustive
def test_errors_are_raised_and_the_process_can_go_on(configure, plain, data, tmp_path):
    bad = configure(source(tmp_path, [ROWS[5] | {"video": "train.json"}] * 2, data))
    resumed, again = in_new_process(surviving_errors, bad, good := configure())
    assert_same_run(read_lines(good.output_dir / "metrics.jsonl"), plain())
    assert resumed == again and resumed.metrics["step"] == 4


def stepping_by_hand(config, out):
    group, random = dist.group.WORLD, torch.get_rng_state()
    with vidllm.Trainer(config) as trainer:
        untrained = trainer.evaluate()
        first = list(islice(trainer.steps(), 1))
        assert trainer.save() == trainer.save() == config.output_dir / "checkpoint-1"
        rest = list(trainer.steps())
    time.sleep(0.5 if dist.get_rank() == 0 else 0)  # So the export is written by another rank.
    assert vidllm.export_model(config.output_dir, str(out)) == "onevision" and (out / "vidllm.json").is_file()
    with vidllm.Trainer(config) as finished:
        assert list(finished.steps()) == [] and finished.result == trainer.result
        assert finished.evaluate()["eval_loss"] == pytest.approx(rest[-1]["eval_loss"], rel=1e-5)
    vidllm.register_scorer("picky")(lambda _: float("nan") if dist.get_rank() else 1)
    config.eval.scorers = ["picky"]
    with pytest.raises(vidllm.VidllmError, match="picky gives nan"):
        vidllm.evaluate(out, config)
    config.eval.scorers = []
    evaluation = vidllm.evaluate(out, config)
    assert dist.group.WORLD is group and torch.equal(random, torch.get_rng_state())
    return untrained, first + rest, evaluation


def test_every_rank_of_a_users_group_steps_saves_exports_and_evaluates(ranks, configure, plain, model, data, tmp_path):
    llm = f"model.llm={model('qwen2')}"
    config = configure(llm, source(tmp_path, ROWS, data, "eval"), "eval.max_new_tokens=2")
    (untrained, metrics, exported), other = ranks(2).run(stepping_by_hand, config, tmp_path / "out")
    assert untrained["eval_loss"] == pytest.approx(Reference(config).loss(ROWS, data).item(), rel=1e-3)
    assert_same_run(metrics, plain(llm))
    assert exported["eval_loss"] == pytest.approx(metrics[-1]["eval_loss"], rel=1e-3)
    assert [line["id"] for line in exported.predictions] == [row["id"] for row in ROWS]
    assert other == (untrained, metrics, exported)


def using_the_model(folder, video, module):
    """Return the error without the plug-in, and the answer with it."""
    sys.path.insert(0, str(folder))
    os.chdir(folder)
    vidllm.plugins.CONNECTORS._entries.clear()
    with pytest.raises(vidllm.VidllmError) as caught:
        vidllm.load(folder)
    assert not (folder / "imported").exists()
    with (
        contextlib.redirect_stdout(said := io.TextIOWrapper(io.BytesIO(), write_through=True)),
        pytest.raises(SystemExit, match="0"),
    ):
        main(["chat", str(folder), f"--video={video}", "--prompt=why?", "--max-new-tokens=5", f"--plugin={module}"])
    return str(caught.value), said.buffer.getvalue().decode()


def test_a_users_connector_reader_and_scorer_train_resume_and_export(train, configure, data, tmp_path):
    rows, module = [ROWS[0], ROWS[5]], shutil.copy(plugin.__file__, tmp_path / "mine.py")
    lines = [
        "|".join([row["video"], *(turn["value"].replace("\n", "") for turn in row["conversations"])]) for row in rows
    ]
    (tmp_path / "train.bars").write_text("\n".join(lines))
    rows = json.loads(json.dumps(rows).replace("\\n", ""))
    own = f"[{{path: {tmp_path}/train.bars, format: bars, media_root: {data}}}]"
    settings = (
        f"plugins={module}",
        "model.connector={type: mean, gain: 2}",
        "eval={max_new_tokens: 5, scorers: extra_letters}",
    )
    reference = Reference(configure(*settings, source(tmp_path, rows, data)))
    config = configure(*settings, f"data.train={own}", f"data.eval={own}", *OFFLOAD)
    train(2, config, functools.partial(stopping_after, 2))
    assert_same_run(metrics := train(1, config), reference.train())
    answers = [reference.answer(row, data, 5) for row in rows]
    extra = [len(answer) - len(row["conversations"][1]["value"]) for answer, row in zip(answers, rows, strict=True)]
    assert metrics[-1]["eval_extra_letters"] == sum(extra) / 2

    out = tmp_path / "out"
    assert vidllm.export_model(config.output_dir, out) == "bundle"
    assert json.loads((out / "vidllm.json").read_text())["model"]["connector"] == {
        "type": "mean",
        "clip_frames": 2,
        "gain": 2,
    }
    expected = vidllm.load(out).chat(data / "1s.mp4", "why?", 5)
    for name in ("mean.py", "mine.py"):
        (out / name).write_text(f"open({str(out / 'imported')!r}, 'w')")
    refusal, answer = in_new_process(using_the_model, out, data / "1s.mp4", shutil.copy(module, tmp_path / "again.py"))
    assert "no connector 'mean'" in refusal and "--plugin" in refusal and answer == expected + "\n"
