"""Records with sound: what is read, what is planned, and what the commands say of it."""

import base64
import json
import re
import tarfile

import numpy as np
import pytest

from support import ffmpeg, tiny
from support.data import HEARD_ROWS, read, source, turns
from support.media import example_of
from support.unsharded import Unsharded
from vidllm.cli import inputs
from vidllm.cli.check import check
from vidllm.cli.pack import pack
from vidllm.cli.plan import report
from vidllm.cli.preview import preview
from vidllm.data.media.reader import LocalReader
from vidllm.data.processing.size_estimates import estimate_size
from vidllm.errors import BadSample, VidllmError
from vidllm.prediction.answer_file import input_digests

ASKED = {"question": "why?", "answer": "so"}
MORE_ROWS = [
    {"video": "9s.mp4", "start": 2.5, "end": 4.25, **ASKED},
    {"video": "5s.mp4", "audio": "tune.wav", "start": 1, **ASKED},
    {"video": ["still.png"] * 3, "frame_rate": 2, "audio": "tune.wav", **ASKED},
    {"image": "still.png", "audio": "tune.wav", **ASKED},
    {"video": "5s.mp4", "audios": ["tune.wav", "9s.mp4"], "messages": turns("so", "<video><audio><audio>why?")},
    {"audio": "tune", "start": 1, "end": 2, **ASKED},
    {"audios": ["9s.mp4", "tune.wav"], "videos": ["3s.mp4"], "messages": turns("so", "<audio> in <video> or <audio>")},
]


@pytest.fixture
def sample_of(data, tmp_path):
    def first(record, **settings):
        (tmp_path / "one.json").write_text(json.dumps([record, {"video": "1s.mp4", **ASKED}]))
        return read(tmp_path / "one.json", media_root=str(data), **settings)[0]

    return first


@pytest.fixture(scope="module")
def hearing(configure, model):
    return lambda *settings: configure(f"model.audio_tower={model('whisper')}", *settings)


def parts(*kinds):
    return turns("so", [{"type": kind, kind: value} for kind, value in kinds])


@pytest.mark.parametrize(
    ("record", "prompt", "media"),
    [
        ({"audio": "a.wav", **ASKED}, "<video>\nwhy?", ["a.wav"]),
        ({"file_name": "a.flac", "caption": "rain"}, "<video>\nDescribe the audio.", ["a.flac"]),
        (
            {"audios": ["a.wav", "b.wav"], "messages": turns("so", "<audio> or <audio>")},
            "<video> or <video>",
            ["a.wav", "b.wav"],
        ),
        ({"video": "v.mp4", "audio": "a.wav", **ASKED}, "<video>\nwhy?", ["v.mp4+a.wav"]),
        (
            {"videos": ["v.mp4"], "audios": ["a.mp3"], "messages": turns("so", "<video><audio>why?")},
            "<video>why?",
            ["v.mp4+a.mp3"],
        ),
        (
            {"video": "v.mp4", "audio": "a.wav", "messages": turns("so", "<audio> in <video>")},
            "<video> in <video>",
            ["a.wav", "v.mp4"],
        ),
        ({"image": "i.png", "audio": "a.wav", **ASKED}, "<video>\n<video>\nwhy?", ["i.png", "a.wav"]),
        ({"messages": parts(("audio", "a.wav"), ("text", "why?"))}, "<video>\nwhy?", ["a.wav"]),
        ({"video": "v.mp4", "audio": False, **ASKED}, "<video>\nwhy?", ["v.mp4"]),
    ],
)
def test_a_sound_stands_at_its_tag_and_after_a_video_is_its_track(sample_of, record, prompt, media):
    sample = sample_of(record)
    assert (sample.error, sample.question) == (None, prompt)
    assert [own.files[0].name + (f"+{own.track.name}" if own.track else "") for own in sample.media] == media


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"audio": "a.wav", "messages": turns("so", "<audio><audio>")}, "2 <audio> tags but 1 sound file"),
        ({"audios": ["a.wav", "b.wav"], "video": "v.mp4", **ASKED}, "Write an <audio> tag for each file"),
        ({"messages": parts(("audio", None), ("text", "why?"))}, "1 <audio> tag but 0 sound files"),
        ({"audio": {"array": [0.0], "sampling_rate": 16000}, **ASKED}, "not a path"),
    ],
)
def test_what_cannot_be_placed_is_a_bad_record(sample_of, record, message):
    assert message in sample_of(record).error


def test_a_folder_or_a_shard_of_sounds_is_a_source_but_beside_videos_they_are_passed_over(data, tmp_path):
    for name in ("rain", "wind"):
        (tmp_path / "classes" / name).mkdir(parents=True)
        tiny.write_sound(tmp_path / "classes" / name / "0.wav", tiny.tune(1))
    assert [(own.media[0].kind, own.answer) for own in read(tmp_path / "classes")] == [
        ("sound", "rain"),
        ("sound", "wind"),
    ]
    for name in ("rain", "wind"):
        tiny.write_video(tmp_path / "classes" / name / "0.mp4", 1)
    assert [own.media[0].kind for own in read(tmp_path / "classes")] == ["video"] * 2
    (tmp_path / "0.txt").write_text("rain")
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        shard.add(data / "tune.wav", "0.wav")
        shard.add(tmp_path / "0.txt", "0.txt")
    assert [(own.media[0].kind, own.answer) for own in read(tmp_path / "shard.tar")] == [("sound", "rain")]


