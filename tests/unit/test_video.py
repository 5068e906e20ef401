"""The reader gives the frames that ffmpeg shows, at the moments of the frame rule."""

import functools
import subprocess
import sys
from importlib.util import find_spec

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import vidllm
from support import ffmpeg, tiny
from support.media import read_evenly, video_at
from vidllm.data.media.decoder_process import DecoderProcess
from vidllm.data.media.planning import Sampling, Timeline
from vidllm.errors import BadSample
from vidllm.types import FileRef, Media, Resize

SOURCE = "-f lavfi -i testsrc2=size=96x64:rate=10:duration=4"
H264 = "-c:v libx264 -pix_fmt yuv420p -g 12 -bf 3"
# A kind's arguments for ffmpeg. Those that copy from plain.mp4 change only its container.
KINDS = {
    "plain.mp4": f"{SOURCE} {H264}",
    "open-gop.mp4": f"{SOURCE} {H264} -x264-params open-gop=1:scenecut=0:b-adapt=0",
    "fragmented.mp4": "-i plain.mp4 -c copy -movflags frag_keyframe+empty_moov",
    "with-audio.mp4": f"{SOURCE} -f lavfi -i sine=duration=6 {H264}",
    "av1.mkv": f"{SOURCE} -c:v libaom-av1 -cpu-used 8 -usage realtime -g 12",
    "hevc.mp4": f"{SOURCE} -c:v libx265 -x265-params keyint=12:log-level=none",
    "hevc-10-bit.mkv": f"{SOURCE} -c:v libx265 -pix_fmt yuv420p10le -x265-params keyint=12:open-gop=0:log-level=none",
    "vp8.webm": f"{SOURCE} -c:v libvpx -g 12 -auto-alt-ref 1",
    "vp9-odd-size.webm": f"{SOURCE} -vf scale=97:63 -c:v libvpx-vp9 -pix_fmt yuv444p -g 12",
    "animated.gif": SOURCE,
    "full-range.mp4": f"{SOURCE} -c:v libx264 -pix_fmt yuvj420p",
    "bt709.mp4": f"{SOURCE} -vf scale=out_color_matrix=bt709 {H264} -colorspace bt709",
    "edit-list.mp4": "-ss 0.75 -i plain.mp4 -c copy",
    "variable-rate.mkv": f"{SOURCE} -vf 'select=lt(n\\,12)+not(mod(n\\,7))+gt(n\\,36)' -fps_mode vfr {H264}",
    "late-start.mp4": "-i plain.mp4 -c copy -output_ts_offset 8.3",
    "late-start.ts": "-i plain.mp4 -c copy",
    "flash.flv": "-i plain.mp4 -c copy",
    "no-timestamps.avi": f"{SOURCE} {H264}",
    "no-timestamps.h264": f"{SOURCE} {H264}",
    "mpeg4.avi": f"{SOURCE} -c:v mpeg4 -q:v 3 -g 12",
    "mpeg2.mpg": f"{SOURCE} -c:v mpeg2video -q:v 3 -g 12 -bf 2",
    "palette.avi": f"{SOURCE} -c:v rawvideo -pix_fmt pal8",
    "unused-alpha.avi": f"{SOURCE} -vf format=rgba,colorchannelmixer=aa=0 -c:v rawvideo -pix_fmt bgra",
    "theora.ogv": f"{SOURCE} -q:v 8",
    "windows.wmv": f"{SOURCE} -q:v 3",
    "camera.m2ts": "-i plain.mp4 -c copy",
    "latin-1-title.mp4": "-i plain.mp4 -c copy -metadata title=caf\udce9",
    "latin-1-title.avi": f"{SOURCE} -c:v mpeg4 -q:v 3 -metadata title=caf\udce9",
    **{f"matrix-{n}.mp4": f"-i plain.mp4 -c copy -bsf:v h264_metadata=matrix_coefficients={n}" for n in (8, 10, 14)},
    "one-frame.mp4": f"{SOURCE} {H264} -frames:v 1",
}
TURNS = {"90.mp4": (90, False), "180.mp4": (180, False), "270.mp4": (270, False)}
TURNS |= {"mirrored.mp4": (0, True), "90-mirrored.mp4": (90, True)}


