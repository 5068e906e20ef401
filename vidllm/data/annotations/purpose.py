"""What a run wants of its records."""

from typing import Literal, NamedTuple

Preferences = Literal["unread", "optional", "required"]


class Purpose(NamedTuple):
    """The part of reading a source that the run decides, and not the source."""

    preferences: Preferences = "unread"
    """Whether its records are read as preference pairs."""
    kept_fields: tuple[str, ...] = ()
    """Fields that each sample keeps."""
    is_unlabelled: bool = False
    """Whether its records are only to be answered, and so need no answer of their own."""
