"""Shards train as the files that they were made of, from disk or from a server."""

import json
import os
import pickle
import random
import socket

import numpy as np
import pytest
import webdataset
from PIL import Image

from support import tiny
from support.data import ROWS, Trap, read, source
from support.media import example_of
from support.runs import OFFLOAD, assert_same_run, read_lines
from support.shards import serving, write_shard
from vidllm.cli import inputs
from vidllm.cli import pack as pack_module
from vidllm.cli.pack import pack
from vidllm.data import storage
from vidllm.data.batching.sampler import SHARDS_AT_ONCE, GlobalBatchSampler, SourceInfo
from vidllm.errors import VidllmError

TIMES = "video.timestamps=true"


@pytest.fixture(scope="module")
def expected(train, configure):
    return train(1, configure(TIMES))


def members(rows, data):
    """All annotations first, and then the media in any order."""
    names = {number: row.get("video") or row.get("image") for number, row in rows}
    media = [(f"{number}.{name[-3:]}", (data / name).read_bytes()) for number, name in names.items() if name]
    random.Random(0).shuffle(media)
    return {f"{number}.json": json.dumps(row).encode() for number, row in rows} | dict(media)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, data):
    folder, rows = tmp_path_factory.mktemp("shards"), list(enumerate(ROWS))
    for name, part in {"all": rows, "part-00": rows[:6], "part-01": rows[6:]}.items():
        write_shard(folder / f"{name}.tar", members(part, data))
    return folder


@pytest.mark.parametrize(("count", "pattern", "workers"), [(3, "all.tar", 0), (2, "part-{00..01}.tar", 3)])
@pytest.mark.one_case
def test_any_shards_ranks_and_workers(train, configure, expected, folder, count, pattern, workers):
    config = configure(f"data.train=[{{path: '{folder / pattern}'}}]", f"data.workers={workers}", TIMES, *OFFLOAD)
    assert_same_run(train(count, config), expected)


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.one_case
def test_remote_shards_with_dropped_connections(train, configure, expected, folder, ranges):
    with serving(folder, ranges, drop_every=3) as (url, answers):
        metrics = train(2, configure(f"data.train=[{{path: '{url}/part-{{00..01}}.tar'}}]", TIMES))
    assert_same_run(metrics, expected)
    assert None in answers


def test_indexing_a_remote_shard_skips_its_videos(tmp_path):
    content = {f"{n}.{kind}": bytes(10**6) if kind == "mp4" else b"a ball" for n in range(9) for kind in ("mp4", "txt")}
    write_shard(tmp_path / "a.tar", content)
    with serving(tmp_path) as (url, answers):
        assert len(read(f"{url}/a.tar")) == 9
        with pytest.raises(VidllmError, match=r"b\.tar does not exist"):
            read(f"{url}/b.tar")
    assert sum(answers) < 300_000


def test_a_remote_shard_that_is_replaced_is_indexed_again(tmp_path):
    with serving(tmp_path) as (url, _):
        for count in (2, 30):
            write_shard(tmp_path / "a.tar", {f"{n}.{kind}": b"a ball" for n in range(count) for kind in ("mp4", "txt")})
            assert len(read(f"{url}/a.tar")) == count


def test_a_shuffle_stays_within_a_few_shards():
    shards = np.repeat(np.arange(200), 50)
    order = GlobalBatchSampler([SourceInfo(len(shards), shards=shards)], len(shards), 0, True, 1, None).indices(1)
    assert sorted(order) == list(range(len(shards)))
    spreads = [len(set(shards[order[start : start + 400]])) for start in range(0, 9600, 400)]
    assert set(spreads) == {SHARDS_AT_ONCE}


def test_nothing_in_or_about_a_shard_is_run(tmp_path):
    trap = str(tmp_path / "ran")
    good = {
        "a.json": json.dumps(ROWS[1]).encode(),
        "a.pkl": pickle.dumps(Trap(trap)),
        "b.pth": pickle.dumps(Trap(trap)),
    }
    first, second, dotted = read(write_shard(tmp_path / "a.tar", good | {"clip.v1.mp4": b"x", "clip.v1.txt": b"x"}))
    assert not first.error and "no b.json" in second.error and "first dot" in dotted.error
    with pytest.raises(VidllmError, match="runs no pipe: command"):
        read(f"pipe:mkdir {trap} # .tar")
    assert not os.path.lexists(trap)


