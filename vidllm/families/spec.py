"""Turn a config's `model` section into a spec, for a new run or a resumed one."""

import logging
from pathlib import Path

from vidllm.artifacts import hub
from vidllm.artifacts.hub import WeightsRef, find_tower
from vidllm.artifacts.manifest import START, AnyRes, Manifest, ModelSpec
from vidllm.config import AnyConnectorConfig, Config, LoraConfig, ModelConfig
from vidllm.config.checks import inherits_model, require_parts
from vidllm.config.connectors import validated_connector, with_defaults
from vidllm.data.history import earlier_stage
from vidllm.errors import VidllmError, pluralize
from vidllm.families.anyres import stored_anyres
from vidllm.families.loading import family_class, family_of, open_model

log = logging.getLogger(__name__)


def first_spec(config: Config, now: ModelSpec) -> ModelSpec:
    """Return the model that a run had at step 0. It sees its samples as the run's model does `now`."""
    model = config.model.model_copy(update={"init_from": earlier_stage(config)})
    first = resolve_model_spec(model, config.train.lr.llm is not None)
    return first.model_copy(update={"format_2_frames": now.format_2_frames, "format_2_samples": now.format_2_samples})


def open_parent(config: ModelConfig) -> Manifest | None:
    """Return the manifest of the complete model in `model.init_from`, if there is one."""
    require_parts(config)
    if not config.init_from or not inherits_model(config):
        return None
    return open_model(config.init_from, "model.init_from", base=config.llm)


def resolve_model_spec(config: ModelConfig, train_llm: bool) -> ModelSpec:
    """Return the spec of the model that a run starts with, with every pretrained part pinned."""
    return new_spec(config, open_parent(config), train_llm)


def new_spec(config: ModelConfig, parent: Manifest | None, train_llm: bool) -> ModelSpec:
    """Return what `resolve_model_spec` does, given the model in `init_from`."""
    if parent:
        spec = _inherit(parent.model, config, train_llm)
    else:
        assert config.llm and config.tower
        llm = hub.find(config.llm, "model.llm")
        towers = list(map(find_tower, config.towers))
        spec = ModelSpec(
            llm=llm,
            tower=towers[0],
            further_towers=towers[1:],
            tower_layer=config.tower_layer,
            connector=with_defaults(config.connector),
            connector_weights=hub.find(config.init_from, "model.init_from") if config.init_from else None,
            lora=config.lora,
            quantize=config.quantize,
        )
        spec.origins = {"llm": spec.llm} | {_tower_key(number): ref for number, ref in enumerate(towers)}
        if source := validated_connector(config.connector).pretrained_source():
            setting, name = source
            spec.connector_source = spec.origins[setting] = hub.find(name, f"model.connector.{setting}")
    if config.audio_tower and not spec.audio_tower:
        if family_of(spec).hearing:
            raise VidllmError(
                "model.audio_tower is set, but model.init_from has a sound encoder of its own. Remove it."
            )
        spec.audio_tower = hub.find(config.audio_tower, "model.audio_tower")
        spec.origins = spec.origins | {"audio_tower": spec.audio_tower}
    if spec.quantize and train_llm and not spec.lora:
        raise VidllmError("model.quantize is set, but weights of 4 bits cannot train. Add `lora: {}` to the model.")
    spec.lora_on_experts |= not spec.adapter
    spec.llm_config = spec.llm_config | config.llm_config
    spec.chat_template_kwargs = spec.chat_template_kwargs | config.chat_template_kwargs
    spec.chat_template = read_template(config) or spec.chat_template
    spec.added_tokens = list(dict.fromkeys([*spec.added_tokens, *config.add_tokens]))
    if "anyres" in config.model_fields_set:
        spec.anyres = (spec.anyres or _anyres(spec)) if config.anyres else None
    return spec


def _anyres(spec: ModelSpec) -> AnyRes:
    if spec.connector.type != "mlp":
        raise VidllmError(
            "model.anyres is for LLaVA-OneVision, and for other models with the mlp connector. Remove the setting: "
            "the other pretrained models always take images in their own way."
        )
    configs = (ref.stored_config() for ref in spec.weight_refs())
    return stored_anyres(next((stored for stored in configs if "image_grid_pinpoints" in stored), {}))


def read_template(config: ModelConfig) -> str | None:
    """Return the text of `model.chat_template`, if it is set."""
    try:
        return config.chat_template.read_text(encoding="utf-8-sig") if config.chat_template else None
    except (OSError, UnicodeDecodeError) as error:
        raise VidllmError(f"model.chat_template: cannot read {config.chat_template} as UTF-8 text: {error}") from None


