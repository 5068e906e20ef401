"""Still and animated pictures are read as a viewer shows them."""

import numpy as np
import pytest
from PIL import Image

import vidllm
from support import ffmpeg, tiny
from support.media import read_evenly
from vidllm.errors import BadSample
from vidllm.types import FileRef, Media

RAMP = np.tile(np.arange(256), (8, 1))


def square(colour, alpha=255):
    pixels = np.zeros((16, 16, 4), np.uint8)
    pixels[4:12, 4:12] = (colour, colour, colour, alpha)
    return Image.fromarray(pixels)


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif", "a.gif", "a.tga"])
@pytest.mark.parametrize(("colour", "ground"), [(0, 255), (255, 0)], ids=["black on white", "white on black"])
def test_what_stands_on_a_transparent_ground_stays_visible(tmp_path, name, colour, ground):
    square(colour).save(tmp_path / name, lossless=True)
    [frame] = vidllm.read_video(tmp_path / name).frames
    assert (frame[8, 8].tolist(), frame[0, 0].tolist()) == ([colour] * 3, [ground] * 3)


def test_partial_transparency_is_blended(tmp_path):
    square(0, alpha=128).convert("LA").save(tmp_path / "a.png")
    assert vidllm.read_video(tmp_path / "a.png").frames[0, 8, 8].tolist() == [127] * 3


@ffmpeg.needed
def test_a_video_with_transparency_is_laid_on_white(tmp_path):
    square(0).save(tmp_path / "a.png")
    ffmpeg.run("-loop 1 -i a.png -t 1 -c:v qtrle a.mov", tmp_path)
    assert np.array_equal(*(vidllm.read_video(tmp_path / name).frames for name in ("a.mov", "a.png")))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", (RAMP * 257).astype("<u2")),
        ("a.pgm", (RAMP * 257).astype("<u2")),
        ("little.tif", (RAMP * 257).astype("<u2")),
        ("big.tif", (RAMP * 257).astype(">u2")),
        ("integers.tif", (RAMP * 257).astype(np.int32)),
        ("fractions.tif", (RAMP / 255).astype(np.float32)),
        ("thousands.tif", (RAMP * 4).astype(np.float32)),
        ("floats.tif", RAMP.astype(np.float32)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_deep_pictures_keep_their_range(tmp_path, name, values):
    Image.fromarray(values).save(tmp_path / name)
    assert np.array_equal(vidllm.read_video(tmp_path / name).frames[0], np.stack([RAMP] * 3, -1))


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.avif"])
def test_an_animation_is_a_video_unless_it_is_named_as_an_image(tmp_path, name):
    pictures = tiny.pictures(4)
    first, *more = map(Image.fromarray, pictures)
    first.save(tmp_path / name, save_all=True, append_images=more, duration=[1000, 2000, 1000, 1000], lossless=True)
    video = vidllm.read_video(tmp_path / name)
    assert (video.times.tolist(), video.duration) == ([0, 1, 1, 3, 4], 5)
    assert np.abs(video.frames.astype(int) - pictures[[0, 1, 1, 2, 3]]).mean() < (3 if name == "a.avif" else 1e-9)
    assert np.array_equal(vidllm.read_video(tmp_path / name, start=3).frames, video.frames[3:])
    still = read_evenly(Media("image", (FileRef(str(tmp_path / name)),)))
    assert np.array_equal(still.frames, video.frames[:1])


@pytest.mark.parametrize(
    "stems",
    [
        ["0.0", "0.25", "0.5", "0.75", "1", "1.25", "10.5"],
        ["clip3_t0.04s", "clip3_t0.2s", "clip3_t0.36s"],
        ["1.1", "1.2", "1.9", "1.10", "2.1"],
        ["clip.mp4.1", "clip.mp4.2", "clip.mp4.11"],
        ["0.25", "0.5", "1.0", "thumb"],
    ],
)
def test_frames_named_by_their_time_come_in_its_order(tmp_path, stems):
    pictures = tiny.pictures(len(stems))
    for stem, picture in zip(stems, pictures, strict=True):
        Image.fromarray(picture).save(tmp_path / f"{stem}.png")
    assert np.array_equal(vidllm.read_video(tmp_path).frames, pictures)


def test_a_name_without_a_suffix_finds_the_video_before_its_thumbnail(data, tmp_path):
    (tmp_path / "a.1").mkdir()
    (tmp_path / "a.1.MKV").symlink_to(data / "3s.mp4")
    (tmp_path / "a.1.png").symlink_to(data / "still.png")
    found = [read_evenly(Media(kind, (FileRef(str(tmp_path / "a.1")),))) for kind in ("video", "image")]
    assert [len(video.frames) for video in found] == [3, 1]


def test_an_mp4_with_a_damaged_index_is_not_called_cut_off(data, tmp_path):
    (tmp_path / "a.mp4").write_bytes(
        (data / "3s.mp4").read_bytes().replace(b"stsd\0\0\0\0\0\0\0\1", b"stsd" + b"\x7f" * 8)
    )
    with pytest.raises(BadSample, match="header is damaged"):
        vidllm.read_video(tmp_path / "a.mp4")
