"""Real launcher runs, ended as schedulers and people end them."""

import os
import random
import signal
import subprocess
import time
import uuid

import psutil

from support.launching import command
from support.ranks import TIMEOUT, Job, marked
from support.runs import OFFLOAD, assert_same_run, read_lines

RUN = "train.steps=14", "train.batch_size=3", "data.shuffle=true", "train.schedule=cosine", "checkpoint.every=2"


def wait_for(condition, process):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.stderr.read()
        time.sleep(0.002)


def test_kills_at_random_moments_on_changing_ranks(train, configure, config_file, tmp_path):
    chance, mark, settings = random.Random(0), uuid.uuid4().hex, (*RUN, *OFFLOAD, f"output_dir={tmp_path}")
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    options["env"] = os.environ | {"VIDLLM_TEST_JOB": mark}
    for count, saved, moment in [(2, 2, "training"), (1, 4, "saving"), (3, 8, "Ctrl-C")]:
        with subprocess.Popen(command("deepspeed", config_file, *settings, count=count), **options) as launcher:
            wait_for((tmp_path / f"checkpoint-{saved}").exists, launcher)
            if count == 1:
                wait_for(lambda: any(tmp_path.glob(".checkpoint.partial*/engine")), launcher)
            else:
                time.sleep(chance.uniform(0, 0.3))
            if moment == "Ctrl-C":
                os.killpg(launcher.pid, signal.SIGINT)
            else:
                for process in [*psutil.Process(launcher.pid).children(recursive=True)[::-1], launcher]:
                    process.kill()
        assert launcher.returncode and marked(mark) == [] and not (tmp_path / "checkpoint-14").exists()
    subprocess.run(command("deepspeed", config_file, *settings), check=True, **options)
    assert_same_run(read_lines(tmp_path / "metrics.jsonl"), train(1, configure(*RUN)), 1e-4)
    assert sorted(path.name for path in tmp_path.glob("*checkpoint*")) == ["checkpoint-12", "checkpoint-14"]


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


def test_a_warning_signal_to_the_launcher_and_its_ranks_leaves_a_checkpoint(config_file, tmp_path):
    mark, settings = uuid.uuid4().hex, ("train.steps=100000", f"output_dir={tmp_path}")
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "env": os.environ | {"VIDLLM_TEST_JOB": mark}}
    with subprocess.Popen(command("deepspeed", config_file, *settings), **options) as launcher:
        wait_for(lambda: (file := tmp_path / "metrics.jsonl").exists() and file.stat().st_size, launcher)
        for process in [*psutil.Process(launcher.pid).children(recursive=True)[::-1], launcher]:
            process.send_signal(signal.SIGUSR1)
        assert marked(mark, patience=120) == []
    assert (tmp_path / f"checkpoint-{len(read_lines(tmp_path / 'metrics.jsonl'))}").is_dir()
