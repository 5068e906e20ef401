"""Read a YAML config with `key.path=value` overrides, and explain what is wrong with it."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from vidllm import plugins
from vidllm.config.connectors import validated_connector
from vidllm.config.objectives import BUILT_IN_REWARDS
from vidllm.config.schema import Config, TrainConfig
from vidllm.config.yaml_files import Key, parse_yaml
from vidllm.errors import VidllmError, closest, without_secrets

log = logging.getLogger(__name__)

MAX_BYTES = 1_000_000
MAX_BASES = 16
# Merging these would train a part, or keep a connector's setting or a reward, that the file does not name.
_REPLACED = ("train.lr", "model.connector", "train.objective.rewards")
CONNECTOR = ("model", "connector")
_TRAINER_NAMES = {
    "max_steps": "train.steps",
    "num_train_epochs": "train.epochs",
    "learning_rate": "train.lr",
    "max_grad_norm": "train.clip",
    "gradient_checkpointing": "train.recompute",
}
"""What transformers' Trainer calls some settings. The nearest spelling would be another one."""


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Return the config in a YAML file, with `key.path=value` overrides applied, and import the plug-ins it names."""
    if isinstance(overrides, str):
        raise VidllmError(f"The overrides should be a list, such as [{overrides!r}].")
    tree = _with_bases(Path(path), MAX_BASES)
    had_rates = OmegaConf.select(tree, "train.lr", throw_on_resolution_failure=False) is not None
    had_tower_adapters = OmegaConf.select(tree, "model.lora.tower", throw_on_resolution_failure=False) is True
    for override in overrides:
        _override(tree, override)
    try:
        config = _validated(OmegaConf.to_container(tree, resolve=True, throw_on_missing=True), str(path))
    except OmegaConfBaseException as error:
        raise VidllmError(f"{path}: {error.full_key}: {str(error).splitlines()[0]}") from None
    if not had_rates:
        _warn_of_dropped_rates(config.train)
    if had_tower_adapters and config.train.lr.tower and not (config.model.lora and config.model.lora.tower):
        _warn_of_adapters_rate(overrides, config.train.lr.tower)
    try:
        _load_plugins(config)
    except VidllmError as error:
        raise VidllmError(f"{path}: {error}") from None
    return config


def read_settings(path: Path, overrides: Sequence[str] = ()) -> Any:
    """Return a file's settings merged with those of its bases, as plain values. References stay as they are."""
    tree = _with_bases(path, MAX_BASES)
    for override in overrides:
        _override(tree, override)
    return OmegaConf.to_container(tree)


def as_config(config: Config | Mapping[str, Any] | str | Path) -> Config:
    """Return a checked copy of the config that a caller gave, as an object or by its path, and import its plug-ins.

    An object is checked again, since its attributes may have been assigned to.
    """
    if isinstance(config, str | os.PathLike):
        return load_config(config)
    if not isinstance(config, Config | Mapping):
        raise VidllmError(f"The config should be a vidllm.Config or a file's path, not a {type(config).__name__}.")
    checked = _validated(_given(config), "The config")
    _load_plugins(checked)
    return checked


def is_text_setting(key: Key) -> bool:
    """Say whether the setting takes text or a path, so that YAML must not make a number or a flag of its value."""
    return ".".join(key) in _text_settings() or key == ("base",) or key[2:3] == ("exclude",)


def public_settings(config: BaseModel, **options: Any) -> Any:
    """Return settings as plain values, with the secrets in URLs masked. `options` go to pydantic's `model_dump`."""
    return _map_texts(without_secrets, config.model_dump(mode="json", **options))


def to_yaml(config: Config) -> str:
    """Return every setting of a config as YAML that loads again."""
    return yaml.safe_dump(_map_texts(as_literal, public_settings(config)), sort_keys=False, allow_unicode=True)


