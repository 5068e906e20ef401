"""Whole jobs, ended as schedulers and people end them."""

import contextlib
import os
import random
import signal
import subprocess
import time
import uuid
from functools import partial

import psutil
import pytest

from support.faults import terminated_in, terminated_twice
from support.launching import command
from support.ranks import TIMEOUT, Job, marked
from support.runs import OFFLOAD, assert_same_run, exhaustive, read_lines

RUN = "train.steps=14", "train.batch_size=3", "data.shuffle=true", "train.schedule=cosine", "checkpoint.every=2"


def wait_for(condition, is_alive):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert is_alive() and time.monotonic() < deadline
        time.sleep(0.002)


def test_kills_at_random_moments_on_changing_ranks(train, configure, tmp_path):
    chance, config = random.Random(0), configure(*RUN, *OFFLOAD, f"output_dir={tmp_path}")
    for count, saved, moment in [(2, 2, "training"), (1, 4, "saving"), (3, 8, "Ctrl-C")]:
        job = Job(count, config)
        wait_for((tmp_path / f"checkpoint-{saved}").exists, job.processes[0].is_alive)
        if moment == "saving":
            wait_for(lambda: any(tmp_path.glob(".checkpoint.partial*/engine")), job.processes[0].is_alive)
        else:
            time.sleep(chance.uniform(0, 0.3))
        for process in job.processes:
            os.kill(process.pid, signal.SIGINT if moment == "Ctrl-C" else signal.SIGKILL)
        assert all(job.wait()) and job.leftovers() == [] and not (tmp_path / "checkpoint-14").exists()
    assert_same_run(train(2, config), train(1, configure(*RUN)), 1e-4)
    assert sorted(path.name for path in tmp_path.glob("*checkpoint*")) == ["checkpoint-12", "checkpoint-14"]


@contextlib.contextmanager
def training_under_deepspeed(config_file, folder):
    """Yield the launcher once a step is done, and the mark of its processes."""
    mark, settings = uuid.uuid4().hex, ("train.steps=100000", f"output_dir={folder}")
    options = {"stdout": subprocess.DEVNULL, "env": os.environ | {"VIDLLM_TEST_JOB": mark}, "start_new_session": True}
    with subprocess.Popen(command("deepspeed", config_file, *settings), **options) as launcher:
        wait_for(
            lambda: (file := folder / "metrics.jsonl").exists() and file.stat().st_size, lambda: launcher.poll() is None
        )
        yield launcher, mark


@pytest.mark.exhaustive
def test_ctrl_c_on_the_launcher_leaves_no_process(config_file, tmp_path):
    with training_under_deepspeed(config_file, tmp_path) as (launcher, mark):
        os.killpg(launcher.pid, signal.SIGINT)
    assert launcher.returncode and marked(mark) == []


@pytest.mark.exhaustive
def test_a_second_job_in_the_folder_is_refused(configure):
    from vidllm.distributed.heartbeat import Heartbeat

    config = configure()
    first = Heartbeat(config.output_dir / "ranks", 0)
    second = Job(1, config)
    assert (
        second.wait() == [1] and f"Another job is running in {config.output_dir} (pid {os.getpid()}" in second.errors()
    )
    first.close()
    assert not (config.output_dir / "metrics.jsonl").exists()


@pytest.mark.exhaustive
def test_a_warning_signal_to_the_launcher_and_its_ranks_leaves_a_checkpoint(config_file, tmp_path):
    with training_under_deepspeed(config_file, tmp_path) as (launcher, mark):
        for process in [*psutil.Process(launcher.pid).children(recursive=True)[::-1], launcher]:
            process.send_signal(signal.SIGUSR1)
        assert marked(mark, patience=120) == []
    assert (tmp_path / f"checkpoint-{len(read_lines(tmp_path / 'metrics.jsonl'))}").is_dir()


@pytest.mark.parametrize("during", ["a step", *exhaustive("an evaluation")])
def test_sigterm_to_every_process_saves_the_step_and_loses_no_sample(train, configure, data, tmp_path, during):
    evaluated = f"data.eval=[{{path: {data / 'train.json'}}}]", "eval={every: 3, before_training: false}"
    config = configure(*RUN, *evaluated, "checkpoint.every=100", f"output_dir={tmp_path}")
    job = Job(2, config, partial(terminated_in, during))
    assert job.wait() == [128 + signal.SIGTERM] * 2 and job.leftovers() == []
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-3"]
    assert not (tmp_path / "eval").exists()
    assert_same_run(train(1, config), train(1, configure(*RUN)), 1e-4)
    assert (tmp_path / "eval/step-3.jsonl").exists() and not (tmp_path / "skipped.jsonl").read_text()


@pytest.mark.exhaustive
def test_a_second_sigterm_stops_at_once(configure, tmp_path):
    job = Job(1, configure(*RUN, "checkpoint.every=100", f"output_dir={tmp_path}"), terminated_twice)
    assert job.wait() == [128 + signal.SIGTERM] and "Stopped by SIGTERM" in job.errors()
    assert not list(tmp_path.glob("checkpoint-*"))
