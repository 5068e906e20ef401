"""Whatever goes wrong with one rank, the whole run ends with one report."""

import functools

import pytest

from support.faults import in_step_four
from support.ranks import Job
from support.runs import exhaustive


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("sleeps", "Rank 1 has stalled"),
        ("dies", "Rank 1 died"),
        *exhaustive(
            ("keeps the GIL", "Rank 1 has stalled"),
            ("makes another collective call", "Rank 1 has stalled, or makes other collective calls"),
            ("raises", "ZeroDivisionError"),
        ),
    ],
)
def test_a_stalled_or_dead_rank_ends_the_run(configure, trouble, cause):
    config = configure("train.timeout=6")
    job = Job(2, config, functools.partial(in_step_four, trouble))
    assert all(job.wait())
    said = job.errors()
    assert said.count(cause) == 1, said
    [line] = [line for line in said.splitlines() if "rank 1 (" in line]
    assert "step 4: forward" in line and "samples turns (" in line and "train.json:" in line
    if "stalled" in cause:
        assert "faults.py" in (config.output_dir / "ranks/1.stacks").read_text()
    assert job.leftovers() == []
