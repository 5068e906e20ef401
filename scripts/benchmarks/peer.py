"""The peer: stock transformers' Trainer and LlavaOnevision under ZeRO-3.

Plain has LLaVA's settings. Tuned has what an expert would add: leaf modules, large buckets, no profiler labels, Liger's
kernels, no graph through the tower, logits for the answer alone, and no recomputation unless asked. With "whole",
ZeRO-3 never lets go of a weight, which costs nothing on one GPU. All get their frames decoded, normalised and in pinned
memory, which vidllm does not.
"""

import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers as tf
import workloads
from deepspeed.utils import nvtx

VIDEO_ID = 1000


def train(folder: Path, llm: str, steps: list[list[int]], options: list[str]) -> None:
    """Write a line to metrics.jsonl for each step, which is a list of frame counts."""
    tuned, on_gpu = "tuned" in options, torch.cuda.is_available()
    vision, text = workloads.tower_config(llm == "toy"), workloads.llm_config(llm)
    vision.num_hidden_layers -= 1  # The layer that `tower_layer: -2` leaves out.
    nvtx.enable_nvtx = not tuned
    if tuned and on_gpu:
        from liger_kernel.transformers import apply_liger_kernel_to_qwen2

        apply_liger_kernel_to_qwen2(fused_linear_cross_entropy=False)
    ids = {"video_token_index": VIDEO_ID, "image_token_index": VIDEO_ID + 1}
    config = tf.LlavaOnevisionConfig(
        vision_config=vision, text_config=text, tie_word_embeddings=text.tie_word_embeddings, **ids
    )
    with torch.device("cuda" if on_gpu else "cpu"):  # Before TrainingArguments, which turns zero.Init on.
        model = tf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    tower = model.model.vision_tower.requires_grad_(False)
    if tuned:
        tower.forward = torch.no_grad()(tower.forward)
    counts = [frames for step in steps for frames in step]
    pixels = torch.empty(
        1, max(counts), 3, vision.image_size, vision.image_size, dtype=torch.bfloat16, pin_memory=on_gpu
    )
    pixels.copy_(torch.randn(pixels.shape[2:]))
    per_frame = ((vision.image_size // vision.patch_size + 1) // 2) ** 2

    def sample(numbers: list[int]) -> dict[str, Any]:
        frames, answer = counts[numbers[0]], workloads.ANSWER_TOKENS
        words = torch.randint(VIDEO_ID, (workloads.PROMPT_TOKENS + answer,))
        tokens = torch.cat([torch.full((frames * per_frame + 1,), VIDEO_ID), words])[None]
        labels = torch.where(torch.arange(tokens.shape[1]) >= tokens.shape[1] - answer, tokens, -100)
        row = {"input_ids": tokens, "labels": labels, "pixel_values_videos": pixels[:, :frames], "use_cache": False}
        return row | {"labels": labels[:, -answer - 1 :], "logits_to_keep": answer + 1} if tuned else row

    arguments = tf.TrainingArguments(
        str(folder),
        max_steps=len(steps),
        per_device_train_batch_size=1,
        gradient_accumulation_steps=len(steps[0]),
        gradient_checkpointing=not tuned or "recompute" in options,
        train_sampling_strategy="sequential",
        deepspeed=_deepspeed(options, on_gpu),
        bf16=True,
        learning_rate=1e-5,
        save_strategy="no",
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        use_cpu=not on_gpu,
    )
    clock = Clock(folder / "metrics.jsonl")
    tf.Trainer(model, arguments, sample, train_dataset=list(range(len(counts))), callbacks=[clock]).train()


def _deepspeed(options: list[str], on_gpu: bool) -> dict[str, Any]:
    sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size")
    zero: dict[str, Any] = {"stage": 3, "overlap_comm": True, "stage3_param_persistence_threshold": "auto"}
    zero |= dict.fromkeys(sizes, 200_000_000 if "tuned" in options and on_gpu else "auto")
    settings: dict[str, Any] = {"bf16": {"enabled": True}, "zero_optimization": zero}
    settings |= dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
    )
    if "tuned" in options:
        zero["leaf_module"] = {"classes": ["Qwen2DecoderLayer", "SiglipEncoderLayer"]}
    if "whole" in options:
        zero["stage3_param_persistence_threshold"] = 10**12
    if "offload" in options:
        zero |= {key: {"device": "cpu", "pin_memory": on_gpu} for key in ("offload_optimizer", "offload_param")}
        settings["optimizer"] = {
            "type": "AdamW",
            "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto"),
        }
    if "reflow" in options and on_gpu:
        zero["reflow"] = {}
    return settings


class Clock(tf.TrainerCallback):
    """Writes a line for each step, with its time, its memory and any `constants`."""

    def __init__(self, file: Path, **constants: float) -> None:
        self._file = file
        self._constants = constants
        self._last = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        peak = 0.0
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated() / 2**30
            torch.cuda.reset_peak_memory_stats()
        with self._file.open("a") as stream:
            line = {"seconds": time.perf_counter() - self._last, "peak_memory_gib": peak}
            print(json.dumps(line | self._constants), file=stream)
        self._last = time.perf_counter()
