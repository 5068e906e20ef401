"""The ffmpeg program, to make videos of many kinds and as the independent word on what they show."""

import re
import shlex
import shutil
import subprocess

import numpy as np
import pytest

needed = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")


def run(arguments, cwd):
    subprocess.run(["ffmpeg", "-v", "error", "-y", *shlex.split(arguments)], cwd=cwd, check=True)


def shown(path):
    """Return every frame, upright, and its time from the first."""
    command = ["ffmpeg", "-i", path, "-an", "-vf", "showinfo", "-fps_mode", "passthrough"]
    done = subprocess.run([*command, "-f", "rawvideo", "-pix_fmt", "rgb24", "-"], capture_output=True, check=True)
    said = done.stderr.decode(errors="replace")
    width, height = map(int, re.search(r" s:(\d+)x(\d+)", said).groups())
    times = np.array(re.findall(r" pts_time:(\S+)", said), float)
    return np.frombuffer(done.stdout, np.uint8).reshape(-1, height, width, 3), times - times[0]


def assert_shows(frames, expected, everything):
    """FFmpeg's versions interpolate chroma differently. So brightness must agree, and no other frame be nearer."""
    assert frames.shape == expected.shape
    for frame, own in zip(frames.astype(np.int16), expected, strict=True):
        assert np.abs((frame - own) @ [0.299, 0.587, 0.114]).mean() < 2
        assert np.abs(frame - own).mean() <= np.abs(frame - everything).mean((1, 2, 3)).min()