def turned_copy(source, path, degrees, mirrored):
    with av.open(source) as plain, av.open(path, "w") as turned:
        stream = turned.add_stream_from_template(plain.streams.video[0])
        stream.set_display_rotation(degrees, hflip=mirrored)
        for packet in filter(lambda packet: packet.size, plain.demux()):
            packet.stream = stream
            turned.mux(packet)
    return path


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    ffmpeg.run(KINDS["plain.mp4"] + " plain.mp4", folder)

    @functools.cache
    def make(name):
        if name in TURNS:
            turned_copy(folder / "plain.mp4", folder / name, *TURNS[name])
        else:
            ffmpeg.run(f"{KINDS[name]} {name}", folder)
        return folder / name, *ffmpeg.shown(folder / name)

    return make


def by_the_rule(times, fps, most, start=0, end=np.inf):
    """The last frame of every video here lasts a tenth of a second."""
    length = min(times[-1] + 0.1, end) - start
    count = min(max(round(length * fps), 1), most)
    return [np.flatnonzero(times <= start + (part + 0.5) * length / count + 1e-4)[-1] for part in range(count)]


@ffmpeg.needed
@pytest.mark.parametrize("name", [*KINDS, *TURNS])
def test_frames_are_those_that_ffmpeg_shows(video, name):
    path, frames, times = video(name)
    for request in [(1, 32), (10, 100), (30, 7), (3, 32, 1.23, 2.9), (2, 32, 0.04, 99)][
        : 2 if len(times) == 1 else None
    ]:
        found, chosen = vidllm.read_video(path, *request), by_the_rule(times, *request)
        assert found.times == pytest.approx(times[chosen], abs=1e-3), request
        ffmpeg.assert_shows(found.frames, frames[chosen], frames)


@ffmpeg.needed
@pytest.mark.skipif(not find_spec("decord"), reason="decord has no wheel for this machine")
def test_decord_gives_the_same_frames_or_names_the_other_decoder(video):
    decoder, read = DecoderProcess("decord", 60), []
    for name in [*KINDS, *TURNS]:
        path, frames, times = video(name)
        try:
            found = read_evenly(video_at(path), Sampling(3, 32), reader=decoder)
        except BadSample as error:
            assert "Set video.decoder=pyav" in str(error)
        else:
            ffmpeg.assert_shows(found.frames, frames[by_the_rule(times, 3, 32)], frames)
            read.append(name)
    decoder.close()
    assert {"plain.mp4", "90.mp4", "180.mp4", "270.mp4", "variable-rate.mkv"} <= set(read)
    assert not {"av1.mkv", "edit-list.mp4", "mirrored.mp4", "no-timestamps.avi"} & set(read)
    assert "decord" not in sys.modules