def test_a_cut_off_shard_is_refused(folder, tmp_path):
    (tmp_path / "a.tar").write_bytes((folder / "all.tar").read_bytes()[:3072])
    with pytest.raises(VidllmError, match="cut off"):
        read(tmp_path / "a.tar")


@pytest.mark.parametrize("frames", [False, True])
def test_packed_data_trains_alike_with_its_real_times(train, configure, expected, tmp_path, frames):
    assert pack(configure(), tmp_path, frames, shard_size=3).startswith("Packed 8 samples")
    assert_same_run(train(1, configure(f"data.train=[{{path: {tmp_path}}}]", TIMES)), expected, tolerance=0)
    stock = webdataset.WebDataset(str(tmp_path / "{000000..000002}.tar"), shardshuffle=False)
    assert [json.loads(sample["json"])["id"] for sample in stock] == [row["id"] for row in ROWS]
    if frames:
        with pytest.raises(VidllmError, match="Pack them again"):
            train(1, configure(f"data.train=[{{path: {tmp_path}}}]", "video.fps=2"))


@pytest.mark.parametrize("frames", [False, True])
def test_packing_keeps_every_part_of_a_sample_and_the_frames_of_one_that_loses_some(configure, data, tmp_path, frames):
    first, *more = map(Image.fromarray, tiny.pictures(4))
    first.save(tmp_path / "a.webp", save_all=True, append_images=more, duration=1000, lossless=True)
    turns = [{"role": "user", "content": "why"}, {"role": "assistant", "content": "no", "weight": 0}]
    turns += [{"role": "user", "content": "why"}, {"role": "assistant", "content": "red", "reasoning_content": "hm"}]
    rows = [ROWS[0], ROWS[0] | {"start": 1, "end": 8.5}, {"messages": turns, "video": "9s", "tools": [{"name": "a"}]}]
    rows += [{kind: str(tmp_path / "a.webp"), "caption": "red"} for kind in ("image", "video")]
    (template := tmp_path / "template.jinja").write_text(
        tiny.CHATML.replace("{{ m.c", "{{ m.reasoning_content }}{{ m.c")
    )
    config = configure(source(tmp_path, rows, data), "data.max_sample_tokens=90", f"model.chat_template={template}")
    pack(config, tmp_path / "out", frames, shard_size=3)
    processor, loose = inputs.preparer(config).processor, read(tmp_path / "train.json", media_root=str(data))
    for sample, packed in zip(loose, read(tmp_path / "out"), strict=True):
        assert (packed.messages, packed.tools) == (sample.messages, sample.tools)
        [expected], [found] = (example_of(processor, own).visual_inputs for own in (sample, packed))
        assert np.array_equal(found.pixels, expected.pixels) and found.plan.times == expected.plan.times
        assert len(found.pixels) < 8


@pytest.mark.exhaustive
def test_a_server_that_throttles_is_waited_for_and_a_proxy_is_used(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(b"0123456789")
    with serving(tmp_path, throttle_seconds=6) as (url, answers):
        assert storage.fetch(f"{url}/a", 2, 5) == b"234" and answers.count(429) == 1
    with serving(tmp_path) as (proxy, answers), socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        assert storage.fetch(f"http://127.0.0.1:{closed.getsockname()[1]}/a", 2, 5) == b"234"


def test_packing_continues_after_an_interruption(configure, data, tmp_path, monkeypatch):
    rows = [*ROWS[:7], ROWS[0] | {"video": "gone.mp4"}]
    config, real, written = configure(source(tmp_path, rows, data)), pack_module.write_shard, []

    def interrupted(path, results):
        written.append(path.name)
        if len(written) == 2:
            path.with_suffix(".partial").write_text("half")
            raise KeyboardInterrupt
        real(path, results)

    pack(config, tmp_path / "whole", False, 3)
    monkeypatch.setattr(pack_module, "write_shard", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pack(config, tmp_path / "broken", False, 3)
    assert "Left out 1" in pack(config, tmp_path / "broken", False, 3)
    assert written == ["000000.tar", "000001.tar", "000001.tar", "000002.tar"]
    whole, broken = ({p.name: p.read_bytes() for p in (tmp_path / name).iterdir()} for name in ("whole", "broken"))
    assert whole == broken and "missing" in read_lines(tmp_path / "whole/000002.skipped.jsonl")[0]["reason"]
    with pytest.raises(VidllmError, match="other data or settings"):
        pack(configure(), tmp_path / "whole", False, 3)