@pytest.mark.parametrize("most_frames", [1, 8])
def test_sound_follows_a_clips_bounds_under_any_cap_on_frames(hearing, sample_of, most_frames):
    processor = inputs.preparer(hearing(f"video.max_frames={most_frames}")).processor
    long, tune = tiny.tune(9, seed=9), tiny.tune(2.537)
    expected = [
        [long[40000:68000]],
        [np.pad(tune, (0, 80000 - len(tune)))[16000:]],
        [tune[:24000]],
        [tune],
        [np.pad(tune, (0, 80000 - len(tune))), long],
        [tune[16000:32000]],
        [long, tiny.tune(3, seed=3), tune],
    ]
    for record, sounds in zip(MORE_ROWS, expected, strict=True):
        example = example_of(processor, sample := sample_of(record))
        found = [visual.samples.tolist() for visual in example.visual_inputs if visual.plan.sound]
        assert found == [sound.tolist() for sound in sounds]
        assert estimate_size(processor, sample, LocalReader().estimate).tokens == len(example.input_ids)


def test_frames_give_way_to_a_limit_and_sound_never_does(hearing, sample_of):
    def example(limit):
        processor = inputs.preparer(hearing(f"data.max_sample_tokens={limit}")).processor
        return example_of(processor, sample_of({"video": "9s.mp4", **ASKED}))

    assert example(150).is_shrunk and example(150).is_sound.sum() == 90
    with pytest.raises(BadSample, match="its sound, which is never cut, takes 90"):
        example(100)


def test_a_model_that_cannot_hear_says_so(configure, hearing, model, sample_of):
    with pytest.raises(BadSample, match=r"cannot hear\. Set model\.audio_tower"):
        example_of(inputs.preparer(configure()).processor, sample_of(MORE_ROWS[1]))
    assert example_of(inputs.preparer(configure("video.sound=false")).processor, sample_of(MORE_ROWS[1])).num_frames
    with pytest.raises(VidllmError, match=r"video\.sound is true, but this model cannot hear"):
        inputs.preparer(configure("video.sound=true"))
    with pytest.raises(VidllmError, match="Name a Whisper model"):
        inputs.preparer(hearing(f"model.audio_tower={model('siglip')}"))
    with pytest.raises(BadSample, match="its sound must last as long as they do"):
        example_of(inputs.preparer(hearing()).processor, sample_of(MORE_ROWS[2] | {"frame_rate": None}))


def test_a_source_turns_its_own_sound_off(hearing, sample_of):
    sample = sample_of({"video": "9s.mp4", **ASKED}, video={"sound": False})
    assert not example_of(inputs.preparer(hearing()).processor, sample).is_sound.any()


@pytest.mark.parametrize("frames", [False, True])
def test_shards_keep_the_sound(hearing, data, tmp_path, frames):
    pack(config := hearing(source(tmp_path, HEARD_ROWS + MORE_ROWS, data)), tmp_path / "shards", frames, 100)
    packed = Unsharded(hearing(f"data.train=[{{path: {tmp_path / 'shards'}}}]"))
    for one, other in zip(Unsharded(config).examples, packed.examples, strict=True):
        assert np.array_equal(one.input_ids, other.input_ids)
        assert all(
            np.array_equal(a.pixels, b.pixels) for a, b in zip(one.visual_inputs, other.visual_inputs, strict=True)
        )


def test_frames_that_were_packed_without_sound_are_not_taken_for_silent(configure, hearing, tmp_path):
    pack(configure(), tmp_path / "shards", True, 100)
    shards = f"data.train=[{{path: {tmp_path / 'shards'}}}]"
    with pytest.raises(VidllmError, match="packed without their sound"):
        Unsharded(hearing(shards))
    assert Unsharded(hearing(shards, "video.sound=false")).examples
    with pytest.raises(VidllmError, match="shards of other data or settings"):
        pack(hearing(), tmp_path / "shards", True, 100)


def test_a_track_with_new_content_is_new_data_for_pack_and_predict(hearing, data, tmp_path):
    track = tiny.write_sound(tmp_path / "track.wav", tiny.tune(1))
    config = hearing(source(tmp_path, [{"video": "1s.mp4", "audio": str(track), **ASKED}], data))
    pack(config, tmp_path / "shards", False, 100)
    before = input_digests(inputs.splits(config).train)
    tiny.write_sound(track, tiny.tune(1.1, seed=1))
    assert input_digests(inputs.splits(config).train) != before
    with pytest.raises(VidllmError, match="other videos by the same names"):
        pack(config, tmp_path / "shards", False, 100)


@ffmpeg.needed
def test_check_takes_a_clip_past_the_length_that_joined_recordings_state(hearing, data, tmp_path):
    ffmpeg.run(f"-i {data / '5s.mp4'} once.ts", tmp_path)
    (tmp_path / "joined.ts").write_bytes(2 * (tmp_path / "once.ts").read_bytes())
    assert check(hearing(source(tmp_path, [{"video": "joined.ts", "start": 7, "end": 9, **ASKED}], tmp_path))) == 0


def test_check_preview_and_plan_know_of_it(hearing, data, tmp_path, capsys):
    config = hearing(source(tmp_path, HEARD_ROWS, data))
    assert check(config) == 0
    said = capsys.readouterr().out
    assert re.search(r"sound \(s\) +2\.5 .* 9\.0 +17\n", said) and "A video has no sound in 1 sample" in said
    page = preview(config, tmp_path / "page.html", 8).read_text()
    assert "90 sound tokens" in page
    played = base64.b64decode(re.search(r"data:audio/wav;base64,([^\"]+)", page)[1])
    assert np.array_equal(np.frombuffer(played[44:], np.int16), tiny.tune(2.537))
    assert report(config, 2, 8, 24) and "audio tower" in capsys.readouterr().out
