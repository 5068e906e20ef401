"""Check an export by its logits on one sample, computed from the files as a user would."""

import gc
import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

from vidllm.artifacts.manifest import Manifest
from vidllm.artifacts.tensors import DTYPES
from vidllm.compat.transformers import use_torch_delta_rules, with_masks_of_generation
from vidllm.data.batching.packing import collate
from vidllm.data.processing.pretrained import NOISE_FPS, PretrainedFormat
from vidllm.data.processing.tokenization import without_tags
from vidllm.errors import VidllmError, format_list
from vidllm.families.base import Family
from vidllm.pipeline.loaded_model import load_whole
from vidllm.progress import working_on
from vidllm.types import SAMPLE_RATE, FramePlan, Media, Message, Sample, SoundSpan, VisualInput, place_media

_CHECKED_POSITIONS = 8
_QUESTION = "What happens in this video?"
_MOST_LOST = 0.1
"""The share of the adapters' own effect on the logits by which merging them may change those."""
# Relative to the spread of the logits. Merging adapters and the order of pooling both round in the model's type.
TOLERANCE = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 1e-1}


def question_of(manifest: Manifest) -> str:
    """Return the question that the model was trained on most, or else a general one."""
    return without_tags(manifest.tasks[0].prompt) if manifest.tasks else _QUESTION


def noise_track(frames: FramePlan) -> VisualInput:
    """Return noise as the sound of a video."""
    samples = np.random.default_rng(0).integers(-8000, 8000, round((frames.clip_seconds or 1) * SAMPLE_RATE), np.int16)
    return VisualInput(FramePlan.of_sound(SoundSpan(0, len(samples), is_track=True)), samples.view(np.uint8))


class VidllmLogits:
    """Computes the logits of the prompt's last positions, for a model with its adapters and precision varied."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._features: dict[object, list[torch.Tensor]] = {}

    @working_on("checking the export's logits")
    @torch.no_grad()
    def __call__(self, manifest: Manifest) -> torch.Tensor:
        gc.collect()  # Models hold cycles, and two of them may not fit.
        spec = manifest.model
        family = self._family.with_weights(spec)
        loaded = load_whole(manifest, torch.device("cpu"), DTYPES[manifest.precision], family=family)
        video = loaded.processor.format.noise_video()[1]
        sample = Sample(0, "", "", *place_media([Message("user", question_of(manifest))], [Media("video", ())], []))
        inputs = [video, noise_track(video.plan)] if family.hearing else [video]
        batch = collate([loaded.processor.encode(sample, inputs)])
        batch = replace(batch, logit_positions=np.arange(len(batch.input_ids))[-_CHECKED_POSITIONS:])
        # The tower takes most of the time, and adapters on the LLM alone leave its features as they are.
        tower = manifest.precision, spec.adapter if spec.lora and spec.lora.tower else None, *spec.merged_into_tower
        if tower not in self._features:
            self._features[tower] = loaded.features.features(batch.visual_inputs)
        logits = loaded.model.logits(batch, self._features[tower])
        del loaded
        gc.collect()
        return logits.float()

    def merging_keeps_adapters(self, manifest: Manifest, trained: torch.Tensor) -> bool:
        """Say whether the weights' type can hold what the adapters have learnt. `trained` are the logits with them."""
        spec = manifest.model
        merged = self(manifest.model_copy(update={"model": spec.with_adapter_merged()}))
        without = self(manifest.model_copy(update={"model": spec.model_copy(update={"adapter": None})}))
        return _difference(merged, trained) < _MOST_LOST * _difference(without, trained)


@working_on("checking the export's logits")
@torch.no_grad()
def transformers_logits(family: Family, export: Manifest, folder: Path) -> torch.Tensor:
    """Return what `VidllmLogits` does, from an export's files by transformers and peft alone."""
    processor = AutoProcessor.from_pretrained(folder)
    dtype = DTYPES[export.precision]
    weights = export.model.llm.files() if export.kind == "adapter" else folder
    model_class = getattr(transformers, family.loading_class)
    model, report = model_class.from_pretrained(weights, dtype=dtype, output_loading_info=True)
    arguments = inspect.signature(model.forward).parameters
    if export.kind == "adapter":
        if len(processor.tokenizer) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
        try:
            model = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu").eval()
        except RuntimeError:  # Before 0.22 it takes a mixture's dense MLPs for its experts.
            raise VidllmError(
                f"peft {peft.__version__} cannot load this adapter, so it was not written. Upgrade peft, or leave out "
                "--adapter."
            ) from None
    # A pretrained model may have tensors that transformers has no use for.
    elif lost := sorted({*report["missing_keys"], *(report["unexpected_keys"] if export.kind == "onevision" else ())}):
        raise VidllmError(f"transformers does not load {format_list(lost)} from the export, so it was not written.")
    use_torch_delta_rules(model)
    media_format = family.media_format(export.video, None)
    has_sound_part = family.hearing and not media_format.places_sound
    parts = [{"type": "video"}, {"type": "audio"}] if has_sound_part else [{"type": "video"}]
    turn = {"role": "user", "content": [*parts, {"type": "text", "text": question_of(export)}]}
    template = {"chat_template": processor.chat_template} if export.model.chat_template else {}
    text = processor.apply_chat_template([turn], add_generation_prompt=True, **template)
    if placeholders := family.chat.template.placeholders:
        text = placeholders.unwrapped(text)
    frames, video = media_format.noise_video()
    of_model: dict[str, Any] = {}
    options: dict[str, Any]
    if not isinstance(media_format, PretrainedFormat):  # The frames are at the tower's size already.
        options = {
            "videos": [frames],
            "do_resize": False,
            "do_center_crop": False,
            "input_data_format": "channels_last",
        }
    else:
        metadata = VideoMetadata(len(frames), NOISE_FPS, duration=len(frames) / NOISE_FPS)
        metadata.frames_indices = list(range(len(frames)))
        options = {"videos": [[frames]], "video_metadata": [metadata], "do_sample_frames": False}
        options |= media_format.processor_arguments() | ({"fps": NOISE_FPS} if media_format.is_told_rate else {})
        if family.hearing:
            of_processor, of_model = media_format.track_arguments()
            options |= {"audio": [noise_track(video.plan).samples / np.float32(32768)]} | of_processor
    inputs = processor(text=[text], **options, add_special_tokens=False, return_tensors="pt")
    inputs.pop("token_type_ids", None)
    pixels = {
        key: value.to(dtype)
        for key, value in inputs.items()
        if key.startswith("pixel_values") or key == "input_features"
    }
    if "logits_to_keep" in arguments:
        of_model["logits_to_keep"] = _CHECKED_POSITIONS
    return model(**with_masks_of_generation(model, {**inputs, **pixels}), **of_model).logits[0, -_CHECKED_POSITIONS:]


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