def as_literal(text: str) -> str:
    """Escape what a config would take for a reference to another setting, or for a missing value."""
    if re.fullmatch(r"\\*\?\?\?", text):
        return f"\\{text}"
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _map_texts(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_texts(change, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_map_texts(change, inner) for inner in value]
    return change(value) if isinstance(value, str) else value


def _validated(settings: Any, source: str) -> Config:
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        problems: dict[str, str] = {}
        # Of the faults of a setting that takes text or a list, that about the list says more.
        for problem in sorted(error.errors(), key=lambda own: own["loc"][-1:] == ("str",)):
            key = _key(problem["loc"])
            problems.setdefault(key, f"{source}: {key} {_explain(key, problem)}")
        raise VidllmError("\n".join(problems.values())) from None


def _given(value: Any) -> Any:
    """Return the settings that were given or changed, as plain values. What is left unset can matter."""
    if isinstance(value, list):
        return [_given(item) for item in value]
    if not isinstance(value, BaseModel):
        return value
    fields = type(value).model_fields
    always = {*value.model_fields_set, "type"}
    settings = {name: _given(inner) for name, inner in value}
    return {key: given for key, given in settings.items() if key in always or given != _given(fields[key].default)}


def _load_plugins(config: Config) -> None:
    """Import the config's plug-ins, and refuse a connector, scorer or metric that none of them has."""
    plugins.import_plugins(config.plugins)
    validated_connector(config.model.connector)
    for name in config.eval.scorers:
        plugins.SCORERS.get(name, "eval.scorers")
        if name in config.train.objective.metrics:
            raise VidllmError(f"eval.scorers: {name} is one of the objective's metrics. Give the scorer a new name.")
    for name in config.eval.metrics:
        plugins.METRICS.get(name, "eval.metrics")
        if name in (*config.train.objective.metrics, *config.eval.scorers):
            raise VidllmError(f"eval.metrics: the evaluation has a metric {name} already. Give yours a new name.")
    for name in config.train.objective.scorers:
        plugins.SCORERS.get(name, "train.objective.rewards", BUILT_IN_REWARDS)


def _warn_of_adapters_rate(overrides: Sequence[str], rate: float) -> None:
    """Warn if overrides that take the tower's adapters away leave their rate to the whole tower."""
    if not any(override.partition("=")[0] in ("train", "train.lr", "train.lr.tower") for override in overrides):
        log.warning(
            f"The overrides take the tower's adapters away, so the whole tower now trains at their rate of {rate:g}. "
            "Add train.lr.tower=null to freeze it, or give it a lower rate."
        )


def _warn_of_dropped_rates(train: TrainConfig) -> None:
    for part, rate in TrainConfig().lr.model_dump(exclude_none=True).items():
        if part not in train.lr.model_fields_set:
            log.warning(
                f"The override of train.lr drops the default train.lr.{part} of {rate:g}, so the {part} is frozen. "
                f"Add train.lr.{part}={rate:g} to train it, or train.lr.{part}=null to freeze it without this warning."
            )


def _with_bases(path: Path, allowed: int) -> DictConfig:
    """Return a file's settings merged over those of its `base`, whose path starts from the file's folder."""
    tree = _read(path)
    if "base" not in tree:
        return tree
    if not allowed:
        raise VidllmError(f"{path}: the `base` keys go round in a circle, or over {MAX_BASES} files deep.")
    try:
        base = _with_bases(path.parent / Path(str(tree.pop("base"))).expanduser(), allowed - 1)
        for key in _REPLACED:
            if OmegaConf.select(tree, key, throw_on_resolution_failure=False) is not None:
                OmegaConf.update(base, key, {}, merge=False)
        base.merge_with(tree)
    except (OmegaConfBaseException, TypeError) as error:
        raise VidllmError(f"{path} does not go with its base: {str(error).splitlines()[0]}") from None
    return base


def _read(path: Path) -> DictConfig:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise VidllmError(f"{path} is over {MAX_BYTES:,} bytes, so it is not a config. Name the run's YAML file.")
        settings = parse_yaml(path.read_text(encoding="utf-8-sig"), str(path), is_text_setting) or {}
        if not isinstance(settings, dict):
            kind = "a list" if isinstance(settings, list) else "a single value"
            raise VidllmError(f"{path} holds {kind}. A config is a mapping with keys such as model, data and train.")
        return OmegaConf.create(settings)
    except OSError as error:
        raise VidllmError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise VidllmError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OmegaConfBaseException as error:
        raise VidllmError(f"{path}: not a YAML mapping of settings. {_cause(error)}") from None


def _override(tree: DictConfig, override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key or key.startswith("-"):
        raise VidllmError(f"{override} is not an override. Write key.path=value, such as train.steps=100.")
    names = tuple(name for name in re.split(r"[.\[\]]", key) if name and not name.lstrip("-").isdigit())
    try:
        OmegaConf.update(tree, key, _override_value(override, names, text), merge=False)
    except IndexError:
        raise VidllmError(
            f"Cannot apply {override}: the list is shorter. Give the full list, as in key=[a, b]."
        ) from None
    except (OmegaConfBaseException, ValueError, TypeError) as error:
        raise VidllmError(f"Cannot apply {override}: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    hint = ". ${ begins a reference to another setting; write \\${ for those characters themselves."
    return str(error).splitlines()[0] + (hint if isinstance(error, GrammarParseError) else "")


def _override_value(override: str, key: Key, text: str) -> Any:
    """Parse an override's value as YAML. A setting that takes one text gets it as typed, unless null or quoted."""
    is_yaml = re.fullmatch(r"""\s*(|~|null|Null|NULL|'.*'|".*")\s*""", text, re.DOTALL)
    if _text_settings().get(".".join(key)) == "one" and not is_yaml:
        return text.strip()
    return parse_yaml(text, f"The override {override}", lambda inner: is_text_setting(key + inner))


@cache
def _text_settings() -> dict[str, str]:
    """Map each setting that takes text to whether it takes "one" or a "list"."""

    def members(annotation: Any) -> list[Any]:
        origin = get_origin(annotation)
        inner = () if origin is dict else get_args(annotation)
        return [origin or annotation, *(member for argument in inner for member in members(argument))]

    found = {key: members(annotation) for key, annotation in _settings(Config)}
    return {key: "list" if list in kinds else "one" for key, kinds in found.items() if str in kinds or Path in kinds}


def _key(location: tuple[str | int, ...]) -> str:
    """Turn pydantic's location, which also names the member of a union, into the key that the user wrote."""
    if location[:2] in (CONNECTOR, ("train", "objective")):
        location = location[:2] + location[3:]
    if location[:2] in (
        ("train", "recompute"),
        ("train", "offload_activations"),
        ("zero", "stage"),
        ("model", "tower"),
    ):
        location = location[:2]
    return ".".join(map(str, location))


def _explain(key: str, problem: Any) -> str:
    match problem["type"]:
        case "extra_forbidden" if "." in str(problem["loc"][-1]):
            *sections, name = str(problem["loc"][-1]).split(".")
            nested = "".join(f"{section}: {{" for section in sections) + f"{name}: ..." + "}" * len(sections)
            return f"has a dotted key, which only an override may have. In a file, nest it: {nested}"
        case "extra_forbidden" | "invalid_key":
            return "is not a setting." + _suggestion(key)
        case "missing":
            return "is required."
        case "model_type" | "model_attributes_type":
            return f"should be a mapping of settings, not {problem['input']!r}."
        case "too_short" | "too_long":
            return f"{problem['msg'].lower().replace(' after validation', '')}."
        case "value_error" if isinstance(problem["input"], dict):
            return f"{problem['ctx']['error']}."
    demand = problem["msg"].removeprefix("Input ").removeprefix("Value error, ").split(", unable")[0]
    comma = " Remove the trailing comma." if isinstance(problem["input"], str) and problem["input"][-1:] == "," else ""
    return f"{demand[0].lower()}{demand[1:]}, not {problem['input']!r}.{comma}"


def _suggestion(key: str) -> str:
    known = {*_keys(Config), "base"}
    section, _, name = key.rpartition(".")
    general = ".".join(part for part in section.split(".") if not part.isdigit())
    siblings = sorted(k.rpartition(".")[2] for k in known if k.rpartition(".")[0] == general)
    if name in siblings:
        return f" It belongs to another {section.rpartition('.')[2]} type."
    if tuple(key.split(".")[:2]) == CONNECTOR and not closest(name, siblings):
        return " If the connector is your own, give its type too."
    if name in _TRAINER_NAMES:
        return f" Did you mean {_TRAINER_NAMES[name]}?"
    if guess := closest(name, siblings):
        return f" Did you mean {section}{'.' if section else ''}{guess}?"
    if f"{general}.video.{name}" in known:  # The run's own key of that name would change every source.
        return f" Did you mean {section}.video.{name}?"
    named = sorted(other for other in known if other.rpartition(".")[2] == name)
    elsewhere = [other for other in named if other.count(".") < 2] or named
    if elsewhere:
        return f" Did you mean {' or '.join(elsewhere)}?"
    return f" The settings here are {', '.join(siblings)}."


def _keys(section: type[BaseModel]) -> Iterator[str]:
    return (key for key, _ in _settings(section))


def _settings(annotation: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the key and the type of every setting and section."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name, field.annotation
            yield from _settings(field.annotation, f"{prefix}{name}.")
    for member in get_args(annotation):
        yield from _settings(member, prefix)
