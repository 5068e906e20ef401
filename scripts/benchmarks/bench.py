"""Time the real trainer, reading video files, and the peer, on one GPU. Needs no download.

Each argument names a run, and may go on with overrides: "short train.max_tokens=32768". With none, all run.
Those of ms-swift need --swift.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pretrained_workloads
import psutil
import torch
import videos
import workloads
from runs import ANSWER_TOKENS, GROUP_SIZE, RUNS, WEB_CORES, Run

from vidllm.cli.init import init
from vidllm.types import AttentionLayout

DIGITS = {"seconds": 3, "tokens/s": 0, "TFLOP/s": 0}
PHASES = "data_wait", "tower_seconds", "rollout_seconds", "llm_seconds", "optimizer_seconds"


def prepare(name: str, run: Run, work: Path, profile: bool, toy: bool) -> dict[str, Any]:
    folder = work / "runs" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    is_released = run.llm in pretrained_workloads.NAMES
    if run.clips:
        source = {"path": str(videos.make_clips(work, 10 if toy else videos.CLIPS)), "question": videos.CLIP_QUESTION}
        settings = [f"output_dir={folder}", f"data.cache={folder / 'cache'}"]
        model = str(pretrained_workloads.make_model(work, run.llm, toy))
        settings += ["model.lora.tower=false", "train.epochs=5"] if run.frozen else []
        settings += ["train.precision=fp32"] if toy else []
        init(folder / "run.yaml", "clips", model, source, False, settings)
    elif is_released or not run.peer:
        # Two steps more than are timed, so that the workers are as busy as ever, and no checkpoint falls due.
        lengths = [frames for step in [*run.steps, *run.steps[:2]] for frames in step]
        path = videos.make_data(work, name, lengths, run.web, run.questions, run.objective == "dpo", run.sound)
        data = {"train": [{"path": path}], "shuffle": False}
        samples = len(run.steps[0]) * (1 if "questions_per_video" in run.options else run.questions)
        config = {
            "output_dir": str(folder),
            "data": data if run.web else data | {"workers": 8},
            "train": {"steps": 1000, "batch_size": samples, "warmup": 0},
        }
        if is_released:  # The limits leave every frame in, and at its full size.
            config["model"] = {"init_from": pretrained_workloads.make_model(work, run.llm, toy)}
            config["video"] = {"max_tokens": 10**6} | ({"max_frames": 1024} if max(lengths) > 384 else {})
        else:
            config["model"] = {"llm": workloads.make_llm(work, run.llm), "tower": workloads.make_tower(work, toy)}
            config["video"] = {"max_frames": max(lengths)}
        config["data"]["max_sample_tokens"] = 10**6
        config["train"]["lr"] = {"connector": 1e-4, "llm": 1e-5}
        config["train"]["objective"] = {"type": run.objective}
        if run.objective == "grpo":
            sizes = {"group_size": GROUP_SIZE, "max_new_tokens": 4 if toy else ANSWER_TOKENS}
            config["train"]["objective"] |= {"rewards": {"checksum": 1}, "loss": "grpo", **sizes}
            config["plugins"] = [Path(__file__).absolute().with_name("text_reward.py")]
        (folder / "run.yaml").write_text(json.dumps(config, default=str))
    options = [option.replace("=CACHE", f"={folder / 'cache'}") for option in run.options.split()]
    return vars(run) | {"name": name, "folder": str(folder), "options": options, "profile": profile}


def start_job(run: str, log: Path, swift_packages: str) -> list[subprocess.Popen[str]]:
    """Return the run's ranks, which wait for their task."""
    name = run.partition(" ")[0]
    command = [sys.executable, str(Path(__file__).with_name("swift_job.py" if "swift" in name else "job.py"))]
    path = os.pathsep.join(filter(None, [swift_packages if "swift" in name else "", os.environ.get("PYTHONPATH")]))
    streams = {"stdin": subprocess.PIPE, "stdout": log.open("w"), "stderr": subprocess.STDOUT, "text": True}
    return [
        subprocess.Popen(command, **streams, env=os.environ | {"PYTHONPATH": path} | variables)
        for variables in rank_variables(RUNS[name].ranks)
    ]


