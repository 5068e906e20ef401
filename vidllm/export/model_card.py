"""The README.md of an export."""

import html
import json
import re
from pathlib import Path

from vidllm.artifacts.manifest import Manifest
from vidllm.artifacts.tensors import DTYPES
from vidllm.config.connectors import PluginConnectorConfig
from vidllm.families.base import ModelFamily
from vidllm.families.released import TransformersFamily

_WITH_VIDLLM = """\
```python
import vidllm

print(vidllm.load("path/to/model").chat("video.mp4", "What happens in this video?"))
```
"""
_WITH_TRANSFORMERS = """\
It is in transformers' `LlavaOnevision` format, so transformers and PyAV are enough:

```python
import av
import numpy as np
from transformers import AutoModelForImageTextToText, AutoProcessor

model = AutoModelForImageTextToText.from_pretrained("path/to/model")
processor = AutoProcessor.from_pretrained("path/to/model")

# As in training: the middle frame of each of a few equal parts. This short form suits short, upright videos.
with av.open("video.mp4") as video:
    frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    seconds = len(frames) / video.streams.video[0].average_rate
count = min(max(round(seconds * {fps:g}), 1), {max_frames})
clip = np.stack([frames[int((part + 0.5) * len(frames) / count)] for part in range(count)])

content = [{{"type": "video"}}, {{"type": "text", "text": "What happens in this video?"}}]
text = processor.apply_chat_template([{{"role": "user", "content": content}}], add_generation_prompt=True)
inputs = processor(text=text, videos=[clip], add_special_tokens=False, return_tensors="pt").to(model.dtype)
answer = model.generate(**inputs, max_new_tokens=256)[0, inputs["input_ids"].shape[1] :]
print(processor.decode(answer, skip_special_tokens=True).strip())
```

## Where inference with transformers differs

- **Frames** are not sampled by the processor. Sample them as above, or with `vidllm.read_video`.
- **A line break** follows `{{"type": "video"}}`. If the training data had none after its tag, give the content \
as a string: `"<video>What happens?"`.
"""
_STILL_IMAGES = """\
- **Still images** were trained as one-frame videos. Pass an image as a video of one frame; transformers' image path \
cuts it into tiles, which this model has not seen.
"""
_AS_RELEASED = """\
{opening}

```python
from functools import partial

{imports}
from transformers.video_utils import load_video

processor = AutoProcessor.from_pretrained("path/to/model")
{loading}

sampler = partial(processor.video_processor.sample_frames, fps=processor.video_processor.fps)
frames, metadata = load_video("video.mp4", backend="pyav", sample_indices_fn=sampler)
content = [{{"type": "video"}}, {{"type": "text", "text": "What happens in this video?"}}]
text = processor.apply_chat_template([{{"role": "user", "content": content}}], add_generation_prompt=True)
video = {{"videos": [[frames]], "video_metadata": [metadata], "do_sample_frames": False}}
inputs = processor(text=[text], **video, add_special_tokens=False, return_tensors="pt").to(model.device)
greedy = {{"do_sample": False, "repetition_penalty": 1.0}}
answer = model.generate(**inputs, **greedy, max_new_tokens=256)[0, inputs["input_ids"].shape[1] :]
print(processor.decode(answer, skip_special_tokens=True).strip())
```

The processor has the rate and the limits of the training. It does not know of `data.max_sample_tokens`, and where \
vidllm picked the frames, it picks other ones nearby.
"""
_IMPORT = "from transformers import AutoModelForImageTextToText, AutoProcessor"
_WHOLE_MODEL = {
    "imports": _IMPORT,
    "opening": "It has the class of the model that it started from, so transformers and PyAV are enough:",
    "loading": 'model = AutoModelForImageTextToText.from_pretrained("path/to/model")',
}
_ADDING_THE_ADAPTER = """\
if len(processor.tokenizer) > model.get_input_embeddings().num_embeddings:  # Tokens were added.
    model.resize_token_embeddings(len(processor.tokenizer))
model = PeftModel.from_pretrained(model, "path/to/model")"""
_ADAPTER = {
    "imports": f"from peft import PeftModel\n{_IMPORT}",
    "opening": "It is an adapter for its base model, so transformers, peft and PyAV are enough:",
    "loading": f'model = AutoModelForImageTextToText.from_pretrained("path/to/base")\n{_ADDING_THE_ADAPTER}',
}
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
_TIMESTAMPS = """\
- **Timestamps** were in the training prompts, and the chat template does not write them. Pass each frame as a video \
of its own, on a line of its own after its time, all in one part:
  `{"type": "text", "text": "0.5s:<video>\\n1.5s:<video>\\nWhat happens?"}`.
"""


def write_card(manifest: Manifest, family: ModelFamily, folder: Path, note: str = "") -> None:
    """Write the export's README.md, with its base models and an example of its use."""
    model, video, processor = manifest.model, manifest.video, family.processor(manifest.video)
    hub_ids = sorted({ref.name for ref in model.origins.values() if ref.revision})
    # A card is published, and a local path is nobody else's business.
    names = {
        part: ref.name if ref.revision else re.sub("(^|:)/.*/", r"\1", ref.name) for part, ref in model.origins.items()
    }
    weight_refs = "".join(f"- {part}: <code>{html.escape(name)}</code>\n" for part, name in names.items())
    if model.family:
        weight_refs = f"- <code>{html.escape(names['llm'])}</code>\n"
    connector = "" if model.family else f", with the `{model.connector.type}` connector"
    text = (
        f"---\npipeline_tag: video-text-to-text\nbase_model: {json.dumps(hub_ids)}\n---\n\n"
        f"# A video language model\n\nTrained with vidllm{connector}. {processor.describe()} "
        f"Its base models, whose licences apply:\n\n{weight_refs}\n## Use\n\n{_WITH_VIDLLM}\n"
    )
    text += note and f"{note}\n\n"
    if isinstance(model.connector, PluginConnectorConfig):
        text += "The connector is a plug-in, whose code is not here. Import its module before loading the model.\n\n"
    if manifest.kind == "onevision":
        text += _WITH_TRANSFORMERS.format(
            fps=1000 if processor.sampling.is_fixed else processor.sampling.fps,
            max_frames=processor.sampling.max_frames,
        )
        text += "" if model.anyres else _STILL_IMAGES
        text += _TIMESTAMPS if video.timestamps else ""
    elif isinstance(family, TransformersFamily):
        text += _AS_RELEASED.format(**_loading_example(manifest, family))
    elif model.adapter:
        text += "`adapter` is a peft adapter. Its base models are not here: `vidllm.json` says where they are.\n"
    (folder / "README.md").write_text(text, encoding="utf-8")


def _loading_example(manifest: Manifest, family: TransformersFamily) -> dict[str, str]:
    """Return the parts of a released model's example that depend on the kind of export."""
    if not manifest.model.adapter:
        return _WHOLE_MODEL
    if not manifest.model.quantize:
        return _ADAPTER
    connector = (family.stored_name("connector", name) for name in family.connector_names)
    base = _QUANTIZED_BASE.format(
        dtype=str(DTYPES[manifest.precision]).removeprefix("torch."),
        unquantized=json.dumps([family.stored_name("tower", family.tower_name), *connector, "lm_head"]),
    )
    return {
        "imports": f"{_ADAPTER['imports']}, BitsAndBytesConfig",
        "opening": "It is an adapter for its base model in 4 bits. It needs transformers, peft, bitsandbytes and PyAV:",
        "loading": base + _ADDING_THE_ADAPTER,
    }
