"""LLaVA-OneVision: read the parts out of transformers' LlavaOnevision format, and export to it."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import (
    MODEL_MAPPING,
    AutoProcessor,
    GenerationConfig,
    LlavaOnevisionConfig,
    LlavaOnevisionForConditionalGeneration,
    LlavaOnevisionProcessor,
    LlavaOnevisionVideoProcessor,
    PreTrainedConfig,
)

from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import AnyRes, Manifest, ModelSpec
from vidllm.artifacts.tensors import DTYPES, read_config
from vidllm.config import MlpConfig, SamplingConfig
from vidllm.data.processing.chat_template import ChatTemplate
from vidllm.errors import VidllmError, format_list
from vidllm.families.anyres import image_processor
from vidllm.families.base import CHECKED_POSITIONS, ModelFamily, ReleasedFamily, UnsupportedModel, stored_precision
from vidllm.families.building import load_merged_llm, load_merged_tower
from vidllm.families.composed import Composed
from vidllm.model.new_tokens import make_room
from vidllm.vision.tower import TowerSource
from vidllm.vision.transformers_tower import processor_settings

MODEL_TYPE = "llava_onevision"
# For each part: how the names of its weights start, in old and in new files, and what replaces that start.
_KEY_MAPS = {
    "tower": {r"(model\.)?vision_tower\.(vision_model\.)?": ""},
    "connector": {r"(model\.)?multi_modal_projector\.": "", r"(model\.)?image_newline": "newline"},
    "llm": {r"(language_model\.)?lm_head\.": "lm_head.", r"(model\.)?language_model\.(model\.)?": "model."},
}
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


class LlavaOnevision(Composed, ReleasedFamily):
    """LLaVA-OneVision: a composed model of which some or all parts are in one transformers folder."""

    title = "LLaVA-OneVision"

    @classmethod
    def describe_pretrained(cls, weights: WeightsRef, config: Mapping[str, Any]) -> Manifest:
        layer = config.get("vision_feature_layer", -1)
        if not isinstance(layer, int) or config.get("projector_hidden_act", "gelu") != "gelu":
            raise VidllmError(
                f"{weights.name} has a projector with several input layers or no GELU, which vidllm lacks."
            )
        spec = ModelSpec(
            llm=weights,
            tower=weights,
            tower_layer=layer,
            connector=MlpConfig(),
            connector_weights=weights,
            origins={"llm": weights, "tower": weights},
        )
        return Manifest(kind="onevision", model=spec, video=SamplingConfig(), precision=stored_precision(config))

    @classmethod
    def tower_source(cls, weights: WeightsRef) -> TowerSource:
        key_map = cls._key_map("tower", weights)
        return TowerSource(weights, key_map, has_video_processor=key_map is not None)

    @classmethod
    def export(cls, model: ModelFamily, manifest: Manifest, folder: Path) -> Manifest:
        return _export(model, manifest, folder)

    @classmethod
    @torch.no_grad()
    def transformers_logits(cls, folder: Path, dtype: torch.dtype, frames: np.ndarray, question: str) -> torch.Tensor:
        processor = AutoProcessor.from_pretrained(folder)
        model, report = LlavaOnevisionForConditionalGeneration.from_pretrained(
            folder, dtype=dtype, output_loading_info=True
        )
        if lost := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
            raise VidllmError(f"transformers does not load {format_list(lost)} from the export, so it was not written.")
        turn = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": question}]}
        text = processor.apply_chat_template([turn], add_generation_prompt=True)
        # The frames are at the tower's size already.
        pixels = {"do_resize": False, "do_center_crop": False, "input_data_format": "channels_last"}
        inputs = processor(
            text=text, videos=[frames], videos_kwargs=pixels, add_special_tokens=False, return_tensors="pt"
        )
        inputs.pop("token_type_ids", None)
        return model(**inputs.to(model.dtype), logits_to_keep=CHECKED_POSITIONS).logits[0]

    @classmethod
    def _key_map(cls, part: str, weights: WeightsRef) -> Mapping[str, str] | None:
        return _KEY_MAPS[part] if weights.stored_config().get("model_type") == MODEL_TYPE else None

    def _stored_llm_config(self, folder: Path) -> PreTrainedConfig:
        config = read_config(folder)
        if config.model_type != MODEL_TYPE:
            return config
        config.text_config.tie_word_embeddings = config.tie_word_embeddings
        return config.text_config


def _unsupported_reason(family: ModelFamily) -> str | None:
    """Say why LlavaOnevision cannot express this model, if it cannot."""
    connector, config = family.spec.connector, family.llm_config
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


def _export(family: ModelFamily, manifest: Manifest, folder: Path) -> Manifest:
    """Write the model, or raise UnsupportedModel."""
    if reason := _unsupported_reason(family):
        raise UnsupportedModel(reason)
    dtype = DTYPES[manifest.precision]
    tower = load_merged_tower(family, dtype)
    vision, llm = tower.to_transformers(), load_merged_llm(family, dtype)
    assert vision is not None
    _require_plain_llm(llm)
    tokenizer = copy.deepcopy(family.chat.tokenizer)
    tokenizer.add_tokens(["<image>", "<video>"], special_tokens=True)
    image_id, video_id = tokenizer.convert_tokens_to_ids(["<image>", "<video>"])
    if max(image_id, video_id) >= (rows := llm.get_input_embeddings().num_embeddings):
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


@torch.no_grad()
def _require_plain_llm(llm: Any) -> None:
    """LlavaOnevision has a bare decoder and a head with no bias. Rounding would hide a loss from the logits' check."""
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


def _exported_template(template: ChatTemplate) -> str:
    """Return the template with training's arguments as its defaults, and able to take typed content."""
    return template.with_defaults("" if template.wants_parts or _FLATTEN in template.text else _FLATTEN)


def _assemble(config: Any, vision: Any, connector: dict[str, torch.Tensor], llm: Any, dtype: torch.dtype) -> Any:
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
