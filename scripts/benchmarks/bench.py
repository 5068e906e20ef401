"""Time the real trainer, reading video files, and the peer, on one GPU. Needs no download.

Each argument names a run, and may go on with overrides: "short train.max_tokens=32768". With none, all run.
Those of ms-swift need --swift.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import released_workloads
import torch
import videos
import workloads

MIXED = workloads.mixed_steps(22)
PHASES = "data_wait", "tower_seconds", "llm_seconds", "optimizer_seconds"
WEB, WEB_CORES = [videos.WEB], 4
OFFLOAD = "zero.offload_optimizer=cpu zero.offload_params=cpu"


@dataclass(frozen=True)
class Run:
    llm: str
    """A size in workloads.py, or a model in released_workloads.py."""
    steps: list[list[int]]
    """Each step's videos, by their seconds."""
    measured: int
    """How many of the last steps count."""
    options: str = ""
    peer: bool = False
    may_end: bool = False
    """Whether to end after some measured steps is a result, as when longer and longer videos fill the card."""
    web: bool = False
    """Whether the videos are web video, and the job is held to four cores."""
    questions: int = 1
    """The records on each video."""
    dpo: bool = False


def one_video(*frames: int) -> list[list[int]]:
    return [[count] for count in frames]


# vidllm meets new lengths in every step. The peer is timed on the same last steps, after a rehearsal of them.
RUNS = {
    "short": Run("1.5b", MIXED, 4),
    "short-peer": Run("1.5b", MIXED[-4:] * 2, 4, "tuned", peer=True),
    "short-peer-whole": Run("1.5b", MIXED[-4:] * 2, 4, "tuned whole", peer=True),
    "short-peer-plain": Run("1.5b", MIXED[-1:] * 2, 1, peer=True),
    "short-offload": Run("1.5b", MIXED[:8], 3, OFFLOAD),
    "short-plain": Run("1.5b", MIXED[:6], 3, "train.kernels=plain"),
    "short-sharded": Run("1.5b", MIXED, 4, "sharded"),
    "short-fp8": Run("1.5b", MIXED, 4, "train.fp8=true"),
    "web": Run("1.5b", WEB * 12, 6, "video.decoder=nvdec", web=True),
    "web-cpu": Run("1.5b", WEB * 5, 2, web=True),
    "web-cached": Run("1.5b", WEB * 10, 4, "video.decoder=nvdec data.cache=CACHE", web=True),
    "lora": Run("7b", MIXED[-2:] * 3, 2, "model.lora={}"),
    "lora-fp8": Run("7b", MIXED[-2:] * 3, 2, "model.lora={} train.fp8=true"),
    "frames-1024": Run("1.5b", one_video(16, 1024), 1),
    "frames-1024-peer": Run("1.5b", one_video(16, 1024), 1, "tuned whole recompute", peer=True),
    "offload": Run("3b", MIXED[:10] + MIXED[-3:], 3, OFFLOAD),
    "offload-one-row": Run("3b", MIXED[:10] + MIXED[-3:], 3, f"{OFFLOAD} train.max_tokens=65536"),
    "offload-peer": Run("3b", MIXED[-3:] * 2, 3, "tuned offload", peer=True),
    "offload-peer-reflow": Run("3b", MIXED[-3:] * 2, 3, "tuned offload reflow", peer=True),
    "long": Run("1.5b", one_video(16, 2048, 4096), 2, "train.gpu_memory=77 video.timeout=600"),
    "small-card": Run("7b", one_video(16, 128, 128, 256), 3, f"{OFFLOAD} model.lora={{}} train.gpu_memory=23"),
    "small-card-long": Run(
        "7b", one_video(16, 768), 1, f"{OFFLOAD} model.lora={{}} train.gpu_memory=23 video.timeout=600"
    ),
    "qlora": Run("7b", one_video(16, 128, 128), 1, "model.lora={} model.quantize=nf4 train.gpu_memory=11"),
    "curve": Run("1.5b", one_video(16, 32, 128, 256, 512, 1024), 5, "train.offload_activations=true", may_end=True),
    "curve-peer": Run(
        "1.5b", one_video(16, 32, 128, 256, 512, 1024), 5, "tuned whole recompute", peer=True, may_end=True
    ),
    "qwen3-vl": Run("qwen3-vl-2b", MIXED, 3),
    "qwen3-vl-swift": Run("qwen3-vl-2b", MIXED[-3:] * 3, 3, "tuned", peer=True),
    "qwen3-vl-swift-recipe": Run("qwen3-vl-2b", MIXED[-1:] * 3, 1, peer=True),
    "qwen3-vl-web": Run("qwen3-vl-2b", WEB * 10, 5, "video.decoder=nvdec video.max_tokens=7000", web=True),
    "qwen3-vl-web-swift": Run("qwen3-vl-2b", WEB * 4, 2, "tuned", peer=True, web=True),
    "qwen3-vl-long": Run("qwen3-vl-2b", one_video(16, 1024), 1, "video.fps=1 train.gpu_memory=77 video.timeout=600"),
    "questions": Run("1.5b", [[32] * 4] * 8, 4, "data.questions_per_video=8", questions=8),
    "questions-apart": Run("1.5b", [[32] * 4] * 3, 2, questions=8),
    "dpo": Run("qwen3-vl-2b", MIXED[-3:] * 3, 3, dpo=True),
    "dpo-swift": Run("qwen3-vl-2b", MIXED[-3:] * 3, 3, "tuned", peer=True, dpo=True),
    "qwen2.5-vl-lora": Run("qwen2.5-vl-7b", MIXED[-2:] * 3, 2, "model.lora={}"),
    "qwen3.5": Run("qwen3.5-2b", MIXED[-2:] * 3, 2),
}


