"""The code and the commands on a model card, which give other tools the frames and the prompt of the training."""

import json
import re
import shlex
from typing import Any

from PIL import Image

from vidllm.artifacts.manifest import Manifest
from vidllm.artifacts.tensors import DTYPES
from vidllm.data.annotations.media_tags import TAG
from vidllm.data.media.frame_sampling import SamplingRule
from vidllm.data.processing.processor import Processor
from vidllm.data.processing.released import ReleasedProcessor
from vidllm.families.base import ModelFamily
from vidllm.families.internvl import InternVlProcessor
from vidllm.families.qwen2_vl import Qwen2VlProcessor
from vidllm.families.qwen3_vl import Qwen3VlProcessor
from vidllm.families.released import TransformersFamily
from vidllm.types import Resize

_DEFAULT_PROMPT = f"{TAG}\nWhat happens in this video?"
_WITH_TRANSFORMERS = """\
import av
import numpy as np
{imports}
from transformers.video_utils import VideoMetadata

processor = AutoProcessor.from_pretrained("path/to/model")
{loading}

with av.open("video.mp4") as video:
    rate = float(video.streams.video[0].average_rate)
    times = np.array([frame.time for frame in video.decode(video=0)])
metadata = VideoMetadata(len(times), rate, duration=len(times) / rate)
{sampling}
with av.open("video.mp4") as video:
    chosen = {{
        index: np.rot90(frame.to_ndarray(format="rgb24", interpolation="BICUBIC"), round(frame.rotation / 90))
        for index, frame in enumerate(video.decode(video=0))
        if index in indices
    }}
frames = np.stack([chosen[index] for index in indices])
{resizing}
{prompting}
output = model.generate(**inputs.to(model.device), max_new_tokens=256, eos_token_id={stop_ids})
tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
turn_markers = {marker_ids}
answer = processor.decode([token for token in tokens if token not in turn_markers]).strip()
print(answer)
"""
_SHORTEST_EDGE = """\
with av.open("video.mp4") as video:
    is_turned = round(next(video.decode(video=0)).rotation) % 180
    pixel_aspect = float(video.streams.video[0].sample_aspect_ratio or 1) ** (-1 if is_turned else 1)
height, width = frames.shape[1], round(frames.shape[2] * pixel_aspect)
size = ({edge}, int({edge} * height / width)) if width <= height else (int({edge} * width / height), {edge})"""
_WITH_PILLOW = "frames = np.stack([Image.fromarray(frame).resize(size, Image.Resampling.{}) for frame in frames])"
_OWN_RULE = """\
sampled = processor.video_processor.sample_frames(metadata, {arguments}) if len(times) > {fewest} else range(len(times))
indices = [min(int(index), len(times) - 1) for index in sampled][:{most}]"""
_MIDDLE_FRAMES = """\
times = times - times[0]
seconds = metadata.duration = times[-1] + 1 / rate
count = {count}
indices = (np.searchsorted(times, (np.arange(count) + 0.5) * seconds / count + 1e-6, "right") - 1).tolist()"""
_AS_PAIR = "indices *= 2 if len(indices) == 1 else 1  # The processor takes frames in pairs."
_RELEASED_PROMPT = """\
metadata.frames_indices = indices
messages = {messages}
text = processor.apply_chat_template(messages, add_generation_prompt=True{template}){unwrapping}
video = {{"videos": [[frames]], "video_metadata": [metadata], "do_sample_frames": False}}
inputs = processor(text=[text], **video, add_special_tokens=False, return_tensors="pt").to(model.dtype)"""
_UNWRAPPING = """
# Each pair of frames gets these marks. Some versions of transformers also leave them around the whole video.
text = text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")"""
_COMPOSED_PROMPT = """\
{stamping}messages = {messages}
text = processor.apply_chat_template(messages, add_generation_prompt=True)
{videos}
inputs = processor(text=text, videos=videos, add_special_tokens=False, return_tensors="pt").to(model.dtype)"""
_STAMPING = 'stamps = "\\n".join(f"{times[index]:.1f}s:<video>" for index in indices)\n'
_STAMPED = 'text = text.replace("<video>", stamps)\nvideos = [frame[None] for frame in frames]'
_IMPORT = "from transformers import AutoModelForImageTextToText, AutoProcessor"
_ADDING_THE_ADAPTER = """\
if len(processor.tokenizer) > model.get_input_embeddings().num_embeddings:  # Tokens were added.
    model.resize_token_embeddings(len(processor.tokenizer))
model = PeftModel.from_pretrained(model, "path/to/model")
model.generation_config.update(do_sample=False, repetition_penalty=1.0)"""
_QUANTIZED_BASE = """\
in_4_bits = BitsAndBytesConfig(
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_use_double_quant=True,
    bnb_4bit_compute_dtype="{dtype}",
    llm_int8_skip_modules={unquantized},
)
model = AutoModelForImageTextToText.from_pretrained("path/to/base", quantization_config=in_4_bits)
"""


