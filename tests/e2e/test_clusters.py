"""What shared file systems and schedulers do to a healthy run does not end it."""

import concurrent.futures
import contextlib
import errno
import functools
import itertools
import os
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest

from support.faults import before_each_step, in_step_four
from support.ranks import Job
from support.runs import OFFLOAD, assert_same_run, family_and_strategy, read_lines
from vidllm.distributed.zero.setup import building_in
from vidllm.errors import VidllmError


@pytest.fixture(scope="module")
def expected(train, configure):
    return train(1, configure())


@contextlib.contextmanager
def locks_local_to_each_machine():
    with mock.patch("fcntl.flock"), before_each_step(lambda *_: time.sleep(0.3)):
        yield


@contextlib.contextmanager
def locked_files_cannot_be_read():
    """As on SMB."""
    import fcntl

    real = Path.read_text

    def read_text(path, *arguments, **options):
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return real(path, *arguments, **options)

    with (
        mock.patch.object(Path, "read_text", read_text),
        mock.patch("vidllm.distributed.shared_folder._SHARING_SECONDS", 1),
    ):
        yield


@contextlib.contextmanager
def flaky_file_system(trouble=None):
    """Two in three of the watchdog's calls fail. The updates after the first outlast train.timeout."""
    turns = itertools.count()

    def flaky(real):
        def call(*arguments, **options):
            if threading.current_thread().name == "vidllm-watchdog" and next(turns) % 3:
                raise OSError(errno.ESTALE, "Stale file handle")
            return real(*arguments, **options)

        return call

    updates = in_step_four(trouble) if trouble else before_each_step(lambda _, step: time.sleep(2.4 * (step > 1)))
    with mock.patch("os.fsync", flaky(os.fsync)), mock.patch("os.stat", flaky(os.stat)), updates:
        yield


@contextlib.contextmanager
def slow_save(growing=True):
    """Rank 0 takes longer than train.timeout over a file, while rank 1 waits."""
    from vidllm.distributed.zero import optimizer_state

    real = optimizer_state.save

    def save(engine, parameters, layout, checkpoint):
        for _ in range(16 if os.environ["RANK"] == "0" else 0):
            with (checkpoint / "slow").open("ab") as file:
                file.write(b"." * growing)
            time.sleep(0.5)
        real(engine, parameters, layout, checkpoint)

    with mock.patch.object(optimizer_state, "save", save):
        yield


@pytest.mark.parametrize(
    "patch", [locks_local_to_each_machine, locked_files_cannot_be_read, flaky_file_system, slow_save]
)
@pytest.mark.exhaustive
def test_the_run_goes_on(configure, expected, patch):
    config = configure("train.timeout=6")
    job = Job(2, config, patch)
    assert job.wait() == [0, 0], job.errors()
    assert_same_run(read_lines(config.output_dir / "metrics.jsonl"), expected)


@pytest.mark.parametrize("patch", [functools.partial(flaky_file_system, "sleeps"), functools.partial(slow_save, False)])
@pytest.mark.exhaustive
def test_a_true_stall_is_still_reported(configure, patch):
    job = Job(2, configure("train.timeout=6"), patch)
    assert all(job.wait()) and job.errors().count("No progress within train.timeout") == 1


@contextlib.contextmanager
def warned_in_step_two():
    """The signal reaches one rank and its decoders."""

    def warn(_, step):
        if (step, os.environ["RANK"]) == (2, "1"):
            for process in [psutil.Process(), *psutil.Process().children()]:
                process.send_signal(signal.SIGUSR1)
            time.sleep(0.5)

    with before_each_step(warn):
        yield


@pytest.mark.exhaustive
def test_a_warning_signal_saves_a_checkpoint_and_stops(train, configure, expected):
    config = configure()
    job = Job(2, config, warned_in_step_two)
    assert job.wait() == [0, 0] and [path.name for path in config.output_dir.glob("checkpoint*")] == ["checkpoint-2"]
    assert "Stopped at step 2, as SIGUSR1 asked" in (config.output_dir / "train.log").read_text()
    assert_same_run(train(2, config), expected)


@contextlib.contextmanager
def stale_names(lost):
    """Like an NFS client, rank 0 does not list rank 1's files yet; with `lost`, they are nowhere."""
    real = Path.rglob

    def rglob(folder, pattern):
        return (
            path
            for path in real(folder, pattern)
            if "rank_1_" not in path.name or (os.environ["RANK"] == "1" and not lost)
        )

    with mock.patch.object(Path, "rglob", rglob):
        yield


