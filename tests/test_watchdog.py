"""Whatever goes wrong with one rank, the whole run ends with one report."""

import contextlib
import functools
import os
import re
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ranks import Job

TROUBLES = {
    "sleeps": lambda: time.sleep(600),
    "keeps the GIL": lambda: re.match("(a+)+b", "a" * 60),
    "makes another collective call": lambda: dist.all_reduce(torch.zeros(1), group=dist.new_group([0, 1])),
    "dies": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "raises": lambda: 1 / 0,
}


@contextlib.contextmanager
def in_update_four(trouble):
    """Rank 1 gets into trouble in the forward pass of its sample `turns`."""
    from vidllm.model.video_llm import VideoLLM

    real, calls = VideoLLM.forward, []

    def forward(*args):
        calls.append(None)
        if len(calls) == 4 and os.environ["RANK"] == "1":
            TROUBLES[trouble]()
        return real(*args)

    with mock.patch.object(VideoLLM, "forward", forward):
        yield


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("sleeps", "Rank 1 has stalled"),
        ("keeps the GIL", "Rank 1 has stalled"),
        ("makes another collective call", "Rank 1 has stalled, or makes other collective calls"),
        ("dies", "Rank 1 died"),
        ("raises", "ZeroDivisionError"),
    ],
)
def test_a_stalled_or_dead_rank_ends_the_run(configure, trouble, cause):
    config = configure("train.timeout=8")
    job = Job(2, config, functools.partial(in_update_four, trouble))
    assert all(job.wait())
    said = job.errors()
    assert said.count(cause) == 1, said
    [line] = [line for line in said.splitlines() if "rank 1 (" in line]
    assert "update 4: forward" in line and "samples turns (" in line and "train.json:" in line
    if "stalled" in cause:
        assert "test_watchdog.py" in (config.output_dir / "ranks/1.stacks").read_text()
    assert job.leftovers() == []
