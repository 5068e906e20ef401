"""Turn a config's `model` section into a spec, for a new run or a resumed one."""

from pathlib import Path

from vidllm.artifacts import hub
from vidllm.artifacts.hub import WeightsRef, find_tower
from vidllm.artifacts.manifest import ModelSpec
from vidllm.config import AnyConnectorConfig, LoraConfig, ModelConfig
from vidllm.config.checks import inherits_model, require_parts
from vidllm.config.connectors import validated_connector, with_defaults
from vidllm.errors import VidllmError
from vidllm.families.loading import open_model


def resolve_model_spec(config: ModelConfig, train_llm: bool) -> ModelSpec:
    """Return the spec of the model that a run starts with, with every pretrained part pinned."""
    require_parts(config)
    if config.init_from and inherits_model(config):
        spec = _inherit(open_model(config.init_from, "model.init_from").model, config, train_llm)
    else:
        assert config.llm and config.tower
        spec = ModelSpec(
            llm=hub.find(config.llm, "model.llm"),
            tower=find_tower(config.tower),
            tower_layer=config.tower_layer,
            connector=with_defaults(config.connector),
            connector_weights=hub.find(config.init_from, "model.init_from") if config.init_from else None,
            lora=config.lora,
        )
        spec.origins = {"llm": spec.llm, "tower": spec.tower}
        if source := validated_connector(config.connector).pretrained_source():
            setting, name = source
            spec.connector_source = spec.origins[setting] = hub.find(name, f"model.connector.{setting}")
    spec.llm_config = spec.llm_config | config.llm_config
    spec.chat_template_kwargs = spec.chat_template_kwargs | config.chat_template_kwargs
    spec.chat_template = read_template(config) or spec.chat_template
    return spec


def read_template(config: ModelConfig) -> str | None:
    """Return the text of `model.chat_template`, if it is set."""
    try:
        return config.chat_template.read_text(encoding="utf-8-sig") if config.chat_template else None
    except (OSError, UnicodeDecodeError) as error:
        raise VidllmError(f"model.chat_template: cannot read {config.chat_template} as UTF-8 text: {error}") from None


def resume_model(saved: ModelSpec, config: ModelConfig, moved: ModelSpec | None) -> ModelSpec:
    """Return a checkpoint's spec, with its frozen parts where the config, or a `moved` start, has them now."""
    places = {ref.digest: ref for ref in moved.weight_refs() if ref.digest} if moved else {}
    saved = saved.map_weights(lambda ref: places.get(ref.digest or "", ref))
    named = {
        part: _relocate(getattr(saved, part), name, part, saved.origins.get(part), "the checkpoint")
        for part in ("llm", "tower")
        if (name := getattr(config, part)) is not None
    }
    return saved.model_copy(update=named)


def resolved_config(config: ModelConfig, spec: ModelSpec) -> ModelConfig:
    """Return the `model` section with what `init_from` or a plug-in decided, where the config does not say."""
    if not inherits_model(config):
        return config.model_copy(update={"connector": with_defaults(config.connector)})
    unsaid = {key: getattr(spec, key) for key in ("tower_layer", "lora") if key not in config.model_fields_set}
    return config.model_copy(update=unsaid | {"connector": _connector(spec, config)})


def _connector(parent: ModelSpec, config: ModelConfig) -> AnyConnectorConfig:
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
    child = parent.model_copy()
    given = config.model_fields_set
    for part in ("llm", "tower"):
        if (name := getattr(config, part)) is not None:
            setattr(
                child, part, _relocate(getattr(parent, part), name, part, parent.origins.get(part), "model.init_from")
            )
    if "tower_layer" in given:
        child.tower_layer = config.tower_layer
    child.connector = _connector(parent, config)
    child.lora = config.lora if "lora" in given else parent.lora if train_llm else None
    if parent.adapter and not _same_adapters(child.lora, parent.lora):
        child.merged, child.adapter = [*parent.merged, parent.adapter], None
    # What stays frozen is recorded by reference, so it needs a digest.
    return child.map_weights(_pinned)


def _relocate(held: WeightsRef, name: str, part: str, origin: WeightsRef | None, owner: str) -> WeightsRef:
    """A config may name a part again: by its first name, or to say where it is now. Other weights are refused."""
    names = {ref.name for ref in (held, origin) if ref}
    if names & {name, str(Path(name).expanduser().absolute())} and (not held.digest or Path(held.name).exists()):
        return held
    named = find_tower(name) if part == "tower" else hub.find(name, "model.llm")
    for ref in (held, origin):
        if ref and (ref.digest or ref.revision) and _digest(ref) == _digest(named):
            return named if ref is held else held
    raise VidllmError(
        f"model.{part} is {name}, but {owner} is built on other weights, those of {(origin or held).name}. Name those."
    )


def _digest(ref: WeightsRef) -> str:
    return ref.name if ref.name.startswith(hub.OPEN_CLIP) else ref.digest or hub.digest(ref.files())


def _pinned(ref: WeightsRef) -> WeightsRef:
    if ref.is_pinned:
        return ref
    return WeightsRef(name=ref.name, digest=_digest(ref))


def _same_adapters(new: LoraConfig | None, old: LoraConfig | None) -> bool:
    return (
        new is not None and old is not None and (new.rank, new.alpha, new.targets) == (old.rank, old.alpha, old.targets)
    )
