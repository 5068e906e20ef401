"""What augmentation draws, what it does to frames, and what it leaves alone."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps

import vidllm
from support import tiny
from support.data import llava_row, source
from vidllm.cli import inputs
from vidllm.cli.preview import preview
from vidllm.config.checks import check_trainable
from vidllm.data.media.planning import MediaInfo, Sampling
from vidllm.data.media.reader import LocalReader
from vidllm.pipeline.augmenter import Augmenter
from vidllm.pipeline.media_loader import load_alone
from vidllm.scoring.sensitivity import clip_time_problem, falsifying_changes
from vidllm.types import Augmentation, Media, Message, Sample
from vidllm.vision.augmentation import augmented

ALL = "video.augment={crop: 0.6, flip: true, colour: 0.3, time: true}"


def test_the_changes_are_pillows():
    frames = tiny.pictures(3)
    change = Augmentation(side=0.5, top=1, left=0.25, flip=True, brightness=0.8, contrast=1.2, saturation=0.7)
    found = augmented(torch.from_numpy(frames), [change, change, None]).numpy()
    for frame, changed in zip(frames[:2], found, strict=False):
        image = ImageOps.mirror(
            Image.fromarray(frame).crop((8, 24, 40, 48)).resize((64, 48), Image.Resampling.BILINEAR)
        )
        for enhancer, factor in [
            (ImageEnhance.Brightness, 0.8),
            (ImageEnhance.Contrast, 1.2),
            (ImageEnhance.Color, 0.7),
        ]:
            image = enhancer(image).enhance(factor)
        assert np.abs(changed - np.asarray(image)).max() < 3  # Pillow rounds down after each.
    assert (found[2] == frames[2]).all()


@given(st.floats(-0.5, 0.5), st.integers(1, 30), st.floats(0, 8), st.floats(0.05, 20))
def test_shifted_frames_stay_inside_the_clip_and_have_their_own_times(shift, count, start, seconds):
    media = Media("video", (), start, start + seconds, augmentation=Augmentation(shift=shift))
    whole = MediaInfo.guess(10, rate=25)
    info = replace(whole, timeline=whole.timeline.around(media.start, media.end))
    plain = info.plan_evenly(media, Sampling(max_frames=count, is_fixed=True), None)
    plan = info.augmented(plain, media, 1)
    frames = whole.timeline.frames_of(media.start, media.end)
    assert all(index in frames for index in plan.indices) and sorted(plan.indices) == list(plan.indices)
    assert plan.times == pytest.approx(np.array(plan.indices) / 25)
    assert np.abs(np.subtract(plan.indices, plain.indices)).max() <= len(frames) / count / 2 + 0.5


@pytest.mark.parametrize(
    ("question", "answer", "ruled_out"),
    [
        ("Is this a fight or play?", "fight", ""),
        ("What does it do?", "turn_left", "flip"),
        ("What is done?", "SwipeRight", "flip"),
        ("Is there any sign of a fight? Pick the right answer.", "yes", ""),
        ("What is it?", "class_3", ""),
        ("What is done?", "swipeleft", "flip"),
        ("How does the car drive?", "eastbound", "flip"),
        ("Which way?", "L", "flip"),
        ("Is he upright in the bright light?", "yes", ""),
        ("Where is the puck?", "top corner", "crop"),
        ("Find the puck.", '{"cx": 0.2, "cy": 0.4}', "crop flip"),
        ("Find the puck.", "x=12, y=40", "crop flip"),
        ("Find the puck.", "0.1 0.2 0.5 0.6", "crop flip"),
        ("How many fall?", "two", "crop"),
        ("How fast is it?", "2.3 km/h", "crop"),
        ("Does he fall?", '{"time": 1.5}', "crop time"),
        ("At what time, in seconds, does he fall?", "1.5", "crop time"),
        ("球向哪边滚?", "向左", "flip"),
        ("What does the sign say?", "stop", "flip"),
        ("Find the puck.", '[{"bbox_2d": [1, 2, 30, 40]}]', "crop flip"),
        ("What is at (120, 80)?", "a puck", "crop flip"),
        ("When do they fight?", "[[2, 6]]", "crop time"),
        ("Describe it.", "At 0:03 he falls, and lies there for a long while as the others skate on.", "crop flip time"),
    ],
)
def test_no_change_is_made_that_could_falsify_the_text(question, answer, ruled_out):
    sample = Sample(0, "", "", (Message("user", question), Message("assistant", answer)))
    assert falsifying_changes([sample]) == {*ruled_out.split()}


def test_a_video_has_one_draw_a_step_which_a_source_or_any_of_its_questions_may_limit(configure, data, tmp_path):
    rows = [llava_row(n, "9s.mp4", question, "red") for n, question in enumerate(["why?", "how?", "is it left?"])]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    place = f"path: {tmp_path / 'a.json'}, media_root: {data}"
    config = configure(ALL, f"data.train=[{{{place}}}, {{{place}, video: {{augment: false}}}}]")
    dataset = inputs.splits(config).train
    augmenter = Augmenter(config, dataset)

    def draws(*numbers):
        groups = [augmenter(step, tuple(dataset[number] for number in numbers)) for step in range(1, 41)]
        assert all(len({sample.media for sample in group}) == 1 for group in groups)
        return [group[0].media[0].augmentation for group in groups]

    assert draws(0, 1) == draws(0, 1) != draws(1) and len({*draws(0)}) == 40
    assert 10 < sum(draw.flip for draw in draws(0, 1)) < 30 and not any(draw.flip for draw in draws(0, 2))
    assert all(0.6 <= draw.side**2 <= 1 and 0.7 <= draw.contrast <= 1.3 for draw in draws(0))
    assert draws(3) == [None] * 40
    assert augmenter.describe()[0].startswith("video.augment.flip is left out for 1 of 6")


def test_preview_shows_it(configure, tmp_path):
    plain, changed = (preview(configure(*more), tmp_path / "a.html", 1).read_text() for more in ([], [ALL]))
    assert "augmented" in changed and "augmented" not in plain
    assert plain.split("<img")[1] != changed.split("<img")[1]


def test_preference_pairs_refuse_it(configure):
    with pytest.raises(vidllm.VidllmError, match="does not go with preference pairs"):
        check_trainable(configure(ALL, "train.objective.type=dpo"))


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_with_times_from_the_clip_a_clip_is_asked_as_its_own_file_would_be(released, data, tmp_path, family):
    rows = [
        llava_row(0, "9s.mp4", "when?", "1 to 2 seconds") | {"start": 6, "end": 9},
        llava_row(1, "3s.mp4", "when?", "1 to 2 seconds"),
    ]

    def prompts(*more):
        config = released(family, source(tmp_path, rows, data), *more)
        processor = inputs.preparer(config).processor
        examples = [load_alone(processor, sample, LocalReader())[0] for sample in inputs.splits(config).train]
        return [example.input_ids.tolist() for example in examples], preview(config, tmp_path / "a.html", 2).read_text()

    (clip, whole), page = prompts("video.times_from=clip")
    assert clip == whole and "Check it" not in page
    (clip, whole), page = prompts()
    assert clip != whole and "Set video.times_from=clip" in page


@pytest.mark.parametrize(("times_from", "is_wrong"), [("clip", True), ("video", False)])
def test_a_moment_in_the_files_time_needs_the_files_times(times_from, is_wrong):
    turns = Message("user", "At what time, in seconds, does he fall?"), Message("assistant", "41.5")
    assert bool(clip_time_problem(Sample(0, "", "", turns, (Media("video", (), 40, 44),)), times_from)) == is_wrong
