"""Read a YAML config with `key.path=value` overrides, and explain what is wrong with it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from vidllm.config import Config
from vidllm.errors import VidllmError, closest

MAX_BYTES = 1_000_000
MAX_BASES = 16
# Merging these would train a part, or keep a connector's setting, that the file does not name.
_REPLACED = ("train.lr", "model.connector")
CONNECTOR = ("model", "connector")


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    tree = _with_bases(Path(path), MAX_BASES)
    for override in overrides:
        _override(tree, override)
    try:
        return Config.model_validate(OmegaConf.to_container(tree, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise VidllmError(f"{path}: {error.full_key}: {str(error).splitlines()[0]}") from None
    except ValidationError as error:
        problems: dict[str, str] = {}
        for problem in error.errors():
            key = _key(problem["loc"])
            problems.setdefault(key, f"{path}: {key} {_explain(key, problem)}")
        raise VidllmError("\n".join(problems.values())) from None


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def _with_bases(path: Path, allowed: int) -> DictConfig:
    """A file's `base` is another config, by its path from this one's folder, whose settings it changes."""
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
            raise VidllmError(f"{path} is over {MAX_BYTES:,} bytes, so it is no config. Name the run's YAML file.")
        tree = OmegaConf.create(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise VidllmError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise VidllmError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise VidllmError(f"{path}:{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError, AssertionError) as error:
        raise VidllmError(f"{path}: not a YAML mapping of settings. {str(error).partition(chr(10))[0]}") from None
    if not isinstance(tree, DictConfig):
        raise VidllmError(f"{path} holds a list. A config is a mapping with keys such as model, data and train.")
    return tree


def _override(tree: DictConfig, override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key or key.startswith("-"):
        raise VidllmError(f"{override} is not an override. Write key.path=value, such as train.steps=100.")
    try:
        value = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
        assert isinstance(value, dict)
        OmegaConf.update(tree, key, value["value"], merge=False)
    except IndexError:
        raise VidllmError(f"Cannot apply {override}: the list is shorter. Give it whole, as in key=[a, b].") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, TypeError) as error:
        raise VidllmError(f"Cannot apply {override}: {str(error).splitlines()[0]}") from None


def _key(location: tuple[str | int, ...]) -> str:
    """Turn pydantic's location, which also names the member of a union, into the key that the user wrote."""
    if location[:2] == CONNECTOR:
        location = CONNECTOR + location[3:]
    if location[:2] in (("train", "recompute"), ("train", "offload_activations")):
        location = location[:2]
    return ".".join(map(str, location))


def _explain(key: str, problem: Any) -> str:
    match problem["type"]:
        case "extra_forbidden" | "invalid_key":
            return "is not a setting." + _suggestion(key)
        case "missing":
            return "is required."
        case "model_type" | "model_attributes_type":
            return f"should be a mapping of settings, not {problem['input']!r}."
        case "union_tag_invalid":
            return f"has the type {problem['ctx']['tag']!r}. The types are {problem['ctx']['expected_tags']}."
        case "value_error" if isinstance(problem["input"], dict):
            return f"{problem['ctx']['error']}."
    demand = problem["msg"].removeprefix("Input ").removeprefix("Value error, ").split(", unable")[0]
    return f"{demand[0].lower()}{demand[1:]}, not {problem['input']!r}."


def _suggestion(key: str) -> str:
    known = set(_keys(Config))
    section, _, name = key.rpartition(".")
    general = ".".join(part for part in section.split(".") if not part.isdigit())
    siblings = sorted(k.rpartition(".")[2] for k in known if k.rpartition(".")[0] == general)
    if name in siblings:
        return " It belongs to another connector type."
    if guess := closest(name, siblings):
        return f" Did you mean {section}{'.' if section else ''}{guess}?"
    if elsewhere := sorted(k for k in known if k.rpartition(".")[2] == name):
        return f" Did you mean {' or '.join(elsewhere)}?"
    return f" The settings here are {', '.join(siblings)}."


def _keys(annotation: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from _keys(field.annotation, f"{prefix}{name}.")
    for member in get_args(annotation):
        yield from _keys(member, prefix)
