"""Videos of the kinds that NVDEC takes or leaves to the CPU, and checks that run on a GPU and on its stand-in."""

import os
import signal
import threading
from functools import partial
from unittest import mock

import av
import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from support.media import read_evenly, video_at
from support.runs import exhaustive
from vidllm.data.media.nvdec import decoder as nvdec
from vidllm.data.media.planning import Sampling, with_corrections
from vidllm.pipeline.workers import Dropped, WorkerPool, or_dropped
from vidllm.types import Resize, Sample, TorchResize

QUIET = {"x265-params": "log-level=none"}
TAKEN = {
    "h264.mp4": {},
    "open-groups.mkv": {"options": {"x264-params": "open-gop=1"}},
    "bt709.mp4": {"colorspace": 1},
    "full-range.mp4": {"pix_fmt": "yuvj420p"},
    "portrait.mp4": {"rotation": 90},
    "hevc.mp4": {"codec": "libx265", "options": QUIET},
    "10-bit.mp4": {"codec": "libx265", "options": QUIET, "pix_fmt": "yuv420p10le", "colorspace": 9},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"deadline": "realtime", "cpu-used": "8"}},
}
LEFT = {"mpeg4.avi": {"codec": "mpeg4"}, "444.mp4": {"pix_fmt": "yuv444p"}}
RESIZES = [
    Resize(96, 96),
    Resize(100, 100, "shortest", 111, resample=2, round_crop=True),
    Resize(101, 101, "longest", fill=127, resample=0),
    TorchResize(((360, 320), (36, 64)), 3),
]
BOUNDS = {8: (1.5, 8), 10: (2.5, 12)}
"""By a video's bits: the mean and the largest difference that the manual states, in levels of 255."""


def write(path, codec="libx264", options=None, pix_fmt="yuv420p", rotation=0, **tags):
    """Three seconds of coloured blobs with fine grain, which move so that no two frames are alike."""
    chance = np.random.default_rng(0)
    blobs = Image.fromarray(chance.integers(0, 256, (6, 20, 3), np.uint8)).resize((640, 180), Image.Resampling.BICUBIC)
    scene = (np.asarray(blobs) + chance.normal(0, 12, (180, 640, 1))).clip(0, 255).astype(np.uint8)
    with av.open(str(path), "w") as video:
        stream = video.add_stream(
            codec, 20, {"g": "16", **(options or {})}, width=320, height=180, pix_fmt=pix_fmt, **tags
        )
        if rotation:
            stream.set_display_rotation(rotation)
        for left in range(0, 300, 5):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, left : left + 320].copy(), format="rgb24")))
        video.mux(stream.encode())
    return video_at(path)


def read(pool, media, sampling=None, resize=RESIZES[0], before_decoding=lambda: None):
    """Start reading. The result is a tensor if NVDEC gave the frames, an array if the CPU did, or `Dropped`."""

    def work(_, reader):
        def plan_and_decode(probe):
            plan = probe(media).plan_evenly(media, sampling or Sampling(2, 8), resize)
            before_decoding()
            return reader.decode(media, plan)

        return with_corrections(plan_and_decode, reader.probe)

    return pool.start(partial(or_dropped, work, Sample(0, "", "")))


class StandIn(nvdec.NvdecDecoder):
    """Takes NVDEC's path without a GPU: FFmpeg decodes, torch converts on the CPU, and the frames stay there."""

    def __init__(self, timeout=60):
        super().__init__(torch.device("cpu"), timeout)


def standing_in():
    """Return a patch by which a run decodes with `StandIn`."""
    pool = WorkerPool(2, "pyav", 60, StandIn())
    return mock.patch("vidllm.pipeline.workers.WorkerPool", return_value=pool)


def process():
    [found] = [child for child in psutil.Process().children() if "nvdec" in " ".join(child.cmdline())]
    return found