def prepare(name: str, run: Run, work: Path, profile: bool, toy: bool) -> dict[str, Any]:
    folder = work / "runs" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    is_released = run.llm in released_workloads.MODELS
    if is_released or not run.peer:
        # Two steps more than are timed, so that the workers are as busy as ever, and no checkpoint falls due.
        lengths = [frames for step in [*run.steps, *run.steps[:2]] for frames in step]
        path = videos.make_data(work, name, lengths, run.web, run.questions, run.dpo)
        data = {"train": [{"path": path}], "shuffle": False}
        samples = len(run.steps[0]) * (1 if "questions_per_video" in run.options else run.questions)
        config = {
            "output_dir": str(folder),
            "data": data if run.web else data | {"workers": 8},
            "train": {"steps": 1000, "batch_size": samples, "warmup": 0},
        }
        if is_released:  # The limits leave every frame in, and at its full size.
            config["model"] = {"init_from": released_workloads.make_model(work, run.llm, toy)}
            config["video"] = {"max_tokens": 10**6} | ({"max_frames": 1024} if max(lengths) > 384 else {})
        else:
            config["model"] = {"llm": workloads.make_llm(work, run.llm), "tower": workloads.make_tower(work, toy)}
            config["video"] = {"max_frames": max(lengths)}
        config["data"]["max_sample_tokens"] = 10**6
        config["train"]["lr"] = {"connector": 1e-4, "llm": 1e-5}
        config["train"]["objective"] = {"type": "dpo" if run.dpo else "sft"}
        (folder / "run.yaml").write_text(json.dumps(config, default=str))
    options = [option.replace("=CACHE", f"={folder / 'cache'}") for option in run.options.split()]
    return vars(run) | {"name": name, "folder": str(folder), "options": options, "profile": profile}


