"""What only matters where the ranks of a machine have a GPU each."""

import os
import time

import pytest

from vidllm.distributed import collectives
from vidllm.distributed.launchers import require_visible_gpus
from vidllm.errors import VidllmError

TASK = {"SLURM_PROCID": "1", "SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_TASKS_PER_NODE": "4"}
TASK |= {"SLURM_LOCALID": "1", "SLURM_NODEID": "0", "SLURM_STEP_ID": "0"}


@pytest.mark.parametrize(
    "binding",
    [{"SLURM_TRES_PER_TASK": "gres/gpu:1"}, {"SLURM_GPU_BIND": "closest"}, {"SLURM_GPUS_ON_NODE": "4"}],
)
def test_slurm_tasks_that_see_only_their_own_gpu_are_told_how_to_see_all(monkeypatch, binding):
    monkeypatch.setattr(os, "environ", TASK | binding)
    with pytest.raises(VidllmError, match=r"--gpus-per-node.*--gpu-bind=none"):
        require_visible_gpus(1)
    require_visible_gpus(4)


def busy():
    start = time.monotonic()
    time.sleep(0.05)
    return start, time.monotonic()


def test_the_ranks_of_a_machine_load_one_after_another(ranks):
    moments = [moment for span in ranks(3).run(collectives.run_in_turns, busy, "loading") for moment in span]
    assert moments == sorted(moments)
