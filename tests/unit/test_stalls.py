"""The watchdog's decision, on a clock that the test moves."""

import contextlib

import pytest

from vidllm.distributed.heartbeat import Heartbeat, StorageProgress
from vidllm.runtime.stalls import StallDetector


def seconds_until_stall(folder, each_second=lambda heartbeat, second: None, lead=lambda second: 0):
    with contextlib.closing(Heartbeat(folder / "ranks", 0)) as heartbeat:
        heartbeat.timeout = 100
        heartbeat.moved = second = 0
        stalls = StallDetector(heartbeat, lambda: lead(second), lambda: second)
        for second in range(1000):
            each_second(heartbeat, second)
            if stalls.has_stalled():
                return second
    return None


def test_a_stall_is_reported_before_the_timeout(tmp_path):
    assert 95 < seconds_until_stall(tmp_path) < 100


def test_a_rank_waits_while_another_makes_progress(tmp_path):
    assert 595 < seconds_until_stall(tmp_path, lead=lambda second: min(second, 500)) < 600


def test_one_failed_look_at_the_others_is_no_stall(tmp_path):
    assert seconds_until_stall(tmp_path, lead=lambda second: second * (second % 7 > 0)) is None


@pytest.mark.parametrize(("file", "writes_until", "stall"), [("weights", 400, 500), ("train.log", 400, 113)])
def test_a_save_lasts_as_long_as_its_files_grow(tmp_path, monkeypatch, file, writes_until, stall):
    monkeypatch.setattr("vidllm.distributed.heartbeat._transferred", lambda: 0)

    def save(heartbeat, second):
        if not second:
            heartbeat.transfer = StorageProgress([tmp_path])
        (tmp_path / file).write_bytes(bytes(min(second, writes_until)))

    assert seconds_until_stall(tmp_path, save) == pytest.approx(stall, abs=13)
