"""The identity of videos, and holding records out so that none is on both sides."""

import json
import os
import shutil
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.data import ROWS, read, source, write_classes
from vidllm.cli import inputs
from vidllm.cli.check import check
from vidllm.cli.pack import pack
from vidllm.config.schema import HoldoutConfig
from vidllm.data.holdout import choose_held_out, find_groups
from vidllm.data.identity import Identities
from vidllm.errors import VidllmError
from vidllm.types import FileRef, Media, Message, Sample


def sample(video, subject=None, answer="red", start=None):
    media = (Media("video", (FileRef(f"/clips/{video}.mp4", f"{video}.mp4"),), start),)
    fields = () if subject is None else (("subject", str(subject)),)
    return Sample(video, "", "", (Message("user", "why?"), Message("assistant", answer)), media, fields=fields)


def held_out(samples, trained=(), **settings):
    settings = HoldoutConfig(**settings)
    groups = find_groups(samples, Identities().of_samples(samples), settings.by)
    return choose_held_out(groups, np.array([own.id in trained for own in samples]), settings)


@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(0, 15), st.sampled_from("ab")), max_size=40),
    st.sets(st.integers(0, 30)),
    st.integers(0, 9),
)
def test_no_video_and_no_subject_is_on_both_sides_and_none_that_was_trained_on_is_held_out(records, trained, seed):
    records = [*records, (40, 20, "a"), (41, 21, "a")]
    samples = [sample(*record, start=number) for number, record in enumerate(records)]
    held = held_out(samples, trained, fraction=0.3, by="subject", seed=seed)
    assert held.any() and not held.all()
    videos, subjects = np.array([record[:2] for record in records]).T
    assert not {*videos[held]} & {*videos[~held], *trained} and not {*subjects[held]} & {*subjects[~held]}
    again = held_out(samples, {*videos[~held], *trained}, fraction=0.3, by="subject", seed=seed)
    assert again.tolist() == held.tolist()


