"""Teach SmolVLM2-256M's real weights from rewards alone, and let the result teach an untuned copy without labels.

CLIPS has `train` and `val`, each with a folder for each answer to the question, and `unlabelled`, with other clips.
The runs are the `grpo` and `distill` recipes. Further arguments are overrides for both.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch

import vidllm

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
RECIPES = Path(__file__).parents[2] / "configs"


def run(recipe: str, clips: Path, arguments: argparse.Namespace, *settings: str) -> Path:
    """Train by a recipe, and print the held-out accuracy before and after each epoch."""
    folder = arguments.work / recipe
    sources = {"train": clips, "eval": arguments.clips / "val"}
    overrides = [f"output_dir={folder}", f"model.init_from={arguments.model}", f"data.cache={arguments.work / 'cache'}"]
    overrides += [
        f"data.{split}={json.dumps([{'path': str(path), 'question': arguments.question}])}"
        for split, path in sources.items()
    ]
    overrides += ["data.holdout=null", "train.objective.max_new_tokens=8", *settings]
    overrides += [] if torch.cuda.is_available() else ["train.precision=fp32"]
    config = vidllm.load_config(RECIPES / f"{recipe}.yaml", [*overrides, *arguments.overrides])
    config.eval.every = -(-sum(path.is_file() for path in clips.rglob("*")) // config.train.batch_size)
    with vidllm.Trainer(config) as trainer:
        rows = [metrics for metrics in trainer.steps() if "eval_accuracy" in metrics]
    untrained = json.loads((folder / "eval" / "step-0.figures.json").read_text())["figures"]
    for row in [untrained | {"step": 0}, *rows]:
        right = f"{round(row['eval_accuracy'] * row['eval_samples'])} of {row['eval_samples']}"
        print(f"| {recipe} | {row['step']} | {right} | {row['eval_accuracy']:.1%} |", flush=True)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path)
    parser.add_argument("question")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "vidllm-real-rewards")
    arguments = parser.parse_args()
    print("| Recipe | Step | Right | Held-out accuracy |\n|---|---|---|---|")
    teacher = run("grpo", arguments.clips / "train", arguments)
    teaching = f"train.objective.teacher={teacher}", "train.objective.teacher_video={}"
    run("distill", arguments.clips / "unlabelled", arguments, *teaching)


if __name__ == "__main__":
    main()
