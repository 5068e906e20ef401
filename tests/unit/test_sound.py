"""Decoded sound is what ffmpeg plays, at the time at which it plays it."""

import functools
import random
import wave

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import ffmpeg
from vidllm.data.media.reader import LocalReader
from vidllm.errors import BadSample
from vidllm.types import SAMPLE_RATE, FileRef, FramePlan, Media, SoundSpan, VisualInput

pytestmark = ffmpeg.needed

PICTURE = "-f lavfi -i testsrc=size=64x48:rate=25:duration=8"
H264 = "-c:v libx264 -g 25 -pix_fmt yuv420p"


def sweep(rate=44100, channels=1, seconds=8):
    """Each channel has a tone of its own that keeps rising, so that no two moments and no two channels are alike."""
    tones = "|".join(f"0.3*sin(2*PI*t*({110 + 37 * channel}+15*t))" for channel in range(channels))
    return f"-f lavfi -i aevalsrc={tones}:s={rate}:d={seconds}" + ":c=5.1" * (channels == 6)


VIDEOS = {
    "aac.mp4": f"{PICTURE} {sweep(channels=2)} {H264}",
    "surround.mp4": f"{PICTURE} {sweep(48000, 6)} {H264}",
    "surround.mkv": f"{PICTURE} {sweep(48000, 6)} {H264} -c:a ac3",
    "telephone.mov": f"{PICTURE} {sweep(8000)} {H264} -c:a pcm_mulaw",
    "fine.mkv": f"{PICTURE} {sweep(96000, 2)} {H264} -c:a flac",
    "opus.webm": f"{PICTURE} {sweep(48000)} -c:v libvpx -c:a libopus",
    "late-sound.mp4": f"{PICTURE} -itsoffset 1.3 {sweep(seconds=5)} {H264}",
    "late-sound.mkv": f"{PICTURE} -itsoffset 3.3 {sweep(48000)} {H264} -c:a pcm_s16le",
    "late-picture.mkv": f"-itsoffset 0.8 {PICTURE} {sweep(48000)} {H264} -c:a pcm_s16le -fps_mode passthrough",
    "edit-list.mp4": "-ss 1.5 -i aac.mp4 -c copy",
    "gap.mkv": f"{PICTURE} {sweep(32000)} -af \"aselect='not(between(t,3,4))'\" {H264} -c:a pcm_s16le",
    "broadcast.ts": f"{PICTURE} {sweep(48000, 2)} {H264} -c:a mp2",
    "program.mpg": f"{PICTURE} {sweep(channels=2)} -c:a mp2",
    "old.avi": f"{PICTURE} {sweep(22050)} -c:v mpeg4 -c:a libmp3lame",
}
SOUNDS = {
    "plain.wav": sweep(16000),
    "stereo.wav": f"{sweep(channels=2)} -c:a pcm_s24le",
    "lossless.flac": sweep(48000, 6),
    "song.mp3": f"{sweep(channels=2)} -q:a 3",
    "voice.m4a": sweep(22050),
    "voice.opus": sweep(48000),
    "raw.aac": sweep(),
    "voice.ogg": sweep(),
    "cover.mp3": "-i song.mp3 -f lavfi -i color=s=16x16:d=0.04 -map 0 -map 1 -c:a copy -c:v png",
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")

    @functools.cache
    def make(name):
        recipe = (VIDEOS | SOUNDS)[name]
        for needed in ("aac.mp4", "song.mp3"):
            if needed in recipe:
                make(needed)
        ffmpeg.run(f"{recipe} {name}", folder)
        return folder / name

    return make


def decode(path, start, seconds):
    plan = FramePlan.of_sound(SoundSpan(start, round(seconds * SAMPLE_RATE)))
    return VisualInput(plan, LocalReader().decode(Media("sound", (FileRef(str(path)),)), plan)).samples


def duration(path, end=None):
    return LocalReader().probe(Media("sound", (FileRef(str(path)),), end=end)).timeline.duration


def assert_sounds_like(found, whole, start, most_lag):
    """A container's clock rounds times, so the samples may be `most_lag` early or late. There they must be equal."""
    places = start * SAMPLE_RATE + np.arange(len(found))
    shifted = (
        np.interp(places + lag, np.arange(len(whole)), whole, 0, 0) for lag in np.arange(-most_lag, most_lag, 0.25)
    )
    assert any(np.abs(found - expected).mean() <= 0.02 * np.abs(expected).mean() for expected in shifted)


@pytest.mark.parametrize("name", VIDEOS)
def test_a_videos_sound_is_ffmpegs_counted_from_the_first_shown_frame(made, name):
    whole = ffmpeg.heard(path := made(name), ffmpeg.first_frame_time(path))
    assert LocalReader().probe(Media("video", (FileRef(str(path)),))).has_sound
    for start, seconds in [(0, 9), (0.25, 2), (2.5, 2), (5.125, 1)]:
        assert_sounds_like(decode(path, start, seconds), whole, start, 16 if name.endswith(("mkv", "webm")) else 1)


@pytest.mark.parametrize("name", SOUNDS)
def test_a_sound_file_is_ffmpegs(made, name):
    whole = ffmpeg.played(made(name))
    assert duration(made(name)) == pytest.approx(8, abs=0.06)
    for start, seconds in [(0, 8), (5.125, 1)]:
        assert_sounds_like(decode(made(name), start, seconds), whole, start, 1)


def test_any_clip_of_a_16_khz_file_is_its_very_samples(made):
    whole = np.pad(ffmpeg.played(path := made("plain.wav")), (0, 5 * SAMPLE_RATE))

    @given(st.integers(0, 9 * SAMPLE_RATE), st.integers(1, 3 * SAMPLE_RATE))
    def check(first, count):
        assert np.array_equal(decode(path, first / SAMPLE_RATE, count / SAMPLE_RATE), whole[first : first + count])

    check()


def test_sound_stays_with_the_frames_when_the_clock_starts_again(made, tmp_path):
    once = made("broadcast.ts")
    (twice := tmp_path / "joined.ts").write_bytes(2 * once.read_bytes())
    assert_sounds_like(decode(twice, 11, 0.5), decode(once, 2.5, 1.5), 0.5, SAMPLE_RATE // 25)


@pytest.mark.parametrize("name", ["aac.mp4", "fine.mkv"])
def test_a_damaged_track_is_a_bad_sample_but_a_clip_beside_the_damage_is_not(made, tmp_path, name):
    content = bytearray(made(name).read_bytes())
    with av.open(str(made(name))) as container:
        packets = [bytes(p) for p in container.demux(audio=0) if p.size and 5 < p.pts * p.time_base < 6]
    for packet in packets:
        at = content.index(packet)
        content[at : at + len(packet)] = random.Random(at).randbytes(len(packet))
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(BadSample, match=f"{name}: its sound is damaged"):
        decode(path, 0, 8)
    assert np.array_equal(decode(path, 0, 3), decode(made(name), 0, 3))


@pytest.mark.parametrize("name", ["lossless.flac", "voice.m4a", "plain.wav", "song.mp3"])
def test_a_file_that_is_cut_off_is_a_bad_sample(made, tmp_path, name):
    content = made(name).read_bytes()
    (tmp_path / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(BadSample, match="is cut off"):
        duration(tmp_path / name)


@pytest.mark.parametrize("name", ["lossless.flac", "song.mp3"])
def test_a_file_with_a_hole_is_a_bad_sample(made, tmp_path, name):
    content = made(name).read_bytes()
    eighth = len(content) // 8
    (tmp_path / name).write_bytes(content[: 4 * eighth] + bytes(eighth) + content[5 * eighth :])
    with pytest.raises(BadSample, match=r"is cut off|is damaged"):
        duration(tmp_path / name)


def test_channels_that_cannot_be_mixed_down_are_named(tmp_path):
    with wave.open(str(tmp_path / "array.wav"), "w") as file:
        file.setparams((9, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(9 * 2 * 16000))
    with pytest.raises(BadSample, match=r"cannot mix its sound \(9 channels\) down"):
        decode(tmp_path / "array.wav", 0, 1)


def test_what_has_no_sound_says_so(data):
    assert not LocalReader().probe(Media("video", (FileRef(str(data / "1s.mp4")),))).has_sound
    with pytest.raises(BadSample, match="it has no sound"):
        duration(data / "1s.mp4")
    with pytest.raises(BadSample, match="it has no sound"):
        duration(data / "train.json")
