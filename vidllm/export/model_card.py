"""The README.md of an export, whose code and commands give other tools the frames and the prompt of the training."""

import html
import json
import re
import shlex
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from vidllm.artifacts.manifest import Manifest, Task
from vidllm.artifacts.places import without_place
from vidllm.artifacts.tensors import DTYPES
from vidllm.config.connectors import PluginConnectorConfig
from vidllm.data.processing.media_format import MediaFormat
from vidllm.data.processing.pretrained import PretrainedFormat
from vidllm.families.base import Family
from vidllm.types import TAG

_DEFAULT_TASK = Task(prompt=f"{TAG}\nWhat happens in this video?", share=0)
_MARKDOWN = "`*[]\\\n"


def write_card(manifest: Manifest, family: Family, folder: Path, note: str = "") -> None:
    """Write the export's README.md, with its base models, its task and examples of its use."""
    task = manifest.tasks[0] if manifest.tasks else _DEFAULT_TASK
    processor = family.processor(manifest.video)
    media_format = processor.format_with(tuple(task.video.items()))
    is_plain_lora = manifest.kind == "adapter" and _is_plain_lora(manifest, folder)
    is_servable = manifest.kind != "adapter" or is_plain_lora
    hears = family.hearing is not None and (task.has_sounds or media_format.video.sound is not False)
    is_servable = is_servable and not hears
    packages = [
        "transformers",
        *["peft"] * (manifest.kind == "adapter"),
        *["bitsandbytes"] * bool(manifest.model.quantize),
    ]
    templates = jinja2.Environment(loader=jinja2.PackageLoader("vidllm.export"), trim_blocks=True, lstrip_blocks=True)
    templates.filters |= {"code": _code, "literal": _literal, "option": lambda value: shlex.quote(json.dumps(value))}
    text = templates.get_template("card.md.jinja").render(
        manifest=manifest,
        model=manifest.model,
        family=family,
        format=media_format,
        sampling=processor.describe_format(media_format),
        task=task,
        note=note,
        hub_ids=sorted({ref.name for ref in manifest.model.origins.values() if ref.revision}),
        bases={part: without_place(ref).name for part, ref in manifest.model.origins.items()},
        is_plugin=isinstance(manifest.model.connector, PluginConnectorConfig),
        versions=", ".join(f"{name} {version(name)}" for name in [*packages, "av"]),
        dtype=str(DTYPES[manifest.precision]).removeprefix("torch."),
        resample=Image.Resampling(media_format.usual_size.resample).name,
        messages=_messages(task, takes_parts=family.has_own_processor or family.chat.template.wants_parts),
        changed_settings=_changed_settings(processor.format, media_format),
        hears=hears,
        is_plain_lora=is_plain_lora,
        servers=media_format.server_options(not is_plain_lora and not task.video) if is_servable else {},
    )
    (folder / "README.md").write_text(text, encoding="utf-8", errors="replace")


def _messages(task: Task, takes_parts: bool) -> list[dict[str, Any]]:
    medium = "audio" if task.has_sounds else "video"

    def content(text: str) -> Any:
        pieces = filter(None, re.split(f"({TAG})\n?", text))
        return [{"type": medium} if p == TAG else {"type": "text", "text": p} for p in pieces] if takes_parts else text

    turns = {"system": task.system, "user": task.prompt}
    return [{"role": role, "content": content(text)} for role, text in turns.items() if text]


def _changed_settings(exported: MediaFormat, of_task: MediaFormat) -> dict[str, Any]:
    """Return the attributes of transformers' video processor that a task's own `video` settings change."""
    if not isinstance(exported, PretrainedFormat) or not isinstance(of_task, PretrainedFormat):
        return {}
    before, after = (json.loads(each.hf_videos.to_json_string()) for each in (exported, of_task))
    return {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}


def _is_plain_lora(manifest: Manifest, folder: Path) -> bool:
    """Say whether an adapter has nothing but LoRA on an LLM in 16 bits."""
    settings = json.loads((folder / "adapter_config.json").read_bytes())
    has_more = settings.get("modules_to_save") or settings.get("trainable_token_indices")
    return not has_more and not manifest.model.quantize and not (manifest.model.lora and manifest.model.lora.tower)


def _code(text: str) -> str:
    """Return a user's text so that Markdown shows it as it is."""
    escaped = html.escape(text)
    return f"<code>{''.join(f'&#{ord(sign)};' if sign in _MARKDOWN else sign for sign in escaped)}</code>"


def _literal(value: Any) -> str:
    """Return a value as Python on one line. A backtick in a user's text must not end the block of code."""
    return json.dumps(value, ensure_ascii=False).replace("`", "\\u0060")
