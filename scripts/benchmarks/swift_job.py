"""One run of bench.py by ms-swift, on the model and the video files that vidllm gets.

ms-swift needs older libraries than vidllm may have, so this imports nothing of vidllm's.
"""

import json
import os
import sys
import time
import zlib
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fla_guard
import swift_patches
import torch
import yaml
from peer_decoding import cudnn_for_the_prefill_alone
from swift.pipelines import rlhf_main, sft_main
from swift.rewards import ORM, orms
from swift.utils import find_free_port
from transformers import GenerationMixin
from transformers.trainer_callback import CallbackHandler

TUNED = {"deepspeed": "zero1", "gradient_checkpointing": False, "use_liger_kernel": True}
AS_ITS_RECIPE = {"deepspeed": "zero3"}
FAMILIES = {
    "qwen3_vl": ("qwen3_vl", "Qwen3VLVisionModel"),
    "qwen3_vl_moe": ("qwen3_vl", "Qwen3VLMoeVisionModel"),
    "qwen3_5": ("qwen3_5", "Qwen3_5VisionModel"),
    "gemma4": ("gemma4_nothinking", "Gemma4VisionModel"),
    "qwen2_5_omni": ("qwen2_5_omni", "Qwen2_5OmniVisionEncoder"),
}
"""For each type of model, ms-swift's template and the tower's class."""
ENCODINGS = {"sft": 1, "dpo": 2 * 2, "grpo": 3 * 8}
"""How often it encodes a video in a step: for each answer, in the passes of each model and in sampling."""


class Checksum(ORM):
    def __call__(self, completions: list[str], **_: Any) -> list[float]:
        return [zlib.crc32(text.encode()) / 2**32 for text in completions]


def rows_of(annotations: Path) -> list[dict[str, Any]]:
    rows = json.loads(annotations.read_text())
    for row in rows:
        row["videos"] = [str(annotations.parent / name) for name in row["videos"]]
        row["messages"][0]["content"] = row["messages"][0]["content"].replace("\n", "")  # As vidllm writes the prompt.
    return rows


def clip_rows(source: dict[str, str]) -> list[dict[str, Any]]:
    asked = {"role": "user", "content": f"<video>{source['question']}"}
    return [
        {"messages": [asked, {"role": "assistant", "content": clip.parent.name}], "videos": [str(clip)]}
        for clip in sorted(Path(source["path"]).glob("*/*.mp4"), key=lambda clip: clip.name)
    ]


