"""Find the files of a pretrained model, and record exactly which ones they were."""

import errno
import hashlib
import json
import logging
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from vidllm.errors import VidllmError, format_list, suggest_path

log = logging.getLogger(__name__)

OPEN_CLIP = "open_clip:"
TRAINED_MEDIA = "trained_media.npy"
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*(/[\w.-]+)?")
_CONFIGS = ("config.json", "open_clip_config.json", "vidllm.json", "adapter_config.json")
# A * also matches a slash, so a pattern that began with one would take in the files of every subfolder.
_SMALL_FILES = [
    *_CONFIGS,
    *("generation_config.json", "model.safetensors.index.json", "pytorch_model.bin.index.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model*", "spiece.model", "sentencepiece*.model"),
    *("chat_template.json", "chat_template.jinja", "additional_chat_templates/*", "qformer_tokenizer/*"),
    "spk_dict.pt",  # Qwen2.5-Omni's voices, which are only ever copied.
    TRAINED_MEDIA,
]
_ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"]
_WEIGHTS = (("model.safetensors", "open_clip_model.safetensors"), ("pytorch_model.bin", "open_clip_pytorch_model.bin"))
_FETCHED = ".vidllm-configs-1"
"""Marks a snapshot that has all of the small files."""
_BLOCK = 1 << 16
_BLOCKS = 256


class WeightsRef(BaseModel, frozen=True):
    """A reference to weights: a hub id at one commit, or a folder or file with a digest of its content."""

    name: str
    revision: str | None = None
    digest: str | None = None
    settings: str | None = None
    """A digest of a folder's config, tokenizer, processor and template. Formats 1 and 2 have none."""

    @property
    def is_pinned(self) -> bool:
        """True if the weights are stored elsewhere, and identified by a Hub revision, a digest or an open_clip tag.

        False if they are files inside the checkpoint or export that names them.
        """
        return bool(self.revision or self.digest or self.name.startswith(OPEN_CLIP))

    def files(self, weights: bool = True, part: Collection[str] = ()) -> Path:
        """Return the local folder or file, downloading it if need be.

        With `part`, only the weight files are sure to be there that hold names starting with one of its patterns.
        """
        if self.revision:
            return _download(self.name, self.revision, weights, part)
        path = Path(self.name)
        if not path.exists():
            raise VidllmError(f"{path} is gone, and this model is built on its weights. Put it back.")
        return path

    def stored_config(self) -> dict[str, Any]:
        """Return the content of the model's config.json, or nothing if it has none."""
        if self.name.startswith(OPEN_CLIP) or not (file := self.files(weights=False) / "config.json").is_file():
            return {}
        try:
            return dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError) as error:
            raise VidllmError(f"{file} is not a JSON object: {error}") from None

    def check(self) -> None:
        """Refuse a folder whose weights are not the ones recorded."""
        if self.digest and digest(self.files()) != self.digest:
            raise VidllmError(
                f"The weights in {self.name} have changed since this model was trained on them. Put the originals back."
            )
        if self.settings and settings_digest(self.files()) != self.settings:
            raise VidllmError(
                f"The config, tokenizer or chat template in {self.name} has changed since this model was trained on "
                "it. Put the originals back, and make such changes with model.llm_config and model.chat_template."
            )

    def identity(self) -> str:
        """Return what is equal for the same weights and settings, wherever they are."""
        if self.revision or self.name.startswith(OPEN_CLIP):
            return self.revision or self.name
        return f"{digest(self.files())} {settings_digest(self.files())}"


def find(name: str, key: str) -> WeightsRef:
    """Return a reference to the hub id or path that the setting `key` names, pinned to its present content."""
    check_name(name, key)
    path = Path(name).expanduser()
    if path.exists():
        return pinned(path)
    try:
        return WeightsRef(name=name, revision=_download(name, None, weights=False).name)
    except VidllmError as error:
        raise VidllmError(f"{key}: {error}") from None


def pinned(path: Path) -> WeightsRef:
    """Return a reference to a folder or a file with its present content."""
    return WeightsRef(name=str(path.absolute()), digest=digest(path), settings=settings_digest(path))


def small_files(folder: Path) -> list[Path]:
    """Return a model's config, tokenizer, processor and template files."""
    found = {file for pattern in _SMALL_FILES for file in folder.glob(pattern) if file.is_file()}
    others = ("vidllm.json", TRAINED_MEDIA, ".index.json")
    return sorted(file for file in found if not file.name.endswith(others))


def copy_small_files(source: Path, folder: Path) -> None:
    """Copy a model's config, tokenizer, processor and template files as they are."""
    for file in small_files(source):
        target = folder / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)


def settings_digest(path: Path) -> str:
    """Return a hash of the small files that decide what a folder's weights compute."""
    hashed = hashlib.sha256()
    for file in small_files(path):
        if file.name != "generation_config.json":  # vidllm takes nothing from it that changes a loss or an answer.
            hashed.update(file.name.encode() + file.read_bytes())
    return hashed.hexdigest()


def find_tower(name: str) -> WeightsRef:
    """Return a reference to a tower. One named by an open_clip architecture and tag is left to open_clip."""
    if not name.startswith(OPEN_CLIP):
        return find(name, "model.tower")
    rest = name.removeprefix(OPEN_CLIP)
    place = rest.removeprefix("local-dir:").removeprefix("hf-hub:")
    if place != rest or Path(place).expanduser().is_dir():
        return find(place, "model.tower")
    return WeightsRef(name=name)