def with_vidllm(manifest: Manifest) -> str:
    """Return code that asks the model its task's question."""
    prompt, system = _task(manifest)
    arguments = _literal(prompt.removeprefix(f"{TAG}\n")) + (f", system={_literal(system)}" if system else "")
    return f'import vidllm\n\nprint(vidllm.load("path/to/model").chat("video.mp4", {arguments}))\n'


def with_transformers(manifest: Manifest, family: ModelFamily, processor: Processor) -> str:
    """Return code that gives the same answer without vidllm."""
    imports, loading = _loading(manifest, family)
    resizing = _resizing(processor.resize) if isinstance(processor.resize, Resize) else ""
    return _WITH_TRANSFORMERS.format(
        imports=f"from PIL import Image\n{imports}" if resizing else imports,
        loading=loading,
        sampling=_sampling(processor),
        resizing=resizing,
        prompting=_prompting(manifest, processor),
        stop_ids=processor.chat.stop_ids,
        marker_ids=sorted(processor.chat.marker_ids),
    )


def server_commands(manifest: Manifest, processor: Processor, is_plain_lora: bool) -> dict[str, str]:
    """Return the command of each server that takes videos for this model."""
    is_qwen = isinstance(processor, Qwen2VlProcessor)
    takes_videos = is_qwen or isinstance(processor, InternVlProcessor) or manifest.kind == "onevision"
    if not takes_videos or (manifest.kind == "adapter" and not is_plain_lora) or manifest.video.timestamps:
        return {}
    vllm = [
        f"vllm serve {'path/to/base' if is_plain_lora else 'path/to/model'} --allowed-local-media-path path/to/videos"
    ]
    sglang = [f"python -m sglang.launch_server --model-path {'path/to/base' if is_plain_lora else 'path/to/model'}"]
    if is_plain_lora and manifest.model.lora:
        rank = next((size for size in (8, 16, 32, 64, 128, 256) if size >= manifest.model.lora.rank), 512)
        own_files = "--tokenizer path/to/model --chat-template path/to/model/chat_template.jinja"
        vllm += [f"--enable-lora --lora-modules tuned=path/to/model --max-lora-rank {rank}", own_files]
        sglang += ["--lora-paths tuned=path/to/model", own_files.replace("--tokenizer", "--tokenizer-path")]
    elif manifest.precision == "fp32":
        vllm.append("--dtype float32")
        sglang.append("--dtype float32")
    vllm.append(_option("--generation-config vllm --override-generation-config", {"temperature": 0}))
    if not isinstance(processor, Qwen2VlProcessor):
        sampling = processor.sampling
        has_rate = not sampling.is_fixed and not (isinstance(processor, ReleasedProcessor) and processor.fps is None)
        frames = {"num_frames": sampling.max_frames} | ({"fps": sampling.fps} if has_rate else {})
        return {"vLLM": " \\\n  ".join([*vllm, _option("--media-io-kwargs", {"video": frames})])}
    videos = processor.stock.video_processor
    frames = {"fps": min(videos.fps, 30), "min_frames": videos.min_frames, "max_frames": videos.max_frames}
    vllm.append(_option("--media-io-kwargs", {"video": frames}))
    if is_plain_lora:  # The processor is the base's.
        capped = {"cap_pixels_per_frame": True, "max_video_tokens": videos.max_video_tokens}
        sizes = {"size": dict(videos.size)} | (capped if videos.cap_pixels_per_frame else {})
        vllm.append(_option("--mm-processor-kwargs", {"videos_kwargs": sizes}))
    count = {"nframes": videos.max_frames} if processor.sampling.is_fixed else frames
    # SGLang resizes before the processor does, so its own limits must not bind.
    pixels = {"min_pixels": 1, "max_pixels": 2**26, "total_pixels": 2**40}
    sglang.append(_option("--mm-process-config", {"video": count | pixels}))
    return {"vLLM": " \\\n  ".join(vllm), "SGLang": " \\\n  ".join(sglang)}


