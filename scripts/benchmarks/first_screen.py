"""The `first-screen` workload: the README's five commands, each timed from its start to its end.

By default they take SmolVLM2-256M's shapes with random weights, and 300 synthetic clips. `predict` is given the
question and the classes, which every version takes.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pretrained_workloads
import torch
import videos


def commands(model: str, clips: Path, question: str, overrides: list[str]) -> dict[str, list[str]]:
    vidllm = [sys.executable, "-m", "vidllm"]
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--num_accelerators", "1"]
    on_cpu = [] if torch.cuda.is_available() else ["--cpu"]
    classes = [f"--class={folder.name}" for folder in sorted(clips.iterdir())]
    return {
        "init": [*vidllm, "init", str(clips), "--question", question, "--model", model, *on_cpu, *overrides],
        "train": [*launcher, "--module", "vidllm", "train", "--config", "run.yaml"],
        "report": [*vidllm, "report", "runs/run"],
        "export": [*vidllm, "export", "runs/run/best", "my-model"],
        "predict": [*vidllm, "predict", "my-model", str(clips), "answers.jsonl", "--prompt", question, *classes],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=["train.epochs=2"], help="settings for `init`")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "vidllm-bench")
    parser.add_argument("--model", help="a hub id or a folder, in place of the random weights")
    parser.add_argument("--clips", type=Path, help="a folder for each class, in place of the synthetic clips")
    parser.add_argument("--question", default=videos.CLIP_QUESTION)
    parser.add_argument("--checkout", type=Path, default=Path(__file__).parents[2], help="another version to time")
    args = parser.parse_args()
    folder = args.work / "first-screen"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    model = args.model or str(pretrained_workloads.make_model(args.work, pretrained_workloads.SMOLVLM, toy=False))
    clips = (args.clips or videos.make_clips(args.work, videos.CLIPS)).absolute()
    # vidllm's indexes and the compiled kernels start empty, as they do for a new user.
    caches = {
        name: str(folder / name.lower()) for name in ("VIDLLM_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    }
    path = os.pathsep.join(filter(None, [str(args.checkout.absolute()), os.environ.get("PYTHONPATH")]))
    variables = os.environ | caches | {"PYTHONPATH": path}
    print("| Command | Seconds |\n|---|---|")
    total = 0.0
    for name, command in commands(model, clips, args.question, args.overrides).items():
        log = folder / f"{name}.log"
        began = time.perf_counter()
        with log.open("w") as stream:
            done = subprocess.run(command, cwd=folder, env=variables, stdout=stream, stderr=stream)
        if done.returncode:
            sys.exit(f"{name} failed. Its output is in {log}.")
        seconds = time.perf_counter() - began
        total += seconds
        print(f"| {name} | {seconds:.1f} |", flush=True)
    print(f"| In all | {total:.1f} |")


if __name__ == "__main__":
    main()
