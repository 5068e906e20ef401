"""Write a stock transformers LlavaOnevision folder, which needs none of vidllm's code to be served."""

import copy
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_MAPPING,
    GenerationConfig,
    LlavaOnevisionConfig,
    LlavaOnevisionForConditionalGeneration,
    LlavaOnevisionImageProcessor,
    LlavaOnevisionProcessor,
    LlavaOnevisionVideoProcessor,
)

from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import Manifest, ModelSpec
from vidllm.artifacts.tensors import DTYPES
from vidllm.config import MlpConfig
from vidllm.data.processing.chat_template import DEFAULT_ARGUMENTS, ChatTemplate
from vidllm.errors import format_list
from vidllm.export.bundle import merged_llm
from vidllm.families.composed import Assembly
from vidllm.vision.transformers_tower import processor_settings

# Put before the LLM's template, which knows only strings: it writes typed content as training's prompts have it.
_FLATTEN = """\
{%- set flat = namespace(messages=[], text='') -%}
{%- for message in messages -%}
    {%- if message['content'] is string -%}
        {%- set flat.messages = flat.messages + [message] -%}
    {%- else -%}
        {%- set flat.text = '' -%}
        {%- for part in message['content'] -%}
            {%- if part['type'] == 'text' -%}
                {%- set flat.text = flat.text + part['text'] -%}
            {%- else -%}
                {%- set flat.text = flat.text + ('<video>' if 'video' in part['type'] else '<image>') -%}
                {%- if not loop.last and not (loop.nextitem['text'] or '').startswith('\\n') -%}
                    {%- set flat.text = flat.text + '\\n' -%}
                {%- endif -%}
            {%- endif -%}
        {%- endfor -%}
        {%- set flat.messages = flat.messages + [dict(message, content=flat.text)] -%}
    {%- endif -%}
{%- endfor -%}
{%- set messages = flat.messages %}
"""
# LlavaOnevision applies the bare head, so an LLM that also scales or caps its logits would lose that.
_CHANGES_LOGITS = ("final_logit_softcapping", "logit_scale", "logits_scaling", "lm_head_multiplier")


class UnsupportedModel(Exception):
    """The stock class cannot express the model. Nothing has been written."""


def _unsupported_reason(assembly: Assembly) -> str | None:
    """Say why the stock class cannot express this model, if it cannot."""
    connector, config = assembly.spec.connector, assembly.llm_config
    if not isinstance(connector, MlpConfig):
        return f"the connector is {connector.type}"
    if connector.stride != 2:
        return f"the connector's stride is {connector.stride}, not 2"
    if config.get_text_config() is not config or any(
        getattr(config, key, None) not in (None, 1) for key in _CHANGES_LOGITS
    ):
        return f"LlavaOnevision cannot hold a {config.model_type} model"
    if assembly.preprocessing.resize.mode == "longest":
        return "the tower pads its pictures, which LlavaOnevision's processor cannot do"
    if assembly.tower(torch.float32).to_transformers() is None:
        return "transformers' CLIP and SigLIP cannot express the tower"
    return None