def _option(name: str, value: Any) -> str:
    return f"{name} {shlex.quote(json.dumps(value))}"


def _task(manifest: Manifest) -> tuple[str, str | None]:
    return (manifest.tasks[0].prompt, manifest.tasks[0].system) if manifest.tasks else (_DEFAULT_PROMPT, None)


def _literal(value: Any) -> str:
    """Return a value as Python on one line. A backtick in a user's text must not end the block of code."""
    return json.dumps(value, ensure_ascii=False).replace("`", "\\u0060")


def _loading(manifest: Manifest, family: ModelFamily) -> tuple[str, str]:
    """Return the imports and the lines that load the model."""
    if manifest.kind != "adapter":
        return _IMPORT, 'model = AutoModelForImageTextToText.from_pretrained("path/to/model")'
    imports = f"from peft import PeftModel\n{_IMPORT}"
    if not manifest.model.quantize:
        return imports, f'model = AutoModelForImageTextToText.from_pretrained("path/to/base")\n{_ADDING_THE_ADAPTER}'
    assert isinstance(family, TransformersFamily)
    connector = (family.stored_name("connector", name) for name in family.connector_names)
    base = _QUANTIZED_BASE.format(
        dtype=str(DTYPES[manifest.precision]).removeprefix("torch."),
        unquantized=json.dumps([family.stored_name("tower", family.tower_name), *connector, "lm_head"]),
    )
    return f"{imports}, BitsAndBytesConfig", base + _ADDING_THE_ADAPTER


def _sampling(processor: Processor) -> str:
    """Return the lines that set `indices`."""
    sampling, most = processor.sampling, processor.sampling.max_frames
    if isinstance(processor, ReleasedProcessor) and isinstance(sampling, SamplingRule):
        arguments = "fps=processor.video_processor.fps"
        if isinstance(processor, InternVlProcessor):
            by_rate = f", max(int(metadata.duration * {processor.fps:g}), 1)" if processor.fps else ""
            arguments = f"num_frames=min({most}, len(times){by_rate})"
        lines = _OWN_RULE.format(arguments=arguments, fewest=processor.frames_per_group, most=most)
    else:
        count = most if sampling.is_fixed else f"min(max(round(round(seconds * {sampling.fps:g}, 6)), 1), {most})"
        lines = _MIDDLE_FRAMES.format(count=count)
    return f"{lines}\n{_AS_PAIR}" if processor.frames_per_group == 2 else lines


def _resizing(resize: Resize) -> str:
    """Return the lines that scale `frames` as a composed model's training does. The processor crops them."""
    if resize.mode == "squash":
        size = f"size = {resize.width, resize.height}"
    else:
        size = _SHORTEST_EDGE.format(edge=resize.edge or resize.height)
    return f"{size}\n{_WITH_PILLOW.format(Image.Resampling(resize.resample).name)}\n"


def _prompting(manifest: Manifest, processor: Processor) -> str:
    """Return the lines that set `inputs`."""
    prompt, system = _task(manifest)
    is_released = isinstance(processor, ReleasedProcessor)
    pieces = filter(None, re.split(f"({TAG})\n?", prompt))
    parts = [{"type": "video"} if piece == TAG else {"type": "text", "text": piece} for piece in pieces]
    takes_parts = is_released or processor.chat.template.wants_parts
    messages = [{"role": "user", "content": parts if takes_parts else prompt}]
    if system:
        messages.insert(0, {"role": "system", "content": [{"type": "text", "text": system}] if takes_parts else system})
    if is_released:
        return _RELEASED_PROMPT.format(
            messages=_literal(messages),
            template=", chat_template=processor.chat_template" if manifest.model.chat_template else "",
            unwrapping=_UNWRAPPING if isinstance(processor, Qwen3VlProcessor) else "",
        )
    is_stamped = manifest.video.timestamps
    return _COMPOSED_PROMPT.format(
        messages=_literal(messages),
        stamping=_STAMPING if is_stamped else "",
        videos=_STAMPED if is_stamped else "videos = [frames]",
    )
