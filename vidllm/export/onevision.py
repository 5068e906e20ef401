"""Export a composed model in transformers' LlavaOnevision format."""

import copy
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_MAPPING,
    GenerationConfig,
    LlavaOnevisionConfig,
    LlavaOnevisionForConditionalGeneration,
    LlavaOnevisionProcessor,
    LlavaOnevisionVideoProcessor,
)

from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import AnyRes, Manifest, ModelSpec
from vidllm.artifacts.tensors import DTYPES
from vidllm.config import MlpConfig
from vidllm.data.processing.chat_template import ChatTemplate
from vidllm.errors import format_list
from vidllm.families.anyres import image_processor
from vidllm.families.base import Family
from vidllm.families.building import load_merged_llm, load_merged_tower
from vidllm.model.lora import make_room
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
    """LlavaOnevision cannot express the model. The message says why."""


def write_onevision(family: Family, manifest: Manifest, folder: Path) -> Manifest:
    """Write the model, or raise UnsupportedModel."""
    if reason := _unsupported_reason(family):
        raise UnsupportedModel(reason)
    dtype = DTYPES[manifest.precision]
    tower = load_merged_tower(family, dtype)
    vision = tower.to_transformers()
    llm = load_merged_llm(family, dtype)
    assert vision is not None
    _require_plain_llm(llm)
    tokenizer = copy.deepcopy(family.chat.tokenizer)
    tokenizer.add_tokens(["<image>", "<video>"], special_tokens=True)
    image_id, video_id = tokenizer.convert_tokens_to_ids(["<image>", "<video>"])
    rows = llm.get_input_embeddings().num_embeddings
    if max(image_id, video_id) >= rows:
        make_room(llm, range(rows, max(image_id, video_id) + 1))
    tokenizer.chat_template = _exported_template(family.chat.template)
    anyres = family.spec.anyres or AnyRes()
    images = image_processor(family.preprocessing, anyres)
    strategy = "default" if vision.config.model_type == "clip_vision_model" else "full"
    config = LlavaOnevisionConfig(
        vision_config=vision.config,
        text_config=llm.config,
        image_token_index=image_id,
        video_token_index=video_id,
        vision_feature_layer=manifest.model.tower_layer,
        vision_feature_select_strategy=strategy,
        image_grid_pinpoints=images.image_grid_pinpoints,
        vision_aspect_ratio=f"anyres_max_{anyres.most_kept}",
        tie_word_embeddings=llm.config.tie_word_embeddings,
    )
    model = _assemble(config, vision, dict(family.connector_weights(seed=0)), llm, dtype)
    model.generation_config = GenerationConfig(
        eos_token_id=family.chat.stop_ids, pad_token_id=family.chat.stop_ids[0], suppress_tokens=[image_id, video_id]
    )
    model.save_pretrained(folder, max_shard_size="2GB")

    LlavaOnevisionProcessor(
        image_processor=images,
        video_processor=LlavaOnevisionVideoProcessor(**processor_settings(family.preprocessing)),
        tokenizer=tokenizer,
        num_image_tokens=tower.patches,
        vision_aspect_ratio=config.vision_aspect_ratio,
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
        anyres=manifest.model.anyres,
        format_2_frames=manifest.model.format_2_frames,
        format_2_samples=manifest.model.format_2_samples,
    )
    written = manifest.model_copy(update={"kind": "onevision", "model": spec, "checksums": {}})
    written.write(folder)
    return written


def _unsupported_reason(family: Family) -> str | None:
    """Say why LlavaOnevision cannot express this model, if it cannot."""
    connector = family.spec.connector
    config = family.llm_config
    if not isinstance(connector, MlpConfig):
        return f"the connector is {connector.type}"
    if connector.stride != 2:
        return f"the connector's stride is {connector.stride}, not 2"
    if config.get_text_config() is not config or any(
        getattr(config, key, None) not in (None, 1) for key in _CHANGES_LOGITS
    ):
        return f"LlavaOnevision cannot hold a {config.model_type} model"
    if family.preprocessing.resize.mode == "longest":
        return "the tower pads its images, which LlavaOnevision's processor cannot do"
    if family.load_tower(torch.float32).to_transformers() is None:
        return "transformers' CLIP and SigLIP cannot express the tower"
    return None


@torch.no_grad()
def _require_plain_llm(llm: Any) -> None:
    """Refuse an LLM that is more than a decoder and a head with no bias. Rounding would hide that in the logits."""
    kind = llm.config.model_type
    decoder = llm.base_model
    head = llm.get_output_embeddings()
    if type(llm.config) not in MODEL_MAPPING or type(decoder) is not MODEL_MAPPING[type(llm.config)]:
        raise UnsupportedModel(f"LlavaOnevision cannot hold a {kind} model")
    held = {*decoder.parameters(), head.weight}
    if lost := [name for name, parameter in llm.named_parameters() if parameter not in held]:
        raise UnsupportedModel(f"LlavaOnevision has no place for {format_list(lost)} of the {kind} model")
    if llm.config.tie_word_embeddings and not hasattr(decoder, "embed_tokens"):
        raise UnsupportedModel(f"LlavaOnevision cannot tie its head to the embedding of a {kind} model")
    ids = torch.arange(4)[None]
    seen = []
    with decoder.register_forward_hook(lambda _, __, outputs: seen.append(outputs[0])):
        logits = llm.eval()(ids, use_cache=False).logits
    if seen and not torch.equal(logits.float(), head(seen[0]).float()):
        raise UnsupportedModel(f"a {kind} model scales or caps its logits, which LlavaOnevision does not")


def _exported_template(template: ChatTemplate) -> str:
    """Return the template with training's arguments as its defaults, and able to take typed content."""
    return template.with_defaults("" if template.wants_parts or _FLATTEN in template.text else _FLATTEN)


def _assemble(config: Any, vision: Any, connector: dict[str, torch.Tensor], llm: Any, dtype: torch.dtype) -> Any:
    """Return the whole model. The parts go in as they are, so that there is one copy of the weights."""
    with torch.device("meta"):
        model = LlavaOnevisionForConditionalGeneration(config)
    model.model.vision_tower = vision
    model.model.language_model = llm.base_model
    model.lm_head = llm.get_output_embeddings()
    model.model.image_newline = torch.nn.Parameter(connector.pop("newline").to(dtype))
    model.model.multi_modal_projector.load_state_dict({k: v.to(dtype) for k, v in connector.items()}, assign=True)
    return model
