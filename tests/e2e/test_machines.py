"""Two launchers on loopback stand in for two machines."""

import contextlib
import subprocess
from unittest import mock

import pytest

from support.launching import SCRIPT
from support.ranks import TIMEOUT, Job, free_port
from support.runs import assert_same_run, read_lines


@pytest.mark.exhaustive
def test_two_nodes_train_and_resume(train, configure, config_file, tmp_path):
    for limit, done in [("0.001", 1), ("null", 4)]:
        launcher = [
            "torchrun",
            "--nnodes=2",
            "--nproc-per-node=1",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
        ]
        job = [SCRIPT, "--config", config_file, f"output_dir={tmp_path}", f"train.time_limit={limit}"]
        nodes = [subprocess.Popen([*launcher, f"--node-rank={node}", *job]) for node in (0, 1)]
        assert [node.wait(TIMEOUT) for node in nodes] == [0, 0]
        assert len(read_lines(tmp_path / "metrics.jsonl")) == done
    assert_same_run(read_lines(tmp_path / "metrics.jsonl"), train(1, configure()), 1e-4)


@contextlib.contextmanager
def impatient():
    with mock.patch("vidllm.distributed.shared_folder._SHARING_SECONDS", 0):
        yield


def test_a_folder_that_is_not_shared_is_refused_at_the_start(configure):
    job = Job(2, [configure(), configure()], impatient)
    assert job.wait() == [1, 1] and "Rank 1 does not see what rank 0 writes to output_dir" in job.errors()
