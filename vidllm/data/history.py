"""What a checkpoint or an export records of the videos that its model was trained on, in all its stages."""

import json
import logging
from contextlib import suppress
from pathlib import Path

import numpy as np

from vidllm.artifacts.checkpoints import list_checkpoints
from vidllm.artifacts.hub import TRAINED_MEDIA
from vidllm.artifacts.manifest import START, START_MARK
from vidllm.config import Config
from vidllm.data.dataset import Dataset, GroupedDataset
from vidllm.data.media import frame_archive
from vidllm.data.media.file_names import FRAME_ARCHIVE_SUFFIX
from vidllm.data.splits import NOTHING, History, read_splits
from vidllm.data.storage import open_file
from vidllm.errors import BadSample, VidllmError

log = logging.getLogger(__name__)


def write_trained_media(folder: Path, identities: np.ndarray) -> None:
    """Record the identities in a checkpoint or an export."""
    np.save(folder / TRAINED_MEDIA, identities)


def trained_media(folder: Path | None) -> np.ndarray:
    """Return the identities that a checkpoint, an export or a run's newest checkpoint was trained on."""
    if folder is None:
        return NOTHING
    folder = next(iter(list_checkpoints(folder)), folder)
    if (folder / TRAINED_MEDIA).is_file():
        try:
            return np.load(folder / TRAINED_MEDIA, allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise VidllmError(f"{folder / TRAINED_MEDIA} is damaged: {error}") from None
    return _from_recorded_config(folder) if (folder / "training.json").is_file() else NOTHING


def earlier_stage(config: Config) -> str | None:
    """Return the name of the model that a run starts from. Once it has a checkpoint, it may have its own copy."""
    kept = config.output_dir / START
    if config.model.init_from and (kept / START_MARK).exists() and list_checkpoints(config.output_dir):
        return str(kept)
    return config.model.init_from


def local_history(config: Config) -> History:
    """Return what a run's earlier stage has settled, as far as that is known without the Hub."""
    name = earlier_stage(config)
    return History(trained_media(Path(name).expanduser()) if name else NOTHING)


def has_format_2_frames(dataset: Dataset) -> bool:
    """Say whether a source holds frames that were sampled and packed by an earlier release."""
    for selection in dataset.selections:
        files = (media.files[0] for sample in selection.spread(8) for media in sample.media)
        archive = next((ref for ref in files if str(ref).endswith(FRAME_ARCHIVE_SUFFIX)), None)
        with suppress(BadSample):
            if archive:
                with open_file(archive) as file:
                    if frame_archive.probe(file).packing["format"] <= 2:
                        return True
    return False


def _from_recorded_config(checkpoint: Path) -> np.ndarray:
    """Return the identities for a checkpoint of format 1 or 2, by reading its data again."""
    state = json.loads((checkpoint / "training.json").read_bytes())
    recorded = state["config"]
    try:
        data = {key: recorded["data"][key] for key in ("train", "holdout") if key in recorded["data"]}
        objective = {key: recorded["train"][key] for key in ["objective"] if key in recorded["train"]}
        config = Config(seed=recorded["seed"], data=data, train=objective)  # type: ignore[arg-type]
        splits = read_splits(config, History(is_resuming=True, format=2))
    except (VidllmError, ValueError) as error:
        log.warning(f"It is not known which videos {checkpoint} was trained on, since its data is gone: {error}")
        return NOTHING
    assert splits.train is not None
    if GroupedDataset(splits.train, recorded["data"].get("questions_per_video", 1)).fingerprint == state["data"]:
        return splits.trained
    log.warning(
        f"The data of {checkpoint} has changed, and its format does not record which videos it was trained on. "
        "Only videos from elsewhere count as new to it."
    )
    config.data.holdout = None
    return read_splits(config, History(is_resuming=True, format=2)).trained
