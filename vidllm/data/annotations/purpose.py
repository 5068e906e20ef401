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
    has_stills: bool = False
    """Whether the folders inside an unlabelled folder hold separate images, as classes do, and not frames."""
    format_2: bool = False
    """Whether to read it as the release of format 2 did, for a run that began by then."""
    question: str | None = None
    """For a folder of classes that has no question of its own: the one that the model is trained on."""
