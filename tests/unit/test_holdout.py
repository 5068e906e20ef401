"""Class folders and label tables as sources, a fixed number of frames, and holding records out."""

import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.data import QUESTION, ROWS, read, source, write_classes
from support.families import FAMILIES
from vidllm.cli import inputs
from vidllm.cli.check import check
from vidllm.config import SourceConfig
from vidllm.config.schema import HoldoutConfig
from vidllm.data.annotations.purpose import Purpose
from vidllm.data.dataset import Dataset
from vidllm.data.holdout import choose_held_out
from vidllm.data.media import frame_archive
from vidllm.data.media.frame_sampling import Sampling
from vidllm.data.media.read import read_media
from vidllm.errors import VidllmError
from vidllm.types import FileRef, Media, Message, Resize, Sample


def exchanges(samples):
    return [
        (str(own.media[0].files[0]), own.messages[0].content.split("\n")[-1], own.messages[1].content)
        for own in samples
    ]


def test_class_folders_and_a_label_table_give_the_same_samples(tmp_path):
    clips = write_classes(tmp_path / "clips", {"blue ball": 1, "红": 2})
    for litter in (".DS_Store", "红/._0.mp4", "红/notes.txt", "红/0.jpg"):
        (clips / litter).write_text("")
    rows = [("blue ball/0.mp4", "blue ball"), ("红/0.mp4", "红"), ("红/1.mp4", "红")]
    (clips / "labels.csv").write_text("Video,Label\n" + "".join(f"{name},{label}\n" for name, label in rows))
    expected = [(str(clips / name), QUESTION, label) for name, label in rows]
    assert exchanges(read(clips, question=QUESTION)) == expected
    assert exchanges(read(clips / "labels.csv", question=QUESTION)) == expected
    assert exchanges(read(clips))[0][1] == "What does this show? Answer with one of: blue ball, 红."
    with pytest.raises(VidllmError, match="question: TEXT"):
        read(clips / "labels.csv")


@pytest.mark.parametrize(
    ("table", "question"),
    [("video\n1s.mp4\n", "why?"), ("video;question\n1s.mp4;why?\n", None), ("id,video,label\n7,1s.mp4,red\n", "why?")],
)
def test_a_table_to_predict_on_needs_no_answers(data, tmp_path, table, question):
    (tmp_path / "a.csv").write_text(table)
    settings = SourceConfig(path=str(tmp_path / "a.csv"), media_root=str(data), question=question)
    found = Dataset([settings], 0, "INPUT", purpose=Purpose(is_unlabelled=True))
    assert exchanges(found) == [(str(data / "1s.mp4"), "why?", "?")]


def test_a_class_folder_is_indexed_again_when_it_changes(tmp_path):
    clips = write_classes(tmp_path / "clips", {"red": 1, "blue": 1})
    assert len(read(clips)) == 2
    (clips / "red/0.mp4").rename(clips / "blue/7.mp4")
    assert [own.messages[1].content for own in read(clips)] == ["blue", "blue"]
    (clips / "blue/7.mp4").rename(clips / "7.mp4")
    with pytest.raises(VidllmError, match=r"7\.mp4 is in no class's folder"):
        read(clips)


@pytest.mark.parametrize("family", [None, *FAMILIES])
def test_num_frames_holds_for_short_and_long_videos(configure, released, data, family):
    config = released(family, "video.num_frames=6") if family else configure("video.num_frames=6")
    processor = inputs.preparer(config).processor
    for name in ("1s.mp4", "9s.mp4"):
        [visual] = processor.read([Media("video", (FileRef(str(data / name)),))], read_media)
        assert len(visual.pixels) == 6


def test_packed_frames_serve_a_fixed_number_only_if_packed_so(data):
    fixed, resize = Sampling(1, 4, is_fixed=True), Resize(16, 16)

    def packed(sampling):
        video = read_media(Media("video", (FileRef(str(data / "1s.mp4")),)), sampling, resize)
        return video.frames, io.BytesIO(
            frame_archive.write(video.frames, video.times, video.duration, sampling, resize)
        )

    frames, archive = packed(fixed)
    assert np.array_equal(frame_archive.read(archive, fixed, None, None, resize)[0], frames) and len(frames) == 4
    with pytest.raises(VidllmError, match="Pack them again"):
        frame_archive.read(packed(Sampling(1, 4))[1], fixed, None, None, resize)


def sample(video, subject=None, answer="red", start=None):
    media = (Media("video", (FileRef(f"/clips/{video}.mp4", f"{video}.mp4"),), start),)
    fields = () if subject is None else (("subject", str(subject)),)
    return Sample(video, "", "", (Message("user", "why?"), Message("assistant", answer)), media, fields=fields)


@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(0, 15), st.sampled_from("ab")), max_size=40), st.integers(0, 9)
)
def test_no_video_and_no_subject_is_on_both_sides(records, seed):
    records = [*records, (40, 20, "a"), (41, 21, "a")]
    samples = [sample(*record, start=number) for number, record in enumerate(records)]
    held = choose_held_out(samples, HoldoutConfig(fraction=0.3, by="subject", seed=seed))
    assert held.any() and not held.all()
    for column in np.array([record[:2] for record in records]).T:
        assert not {*column[held]} & {*column[~held]}


def test_each_class_gives_its_share_and_the_order_of_the_records_does_not_matter():
    samples = [sample(number, answer="red" if number < 90 else "blue") for number in range(100)]
    held = choose_held_out(samples, HoldoutConfig())
    assert (held[:90].sum(), held[90:].sum()) == (18, 2)
    assert choose_held_out(samples[::-1], HoldoutConfig())[::-1].tolist() == held.tolist()
    assert choose_held_out(samples, HoldoutConfig(seed=1)).tolist() != held.tolist()


def test_a_split_that_cannot_be_made_is_refused():
    with pytest.raises(VidllmError, match="share one video"):
        choose_held_out([sample(0), sample(0, start=2)], HoldoutConfig())
    with pytest.raises(VidllmError, match=r"no record of data\.train has such a field"):
        choose_held_out([sample(0), sample(1)], HoldoutConfig(by="subject"))


def test_the_two_splits_part_the_records_by_a_field(configure, data, tmp_path):
    rows = [{"id": n, "question": f"why {n}?", "answer": f"{n}", "Day": n // 5} for n in range(20)]
    config = configure(source(tmp_path, rows, data), "data.holdout={fraction: 0.25, by: day}")
    train, held = ([own.id for own in Dataset.of(config, split)] for split in ("train", "eval"))
    assert sorted(train + held) == list(range(20)) and len(held) == 5 and len({n // 5 for n in held}) == 1
    assert Dataset.of(config, "train").warnings == []


def test_check_names_the_media_on_both_sides(configure, data, tmp_path, warnings, capsys):
    (tmp_path / "eval.json").write_text(json.dumps([ROWS[0] | {"start": 2}, ROWS[1]]))
    check(configure(f"data.eval=[{{path: {tmp_path / 'eval.json'}, media_root: {data}/../{data.name}}}]"))
    assert "1 of 2 evaluation samples" in warnings[-1] and str(data / "9s.mp4") in warnings[-1]
    check(configure("data.holdout=0.3"))
    assert "share no media file" in capsys.readouterr().out
