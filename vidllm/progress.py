"""Say what takes time: a bar for work that can be counted, and a name for work that cannot."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)
QUIET_SECONDS = 4
"""How long work may go on before it shows."""
_activities: list[str] = []


@contextmanager
def working_on(activity: str) -> Iterator[None]:
    """Name the block's work, such as "loading the model". The commands show that name while nothing else is said."""
    _activities.append(activity)
    try:
        yield
    finally:
        _activities.remove(activity)


def current_activity() -> str:
    """Return the name of the innermost work, if there is any."""
    return "".join(_activities[-1:])


def progress_bar(items: Iterable[Any] | None, title: str, total: int | None = None, **options: Any) -> tqdm:
    """Return a bar on a terminal, and elsewhere one that logs a line now and then. Quick work shows neither."""
    if sys.stderr.isatty():
        return tqdm(items, title, total, delay=1, leave=False, **options)
    layout = "{desc}: {n:,} of {total:,}, {remaining} left" if total else "{desc}: {n:,} so far"
    timing = {"delay": QUIET_SECONDS, "mininterval": QUIET_SECONDS, "miniters": 1}
    return tqdm(items, title, total, leave=False, file=_LogLines(), bar_format=layout, **timing, **options)  # type: ignore[call-overload]


class _LogLines:
    """A stream that logs what a bar draws: each of its first lines, and later one a minute."""

    def __init__(self) -> None:
        self._count = 0

    def write(self, text: str) -> None:
        if line := text.replace("\x1b[A", "").strip():
            self._count += 1
            if self._count <= 15 or self._count % 15 == 0:
                log.info(line)
