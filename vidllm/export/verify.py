"""Check an export by its logits on one sample, computed from the files as a user would."""

import gc
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import AutoProcessor, LlavaOnevisionForConditionalGeneration

from vidllm.artifacts.manifest import Manifest
from vidllm.artifacts.tensors import DTYPES
from vidllm.data.batching.packing import collate
from vidllm.data.media.read import Video
from vidllm.errors import VidllmError, format_list
from vidllm.inference import Assistant
from vidllm.types import Message
from vidllm.vision.loading import describe_tower

QUESTION = "What happens in this video?"
# Relative to the spread of the logits. Merging adapters and the order of pooling both round in the model's type.
TOLERANCE = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 1e-1}
_POSITIONS = 8


@torch.no_grad()
def vidllm_logits(manifest: Manifest) -> torch.Tensor:
    """Return the logits of the prompt's last positions."""
    gc.collect()  # Models hold cycles, and two of them may not fit.
    assistant = Assistant(manifest, torch.device("cpu"), DTYPES[manifest.precision])
    video = Video(_frames(manifest), np.zeros(2), duration=0)  # With no duration it gets no timestamps.
    row = collate([assistant.prompt([Message("user", QUESTION)], [video])])
    last = np.arange(len(row.ids))[-_POSITIONS:]
    logits = assistant.model.logits(replace(row, logit_positions=last), assistant.encoder(*row.frames))
    del assistant
    gc.collect()
    return logits.float()


@torch.no_grad()
def stock_logits(folder: Path, manifest: Manifest) -> torch.Tensor:
    gc.collect()
    processor = AutoProcessor.from_pretrained(folder)
    model, report = LlavaOnevisionForConditionalGeneration.from_pretrained(
        folder, dtype=DTYPES[manifest.precision], output_loading_info=True
    )
    if lost := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        raise VidllmError(f"transformers does not load {format_list(lost)} from the export, so it was not written.")
    turn = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTION}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    # The frames are at the tower's size already.
    pixels = {"do_resize": False, "do_center_crop": False, "input_data_format": "channels_last"}
    inputs = processor(
        text=text, videos=[_frames(manifest)], videos_kwargs=pixels, add_special_tokens=False, return_tensors="pt"
    )
    inputs.pop("token_type_ids", None)
    return model(**inputs.to(model.dtype), logits_to_keep=_POSITIONS).logits[0].float()


def require_equal(found: torch.Tensor, expected: torch.Tensor, precision: str) -> None:
    difference = (found[:, : expected.shape[1]] - expected).norm() / (expected - expected.mean(1, keepdim=True)).norm()
    if not difference <= TOLERANCE[precision]:
        raise VidllmError(
            f"The export's logits differ from the trained model's by {difference:.2%}, so it was not written. "
            "The checkpoint is unharmed, and `vidllm chat` and `vidllm.load` take it as it is."
        )


def _frames(manifest: Manifest) -> np.ndarray:
    resize = describe_tower(manifest.model.tower)[0].resize
    return np.random.default_rng(0).integers(0, 256, (2, resize.height, resize.width, 3), np.uint8)