class Checks:
    """Tests for the device that a subclass names."""

    @pytest.fixture(scope="class")
    @classmethod
    def pool(cls):
        with WorkerPool(3, "pyav", 60, nvdec.NvdecDecoder(torch.device(cls.device), 10)) as pool:
            yield pool

    @pytest.mark.parametrize("name", TAKEN)
    def test_the_frames_are_the_cpus(self, pool, tmp_path, name, warnings):
        media = write(tmp_path / name, **TAKEN[name])
        requests = [(media, Sampling(3, 32), resize) for resize in RESIZES]
        requests += [(media._replace(start=1.1, end=1.6), Sampling(50, 32), Resize(640, 640))]  # Frames repeat.
        for request, future in [(request, read(pool, *request)) for request in requests]:
            frames = future.result()
            expected = read_evenly(*request)
            assert warnings == [] and frames.device.type == self.device
            assert frames.shape == expected.frames.shape
            difference = np.abs(frames.cpu().numpy().astype(int) - expected.frames)
            print(name, difference.mean((1, 2, 3)).max(), difference.max())
            mean, largest = BOUNDS[10 if name == "10-bit.mp4" else 8]
            assert difference.mean((1, 2, 3)).max() <= mean and difference.max() <= largest

    @pytest.mark.parametrize("name", LEFT)
    def test_another_codec_is_read_on_the_cpu_and_that_is_said_once(self, pool, tmp_path, name, warnings):
        media = write(tmp_path / name, **LEFT[name])
        for frames in [read(pool, media).result() for _ in range(2)]:
            assert np.array_equal(frames, read_evenly(media, Sampling(2, 8), RESIZES[0]).frames)
        assert len(warnings) == 1 and f"the CPU decodes {tmp_path / name}" in warnings[0]

    def test_a_bad_file_costs_its_own_sample(self, pool, tmp_path, warnings):
        good = write(tmp_path / "good.mkv")
        whole = (tmp_path / "good.mkv").read_bytes()
        noise = np.random.default_rng(0).bytes(len(whole) // 20)
        damaged = whole[: len(whole) // 2] + noise + whole[len(whole) // 2 + len(noise) :]
        for name, content in {"cut.mkv": whole[: len(whole) // 2], "empty.mp4": b"", "noise.mkv": damaged}.items():
            (tmp_path / name).write_bytes(content)
            bad, other = read(pool, video_at(tmp_path / name)), read(pool, good)
            assert torch.is_tensor(other.result())
            assert (isinstance(bad.result(), Dropped) and name in bad.result().reason) or name == "noise.mkv"

    def test_frames_past_the_limit_wait_on_the_host(self, pool, tmp_path, monkeypatch):
        media = write(tmp_path / "a.mp4")
        if self.device == "cpu":
            pytest.skip("the host is the device")
        monkeypatch.setattr(nvdec, "MOST_FRAME_BYTES", pool._on_gpu._frame_bytes + 1.5 * 6 * 96 * 96 * 3)
        first, second = read(pool, media).result(), read(pool, media).result()
        assert not torch.is_tensor(second) and np.array_equal(second, first.cpu())
        del first
        assert torch.is_tensor(read(pool, media).result())

    @pytest.mark.parametrize("fault", [signal.SIGKILL, *exhaustive(signal.SIGSTOP)])
    def test_a_crash_or_a_hang_loses_nothing(self, pool, tmp_path, fault, warnings):
        media, together = write(tmp_path / "a.mp4"), threading.Barrier(3, lambda: os.kill(victim, signal.SIGSTOP))

        def meet():
            if together.wait() == 0:
                threading.Timer(0.3, os.kill, (victim, fault)).start()

        assert torch.is_tensor(read(pool, media).result())
        victim = process().pid
        for future in [read(pool, media, before_decoding=meet) for _ in range(3)]:
            assert np.array_equal(future.result(), read_evenly(media, Sampling(2, 8), RESIZES[0]).frames)
        assert warnings and torch.is_tensor(read(pool, media).result()) and process().pid != victim