def write(assembly: Assembly, manifest: Manifest, folder: Path) -> Manifest:
    """Write the model, or raise UnsupportedModel."""
    if obstacle := _unsupported_reason(assembly):
        raise UnsupportedModel(obstacle)
    dtype = DTYPES[manifest.precision]
    tower = assembly.tower(dtype)
    vision, llm = tower.to_transformers(), merged_llm(assembly, manifest)
    assert vision is not None
    _require_whole_llm(llm)
    tokenizer = copy.deepcopy(assembly.chat.tokenizer)
    tokenizer.add_tokens(["<image>", "<video>"], special_tokens=True)
    image_id, video_id = tokenizer.convert_tokens_to_ids(["<image>", "<video>"])
    _grow(llm, max(image_id, video_id) + 1)
    tokenizer.chat_template = _stock_template(assembly.chat.template)
    edge = assembly.preprocessing.resize.height
    tiles = [[edge * rows, edge * columns] for rows in range(1, 7) for columns in range(1, 7)]
    strategy = "default" if vision.config.model_type == "clip_vision_model" else "full"
    config = LlavaOnevisionConfig(
        vision_config=vision.config,
        text_config=llm.config,
        image_token_index=image_id,
        video_token_index=video_id,
        vision_feature_layer=manifest.model.tower_layer,
        vision_feature_select_strategy=strategy,
        image_grid_pinpoints=tiles,
        tie_word_embeddings=llm.config.tie_word_embeddings,
    )
    model = _put_together(config, vision, dict(assembly.connector_weights(seed=0)), llm, dtype)
    model.generation_config = GenerationConfig(
        eos_token_id=assembly.stop_ids, pad_token_id=assembly.stop_ids[0], suppress_tokens=[image_id, video_id]
    )
    model.save_pretrained(folder, max_shard_size="2GB")

    pictures = processor_settings(assembly.preprocessing)
    LlavaOnevisionProcessor(
        image_processor=LlavaOnevisionImageProcessor(
            **pictures | {"size": pictures["crop_size"], "do_center_crop": False}, image_grid_pinpoints=tiles
        ),
        video_processor=LlavaOnevisionVideoProcessor(**pictures),
        tokenizer=tokenizer,
        num_image_tokens=tower.patches,
        vision_feature_select_strategy="full",  # The count above has no class token to take off.
        chat_template=tokenizer.chat_template,
    ).save_pretrained(folder)

    here = WeightsRef(name=str(folder))
    spec = ModelSpec(
        llm=here,
        tower=here,
        tower_layer=manifest.model.tower_layer,
        connector=manifest.model.connector,
        connector_weights=here,
        chat_template_kwargs=manifest.model.chat_template_kwargs,
        origins=manifest.model.origins,
    )
    written = Manifest(kind="onevision", model=spec, video=manifest.video, precision=manifest.precision)
    written.write(folder)
    return written


@torch.no_grad()
def _require_whole_llm(llm: Any) -> None:
    """The stock class has a bare decoder and a head with no bias. Rounding would hide a loss from the logits' check."""
    kind, decoder, head = llm.config.model_type, llm.base_model, llm.get_output_embeddings()
    if type(llm.config) not in MODEL_MAPPING or type(decoder) is not MODEL_MAPPING[type(llm.config)]:
        raise UnsupportedModel(f"LlavaOnevision cannot hold a {kind} model")
    held = {*decoder.parameters(), head.weight}
    if lost := [name for name, parameter in llm.named_parameters() if parameter not in held]:
        raise UnsupportedModel(f"LlavaOnevision has no place for {format_list(lost)} of the {kind} model")
    if llm.config.tie_word_embeddings and not hasattr(decoder, "embed_tokens"):
        raise UnsupportedModel(f"LlavaOnevision cannot tie its head to the embedding of a {kind} model")
    ids, seen = torch.arange(4)[None], []
    with decoder.register_forward_hook(lambda _, __, outputs: seen.append(outputs[0])):
        logits = llm.eval()(ids, use_cache=False).logits
    if seen and not torch.equal(logits.float(), head(seen[0]).float()):
        raise UnsupportedModel(f"a {kind} model scales or caps its logits, which LlavaOnevision does not")


def _stock_template(template: ChatTemplate) -> str:
    """Return the template with training's arguments as its defaults, and able to take typed content."""
    arguments = {
        name: value for name, value in (DEFAULT_ARGUMENTS | template.arguments).items() if template.mentions(name)
    }
    lines = [f"{{%- set {name} = {name} | default({value!r}) %}}\n" for name, value in arguments.items()]
    lines += [] if template.wants_parts or _FLATTEN in template.text else [_FLATTEN]
    return "".join(lines) + template.text.removeprefix("".join(lines))


@torch.no_grad()
def _grow(llm: Any, rows: int) -> None:
    """Add rows for new tokens, unless there are spare ones. As means of the rest they never have the top logit."""
    before = llm.get_input_embeddings().num_embeddings
    if rows > before:
        llm.resize_token_embeddings(rows, mean_resizing=False)
        for module in (llm.get_input_embeddings(), llm.get_output_embeddings()):
            for parameter in module.parameters():
                parameter[before:] = parameter[:before].mean(0)


def _put_together(config: Any, vision: Any, connector: dict[str, torch.Tensor], llm: Any, dtype: torch.dtype) -> Any:
    """The parts go in as they are, so that there is one copy of the weights."""
    with torch.device("meta"):
        model = LlavaOnevisionForConditionalGeneration(config)
    model.model.vision_tower, model.model.language_model, model.lm_head = (
        vision,
        llm.base_model,
        llm.get_output_embeddings(),
    )
    model.model.image_newline = torch.nn.Parameter(connector.pop("newline").to(dtype))
    model.model.multi_modal_projector.load_state_dict({k: v.to(dtype) for k, v in connector.items()}, assign=True)
    return model
