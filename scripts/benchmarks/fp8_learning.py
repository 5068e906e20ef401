"""Train a small model from random weights on the demo's clips, in bf16 and in FP8, and print both loss curves.

Arguments are passed on to both runs as overrides.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import workloads

import vidllm
from vidllm.model.ops import fp8

sys.path.append(str(Path(__file__).parents[1]))
import demo

STEPS, WINDOW = 200, 20


def main() -> None:
    fp8.LEAST_WIDTH = 200  # Else this small model would stay in bf16.
    fp8.LEAST_TOKENS = 1
    with tempfile.TemporaryDirectory() as folder:
        demo.WORK = work = Path(folder)
        demo.draw_set("train", 384)
        demo.draw_set("test", 96)
        config = {
            "model": {"llm": workloads.make_llm(work, "small"), "tower": workloads.make_tower(work, toy=True)},
            "data": {"train": [{"path": work / "data/train.json"}], "eval": [{"path": work / "data/test.json"}]},
            "train": {"steps": STEPS, "batch_size": 32, "lr": {"connector": 1e-3, "llm": 5e-4}, "warmup": 10},
            "eval": {"max_new_tokens": 20, "batch_size": 96},
        }
        config["data"]["cache"], config["train"]["betas"] = work / "cache", [0.9, 0.95]
        (work / "run.yaml").write_text(json.dumps(config, default=str))
        windows = " | ".join(f"To {end}" for end in range(WINDOW, STEPS + 1, WINDOW))
        print(f"| Steps | {windows} | Held-out loss | Accuracy |")
        for name, setting in {"bf16": "train.fp8=false", "FP8": "train.fp8=true"}.items():
            settings = [f"output_dir={work / name}", setting, *sys.argv[1:]]
            with vidllm.Trainer(vidllm.load_config(work / "run.yaml", settings)) as trainer:
                steps = list(trainer.steps())
            means = [statistics.mean(s["loss"] for s in steps[n : n + WINDOW]) for n in range(0, len(steps), WINDOW)]
            losses = " | ".join(f"{loss:.4f}" for loss in [*means, steps[-1]["eval_loss"]])
            print(f"| {name} | {losses} | {steps[-1]['eval_accuracy']:.0%} |", flush=True)


if __name__ == "__main__":
    main()
