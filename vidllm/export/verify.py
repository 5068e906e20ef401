"""Check an export by its logits on one sample, computed from the files as a user would."""

import gc
from dataclasses import replace

import numpy as np
import torch

from vidllm.artifacts.manifest import Manifest
from vidllm.artifacts.tensors import DTYPES
from vidllm.data.batching.packing import collate
from vidllm.data.processing.tokenization import without_tags
from vidllm.errors import VidllmError
from vidllm.families.base import CHECKED_POSITIONS
from vidllm.inference import Assistant
from vidllm.types import Message

_QUESTION = "What happens in this video?"
_MOST_LOST = 0.1
"""The share of the adapters' own effect on the logits by which merging them may change those."""
# Relative to the spread of the logits. Merging adapters and the order of pooling both round in the model's type.
TOLERANCE = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 1e-1}


def question_of(manifest: Manifest) -> str:
    """Return the question that the model was trained on most, or else a general one."""
    return without_tags(manifest.tasks[0].prompt) if manifest.tasks else _QUESTION


def merging_keeps_adapters(manifest: Manifest, trained: torch.Tensor) -> bool:
    """Say whether the weights' type can hold what the adapters have learnt. `trained` are the logits with them."""
    spec = manifest.model
    merged = vidllm_logits(manifest.model_copy(update={"model": spec.with_adapter_merged()}))
    without = vidllm_logits(manifest.model_copy(update={"model": spec.model_copy(update={"adapter": None})}))
    return _difference(merged, trained) < _MOST_LOST * _difference(without, trained)


@torch.no_grad()
def vidllm_logits(manifest: Manifest) -> torch.Tensor:
    """Return the logits of the prompt's last positions."""
    gc.collect()  # Models hold cycles, and two of them may not fit.
    assistant = Assistant(manifest, torch.device("cpu"), DTYPES[manifest.precision])
    video = assistant.processor.probe()[1]
    batch = collate([assistant.prompt([Message("user", question_of(manifest))], [video])])
    batch = replace(batch, logit_positions=np.arange(len(batch.input_ids))[-CHECKED_POSITIONS:])
    logits = assistant.model.logits(batch, assistant.feature_source.features(batch.visual_inputs))
    del assistant
    gc.collect()
    return logits.float()


def require_equal(found: torch.Tensor, expected: torch.Tensor, precision: str) -> None:
    """Raise a `VidllmError` if two sets of logits differ by more than rounding in this precision explains."""
    difference = _difference(found, expected)
    if not difference <= TOLERANCE[precision]:
        raise VidllmError(
            f"The export's logits differ from the trained model's by {difference:.2%}, so it was not written. "
            "The checkpoint is unharmed, and `vidllm chat` and `vidllm.load` take it as it is."
        )


def describe_quantization(original: torch.Tensor, quantized: torch.Tensor, is_merged: bool) -> str:
    """Say what quantisation changes, from the trained model's logits on the original weights and on the 4-bit ones."""
    changed = int((original.argmax(1) != quantized.argmax(1)).sum())
    where = (
        "The export has those weights' values, with the adapters merged in, so it is the trained model."
        if is_merged
        else "To get the trained model, load the adapter's base in NF4 with double quantisation, as vidllm does."
    )
    return (
        f"It was trained on weights in NF4. {where} With the original weights in their place, the logits of one sample "
        f"would move by {_difference(original, quantized):.1%} of their standard deviation, and the likeliest token "
        f"would change at {changed} of {len(quantized)} positions."
    )


def _difference(found: torch.Tensor, expected: torch.Tensor) -> float:
    spread = (expected - expected.mean(1, keepdim=True)).norm()
    return float((found.float()[:, : expected.shape[1]] - expected).norm() / spread)
