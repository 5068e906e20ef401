"""The README.md of an export."""

import html
import json
from importlib.metadata import version
from pathlib import Path

from vidllm.artifacts.manifest import Manifest
from vidllm.artifacts.places import without_place
from vidllm.config.connectors import PluginConnectorConfig
from vidllm.data.processing.processor import Processor
from vidllm.export import examples
from vidllm.families.base import ModelFamily
from vidllm.families.qwen2_vl import Qwen2VlProcessor

_MARKDOWN = "`*[]\\\n"
_STILL_IMAGES = (
    "Still images were trained as one-frame videos, so pass them as such. transformers' image path cuts them into "
    "tiles, which this model has not seen."
)


def write_card(manifest: Manifest, family: ModelFamily, folder: Path, note: str = "") -> None:
    """Write the export's README.md, with its base models, its task and examples of its use."""
    model, processor = manifest.model, family.processor(manifest.video)
    hub_ids = sorted({ref.name for ref in model.origins.values() if ref.revision})
    names = {part: _code(without_place(ref).name) for part, ref in model.origins.items()}
    connector = "" if model.family else f", with the `{model.connector.type}` connector"
    classes = manifest.tasks[0].classes if manifest.tasks else []
    paragraphs = [
        f"---\npipeline_tag: video-text-to-text\nbase_model: {json.dumps(hub_ids)}\n---",
        "# A video language model",
        f"Trained with vidllm{connector}. {processor.describe()} Its base models, whose licences apply:",
        f"- {names['llm']}" if model.family else "\n".join(f"- {part}: {name}" for part, name in names.items()),
        classes and f"It answers the question below with one of: {', '.join(map(_code, classes))}.",
        "## Use",
        f"```python\n{examples.with_vidllm(manifest)}```",
        note,
    ]
    if isinstance(model.connector, PluginConnectorConfig):
        paragraphs.append(
            "The connector is a plug-in, whose code is not here. Import its module before loading the model."
        )
    if manifest.kind != "bundle":
        paragraphs += _with_other_tools(manifest, family, processor, folder)
    elif model.adapter:
        paragraphs.append(
            "`adapter` is a peft adapter. Put its base models beside this folder, under their names above."
        )
    text = "\n\n".join(paragraph for paragraph in paragraphs if isinstance(paragraph, str) and paragraph)
    (folder / "README.md").write_text(text + "\n", encoding="utf-8", errors="replace")


def _with_other_tools(manifest: Manifest, family: ModelFamily, processor: Processor, folder: Path) -> list[str]:
    is_adapter = manifest.kind == "adapter"
    needed = ["transformers", *["peft"] * is_adapter, *["bitsandbytes"] * bool(manifest.model.quantize), "av"]
    paragraphs = [
        "## With transformers",
        f"This gives the model the frames and the prompt of its training. The export was checked with "
        f"{', '.join(f'{name} {version(name)}' for name in needed)}.",
        f"```python\n{examples.with_transformers(manifest, family, processor)}```",
        _STILL_IMAGES if manifest.kind == "onevision" and not manifest.model.anyres else "",
        "## With a server",
    ]
    commands = examples.server_commands(manifest, processor, is_adapter and _is_plain_lora(manifest, folder))
    if not commands and is_adapter:
        return [*paragraphs, "vLLM and SGLang cannot serve this adapter as it was trained. Export the model merged."]
    if not commands:
        return [*paragraphs, "Neither vLLM nor SGLang can give this model a video as its training did."]
    if isinstance(processor, Qwen2VlProcessor) and not manifest.model.format_2_frames:
        fit = "vLLM then picks the trained frames. SGLang picks as many, evenly spaced from the first to the last."
    else:
        fit = "The server then picks as many frames as training did, evenly spaced by its own rule."
    return [
        *paragraphs,
        *(f"```sh\n# {name}\n{command}\n```" for name, command in commands.items()),
        f"{fit} Ask at a temperature of 0.",
    ]


def _is_plain_lora(manifest: Manifest, folder: Path) -> bool:
    """Say whether an adapter has nothing but LoRA on an LLM in 16 bits."""
    settings = json.loads((folder / "adapter_config.json").read_bytes())
    has_more = settings.get("modules_to_save") or settings.get("trainable_token_indices")
    return not has_more and not manifest.model.quantize and not (manifest.model.lora and manifest.model.lora.tower)


def _code(text: str) -> str:
    """Return a user's text so that Markdown shows it as it is."""
    escaped = html.escape(text)
    return f"<code>{''.join(f'&#{ord(sign)};' if sign in _MARKDOWN else sign for sign in escaped)}</code>"
