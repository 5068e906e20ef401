"""Class folders and label tables as sources, and a fixed number of frames."""

import io
import unicodedata
from collections import Counter

import numpy as np
import pytest

from support.data import QUESTION, read, write_classes
from support.families import FAMILIES
from support.media import inputs_of, read_evenly
from vidllm.cli import inputs
from vidllm.cli.init import init
from vidllm.config import SourceConfig
from vidllm.config.loading import load_config
from vidllm.data.annotations.records.field_mapping import ReadOptions
from vidllm.data.dataset import Dataset
from vidllm.data.media import frame_archive
from vidllm.data.media.planning import Sampling
from vidllm.errors import VidllmError
from vidllm.types import FileRef, Media, Message, Resize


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
    found = Dataset([settings], 0, "INPUT", options=ReadOptions(is_unlabelled=True))
    [sample] = found
    assert (sample.messages, sample.has_answer) == ((Message("user", "<video>\nwhy?", learn=False),), False)
    assert str(sample.media[0].files[0]) == str(data / "1s.mp4")


def test_a_class_folder_is_indexed_again_when_it_changes(tmp_path):
    clips = write_classes(tmp_path / "clips", {"red": 1, "blue": 1})
    assert len(read(clips)) == 2
    (clips / "red/0.mp4").rename(clips / "blue/7.mp4")
    assert [own.messages[1].content for own in read(clips, question=QUESTION)] == ["blue", "blue"]
    (clips / "blue/7.mp4").rename(clips / "7.mp4")
    with pytest.raises(VidllmError, match=r"7\.mp4 is in no class's folder"):
        read(clips)


@pytest.mark.parametrize("family", [None, *FAMILIES])
def test_num_frames_holds_for_short_and_long_videos(configure, released, data, family):
    config = released(family, "video.num_frames=6") if family else configure("video.num_frames=6")
    processor = inputs.preparer(config).processor
    for name in ("3s.mp4", "9s.mp4"):
        visual = inputs_of(processor, Media("video", (FileRef(str(data / name)),)))[0]
        assert len(visual.pixels) == 6


def test_packed_frames_serve_a_fixed_number_only_if_packed_so(data):
    fixed, resize = Sampling(1, 4, is_fixed=True), Resize(16, 16)

    def packed(sampling):
        video = read_evenly(Media("video", (FileRef(str(data / "1s.mp4")),)), sampling, resize)
        return video.frames, io.BytesIO(
            frame_archive.write(video.frames, video.times, video.duration, frame_archive.describe(sampling, resize))
        )

    frames, archive = packed(fixed)
    info = frame_archive.probe(archive)
    frame_archive.require_enough(info, fixed, resize)
    assert np.array_equal(frame_archive.decode(archive, info.plan_evenly(Media("video", ()), fixed, resize)), frames)
    assert len(frames) == 4
    with pytest.raises(VidllmError, match="Pack them again"):
        frame_archive.require_enough(frame_archive.probe(packed(Sampling(1, 4))[1]), fixed, resize)


def classes_in(folder, **settings):
    dataset = Dataset([SourceConfig(path=str(folder), **settings)], 0, "data.train")
    return Counter(sample.messages[1].content for sample in dataset if not sample.error), dataset.warnings


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(name.encode())
    return folder


def test_class_folders_lose_and_gain_no_sample_silently(tmp_path):
    touch(tmp_path, "a/0.gif", *(f"a/{n}.jpg" for n in range(1, 6)), "b/0.vob", "b/1.asf", "c/0.HEIC", "backup.tar")
    touch(tmp_path, "b/@eaDir/0.vob/0.jpg", "b/thumbnails/0.jpg", "b/0.jpg", "b/notes.txt", "__background__/0.mp4")
    counts, [warning] = classes_in(tmp_path)
    assert counts == {"a": 6, "b": 2, "c": 1, "__background__": 1}
    assert warning.endswith("passed over: b/0.jpg, b/notes.txt, b/thumbnails.")
    with pytest.raises(VidllmError, match=r"The class d has no video .* d?.*0\.xyz"):
        classes_in(touch(tmp_path, "d/0.xyz"))


def test_splits_and_a_wrapping_folder_are_no_classes(tmp_path):
    data = touch(
        tmp_path / "data", *(f"{split}/{name}/0.mp4" for split in ("train", "val") for name in ("red", "blue"))
    )
    with pytest.raises(VidllmError, match="splits and not classes"):
        classes_in(data)
    with pytest.raises(VidllmError, match=r"one class alone.* Name .*wrap"):
        classes_in(touch(tmp_path / "outer", "wrap/red/0.mp4", "wrap/blue/0.mp4"), question="why?")
    assert classes_in(touch(tmp_path / "vehicles", "train/0.mp4", "bus/0.mp4"))[0] == {"train": 1, "bus": 1}
    told = init(tmp_path / "run.yaml", "clips", None, {"path": str(data)}, True, [])
    written = load_config(tmp_path / "run.yaml").data
    assert (written.train[0].path, written.eval[0].path) == (str(data / "train"), str(data / "val"))
    assert written.holdout is None and "one of: blue, red." in told


def test_decomposed_class_names_are_composed(tmp_path):
    names = [unicodedata.normalize("NFD", name) for name in ("café", "수영")]
    assert classes_in(touch(tmp_path, *(f"{name}/0.mp4" for name in names)))[0] == {"café": 1, "수영": 1}
