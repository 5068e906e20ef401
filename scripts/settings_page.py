"""Print docs/settings.md, from the classes in vidllm/config."""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from vidllm.config import Config
from vidllm.config.fields import COMPARED_BY_EFFECT, MAY_CHANGE

HEAD = """\
# Settings

<!-- Made from vidllm/config by `python scripts/settings_page.py > docs/settings.md`. -->

A config is a YAML file of up to 1 MB and 64 levels. Every command that takes `--config` also takes overrides, such as
`train.steps=100` or `data.train.0.path=a.json`; a mapping given as an override replaces the whole mapping. A wrong key,
type or path is reported before any model loads. Relative paths start from the working directory.

A setting that takes text or a path keeps what was typed, so `output_dir=0123` and `data.train.0.path=*.json` mean what
they say; only `null` and quotes are special. A leading zero does not make a number octal.

`base: other.yaml` starts from another config, by its path from this file's folder, up to 16 files deep. Mappings are
merged, except `train.lr`, `model.connector` and `train.objective.rewards`, which are replaced as lists are.
`${section.key}` refers to another setting, and `${oc.env:NAME}` to an environment variable.

When a run [resumes](running.md#stopping-and-resuming), a *free* setting may change and a *fixed* one may not. One
that is compared *by effect* may change if it gives the same weights, samples and schedule, as when a file has moved.
"""


def sections(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for member in get_args(annotation):
        yield from sections(member)


def on_resume(field: FieldInfo, inherited: str) -> str:
    return (
        "free" if MAY_CHANGE in field.metadata else "by effect" if COMPARED_BY_EFFECT in field.metadata else inherited
    )


def tables(section: type[BaseModel], key: str, inherited: str = "fixed") -> Iterator[str]:
    kind = section.model_fields.get("type")
    if kind and kind.is_required():
        yield f"\n## `{key}` with any other `type`\n\n{section.__doc__} See [Python API](python.md#plug-ins)."
        return
    yield f"\n## `{key}`{f' with `type: {kind.default}`' if kind else ''}\n" if key else ""
    if kind or key.startswith("data.train.N."):
        yield f"{section.__doc__}\n"
    if any(field.description for field in section.model_fields.values()):
        yield "| Key | Default | On resume | Meaning |\n|---|---|---|---|"
    for name, field in section.model_fields.items():
        if field.description:
            nested = isinstance(field.default, BaseModel)
            default = "required" if field.is_required() else "" if nested else f"`{_yaml(field.default)}`"
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
            resume = "" if nested else on_resume(field, inherited)
            yield f"| `{name}` | {default} | {resume} | {' '.join(field.description.split())}{listed} |"
    for name, field in section.model_fields.items():
        for inner in sections(field.annotation) if (key, name) != ("data", "eval") else ():
            path = f"{key}.{name}".lstrip(".") + (".N" if get_origin(field.annotation) is list else "")
            yield from tables(inner, path, on_resume(field, inherited))


def _yaml(value: Any) -> str:
    return json.dumps(to_jsonable_python(value)).replace('"', "")


if __name__ == "__main__":
    print(HEAD + "\n".join(tables(Config, "")))