@ffmpeg.needed
@pytest.mark.parametrize(
    "name",
    [
        *("plain.mp4", "fragmented.mp4", "av1.mkv", "flash.flv", "mpeg4.avi", "vp8.webm"),
        *("windows.wmv", "theora.ogv", "mpeg2.mpg", "late-start.ts", "camera.m2ts"),
    ],
)
def test_a_cut_off_file_is_refused(video, name, tmp_path):
    whole = video(name)[0].read_bytes()
    (tmp_path / name).write_bytes(whole[: len(whole) * 85 // 100])
    with pytest.raises(BadSample, match="cut off"):
        vidllm.read_video(tmp_path / name)


@ffmpeg.needed
@pytest.mark.parametrize("offset", [40, 0], ids=["jumps ahead", "starts again"])
@pytest.mark.parametrize("kind", ["-c:v libx264 -pix_fmt yuv420p -f mpegts", "-c:v mpeg2video -q:v 3 -f vob"])
def test_a_clock_that_jumps_is_followed_as_ffmpeg_does(tmp_path, offset, kind):
    for number, (picture, start) in enumerate([("testsrc2", 0), ("testsrc", offset)]):
        ffmpeg.run(f"-f lavfi -i {picture}=s=96x64:r=10:d=3 -output_ts_offset {start} {kind} {number}", tmp_path)
    (path := tmp_path / "joined").write_bytes((tmp_path / "0").read_bytes() + (tmp_path / "1").read_bytes())
    frames = ffmpeg.shown(path)[0]
    for clip, chosen in [({}, [5, 15, 25, 35, 45, 55]), ({"start": 2, "end": 4}, [25, 35])]:
        found = vidllm.read_video(path, **clip)
        assert found.duration == pytest.approx(6) and found.times * 10 == pytest.approx(chosen)
        ffmpeg.assert_shows(found.frames, frames[chosen], frames)


@ffmpeg.needed
@pytest.mark.parametrize("damaged", [[5], [13], [14], range(4, 40, 2)], ids=str)
def test_a_damaged_packet_is_passed_over_but_many_are_not(video, tmp_path, damaged):
    content = bytearray(video("plain.mp4")[0].read_bytes())
    with av.open(video("plain.mp4")[0]) as plain:
        for number, packet in enumerate(plain.demux()):
            if number in damaged:
                content[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    (path := tmp_path / "a.mp4").write_bytes(content)
    if len(damaged) > 1:
        with pytest.raises(BadSample, match="damaged: 18 of its 40 frames"):
            vidllm.read_video(path, 10, 100)
        return
    frames, times = ffmpeg.shown(path)
    for request in [(1, 32), (10, 100)]:
        found, chosen = vidllm.read_video(path, *request), by_the_rule(times, *request)
        assert len(frames) < 40 and found.times == pytest.approx(times[chosen], abs=1e-3)
        ffmpeg.assert_shows(found.frames, frames[chosen], frames)


@ffmpeg.needed
@pytest.mark.parametrize("mode", ["shortest", "longest"])
@pytest.mark.parametrize("turn", [0, 90])
def test_pixels_that_are_not_square_are_resized_as_they_are_shown(tmp_path, mode, turn):
    ffmpeg.run(
        "-f lavfi -i color=black:s=160x80:d=1:r=5,drawbox=60:20:40:40:white:fill -pix_fmt yuv420p a.mp4", tmp_path
    )
    ffmpeg.run("-i a.mp4 -vf scale=80:80,setsar=2 b.mp4", tmp_path)
    path = turned_copy(tmp_path / "b.mp4", tmp_path / "c.mp4", turn, False)
    box = read_evenly(Media("video", (FileRef(str(path)),)), Sampling(), Resize(40, 40, mode)).frames[0, ..., 0] > 128
    assert box.any(0).sum() == box.any(1).sum() == {"shortest": 20, "longest": 10}[mode]
    assert vidllm.read_video(path).frames.shape == (1, 80, 80, 3)


def test_a_clip_has_the_whole_videos_duration(tmp_path):
    assert vidllm.read_video(tiny.write_video(tmp_path / "a.mp4", 60), start=1, end=2).duration == pytest.approx(60)


def test_only_what_the_wanted_frames_need_is_decoded(tmp_path, monkeypatch):
    from vidllm.data.media import pyav_reader

    offered, real = [], pyav_reader.Frames.offer
    monkeypatch.setattr(pyav_reader.Frames, "offer", lambda *args: offered.append(real(*args)))
    found = vidllm.read_video(tiny.write_video(tmp_path / "long.mp4", seconds=100), max_frames=4, size=(10, 20))
    assert found.frames.shape == (4, 10, 20, 3) and found.times.tolist() == [12.4, 37.4, 62.4, 87.4]
    assert 4 <= len(offered) <= 4 * 8  # A key frame comes at least every 8, of 500.


def test_folders_of_frames_are_read_in_natural_order(tmp_path):
    pictures = tiny.pictures(12)
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / f"frame{number}.png")
    (tmp_path / ".DS_Store").touch()
    assert np.array_equal(vidllm.read_video(tmp_path).frames, pictures)
    assert np.array_equal(vidllm.read_video(tmp_path, max_frames=3).frames, pictures[[2, 6, 10]])


def test_a_photograph_is_turned_upright(tmp_path):
    exif, picture = Image.Exif(), tiny.pictures(1)[0]
    exif[0x0112] = 6
    Image.fromarray(picture).save(tmp_path / "photo.png", exif=exif)
    assert np.array_equal(vidllm.read_video(tmp_path / "photo.png").frames[0], np.rot90(picture, -1))


def test_reading_a_video_does_not_import_torch(data):
    code = f"import sys, vidllm; vidllm.read_video({str(data / '1s.mp4')!r}); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@given(st.floats(0.1, 5000), st.sampled_from([0.5, 1, 2]), st.integers(4, 64))
def test_clips_keep_their_rate_and_spread_over_the_video(duration, fps, most):
    starts = np.arange(0, duration, 0.02)
    clips = starts[Sampling(fps, most, clip_frames=4).choose(Timeline(starts, duration))].reshape(-1, 4)
    assert len(clips) == min(np.ceil(duration * fps / 4 - 1e-6), most // 4)
    if duration >= 4 / fps:
        assert np.diff(clips) == pytest.approx(np.full((len(clips), 3), 1 / fps), abs=0.021)
        centres = (np.arange(len(clips)) + 0.5) * duration / len(clips)
        assert np.abs(clips.mean(1) - centres).max() <= (0.021 if duration >= len(clips) * 4 / fps else 2 / fps)