def check_name(name: str, key: str) -> None:
    """Raise a `VidllmError` for a name that is neither on disk nor likely to be a hub id. It needs no network."""
    path = Path(name).expanduser()
    if not path.exists() and not _HUB_ID.fullmatch(name):
        raise VidllmError(f"{key}: {name} does not exist.{suggest_path(path)}")


def digest(path: Path) -> str:
    """Return a hash of up to 16 MiB of each weight file, spread evenly, so that 100 GB take seconds."""
    files = [path] if path.is_file() else sorted([*path.glob("*.safetensors"), *path.glob("*.bin")])
    hashed = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        hashed.update(str(size).encode())
        with file.open("rb") as stream:
            for offset in range(0, size, max(_BLOCK, size // _BLOCKS)):
                stream.seek(offset)
                hashed.update(stream.read(_BLOCK))
    return hashed.hexdigest()


def _download(name: str, revision: str | None, weights: bool, part: Collection[str] = ()) -> Path:
    folder = _small_files(name, revision)
    if not weights:
        return folder
    if (folder / "vidllm.json").is_file() and not (folder / "config.json").is_file():  # A folder for each part.
        return _fetch(name, folder.name, ["*.json", "*.txt", "*.model", "*.jinja", "*.safetensors"])
    if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
        return _fetch(name, folder.name, _ADAPTER_FILES)
    uncached = None
    for files in _weight_files(folder, part):
        try:
            if missing := [file for file in files if not (folder / file).is_file()]:
                _fetch(name, folder.name, missing)
        except _NotCached as error:  # The weights may be cached in another format.
            uncached = uncached or error
        else:
            if any((folder / file).is_file() for file in files):
                return folder
    if uncached:
        raise uncached
    return folder


def _weight_files(folder: Path, part: Collection[str]) -> Iterator[list[str]]:
    """Yield each set of files that could hold the weights, best first. An index may outlive its shards."""
    is_open_clip = (folder / "open_clip_config.json").is_file() and not (folder / "preprocessor_config.json").is_file()
    for single, of_open_clip in _WEIGHTS:
        if is_open_clip:
            yield [of_open_clip]
        yield from filter(None, [_shards(folder / f"{single}.index.json", part), [single]])


def _shards(index: Path, part: Collection[str]) -> list[str]:
    """Return the files that hold the weights whose names start with one of these patterns, or else all of them."""
    files = json.loads(index.read_bytes())["weight_map"] if index.is_file() else {}
    wanted = {file for weight, file in files.items() if any(re.match(pattern, weight) for pattern in part)}
    return sorted(wanted or {*files.values()})


def _small_files(name: str, revision: str | None) -> Path:
    """Return the snapshot's folder, with the configs and the tokenizer in it."""
    from huggingface_hub import try_to_load_from_cache

    # huggingface_hub 1.x would call the Hub's API for each rank and each use, even for a cached commit.
    if revision and isinstance(mark := try_to_load_from_cache(name, _FETCHED, revision=revision), str):
        return Path(mark).parent
    try:
        folder = _fetch(name, revision, _SMALL_FILES)
    except _NotCached:
        cached = (try_to_load_from_cache(name, file, revision=revision) for file in _CONFIGS)
        if not (config := next((file for file in cached if isinstance(file, str)), None)):
            raise
        _warn_of_gaps(name)
        return Path(config).parent
    with suppress(OSError):  # The cache may be read-only.
        (folder / _FETCHED).touch()
    return folder


@cache
def _warn_of_gaps(name: str) -> None:
    """Other libraries cache only the files that they read, which are usually enough."""
    log.warning(f"The Hub is out of reach, and the cache lacks some of {name}'s small files. Going on with the rest.")


class _NotCached(VidllmError):
    """The Hub is out of reach, and the cache lacks some files."""


def _fetch(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import constants, errors, snapshot_download  # Slow to import.

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError:
        cause = f"it is gated. Accept its terms at https://huggingface.co/{name}, and run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "it has no such model, or the model is private. Check the name, and `hf auth login`"
    except errors.LocalEntryNotFoundError as error:
        reach = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the Hugging Face Hub cannot be reached"
        why = "" if constants.HF_HUB_OFFLINE else f" The error was: {_one_line(error.__cause__ or error)}"
        lacking = "its config" if patterns is _SMALL_FILES else format_list(patterns)
        raise _NotCached(
            f"{name} is not a local folder, {reach}, and the cache lacks {lacking}.{suggest_path(Path(name))}{why}"
        ) from None
    except Exception as error:  # Those of its HTTP library are not OSErrors.
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise VidllmError(
                f"Cannot download {name} to {constants.HF_HUB_CACHE}: {_one_line(error)} Make room, or set HF_HOME."
            ) from None
        cause = f"{type(error).__name__}: {_one_line(error)} The same command tries again"
    raise VidllmError(
        f"{name} is not a local folder, and the Hugging Face Hub did not give it: {cause}.{suggest_path(Path(name))}"
    )


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:400].rstrip(".") + "."
