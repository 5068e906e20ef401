"""The `scan` workload: `vidllm predict` on a long 720p recording in windows of 4 s, timed from start to end.

The recording is a minute of bench.py's web video, over and over. The model has SmolVLM2-256M's shapes and random
weights, and takes 8 frames of each window, as `init` has it. The memory is that of all the command's processes.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import av
import pretrained_workloads
import psutil
import videos


def write_recording(root: Path, minutes: int) -> Path:
    minute = root / "minute.mp4"
    path = root / f"recording-{minutes}.mp4"
    if not minute.exists():
        videos.write_web_video(minute, 60, seed=0)
    with av.open(str(path), "w") as joined:
        for number in range(minutes):
            with av.open(str(minute)) as part:
                [source] = part.streams.video
                stream = joined.streams.video[0] if number else joined.add_stream_from_template(source)
                for packet in part.demux(source):
                    if packet.size:
                        packet.pts += number * source.duration
                        packet.dts += number * source.duration
                        packet.stream = stream
                        joined.mux(packet)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60)
    parser.add_argument("--stride", default="4")
    parser.add_argument("--model", help="a hub id or a folder, in place of the random weights")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "vidllm-bench")
    parser.add_argument("--toy", action="store_true", help="try the benchmark itself on a tiny model, with no GPU")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    model = args.model or pretrained_workloads.make_model(args.work, pretrained_workloads.SMOLVLM, args.toy)
    recording = write_recording(args.work, args.minutes)
    out = Path(tempfile.mkdtemp(dir=args.work), "windows.jsonl")
    command = [
        sys.executable,
        "-m",
        "vidllm",
        "predict",
        model,
        recording,
        out,
        "--window=4",
        f"--stride={args.stride}",
    ]
    command += ["--prompt", videos.CLIP_QUESTION, "--class=left", "--class=right", "--find=left", "--max-new-tokens=3"]
    began = time.perf_counter()
    peak = 0
    with psutil.Popen([*command, "--source", "{video: {num_frames: 8}}"], stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(one.memory_full_info().pss for one in [job, *job.children(recursive=True)]))
            time.sleep(1)
    if job.returncode:
        sys.exit("predict failed.")
    windows = len(out.read_bytes().splitlines())
    print(
        f"{windows:,} windows in {time.perf_counter() - began:.0f} s and {peak / 2**30:.2f} GiB of the host's memory."
    )


if __name__ == "__main__":
    main()