def test_each_class_gives_its_share_and_the_order_of_the_records_does_not_matter():
    samples = [sample(number, answer="red" if number < 90 else "blue") for number in range(100)]
    held = held_out(samples)
    assert (held[:90].sum(), held[90:].sum()) == (18, 2)
    assert held_out(samples[::-1])[::-1].tolist() == held.tolist()
    assert held_out(samples, seed=1).tolist() != held.tolist()
    assert held_out([sample(number, answer=str(number // 3)) for number in range(150)], fraction=0.1).sum() == 15


def test_a_split_that_cannot_be_made_is_refused():
    with pytest.raises(VidllmError, match="share one video"):
        held_out([sample(0), sample(0, start=2)])
    with pytest.raises(VidllmError, match=r"no record of data\.train has such a field"):
        held_out([sample(0), sample(1)], by="subject")
    with pytest.raises(VidllmError, match="was trained on all of these videos"):
        held_out([sample(0), sample(1)], trained={0, 1})


def ids_of(config):
    return [[own.id for own in dataset] for dataset in inputs.splits(config).datasets().values()]


def test_the_two_splits_part_the_records_by_a_field(configure, data, tmp_path, warnings):
    rows = [{"id": n, "question": f"why {n}?", "answer": f"{n}", "Day": n // 5} for n in range(20)]
    train, held = ids_of(configure(source(tmp_path, rows, data), "data.holdout={fraction: 0.25, by: day}"))
    assert sorted(train + held) == list(range(20)) and len(held) == 5 and len({n // 5 for n in held}) == 1
    assert warnings == []


@pytest.fixture
def videos(tmp_path):
    return write_classes(tmp_path, {"v": 10}) / "v"


def questions(*spellings):
    return [
        {"id": n, "video": spelling.format(n), "question": f"why {number}?", "answer": "red", "day": n // 2}
        for n in range(10)
        for number, spelling in enumerate(spellings)
    ]


def test_links_copies_and_names_without_a_suffix_stay_on_one_side(configure, videos, tmp_path):
    (tmp_path / "link").symlink_to(videos)
    shutil.copytree(videos, tmp_path / "copy")
    rows = questions("v/{}.mp4", "link/{}.mp4", "v/{}", "copy/{}.mp4")
    train, held = ids_of(configure(source(tmp_path, rows, tmp_path), "data.holdout=0.3"))
    assert len(held) == 12 and not {*train} & {*held}


@pytest.mark.parametrize("frames", [False, True])
def test_packed_shards_keep_their_videos_and_groups_on_one_side(configure, videos, tmp_path, frames):
    rows = [row | {"start": number % 2 / 2} for number, row in enumerate(questions("v/{}.mp4", "v/{}.mp4"))]
    loose, holdout = source(tmp_path, rows, tmp_path), "data.holdout={fraction: 0.2, by: day}"
    pack(configure(loose, holdout), tmp_path / "split", frames, 4)
    assert ids_of(configure(f"data.train=[{{path: {tmp_path / 'split'}}}]", holdout)) == ids_of(
        configure(loose, holdout)
    )
    pack(configure(loose, "eval.report_by=[day]"), tmp_path / "whole", frames, 4)
    for settings in (holdout, "data.holdout=0.3"):
        packed = configure(f"data.train=[{{path: {tmp_path / 'whole'}}}]", settings)
        assert ids_of(packed) == ids_of(configure(loose, settings))


def test_pack_keeps_no_shard_of_other_videos_and_replaces_no_source(configure, videos, tmp_path):
    config = configure(source(tmp_path, questions("v/{}.mp4"), tmp_path))
    pack(config, tmp_path / "out", False, 4)
    pack(config, tmp_path / "out", False, 4)
    shutil.copy(videos / "0.mp4", videos / "1.mp4")
    with pytest.raises(VidllmError, match="other videos by the same names"):
        pack(config, tmp_path / "out", False, 4)
    with pytest.raises(VidllmError, match="holds videos or images"):
        pack(config, videos, False, 4)


def test_evaluation_leaves_out_copies_of_training_videos(configure, data, videos, tmp_path, warnings, capsys):
    shutil.copy(data / "9s.mp4", videos / "copy.mp4")
    rows = [ROWS[0] | {"id": name, "video": f"{name}.mp4", "start": 0.5} for name in ("copy", "1")]
    config = configure(source(tmp_path, rows, videos, "eval"))
    assert ids_of(config)[1] == ["1"]
    assert "leaves out 1 of 2 samples" in warnings[-1] and str(videos / "copy.mp4") in warnings[-1]
    check(config)
    assert "share no media file" in capsys.readouterr().out
    assert inputs.splits(configure(source(tmp_path, rows[:1], videos, "eval"))).eval.is_trained_on


def test_an_identity_reads_little_of_a_large_file_and_nothing_of_a_known_one(tmp_path):
    with (tmp_path / "0.mp4").open("wb") as file:
        file.truncate(10**11)
    samples = [Sample(0, "", "", media=(Media("video", (FileRef(str(tmp_path / "0.mp4")),)),))]

    def identified():
        with mock.patch("os.pread", wraps=os.pread) as pread:
            return list(Identities(tmp_path).of_samples(samples)), sum(call.args[1] for call in pread.call_args_list)

    first, read_bytes = identified()
    assert read_bytes == 1 << 17 and identified() == (first, 0)
    with (tmp_path / "0.mp4").open("r+b") as file:
        file.write(b"x")
    assert identified()[0] != first


def test_sources_with_one_file_name_get_names_of_their_own(configure, data, tmp_path):
    for name in ("rain", "colour"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "data.json").write_text(json.dumps(ROWS[1:2]))
    sources = ", ".join(f"{{path: {tmp_path / name / 'data.json'}}}" for name in ("rain", "colour"))
    dataset = inputs.splits(configure(f"data.train=[{sources}]")).train
    assert [own.source for own in dataset] == ["rain/data.json", "colour/data.json"]
    assert read(tmp_path / "rain/data.json")[0].source == "data.json"