def resume_model(saved: ModelSpec, config: ModelConfig, moved: ModelSpec | None) -> ModelSpec:
    """Return a checkpoint's spec, with its frozen parts where the config, or a `moved` start, has them now."""
    places = {ref.digest: ref for ref in moved.weight_refs() if ref.digest} if moved else {}

    def relocated(ref: WeightsRef) -> WeightsRef:
        if ref.digest not in places or (START in Path(ref.name).parts and Path(ref.name).exists()):
            return ref
        return ref.model_copy(update={"name": places[ref.digest].name})

    saved = saved.map_weights(relocated)
    if config.audio_tower and not saved.audio_tower:
        raise VidllmError(
            "model.audio_tower is set, but the checkpoint has none. To add one, start a new run from it, with "
            "model.init_from and another output_dir."
        )
    return _relocated(saved, config, "the checkpoint")


def inherited_connector(parent: ModelSpec, config: ModelConfig) -> AnyConnectorConfig:
    """Return the connector's settings: those of the model in `init_from`, with the config's changes."""
    if "connector" not in config.model_fields_set:
        return parent.connector
    if config.connector.type != parent.connector.type:
        raise VidllmError(
            f"model.connector is {config.connector.type}, but model.init_from has a {parent.connector.type} "
            "connector. Remove one of the two settings."
        )
    return parent.connector.model_copy(update=config.connector.model_dump(exclude_unset=True))


def _inherit(parent: ModelSpec, config: ModelConfig, train_llm: bool) -> ModelSpec:
    """Take what the config leaves unsaid from the model in `init_from`, and refuse what contradicts it."""
    child = _relocated(parent, config, "model.init_from")
    child.format_2_samples = False
    given = config.model_fields_set
    if "tower_layer" in given:
        if family_class(parent).has_own_processor and config.tower_layer != parent.tower_layer:
            raise VidllmError(
                "model.tower_layer is set, but model.init_from decides which features it takes. Remove it."
            )
        child.tower_layer = config.tower_layer
    child.connector = inherited_connector(parent, config)
    child.lora = config.lora if "lora" in given else parent.lora if train_llm else None
    has_new_tokens = bool({*config.add_tokens} - {*parent.added_tokens})
    if parent.adapter and parent.lora and (has_new_tokens or not _same_adapters(child.lora, parent.lora)):
        child = (
            child.model_copy(update={"lora": parent.lora}).with_adapter_merged().model_copy(update={"lora": child.lora})
        )
    child.quantize = config.quantize if "quantize" in given else parent.quantize if child.lora else None
    if child.adapter and parent.quantize and not child.quantize:
        log.warning(
            "The adapters in model.init_from were trained on 4-bit weights, and now go on the original ones, which "
            "changes the model. To start from it as it is, keep model.quantize=nf4, or set model.lora=null."
        )
    # What stays frozen is recorded by reference, so it needs a digest.
    return child.map_weights(_pinned)


def _relocated(spec: ModelSpec, config: ModelConfig, owner: str) -> ModelSpec:
    """Return a copy with the LLM and the tower where the config has them. Parts in the same files move with them."""
    count = max(sum(key.startswith("tower") for key in spec.origins), 1)
    if config.towers and len(config.towers) != count:
        raise VidllmError(f"model.tower names {len(config.towers)}, but {owner} has {pluralize(count, 'tower')}.")
    named = [("llm", spec.llm, config.llm)] if config.llm is not None else []
    held = spec.towers if spec.further_towers else [spec.tower] * count  # Once trained, they are in one folder.
    named += [(_tower_key(number), held[number], name) for number, name in enumerate(config.towers)]
    if spec.audio_tower and config.audio_tower:
        named.append(("audio_tower", spec.audio_tower, config.audio_tower))
    moves = {ref: _relocate(ref, name, part, spec.origins.get(part), owner) for part, ref, name in named}
    return spec.map_weights(lambda ref: moves.get(ref, ref))


def _tower_key(number: int) -> str:
    return f"tower.{number}" if number else "tower"


def _relocate(held: WeightsRef, name: str, part: str, origin: WeightsRef | None, owner: str) -> WeightsRef:
    """Return a part's weights, which a config names again as at first or where they are now. Refuse others."""
    names = {ref.name for ref in (held, origin) if ref}
    if names & {name, str(Path(name).expanduser().absolute())} and (not held.digest or Path(held.name).exists()):
        return held
    named = find_tower(name) if part.startswith("tower") else hub.find(name, f"model.{part}")
    for ref in (held, origin):
        if ref and (ref.digest or ref.revision) and _digest(ref) == _digest(named):
            return named.model_copy(update={"settings": named.settings and held.settings}) if ref is held else held
    raise VidllmError(
        f"model.{part} is {name}, but {owner} is built on other weights, those of {(origin or held).name}. Name those."
    )


def _digest(ref: WeightsRef) -> str:
    return ref.name if ref.name.startswith(hub.OPEN_CLIP) else ref.digest or hub.digest(ref.files())


def _pinned(ref: WeightsRef) -> WeightsRef:
    if ref.is_pinned:
        return ref
    return hub.pinned(ref.files())


def _same_adapters(new: LoraConfig | None, old: LoraConfig) -> bool:
    return new is not None and new.model_dump(exclude={"dropout"}) == old.model_dump(exclude={"dropout"})