def test_a_checkpoint_has_every_ranks_files_or_no_name(train, configure):
    config = configure("train.steps=1")
    with pytest.raises(VidllmError, match="lacks the optimizer's files of some ranks"):
        train(2, config, functools.partial(stale_names, True))
    [first] = config.output_dir.glob("*checkpoint*")
    train(2, config, functools.partial(stale_names, False))
    assert "zero_pp_rank_1_mp_rank_00_optim_states" in (config.output_dir / "checkpoint-1/vidllm.json").read_text()
    assert first.name.startswith(".checkpoint.partial-1-") and not first.exists()


@contextlib.contextmanager
def an_earlier_failure_shows():
    with before_each_step(
        lambda *_: time.sleep(0.3) or Path("/proc/self/fd/1").readlink().with_name("failure.txt").touch()
    ):
        yield


@pytest.mark.exhaustive
def test_an_earlier_jobs_failure_does_not_end_this_one(configure):
    config = configure()
    assert Job(2, config, an_earlier_failure_shows).wait() == [0, 0]
    assert (config.output_dir / "ranks/failure.txt").exists()


@contextlib.contextmanager
def full_disk_for_tensorboard():
    from tensorboard.summary.writer.record_writer import RecordWriter

    def fill(_, step):
        if step == 2:
            RecordWriter.write = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
        time.sleep(0.2)

    with before_each_step(fill):
        yield


@pytest.mark.exhaustive
def test_tensorboard_on_a_full_disk_costs_only_its_own_file(configure):
    job = Job(1, configure("log.tensorboard=true"), full_disk_for_tensorboard)
    assert job.wait() == [0] and job.errors().count("No space left on device") == 1 and "Traceback" not in job.errors()


@contextlib.contextmanager
def no_wandb_key():
    import wandb

    refusal = mock.patch("wandb.init", side_effect=wandb.errors.UsageError("No API key configured"))
    with refusal, mock.patch("vidllm.training.setup.load_sharded", side_effect=AssertionError):
        yield


def test_a_missing_wandb_key_is_told_before_the_models_load(train, configure):
    with pytest.raises(VidllmError, match=r"No API key configured\. Run `wandb login`"):
        train(2, configure("log.wandb=tests"), no_wandb_key)


def requiring_a_timeout_of_a_week():
    def check(*_):
        import torch
        from deepspeed.utils import groups

        assert groups._clone_world_group()._get_backend(torch.device("cpu")).options._timeout.days == 7

    return before_each_step(check)


@pytest.mark.exhaustive
def test_deepspeeds_own_groups_leave_timeouts_to_the_watchdog(configure):
    job = Job(2, configure("train.steps=1"), requiring_a_timeout_of_a_week)
    assert job.wait() == [0, 0], job.errors()


def reflows_cores(config):
    """Ask DeepSpeed's planner, with vidllm's settings, on a machine of 16 cores that has no numactl."""
    from deepspeed.runtime.reflow import reflow_utils

    with mock.patch("vidllm.distributed.zero.config._can_overlap", return_value=True):
        pin = family_and_strategy(config, gpu=True)[1].zero.sharding["reflow"]["pin_main_thread"]
    with (
        mock.patch.object(psutil.Process, "cpu_affinity", return_value=list(range(16))),
        mock.patch.object(reflow_utils, "numa_cores_by_id", return_value={}),
    ):
        return reflow_utils.plan_cpu_core_layout(3, pin_main_thread=pin)[1]


def test_reflow_shares_the_cores_out_among_ranks(ranks, configure):
    assert ranks(2).run(reflows_cores, configure(*OFFLOAD)) == [list(range(8)), list(range(8, 16))]


@pytest.mark.parametrize("left_by", ["this machine", "another long ago"])
def test_the_lock_of_a_killed_build_is_removed(tmp_path, left_by):
    (lock := tmp_path / "lock").touch()
    if left_by == "this machine":
        (tmp_path / f"vidllm-building-on-{os.uname().nodename}").touch()
    else:
        os.utime(lock, (0, 0))
    with building_in(tmp_path):
        assert not lock.exists()


def test_the_lock_of_another_machines_build_is_waited_for(tmp_path):
    (lock := tmp_path / "lock").touch()
    threading.Timer(0.3, lambda: lock.rename(tmp_path / "built")).start()
    with building_in(tmp_path):
        assert (tmp_path / "built").exists()


def test_two_containers_with_one_process_id_build_the_same_index(data, tmp_path, monkeypatch):
    from support.data import read
    from vidllm.data import index_cache

    monkeypatch.setenv("VIDLLM_CACHE", str(tmp_path))
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    real, others = index_cache._read_rows, []

    def batches(source):
        monkeypatch.setattr(index_cache, "_read_rows", real)
        with concurrent.futures.ThreadPoolExecutor() as other:
            others.append(other.submit(read, data / "train.json").result())
        yield from real(source)

    monkeypatch.setattr(index_cache, "_read_rows", batches)
    assert [read(data / "train.json")] == others
