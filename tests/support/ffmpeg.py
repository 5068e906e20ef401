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


def heard(path, first_frame=0):
    """Return the sound as 16 kHz mono, from that time of the file's own clock on, with silence in its gaps."""
    filters = f"asetpts=PTS-{first_frame}/TB,aresample=async=1:first_pts=0:min_hard_comp=0.001"
    command = ["ffmpeg", "-v", "error", "-copyts", "-i", path, "-vn", "-af", filters, "-ac", "1", "-ar", "16000"]
    return np.frombuffer(
        subprocess.run([*command, "-f", "s16le", "-"], capture_output=True, check=True).stdout, np.int16
    )


def played(path):
    """Return a sound file's samples as 16 kHz mono."""
    command = ["ffmpeg", "-v", "error", "-i", path, "-vn", "-ac", "1", "-ar", "16000", "-f", "s16le", "-"]
    return np.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout, np.int16)


def first_frame_time(path):
    command = ["ffmpeg", "-copyts", "-i", path, "-an", "-vf", "showinfo", "-frames:v", "1", "-f", "null", "-"]
    said = subprocess.run(command, capture_output=True, check=True).stderr.decode(errors="replace")
    found = re.search(r"time_base: (\d+)/(\d+).*? pts: *(-?\d+)", said, re.DOTALL)
    return int(found[3]) * int(found[1]) / int(found[2])


def assert_shows(frames, expected, everything):
    """FFmpeg's versions interpolate chroma differently. So brightness must agree, and no other frame be nearer."""
    assert frames.shape == expected.shape
    for frame, own in zip(frames.astype(np.int16), expected, strict=True):
        assert np.abs((frame - own) @ [0.299, 0.587, 0.114]).mean() < 2
        assert np.abs(frame - own).mean() <= np.abs(frame - everything).mean((1, 2, 3)).min()
