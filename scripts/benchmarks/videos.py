"""Video files and their annotations, made on the spot so that benchmarks need no download."""

import json
import math
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
from PIL import Image

WIDTH, HEIGHT, RATE = 640, 360, 10
WEB = [30, 31] * 4
"""The seconds of the eight web videos of a step. They give as many frames as a step of `mixed_steps`."""
CLIPS = 300
CLIP_QUESTION = "Does the picture move left or right?"
_LETTERS = 30, 99  # Of a question and of an answer: one token each, and the template adds the rest.


def write_video(path: Path, seconds: int, rate: int, sound: bool = False) -> None:
    """H.264 of a texture that pans, with B-frames and a key frame every five seconds. Its sound is noise, in AAC."""
    texture = np.random.default_rng(seconds).integers(16, 235, (HEIGHT // 4, WIDTH // 4), np.uint8)
    texture = texture.repeat(6, axis=0).repeat(8, axis=1)
    options = {"preset": "veryfast", "g": str(5 * rate), "threads": "2"}
    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", rate=rate, width=WIDTH, height=HEIGHT, options=options)
        if sound:
            track = video.add_stream("aac", rate=44100, layout="stereo")
            noise = np.random.default_rng(seconds).uniform(-0.1, 0.1, (2, 44100 * seconds)).astype(np.float32)
            frame = av.AudioFrame.from_ndarray(noise, "fltp", "stereo")
            frame.sample_rate = 44100
            frame.pts = 0
            video.mux([*track.encode(frame), *track.encode()])
        for number in range(seconds * rate):
            left = 2 * number % WIDTH
            planes = np.ascontiguousarray(texture[:, left : left + WIDTH])
            video.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")))
        video.mux(stream.encode())


def write_web_video(path: Path, seconds: int, seed: int) -> None:
    """720p H.264 at 30 frames a second and 2.5 Mbit/s: textured objects that move in front of a scene that pans."""
    chance = np.random.default_rng(seed)

    def texture(height: int, width: int) -> np.ndarray:
        octaves = (
            Image.fromarray(chance.normal(0, 6 * scale**0.35, (height // scale, width // scale)).astype(np.float32))
            for scale in (2, 6, 24, 96)
        )
        planes = sum(np.asarray(octave.resize((width, height), Image.Resampling.BICUBIC)) for octave in octaves)
        return (128 + planes).clip(16, 235).astype(np.uint8)

    # Drawn at twice the size, so that motion is in half pixels.
    scene, sprite, motions = texture(2000, 4000), texture(400, 400), chance.uniform(0, 1, (24, 4))
    options = {"preset": "veryfast", "g": "150", "b": "2500k", "maxrate": "3750k", "bufsize": "5000k", "threads": "3"}
    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", rate=30, width=1280, height=720, options=options)
        planes = np.empty((1080, 1280), np.uint8)
        luma, chroma = planes[:720], planes[720:].reshape(2, 360, 640)
        for number in range(30 * seconds):
            top, left = int(280 + 270 * math.sin(number / 90)), int(720 + 710 * math.sin(number / 130))
            luma[:] = scene[top : top + 1440 : 2, left : left + 2560 : 2]
            chroma[:] = scene[top : top + 1440 : 4, left : left + 2560 : 4] // 4 + 96
            for y, x in (1 + np.sin(motions[:, :2] * number / 25 + 7 * motions[:, 2:])) * (519, 1079):
                luma[int(y) // 2 :, int(x) // 2 :][:200, :200] = sprite[1 - int(y) % 2 :: 2, 1 - int(x) % 2 :: 2]
            video.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")))
        video.mux(stream.encode())


def make_data(
    root: Path, name: str, seconds: Sequence[int], web: bool, questions: int, pairs: bool, sound: bool = False
) -> Path:
    """Write some questions, or preference pairs, for each length. At `fps: 1` a second gives a frame."""
    videos = [
        root / (f"web-{n % len(WEB)}-{s}s.mp4" if web else f"{s}s{'-sound' * sound}.mp4") for n, s in enumerate(seconds)
    ]

    def write(path: Path) -> None:
        length = seconds[number := videos.index(path)]
        if web:
            write_web_video(path, length, seed=number)
        else:  # The longest are for memory, and would take minutes to make at the full rate.
            write_video(path, length, RATE if length <= 256 else 1, sound)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, {path for path in videos if not path.exists()}))
    chance, rows = random.Random(0), []
    for video in (video for video in videos for _ in range(questions)):
        question, answer = ("".join(chance.choices("abcdefgh", k=n)) for n in _LETTERS)
        turns = [{"role": "user", "content": f"<video>\n{question}"}, {"role": "assistant", "content": answer}]
        rows.append({"messages": turns, "videos": [video.name]})
        if pairs:
            rows[-1]["rejected_response"] = "".join(chance.choices("abcdefgh", k=len(answer)))
    (root / f"{name}.json").write_text(json.dumps(rows))
    return root / f"{name}.json"


def make_clips(root: Path, count: int) -> Path:
    """Write a folder for each of two classes, with clips of 41 frames of 360 x 288 in which a texture pans."""
    folder = root / f"clips-{count}"

    def write(number: int) -> None:
        path = folder / ("left", "right")[number % 2] / f"{number:03}.mp4"
        path.parent.mkdir(parents=True, exist_ok=True)
        texture = np.random.default_rng(number).integers(16, 235, (54, 60), np.uint8).repeat(8, 0).repeat(8, 1)
        with av.open(str(path), "w") as video:
            stream = video.add_stream("libx264", rate=25, width=360, height=288, options={"preset": "veryfast"})
            for left in range(0, 82, 2)[:: -1 if number % 2 else 1]:
                planes = np.ascontiguousarray(texture[:, left : left + 360])
                video.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")))
            video.mux(stream.encode())

    if not folder.exists():
        with ThreadPoolExecutor() as pool:
            list(pool.map(write, range(count)))
    return folder