def arguments(task: dict[str, Any], config: dict[str, Any], kind: str) -> list[str]:
    folder = Path(task["folder"])
    [source] = config["data"]["train"]
    (folder / "data.json").write_text(json.dumps(clip_rows(source) if task["clips"] else rows_of(Path(source["path"]))))
    settings = {
        **{"model": config["model"]["init_from"], "model_type": kind, "template": FAMILIES[kind][0]},
        **{"dataset": folder / "data.json", "dataset_shuffle": False, "train_dataloader_shuffle": False},
        **{"tuner_type": "full", "freeze_vit": True, "freeze_aligner": False, "attn_impl": "sdpa"},
        **{"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(task["steps"][0])},
        **{"max_steps": len(task["steps"]), "max_length": 32768, "logging_steps": 1000},
        **{"output_dir": folder, "save_strategy": "no", "report_to": "none", "check_model": False, "use_hf": True},
    }
    if kind == "qwen3_vl_moe":
        settings |= {"experts_impl": "grouped_mm"}
    if kind == "qwen2_5_omni":
        settings |= {"use_logits_to_keep": True}
    if task["sound"]:  # The frames keep the size that vidllm gives them.
        os.environ.update(USE_AUDIO_IN_VIDEO="1", SWIFT_AUDIO_LOAD_BACKEND="soundfile_pyav", VIDEO_MAX_TOKEN_NUM="768")
    if task["objective"] == "dpo":
        settings |= {"rlhf_type": "dpo", "beta": 0.1}
    if task["objective"] == "grpo":  # Its batch sizes count answers.
        objective = config["train"]["objective"]
        copies = objective["group_size"]
        orms["checksum"] = Checksum
        settings |= {"rlhf_type": "grpo", "use_vllm": False, "loss_type": "grpo", "beta": 0, "reward_funcs": "checksum"}
        settings |= {"num_generations": copies, "max_completion_length": objective["max_new_tokens"]}
        settings |= {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "eval_strategy": "no"}
        settings |= {"gradient_accumulation_steps": copies * len(task["steps"][0])}
    if task["web"]:  # As many tokens as of 360p video, and as vidllm is set to make.
        os.environ["VIDEO_MAX_TOKEN_NUM"] = "230"
    if torch.cuda.is_available():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(find_free_port()))
        settings |= {"torch_dtype": "bfloat16", "dataloader_num_workers": min(len(os.sched_getaffinity(0)), 12)}
        settings |= TUNED if "tuned" in task["options"] else AS_ITS_RECIPE
    else:
        settings |= {
            "use_cpu": True,
            "torch_dtype": "float32",
            "bf16": False,
            "fp16": False,
            "dataloader_num_workers": 1,
        }
    if task["clips"]:  # The whole step is one batch, and one GPU needs no DeepSpeed.
        lora = config["model"]["lora"]
        settings |= {"tuner_type": "lora", "lora_rank": lora["rank"], "lora_alpha": lora["alpha"], "lora_dropout": 0}
        settings |= {"lora_dtype": settings["torch_dtype"], "gradient_accumulation_steps": 1}
        settings |= dict.fromkeys(["freeze_vit", "freeze_aligner"], not lora["tower"])
        settings |= {"vit_gradient_checkpointing": False}
        settings |= {"per_device_train_batch_size": len(task["steps"][0])}
        settings.pop("deepspeed", None)
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            os.environ.pop(name, None)
        os.environ.update(dict.fromkeys(["FPS_MIN_FRAMES", "FPS_MAX_FRAMES"], str(config["video"]["num_frames"])))
        os.environ["VIDEO_MIN_TOKEN_NUM"] = "1"  # Else it enlarges these frames.
    settings |= dict(option.split("=") for option in task["options"] if "=" in option)
    return [text for key, value in settings.items() for text in (f"--{key}", str(value))]


def main() -> None:
    task = json.loads(sys.stdin.readline() or sys.exit())
    fla_guard.lift_for(task["llm"])
    folder = Path(task["folder"])
    config = yaml.safe_load((folder / "run.yaml").read_text())
    kind = json.loads(Path(config["model"]["init_from"], "config.json").read_text())["model_type"]
    modeling = import_module(f"transformers.models.{kind}.modeling_{kind}")
    swift_patches.prepare(kind, modeling)
    tower_class = getattr(modeling, FAMILIES[kind][1])
    encode = tower_class.forward
    end_step = CallbackHandler.on_step_end
    generate = GenerationMixin.generate
    began, visual_tokens, sampling = time.perf_counter(), 0, 0.0

    def timed_generate(*given: Any, **options: Any) -> Any:
        nonlocal sampling
        start = time.perf_counter()
        with cudnn_for_the_prefill_alone():
            answers = generate(*given, **options)  # It waits for the GPU at each token.
        sampling += time.perf_counter() - start
        return answers

    def counting(*given: Any, **options: Any) -> Any:
        nonlocal visual_tokens
        output = encode(*given, **options)
        visual_tokens += len(output.last_hidden_state if kind == "gemma4" else output.pooler_output)
        return output

    def timing(*given: Any, **options: Any) -> Any:
        nonlocal began, visual_tokens, sampling
        peak = 0.0
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated() / 2**30
            torch.cuda.reset_peak_memory_stats()
        visual_tokens //= ENCODINGS[task["objective"]]
        line = {"seconds": time.perf_counter() - began, "peak_memory_gib": peak, "visual_tokens": visual_tokens}
        line |= {"rollout_seconds": sampling} if sampling else {}
        with (folder / "metrics.jsonl").open("a") as stream:
            print(json.dumps(line), file=stream)
        began, visual_tokens, sampling = time.perf_counter(), 0, 0.0
        return end_step(*given, **options)

    with (
        patch.object(tower_class, "forward", counting),
        patch.object(CallbackHandler, "on_step_end", timing),
        patch.object(GenerationMixin, "generate", timed_generate),
    ):
        (sft_main if task["objective"] == "sft" else rlhf_main)(arguments(task, config, kind))


if __name__ == "__main__":
    main()