def start_job(run: str, log: Path, swift_packages: str) -> subprocess.Popen[str]:
    is_swift = "swift" in run.partition(" ")[0]
    command = [sys.executable, str(Path(__file__).with_name("swift_job.py" if is_swift else "job.py"))]
    path = os.pathsep.join(filter(None, [swift_packages if is_swift else "", os.environ.get("PYTHONPATH")]))
    output = {"stdout": log.open("w"), "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, stdin=subprocess.PIPE, **output, env=os.environ | {"PYTHONPATH": path}, text=True)


def finish_job(job: subprocess.Popen[str], task: dict[str, Any], timeout: float) -> list[dict[str, Any]]:
    """Return the metrics of the task's steps, or of as many as it made."""
    if task["web"]:  # Only now, so that its imports were not slowed down.
        for thread in psutil.Process(job.pid).threads():
            os.sched_setaffinity(thread.id, sorted(os.sched_getaffinity(0))[:WEB_CORES])
    with suppress(subprocess.TimeoutExpired):
        job.communicate(json.dumps(task) + "\n", timeout)
    job.kill()
    job.wait()
    file = Path(task["folder"], "metrics.jsonl")
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    metrics = [json.loads(line) for line in lines[: len(task["steps"])]]
    if (
        reference := file.with_name("reference.json")
    ).exists():  # Each step's pairs took this long in DPO's first pass.
        for row, seconds in zip(metrics, json.loads(reference.read_text()), strict=False):
            row |= {"reference_seconds": seconds, "seconds": row["seconds"] + seconds, "tflops": 0}
    return metrics


def summarise(task: dict[str, Any], metrics: list[dict[str, Any]]) -> dict[str, Any]:
    planned = Path(task["folder"], "planned.json")
    first = len(task["steps"]) - task["measured"]
    timed, steps = metrics[first:], task["steps"][first : len(metrics)]
    if task["llm"] in released_workloads.MODELS:  # Only visual tokens count, and both trainers must see the same.
        lengths, useful = [row["visual_tokens"] for row in timed], sum(r.get("tflops", 0) * r["seconds"] for r in timed)
    elif task["questions"] > 1:
        lengths, useful = [row["tokens"] for row in timed], sum(row["tflops"] * row["seconds"] for row in timed)
    else:
        flops = workloads.flops(task["llm"], "model.lora={}" in task["options"])
        lengths = [workloads.length(frames) for step in steps for frames in step]
        useful = flops.count(sum(map(sum, steps)), lengths, workloads.ANSWER_TOKENS * len(lengths)) / 1e12
    seconds = sum(row["seconds"] for row in timed)
    return {
        "run": task["name"],
        "complete": len(metrics) == len(task["steps"]),
        "seconds": seconds / len(timed) if timed else None,
        "records/s": task["questions"] * sum(map(len, steps)) / seconds if timed else None,
        "tokens/s": sum(lengths) / seconds if timed else None,
        "TFLOP/s": useful / seconds if timed and useful and task["llm"] != "toy" else None,
        "data wait %": 100 * sum(row.get("data_wait", 0) for row in timed) / seconds if timed else None,
        "peak GiB": max((row["peak_memory_gib"] for row in timed), default=None),
        "planned GiB": max(json.loads(planned.read_text())[first:]) if planned.exists() else None,
        "each": {"frames": [sum(step) for step in task["steps"]]}
        | {
            key: [row[key] for row in metrics]
            for key in (
                "seconds",
                "peak_memory_gib",
                "loss",
                "grad_norm",
                "visual_tokens",
                "reference_seconds",
                *PHASES,
            )
            if metrics and key in metrics[0]
        }
        | ({"planned": json.loads(planned.read_text())} if planned.exists() else {}),
    }


def sustained_rate(seconds: float = 4) -> float:
    """Return the TFLOP/s of a long bf16 matrix product, once the card has settled to its power limit."""
    matrix, rate, began = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16), 0.0, time.perf_counter()
    while (start := time.perf_counter()) < began + seconds:
        for _ in range(500):
            matrix @ matrix
        torch.cuda.synchronize()
        rate = 500 * 2 * 8192**3 / (time.perf_counter() - start) / 1e12
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__}\nThe runs are {', '.join(RUNS)}.")
    parser.add_argument("runs", nargs="*")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "vidllm-bench")
    parser.add_argument("--results", type=Path, default=Path("runs/bench.jsonl"), help="every step's figures")
    parser.add_argument("--timeout", type=float, default=1200, help="seconds for each run")
    parser.add_argument("--profile", action="store_true", help="write profile.json for one more step of vidllm's")
    parser.add_argument("--swift", default="", help="a folder with ms-swift and the versions of packages that it needs")
    parser.add_argument("--toy", action="store_true", help="try the benchmark itself on tiny models, with no GPU")
    args = parser.parse_args()
    args.runs = args.runs or [run for run in RUNS if args.swift or "swift" not in run]
    if unknown := [run for run in args.runs if run.partition(" ")[0] not in RUNS]:
        parser.error(f"There is no run {unknown[0]!r}. The runs are {', '.join(RUNS)}.")
    if not args.toy and not torch.cuda.is_available():
        sys.exit("The benchmark needs a GPU. To try it without one, add --toy.")
    args.work.mkdir(parents=True, exist_ok=True)
    args.results.parent.mkdir(parents=True, exist_ok=True)
    logs = [args.work / f"job-{number}.log" for number in range(len(args.runs))]
    job, tasks = start_job(args.runs[0], logs[0], args.swift), []
    for name, *overrides in map(str.split, args.runs):
        run = RUNS[name]
        steps = [[min(frames, 9) for frames in step[:2]] for step in run.steps] if args.toy else run.steps
        llm = "toy" if args.toy and run.llm not in released_workloads.MODELS else run.llm
        run = replace(run, llm=llm, steps=steps, options=" ".join([run.options, *overrides]))
        tasks.append(prepare(" ".join([name, *overrides]), run, args.work, args.profile and not args.toy, args.toy))
    if torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: sustains {sustained_rate():.0f} TFLOP/s.\n")
        torch.cuda.empty_cache()
    if args.toy:
        print("These toy models only try the benchmark. Their figures say nothing of either trainer.\n")

    complete = True
    columns = ["seconds", "records/s", "tokens/s", "TFLOP/s", "data wait %", "peak GiB", "planned GiB"]
    print(f"| Run | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for number, task in enumerate(tasks):
        running = job
        if number + 1 < len(tasks):
            job = start_job(args.runs[number + 1], logs[number + 1], args.swift)
        result = summarise(task, finish_job(running, task, args.timeout))
        complete &= result["complete"] or (task["may_end"] and result["seconds"] is not None)
        figures = " | ".join(
            "" if result[column] is None else f"{result[column]:,.{0 if column in ('tokens/s', 'TFLOP/s') else 2}f}"
            for column in columns
        )
        print(
            f"| {task['name']} | {figures} |" + ("" if result["complete"] else f" ended early: {logs[number]}"),
            flush=True,
        )
        with args.results.open("a") as stream:
            print(json.dumps(result), file=stream)
    if not complete:
        sys.exit("A run ended early. Its row names its log.")


if __name__ == "__main__":
    main()
