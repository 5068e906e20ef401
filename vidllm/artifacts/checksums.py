"""Tell whether a checkpoint's files are still the ones that were written."""

import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path


def checksum(file: Path) -> str:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 24):
            crc = zlib.crc32(block, crc)
    return f"{file.stat().st_size}:{crc:08x}"


def damaged(folder: Path, checksums: Mapping[str, str], names: Iterable[str]) -> list[str]:
    """Describe each of these files that is missing or has changed."""
    return [
        f"{name} {'has changed' if (folder / name).is_file() else 'is missing'}"
        for name in names
        if not (folder / name).is_file() or checksum(folder / name) != checksums[name]
    ]
