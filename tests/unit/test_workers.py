"""The number of workers follows the cores, and a run that waits for data says what would help."""

import os

import psutil
import pytest

from vidllm import Config
from vidllm.cli import inputs
from vidllm.distributed import launchers
from vidllm.training.metrics.step_metrics import DataWaitAdvisor


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def describe(count, ranks=1, quota="max"):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(count))
        monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: range(count))
        monkeypatch.setenv("LOCAL_SIZE", str(ranks))
        (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
        monkeypatch.setattr(launchers, "_QUOTA", tmp_path / "cpu.max")

    return describe


@pytest.mark.parametrize(
    ("count", "ranks", "quota", "workers"),
    [(1, 2, "max", 1), (96, 8, "max", 11), (96, 1, "max", 16), (96, 2, 800000, 3)],
)
def test_the_default_follows_each_ranks_cores(machine, count, ranks, quota, workers):
    machine(count, ranks, quota)
    assert (launchers.count_workers(None), launchers.count_workers(0)) == (workers, 0)


def test_check_and_pack_use_every_core_unless_there_is_a_limit(machine):
    machine(40)
    assert [inputs.workers(Config(data={"workers": limit})).count for limit in (None, 3)] == [40, 3]


@pytest.mark.parametrize(
    ("workers", "cache", "cached", "advice"),
    [
        (2, None, 0, "Raise data.workers from 2"),
        (7, None, 0, "Set data.cache"),
        (7, "c", 0, "after one epoch"),
        (7, "c", 9, "faster disk"),
    ],
)
def test_waiting_for_data_is_said_once_with_what_would_help(machine, warnings, workers, cache, cached, advice):
    machine(8)
    advisor = DataWaitAdvisor(Config(data={"cache": cache}), workers)
    for wait in [40] + [0.2] * 30:
        advisor.note({"data_wait": wait, "seconds": 2 + wait, "frames": 9, "cached_frames": cached})
    assert warnings == []
    for _ in range(30):
        advisor.note({"data_wait": 2, "seconds": 4, "frames": 9, "cached_frames": cached})
    assert len(warnings) == 1 and advice in warnings[0]
