"""The peer of `clips-smol`: transformers' Trainer with peft, on the model, the clips and the settings that vidllm gets.

It is tuned with Liger's kernels, a fused optimizer, adapters in bf16, no DeepSpeed, no recomputation, no graph through
a frozen tower, and logits for the answer alone. Its batches are decoded, normalised and in pinned memory beforehand.
"""

import os
from pathlib import Path
from typing import Any

import av
import numpy as np
import peft
import torch
import transformers as tf
import yaml
from peer import Clock
from transformers.video_utils import VideoMetadata

_BATCHES = 4
_ANSWER_TOKENS = 3


def train(folder: Path, steps: int) -> None:
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # Else the Trainer would wrap its one model in DDP.
        os.environ.pop(name, None)
    config = yaml.safe_load((folder / "run.yaml").read_text())
    on_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if on_gpu else torch.float32
    processor = tf.AutoProcessor.from_pretrained(config["model"]["init_from"])
    model = tf.AutoModelForImageTextToText.from_pretrained(config["model"]["init_from"], dtype=dtype)
    if on_gpu:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model.model.text_model, fused_linear_cross_entropy=False)
    lora = config["model"]["lora"]
    if lora["tower"]:
        trained = {"target_modules": r".*(_proj|fc\d)", "modules_to_save": ["connector"]}
    else:
        trained = {"target_modules": r".*text_model.*_proj"}
        tower = model.model.vision_model
        tower.forward = torch.no_grad()(tower.forward)
    adapters = peft.LoraConfig(r=lora["rank"], lora_alpha=lora["alpha"], **trained)
    model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)

    [source] = config["data"]["train"]
    size = config["train"]["batch_size"]
    clips = sorted(Path(source["path"]).glob("*/*.mp4"))
    batches = [
        _batch(processor, clips[start::_BATCHES][:size], source["question"], config["video"]["num_frames"], dtype)
        for start in range(_BATCHES)
    ]
    arguments = tf.TrainingArguments(
        str(folder),
        max_steps=steps,
        per_device_train_batch_size=1,  # Each item is a whole batch.
        optim="adamw_torch_fused",
        learning_rate=config["train"]["lr"]["llm"],
        save_strategy="no",
        logging_nan_inf_filter=False,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        use_cpu=not on_gpu,
    )
    visual_tokens = int((batches[0]["input_ids"] == model.config.image_token_id).sum())
    clock = Clock(folder / "metrics.jsonl", visual_tokens=visual_tokens)
    items = list(range(steps))
    tf.Trainer(model, arguments, lambda item: batches[item[0] % _BATCHES], items, callbacks=[clock]).train()


def _batch(processor: Any, clips: list[Path], question: str, frames: int, dtype: torch.dtype) -> dict[str, Any]:
    texts = []
    videos = []
    metadata = []
    for clip in clips:
        with av.open(str(clip)) as video:
            decoded = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
        indices = np.linspace(0, len(decoded) - 1, frames).astype(int).tolist()
        videos.append([decoded[indices]])
        metadata.append(VideoMetadata(len(decoded), 25, duration=len(decoded) / 25, frames_indices=indices))
        asked = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": question}]}
        answer = {"role": "assistant", "content": [{"type": "text", "text": clip.parent.name}]}
        texts.append(processor.apply_chat_template([asked, answer]))
    inputs = processor(text=texts, videos=videos, video_metadata=metadata, do_sample_frames=False, return_tensors="pt")
    pixels = inputs["pixel_values"].to(dtype)
    ids = inputs["input_ids"]  # They are of one length, so no mask is needed.
    return {
        "input_ids": ids,
        "pixel_values": pixels.pin_memory() if torch.cuda.is_available() else pixels,
        "labels": ids[:, -_ANSWER_TOKENS - 1 :],
        "logits_to_keep": _ANSWER_TOKENS + 1,
        "use_cache": False,
    }
