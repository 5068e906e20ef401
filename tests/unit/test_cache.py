"""`data.cache` gives what decoding and encoding would, and never another file's, tower's or setting's entry."""

import contextlib
import errno
import multiprocessing
import os
import shutil
import signal
import time
from unittest import mock

import numpy as np
import pytest
import torch

from support import tiny
from support.data import ROWS, llava_row, source
from support.runs import family_and_strategy
from support.shards import serving
from vidllm import StreamingEncoder
from vidllm.data.dataset import Dataset
from vidllm.data.media.reader import LocalReader
from vidllm.pipeline.cache import MediaCache
from vidllm.pipeline.cache_folder import CacheFolder
from vidllm.pipeline.media_loader import MediaLoader
from vidllm.vision.features import TowerFeatures


def epoch(config):
    """Return each sample's token ids and features, and how many media were decoded and encoded."""
    family, strategy = family_and_strategy(config)
    processor, tower = family.processor(config.video, config.data.max_sample_tokens), family.load_tower(strategy.dtype)
    live, read, results = mock.Mock(wraps=TowerFeatures(StreamingEncoder(tower))), mock.Mock(wraps=LocalReader()), []
    for sample in Dataset(config.data.train, 0, "data.train"):
        with (
            contextlib.closing(MediaCache(config.data, config.video.decoder, tower, False))
            if config.data.cache
            else contextlib.nullcontext() as cache
        ):
            [example] = MediaLoader(processor, read, cache).conversations(sample)
            features = (cache.around(live) if cache else live).features(example.visual_inputs)
        results.append([torch.from_numpy(example.input_ids), torch.from_numpy(example.position_ids), *features])
    return results, read.decode.call_count, sum(len(call.args[0]) for call in live.features.call_args_list)


def assert_is_right(configure, *settings):
    """Compare an epoch with one that has no cache, and return its work."""
    results, *work = epoch(configure(*settings))
    torch.testing.assert_close(results, epoch(configure(*settings, "data.cache=null"))[0], rtol=0, atol=0)
    return tuple(work)


@pytest.mark.parametrize("features", [True, False])
@pytest.mark.parametrize("name", ["composed", "anyres", "qwen3_vl", "smolvlm"])
def test_a_second_epoch_decodes_nothing(configure, released, tmp_path, name, features):
    limit = {"composed": 80, "anyres": 150, "qwen3_vl": 120, "smolvlm": 300}[name]  # Some samples must shrink.
    settings = f"data.cache={tmp_path}", f"data.cache_features={features}", f"data.max_sample_tokens={limit}"
    settings += ("model.anyres=true",) if name == "anyres" else ("train.precision=bf16",)
    make = configure if name in ("composed", "anyres") else lambda *given: released(name, *given)
    decoded, encoded = assert_is_right(make, *settings)
    assert decoded >= encoded == 5
    assert assert_is_right(make, *settings) == (0, 0 if features else 5)


def test_records_of_one_video_share_its_features(released, data, tmp_path):
    rows = [llava_row(length, "3s.mp4", "why? " * length, "red") for length in (1, 1, 9)]
    settings = f"data.cache={tmp_path / 'cache'}", source(tmp_path, rows, data)
    assert assert_is_right(lambda *given: released("qwen2_5_vl", *given), *settings) == (1, 1)


@pytest.fixture
def filled(configure, data, tmp_path):
    """The settings of a run on a copy of two media, whose cache is full."""
    media = shutil.copytree(data, tmp_path / "media")
    settings = f"data.cache={tmp_path / 'cache'}", source(tmp_path, [ROWS[7], ROWS[4]], media)
    assert assert_is_right(configure, *settings) == (2, 2)
    return settings


@pytest.mark.parametrize(
    ("change", "work"),
    [
        ("video.fps=2", (1, 1)),
        ("video.max_frames=2", (1, 1)),
        ("model.tower_layer=1", (2, 2)),
        ("train.precision=bf16", (2, 2)),
        ("video.decoder=decord", (2, 2)),
        ("data.cache_features=false", (2, 2)),
        ("model.connector.stride=3", (0, 0)),
    ],
)
def test_another_setting_gets_entries_of_its_own(configure, filled, change, work):
    assert assert_is_right(configure, *filled, change) == work


