"""Compare settings for a few hundred clips with what `vidllm init` writes, its bare recipe, and a linear probe.

A task is a folder with a folder for each class, of which `init` holds some clips out, or with such a `train` and `val`.
Each cell is the error on the held-out clips after the last step, as the mean and its standard error over the seeds.
"averaged" is the same run with its trained weights averaged over the last third of the steps.
"""

import argparse
import json
import multiprocessing
import shlex
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch

import vidllm
from vidllm.artifacts.tensors import DTYPES
from vidllm.cli import inputs
from vidllm.cli.init import init
from vidllm.config import Config
from vidllm.data.media.reader import LocalReader
from vidllm.pipeline.media_loader import load_alone

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
PROBE = "linear probe"
RECIPE = (
    "model.lora.tower=false train.lr='{llm: 2e-4}' train.warmup=0.03 train.epochs=5 "
    "video.num_frames=8 video.max_tokens=2048 video.augment=false"
)
"""Takes back what `init` changes in the `clips` recipe."""
_QUIET = "eval={before_training: false, every: 1000000, max_new_tokens: 8}", "log.tensorboard=false"
_PENALTIES = (1e-3, 1e-2, 1e-1, 1)


def written_config(task: Path, folder: Path, args: argparse.Namespace, overrides: list[str]) -> Config:
    """Return what `init` writes for a task, with these changes."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    init(folder / "run.yaml", "clips", args.model, {"path": str(task)}, not torch.cuda.is_available(), [])
    places = f"output_dir={folder / 'run'}", f"data.cache={args.work / 'cache'}"
    return vidllm.load_config(folder / "run.yaml", [*places, *_QUIET, *shlex.split(args.common), *overrides])


def train(config: Config) -> dict[str, float]:
    """Return the error of the last weights, and of the averaged ones."""
    with vidllm.Trainer(config) as trainer:
        assert trainer._loop and trainer._run
        loaded = trainer._loop._loaded
        weights = [
            w.data for part in (loaded.model, loaded.encoder.tower) for w in part.parameters() if w.requires_grad
        ]
        sums = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
        count = 0
        for metrics in trainer.steps():
            if 3 * metrics["step"] > 2 * trainer._run.state.steps:
                torch._foreach_add_(sums, weights)
                count += 1
        torch._foreach_copy_(weights, torch._foreach_div(sums, count))
        return {"": 1 - metrics["eval_accuracy"], ", averaged": 1 - trainer.evaluate()["eval_accuracy"]}


def probe(config: Config, model: str) -> dict[str, float]:
    """Return the error of a logistic regression on the means of a clip's features, in its first and second half.

    Every fourth training clip chooses its penalty.
    """
    loaded = vidllm.load(model, dtype=DTYPES[config.train.precision]).loaded
    processor = inputs.preparer(config).processor
    features = {}
    answers = {}
    for split, dataset in inputs.splits(config).datasets().items():
        examples = (load_alone(processor, sample, LocalReader())[0] for sample in dataset)
        of_frames = (loaded.features.features(example.visual_inputs)[0].float().mean(1) for example in examples)
        features[split] = torch.stack([torch.cat([h.mean(0) for h in (f.chunk(2) * 2)[:2]]) for f in of_frames]).cpu()
        answers[split] = [sample.answer for sample in dataset]
    classes = sorted({*answers["train"], *answers["eval"]})
    known, unseen = (torch.tensor(list(map(classes.index, answers[split]))) for split in ("train", "eval"))
    deviations, means = torch.std_mean(features["train"], 0)
    trained, held = ((features[split] - means) / (deviations + 1e-6) for split in ("train", "eval"))

    def error(penalty: float, fitted: torch.Tensor, rows: torch.Tensor, labels: torch.Tensor) -> float:
        layer = torch.nn.Linear(trained.shape[1], len(classes))
        optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=200, line_search_fn="strong_wolfe")

        def loss() -> torch.Tensor:
            optimizer.zero_grad()
            value = torch.nn.functional.cross_entropy(layer(trained[fitted]), known[fitted])
            value = value + penalty * layer.weight.square().sum()
            value.backward()
            return value

        optimizer.step(loss)
        return float((layer(rows).argmax(1) != labels).float().mean())

    is_tried = torch.arange(len(known)) % 4 == 0
    penalty = min(_PENALTIES, key=lambda penalty: error(penalty, ~is_tried, trained[is_tried], known[is_tried]))
    return {"": error(penalty, torch.ones_like(is_tried), held, unseen)}


def measure(task: Path, name: str, overrides: str, seed: int, args: argparse.Namespace) -> list[dict[str, Any]]:
    began = time.perf_counter()
    folder = Path(tempfile.mkdtemp(dir=args.work))
    config = written_config(task, folder, args, [*shlex.split(overrides), f"seed={seed}"])
    errors = probe(config, args.model) if name == PROBE else train(config)
    shutil.rmtree(folder)
    about = {"task": task.name, "seed": seed, "overrides": overrides, "seconds": time.perf_counter() - began}
    return [about | {"name": name + variant, "error": error} for variant, error in errors.items()]


def print_table(rows: list[dict[str, Any]]) -> None:
    errors: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in sorted(rows, key=lambda row: row["name"]):
        errors[row["name"]][row["task"]].append(100 * row["error"])
    tasks = sorted({row["task"] for row in rows})
    print(f"| Error, % | {' | '.join(tasks)} | Mean |\n{'|---' * (len(tasks) + 2)}|")
    for name, by_task in errors.items():
        cells = [_cell(by_task.get(task, [])) for task in tasks]
        mean = f"{fmean(map(fmean, by_task.values())):.1f}" if len(by_task) == len(tasks) else ""
        print(f"| {name} | {' | '.join(cells)} | {mean} |")


def _cell(values: list[float]) -> str:
    spread = f" ± {stdev(values) / len(values) ** 0.5:.1f}" if len(values) > 1 else ""
    return f"{fmean(values):.1f}{spread}" if values else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--try", dest="candidates", nargs=2, action="append", default=[], metavar=("NAME", "OVERRIDES"))
    parser.add_argument("--common", default="", help="overrides for every run, as a shell would take them")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="how many runs share the GPU")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "vidllm-tuning")
    parser.add_argument("--results", type=Path, default=Path("runs/tuning.jsonl"), help="runs that it has are kept")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.touch()
    rows = list(map(json.loads, args.results.read_text().splitlines()))
    done = {(row["task"], row["name"], row["seed"]) for row in rows}
    runs = list(product(range(args.seeds), [("init", ""), ("recipe", RECIPE), *args.candidates], args.tasks))
    runs += product([0], [(PROBE, "")], args.tasks)
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        futures = [
            pool.submit(measure, task, name, overrides, seed, args)
            for seed, (name, overrides), task in runs
            if (task.name, name, seed) not in done
        ]
        for future in as_completed(futures):
            if error := future.exception():  # Such as a lack of memory. The same command tries that run again.
                print(f"A run failed: {error}", file=sys.stderr)
                continue
            rows += future.result()
            args.results.write_text("".join(json.dumps(row) + "\n" for row in rows))
    print_table(rows)


if __name__ == "__main__":
    main()
