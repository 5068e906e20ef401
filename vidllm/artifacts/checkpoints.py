"""Find a run's checkpoints, and tell whether their files are still the ones that were written."""

import logging
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from vidllm.artifacts.manifest import DamagedManifest, Manifest
from vidllm.errors import VidllmError, format_list

log = logging.getLogger(__name__)

OPTIMIZER_FOLDER = "engine"
BEST = "best"
"""The link in a run's folder to its best checkpoint."""


def list_checkpoints(run: Path) -> list[Path]:
    """Return a run's checkpoints, newest first."""
    found = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: -int(path.name.partition("-")[2]))


def newest_intact(checkpoints: Sequence[Path], damage: Callable[[Path], list[str]]) -> Path | None:
    """Return the first checkpoint in which `damage` finds nothing, and warn of those before it."""
    for folder in checkpoints:
        if not (problems := damage(folder)):
            return folder
        log.warning(f"{folder} is damaged, and is passed over: {format_list(problems)}.")
    if checkpoints:
        raise VidllmError(
            f"Every checkpoint in {checkpoints[0].parent} is damaged. Restore one, or remove them to start from step 1."
        )
    return None


def find_damage(folder: Path, with_optimizer: bool = False, rank: int = 0, ranks: int = 1) -> list[str]:
    """Describe each file that is missing or has changed, among this rank's part of a checkpoint's or export's files.

    Only resuming needs the optimizer's state, so users may delete it to save room.
    """
    try:
        checksums = Manifest.read(folder).checksums
    except DamagedManifest as error:
        return [str(error)] if rank == 0 else []
    names = [name for name in checksums if with_optimizer or not name.startswith(f"{OPTIMIZER_FOLDER}/")]
    return [
        f"{name} {'has changed' if (folder / name).is_file() else 'is missing'}"
        for name in names[rank::ranks]
        if not (folder / name).is_file() or checksum(folder / name) != checksums[name]
    ]


def checksum(file: Path) -> str:
    """Return a file's size and CRC-32, as a manifest records them."""
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 24):
            crc = zlib.crc32(block, crc)
    return f"{file.stat().st_size}:{crc:08x}"


def fold_folder(run: Path, fold: int) -> Path:
    """Return where a cross-validation has the run of a fold."""
    return run / f"fold-{fold}"