def test_a_tower_with_one_other_weight_gets_entries_of_its_own(configure, model, filled, tmp_path):
    weights = shutil.copytree(model("clip-vision"), tmp_path / "tower") / "model.safetensors"
    assert assert_is_right(configure, *filled, f"model.tower={weights.parent}") == (2, 2)
    content = bytearray(weights.read_bytes())
    content[len(content) // 2] ^= 1
    weights.write_bytes(content)
    assert assert_is_right(configure, *filled, f"model.tower={weights.parent}") == (2, 2)


def test_a_replaced_file_is_read_again_even_with_its_old_size_and_time(configure, filled, tmp_path):
    file = tmp_path / "media/5s.mp4"
    for seed in (1, 2):
        before = file.stat()
        tiny.write_video(file, 5, seed)
        with file.open("ab") as stream:
            stream.write((size := 100_000 - stream.tell()).to_bytes(4) + b"free" + bytes(size - 8))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert assert_is_right(configure, *filled) == (1, 1)


def test_a_remote_file_without_an_etag_is_never_cached(configure, data, tmp_path):
    with serving(data) as (url, _):
        settings = f"data.cache={tmp_path / 'cache'}", source(tmp_path, [ROWS[5] | {"video": f"{url}/1s.mp4"}], data)
        assert [assert_is_right(configure, *settings) for _ in range(2)] == [(1, 1), (1, 1)]


@pytest.mark.parametrize(
    "damage", [lambda old: old[:-1], lambda old: old[:-1] + bytes([old[-1] ^ 1]), lambda old: b"", bytes.upper]
)
def test_damaged_entries_are_made_again(configure, filled, tmp_path, damage):
    for file in (tmp_path / "cache").glob("entries/??/*"):
        file.write_bytes(damage(file.read_bytes()))
    assert [assert_is_right(configure, *filled) for _ in range(2)] == [(2, 2), (0, 0)]


def stored(folder, key):
    return folder.read(key, lambda size: (buffer := np.empty(size, np.uint8), buffer))


def fill(path, limit, name):
    folder = CacheFolder(path, limit)
    for number in range(10**9 if limit > 1e8 else 100):
        folder.write(f"{number % 50:02}{name}", 10_000, np.full(10_000, number % 50, np.uint8))


def total_size(path):
    return sum(file.stat().st_size for file in path.glob("entries/*/*"))


def test_processes_share_one_limit_and_deleting_entries_makes_room(tmp_path, warnings):
    writers = [multiprocessing.get_context("fork").Process(target=fill, args=(tmp_path, 3e5, name)) for name in "abc"]
    for action in ("start", "join"):
        for writer in writers:
            getattr(writer, action)()
    assert 2.6e5 < total_size(tmp_path) <= 3e5
    for file in tmp_path.glob("entries/??/*"):
        file.unlink()
    fill(tmp_path, 3e5, "d")
    assert 2.8e5 < total_size(tmp_path) <= 3e5
    assert len(warnings) == 1 and "reached data.cache_gib" in warnings[0]


def test_a_killed_writer_leaves_only_whole_entries(tmp_path):
    for pause in (0.05, 0.07, 0.11):
        writer = multiprocessing.get_context("fork").Process(target=fill, args=(tmp_path, 1e12, "a"))
        writer.start()
        while not total_size(tmp_path):
            time.sleep(0.01)
        time.sleep(pause)
        os.kill(writer.pid, signal.SIGKILL)
        writer.join()
    (left := tmp_path / "entries/partial/left").write_bytes(b"half")
    os.utime(left, (0, 0))
    folder = CacheFolder(tmp_path, 1e12)
    assert all((stored(folder, file.name) == int(file.name[:2])).all() for file in tmp_path.glob("entries/??/*"))
    folder.write("new", 1, np.ones(1, np.uint8))
    assert stored(folder, "new") == 1 and not left.exists()


@pytest.mark.parametrize(
    ("target", "effect", "reason"),
    [
        ("pathlib.Path.replace", {"side_effect": OSError(errno.ENOSPC, "No space left on device")}, "No space left"),
        ("shutil.disk_usage", {"return_value": mock.Mock(total=10**9, free=10**7)}, "nearly full"),
    ],
)
def test_a_full_disk_only_stops_it_from_growing(tmp_path, warnings, target, effect, reason):
    folder = CacheFolder(tmp_path, 1e9)
    folder.write("old", 1, np.ones(1, np.uint8))
    with mock.patch(target, **effect):
        for key in ("new", "newer"):
            folder.write(key, 1, np.ones(1, np.uint8))
    assert (stored(folder, "old"), stored(folder, "new")) == (1, None) and not any(tmp_path.glob("entries/partial/*"))
    assert len(warnings) == 1 and reason in warnings[0]
