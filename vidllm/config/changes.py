"""Compare a run's settings with those that its checkpoint recorded."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from vidllm.config.fields import COMPARED_BY_EFFECT, MAY_CHANGE
from vidllm.config.schema import Config
from vidllm.errors import VidllmError


def recorded_config(tree: dict[str, Any]) -> Config:
    """Return the config that a checkpoint recorded, with today's defaults for the keys that were added since.

    Settings that may change anyway are left out, so that a stricter check of one never stops a resume.
    """
    try:
        return Config.model_validate(_without_free_settings(Config, tree))
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise VidllmError(
            f"The checkpoint has a setting {key} that this version cannot read. Upgrade vidllm."
        ) from None


def forbidden_changes(before: Config, after: Config) -> list[str]:
    """Describe each setting that differs, and that is not marked as one that may."""
    old = dict(fixed_settings(before))
    new = dict(fixed_settings(after))
    changed = (key for key in old | new if old.get(key) != new.get(key))
    return [f"{key} was {_as_written(old.get(key))} and is now {_as_written(new.get(key))}" for key in changed]


def _as_written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _without_free_settings(section: type[BaseModel], tree: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, value in tree.items():
        field = section.model_fields.get(name)
        if field and MAY_CHANGE in field.metadata:
            continue
        inner = field.annotation if field else None
        if isinstance(inner, type) and issubclass(inner, BaseModel):
            value = _without_free_settings(inner, value)
        kept[name] = value
    return kept


def fixed_settings(section: BaseModel, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the key and the value of each setting that may not change on resume."""
    as_json = section.model_dump(mode="json")
    for name, value in section:
        field = type(section).model_fields.get(name)
        if field and (MAY_CHANGE in field.metadata or COMPARED_BY_EFFECT in field.metadata):
            continue
        if isinstance(value, BaseModel):
            yield from fixed_settings(value, f"{prefix}{name}.")
        else:
            yield from _flatten(prefix + name, as_json[name])


def _flatten(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flatten(f"{key}.{name}", inner)
    else:
        yield key, value
