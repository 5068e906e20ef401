"""Measure decoding, packed frames and the index, on files made on the spot. Needs the ffmpeg program and no GPU.

Each measurement runs in a process of its own, on one thread, and counts CPU time and peak resident memory.
"""

import io
import json
import multiprocessing
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import vidllm
from vidllm.config import Config, SourceConfig
from vidllm.data.batching.sampler import GlobalBatchSampler
from vidllm.data.dataset import Dataset
from vidllm.data.media import frame_archive
from vidllm.data.media.decoder_process import DecoderProcess
from vidllm.data.media.planning import Sampling
from vidllm.data.splits import History, read_splits
from vidllm.types import FileRef, Media, Resize

SIZE, SAMPLES, VIDEOS = (384, 384), 2_000_000, 200_000


def ffmpeg(arguments: str, out: Path) -> Path:
    subprocess.run(["ffmpeg", "-v", "error", "-y", *arguments.split(), out], check=True)
    return out


def make_video(out: Path, size: str, seconds: int, noise: int) -> Path:
    """A moving test pattern with grain, at 30 frames a second, with x264's default groups of up to 250 frames."""
    pattern = f"testsrc2=size={size}:rate=30:duration={seconds},noise=alls={noise}:allf=t"
    return ffmpeg(f"-f lavfi -i {pattern} -c:v libx264 -preset veryfast -pix_fmt yuv420p", out)


def with_vidllm(path: Path, frames: int) -> None:
    vidllm.read_video(path, max_frames=frames, size=SIZE)


def with_clip(path: Path, start: float) -> None:
    vidllm.read_video(path, fps=2, start=start, end=start + 4, size=SIZE)


def with_decord(path: Path, frames: int) -> None:
    """As LLaVA's loaders call it, and with the same resizing as above."""
    import decord

    reader = decord.VideoReader(str(path), num_threads=1)
    wanted = ((np.arange(frames) + 0.5) * len(reader) / frames).astype(int)
    for frame in reader.get_batch(wanted).asnumpy():
        Image.fromarray(frame).resize(SIZE, Image.Resampling.BICUBIC)


def with_packed(content: bytes) -> None:
    file = io.BytesIO(content)
    frame_archive.decode(file, frame_archive.probe(file).plan_evenly(Media("video", ()), Sampling(), Resize(*SIZE)))


def first_step(path: Path) -> None:
    index = Dataset([SourceConfig(path=str(path))], 0, "data.train")
    assert [index[number] for number in GlobalBatchSampler(index.parts, 128, 0, True, None, 1).indices(1)]


def hold_out(path: Path) -> None:
    assert read_splits(
        Config.model_validate({"data": {"train": [{"path": str(path)}], "holdout": 0.01}}), History()
    ).eval


def write_videos(work: Path) -> Path:
    """Sparse files of 1 MB that differ in their first bytes, and a record for each."""
    with (work / "videos.jsonl").open("w") as records:
        for number in range(VIDEOS):
            file = work / f"{number // 1000}/{number}.mp4"
            file.parent.mkdir(exist_ok=True)
            file.write_text(str(number))
            os.truncate(file, 1_000_000)
            print(json.dumps({"video": str(file), "question": "What happens?", "answer": str(number)}), file=records)
    return work / "videos.jsonl"


def memory(pid: int | str, kind: str = "VmHWM") -> float:
    return int(re.findall(rf"{kind}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def _timed(function: Callable[..., None], arguments: tuple[Any, ...], repeats: int) -> tuple[float, float, float]:
    seconds = []
    for _ in range(repeats):
        began = time.process_time()
        function(*arguments)
        seconds.append(time.process_time() - began)
    return min(seconds), memory("self"), memory("self", "RssAnon")


def report(title: str, function: Callable[..., None], *arguments: Any, repeats: int = 3) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, peak, own = pool.submit(_timed, function, arguments, repeats).result()
    print(f"{title:48}{seconds:8.3f} CPU s{peak:7.0f} MiB at peak{own:7.0f} MiB unshared at the end", flush=True)


def main(work: Path) -> None:
    os.environ["VIDLLM_CACHE"] = str(work)
    minute = make_video(work / "minute.mp4", "1280x720", 60, noise=6)
    report("32 frames of a minute of 720p", with_vidllm, minute, 32)
    report("  by decord", with_decord, minute, 32)
    video = vidllm.read_video(minute, size=SIZE)
    content = frame_archive.write(
        video.frames, video.times, video.duration, frame_archive.describe(Sampling(), Resize(*SIZE))
    )
    report(f"  packed, {len(content) / 2**20:.1f} MiB for {minute.stat().st_size / 2**20:.1f}", with_packed, content)

    short = make_video(work / "short.mp4", "1920x1080", 30, noise=0)
    hour = ffmpeg(f"-stream_loop 119 -i {short} -c copy", work / "hour.mp4")
    report("30 frames of 30 s of 1080p", with_vidllm, short, 30, repeats=1)
    report("30 frames of an hour of 1080p", with_vidllm, hour, 30, repeats=1)
    for start in (0, 3570):  # Both show the same frames. Each is a new process, which finds the packets on disk.
        report(f"  8 frames of its 4 s from {start:,} s on", with_clip, hour, start, repeats=1)
    decoder = DecoderProcess("decord", timeout=600)
    media = Media("video", (FileRef(str(hour)),))
    decoder.decode(media, decoder.probe(media).plan_evenly(media, Sampling(1, 30), Resize(*SIZE)))
    time.sleep(5)
    print(f"{'  by video.decoder=decord, and 5 s idle':62}{memory(decoder._process.pid):7.0f} MiB at peak", flush=True)
    decoder.close()

    turns = [{"from": "human", "value": "<video>\nWhat happens?"}, {"from": "gpt", "value": "Something does. " * 12}]
    with (work / "big.jsonl").open("w") as file:
        file.writelines(
            json.dumps({"id": n, "video": minute.name, "conversations": turns}) + "\n" for n in range(SAMPLES)
        )
    for title in ("indexed", "from the cache"):
        report(f"{SAMPLES:,} samples, {title}", first_step, work / "big.jsonl", repeats=1)
    measure_identities(work)


def measure_identities(work: Path) -> None:
    videos = write_videos(work)
    first_step(videos)
    for title in ("read", "remembered"):
        report(f"Holdout of {VIDEOS:,} videos, {title}", hold_out, videos, repeats=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
