"""Run DPO with LoRA on real weights, and print how often the model prefers the right answer on unseen clips.

The clips are the demo's. Each has three pairs, in which the true colours are preferred to those of other clips. Every
answer is chosen as often as it is rejected, so a model that ignores the video is right half the time.
Arguments are passed on to the training as overrides.
"""

import json
import sys
import tempfile
from pathlib import Path

import vidllm

sys.path.append(str(Path(__file__).parents[1]))
import demo

ANSWERS, OFFSETS = 12, (1, 6, 11)
"""The demo's clips go round its answers. A clip's rejected answers are those of the clips that come so much later."""
SHOWN = 1, 12, 24


def write_pairs(name: str, count: int) -> list[dict[str, str]]:
    clips, file = demo.draw_set(name, count), demo.WORK / f"{name}-pairs.json"
    pairs = [
        {
            "video": str(path),
            "prompt": demo.QUESTION,
            "chosen": answer,
            "rejected": clips[(number + offset) % ANSWERS][1],
        }
        for number, (path, answer) in enumerate(clips)
        for offset in OFFSETS
    ]
    file.write_text(json.dumps(pairs))
    return [{"path": str(file)}]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        demo.WORK = work = Path(folder)
        data = {"train": write_pairs("train", 36), "eval": write_pairs("test", 24)}
        config = {
            "output_dir": str(work / "run"),
            "model": {"init_from": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "lora": {}},
            "video": {"max_frames": 2},
            "data": data | {"questions_per_video": len(OFFSETS), "cache": str(work / "cache"), "workers": 1},
            "train": {"objective": {"type": "dpo"}, "steps": SHOWN[-1], "batch_size": 3, "lr": {"llm": 3e-4}},
            "eval": {"max_new_tokens": 0, "batch_size": 9},
        }
        (work / "run.yaml").write_text(json.dumps(config))
        print("| After step | Held-out loss | Margin | Preference accuracy |")
        with vidllm.Trainer(vidllm.load_config(work / "run.yaml", ["train.precision=fp32", *sys.argv[1:]])) as trainer:
            for metrics in trainer.steps():
                if metrics["step"] in SHOWN:
                    own = metrics if "eval_loss" in metrics else trainer.evaluate()
                    right = f"{round(own['eval_reward_accuracy'] * own['eval_samples'])} of {own['eval_samples']}"
                    print(
                        f"| {metrics['step']} | {own['eval_loss']:.3f} | {own['eval_reward_margin']:.3f} | {right} |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
