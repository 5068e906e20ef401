"""The types that settings have, and the marks that say which may change when a run resumes."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

LocalPath = Annotated[
    Path,
    BeforeValidator(lambda value: str(value) if type(value) is int else value),  # A folder may be named by a date.
    AfterValidator(lambda path: path.expanduser().absolute()),
]
FieldNames = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
T = TypeVar("T")
MAY_CHANGE = "may change on resume"
MayChange = Annotated[T, MAY_CHANGE]
"""Marks a setting that leaves the losses alone. Resuming refuses a change of any setting that has no mark."""
COMPARED_BY_EFFECT = "compared by effect on resume"
ByEffect = Annotated[T, COMPARED_BY_EFFECT]
"""Marks a setting whose value may change on resume if its effect does not: the same files, or the same schedule."""


def _not_a_flag(value: Any) -> Any:
    """Refuse true and false, which pydantic's own number types would take for 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


NonNegativeInt = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)]


PositiveInt = Annotated[int, BeforeValidator(_not_a_flag), Field(gt=0)]


NonNegativeFloat = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0, allow_inf_nan=False)]


PositiveFloat = Annotated[float, BeforeValidator(_not_a_flag), Field(gt=0, allow_inf_nan=False)]


BelowOne = Annotated[NonNegativeFloat, Field(lt=1)]


class Section(BaseModel):
    """A mapping of settings. It refuses unknown keys, and a field's docstring goes into the manual."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)