def rank_variables(ranks: int) -> list[dict[str, str]]:
    """NCCL lets ranks share a GPU if each seems to be on its own host."""
    if ranks == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared |= {f"NCCL_{link}_DISABLE": "1" for link in ("P2P", "SHM", "IB")} | {"NCCL_SOCKET_IFNAME": "lo"}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": "0", "NCCL_HOSTID": f"host{rank}"} for rank in range(ranks)]


def finish_job(job: list[subprocess.Popen[str]], task: dict[str, Any], timeout: float) -> list[dict[str, Any]]:
    """Return the metrics of the task's steps, or of as many as it made."""
    for rank in job:
        with suppress(OSError, psutil.NoSuchProcess):  # It has failed already, and its log says why.
            if task["web"]:  # Only now, so that its imports were not slowed down.
                for thread in psutil.Process(rank.pid).threads():
                    os.sched_setaffinity(thread.id, sorted(os.sched_getaffinity(0))[:WEB_CORES])
            print(json.dumps(task), file=rank.stdin, flush=True)
    file, deadline = Path(task["folder"], "metrics.jsonl"), time.monotonic() + timeout

    def lines() -> list[str]:
        return file.read_text().split("\n")[:-1] if file.exists() else []

    while time.monotonic() < deadline and all(rank.poll() is None for rank in job):
        if len(lines()) >= len(task["steps"]) and not task["profile"]:  # A peer can take a minute more to end.
            break
        time.sleep(0.5)
    for rank in job:
        with suppress(psutil.NoSuchProcess):  # A peer's forked workers would keep its share of the GPU's memory.
            for worker in psutil.Process(rank.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    worker.kill()
        rank.kill()
        rank.wait()
    metrics = [json.loads(line) for line in lines()[: len(task["steps"])]]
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
    if task["llm"] in pretrained_workloads.NAMES:  # Only visual tokens count, and both trainers must see the same.
        lengths, useful = [row["visual_tokens"] for row in timed], sum(r.get("tflops", 0) * r["seconds"] for r in timed)
    elif task["questions"] > 1:
        lengths, useful = [row["tokens"] for row in timed], sum(row["tflops"] * row["seconds"] for row in timed)
    else:
        flops = workloads.flops(task["llm"], "model.lora={}" in task["options"])
        lengths = [workloads.length(frames) for step in steps for frames in step]
        layout = AttentionLayout(tuple(lengths))
        useful = flops.of_layout(sum(map(sum, steps)), layout, workloads.ANSWER_TOKENS * len(lengths)) / 1e12
    seconds = sum(row["seconds"] for row in timed)
    sampling = sum(row.get("rollout_seconds", 0) for row in timed)
    return {
        "run": task["name"],
        "complete": len(metrics) == len(task["steps"]),
        "seconds": seconds / len(timed) if timed else None,
        "of that, sampling": sampling / len(timed) if sampling else None,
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
        if args.toy and run.clips:
            steps = steps[:4]
            run = replace(run, measured=3)
        llm = "toy" if args.toy and run.llm not in pretrained_workloads.NAMES else run.llm
        run = replace(run, llm=llm, steps=steps, options=" ".join([run.options, *overrides]))
        tasks.append(
            prepare(" ".join([name, *overrides]), run, args.work, args.profile and not (args.toy or run.peer), args.toy)
        )
    if torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: sustains {sustained_rate():.0f} TFLOP/s.\n")
        torch.cuda.empty_cache()
    if args.toy:
        print("These toy models only try the benchmark. Their figures say nothing of either trainer.\n")

    complete = True
    columns = [
        "seconds",
        "of that, sampling",
        "records/s",
        "tokens/s",
        "TFLOP/s",
        "data wait %",
        "peak GiB",
        "planned GiB",
    ]
    print(f"| Run | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for number, task in enumerate(tasks):
        running = job
        if number + 1 < len(tasks):
            job = start_job(args.runs[number + 1], logs[number + 1], args.swift)
        result = summarise(task, finish_job(running, task, args.timeout))
        complete &= result["complete"] or (task["may_end"] and result["seconds"] is not None)
        figures = " | ".join(
            "" if result[column] is None else f"{result[column]:,.{DIGITS.get(column, 2)}f}" for column in columns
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
