"""Give each source a name of its own, under which its results are reported."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from vidllm.config import SourceConfig
from vidllm.data.storage import is_url
from vidllm.errors import without_secrets


def distinct_names(sources: Sequence[SourceConfig]) -> list[str]:
    """Return each source's `name`, or else as much of the end of its path as tells it from the others.

    Sources that read one file in different ways are also numbered.
    """
    paths = [_parts(source.path) for source in sources]
    unnamed = {path for path, source in zip(paths, sources, strict=True) if not source.name}
    endings = Counter(path[-depth:] for path in unnamed for depth in range(1, len(path) + 1))
    readings: dict[tuple[str, ...], list[SourceConfig]] = {}
    names = []
    for path, source in zip(paths, sources, strict=True):
        if source.name:
            names.append(source.name)
            continue
        depth = next((depth for depth in range(1, len(path)) if endings[path[-depth:]] == 1), len(path))
        earlier = readings.setdefault(path, [])
        if source not in earlier:
            earlier.append(source)
        number = earlier.index(source) + 1
        names.append("/".join(path[-depth:]) + (f" ({number})" if number > 1 else ""))
    return names


def _parts(path: str) -> tuple[str, ...]:
    return PurePosixPath(without_secrets(path)).parts if is_url(path) else Path(path).expanduser().absolute().parts
