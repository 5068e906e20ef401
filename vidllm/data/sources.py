"""Find the files that a source stands for, and read them as samples."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from braceexpand import braceexpand
from pydantic import ValidationError

from vidllm.config import SourceConfig
from vidllm.data.json_files import read_json
from vidllm.data.rows import Dialect, to_sample
from vidllm.data.shards import read_shard
from vidllm.data.storage import SCHEMES, is_url
from vidllm.data.tables import read_csv, read_parquet
from vidllm.data.video import natural_order
from vidllm.errors import VidllmError, did_you_mean
from vidllm.hub import near
from vidllm.types import Sample

MAX_FILES = 1_000_000
MAX_MIXTURE_BYTES = 10_000_000
_READERS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json),
    **dict.fromkeys((".csv", ".tsv"), read_csv),
    ".parquet": read_parquet,
}
_MIXTURE_KEYS = {
    **dict.fromkeys(("json_path", "path"), "path"),
    **dict.fromkeys(("data_root", "data_folder", "media_root"), "media_root"),
    **{key: key for key in ("sampling_strategy", "weight", "name", "caption_prompt", "frame_rate")},
}
_MIXTURE_HINTS = ("media_type", "video_read_type", "data_type")  # The files themselves tell these.


@dataclass(frozen=True)
class Source:
    config: SourceConfig
    files: list[str]
    key: str
    """What an error calls it, such as `data.train.0`."""

    @property
    def is_sharded(self) -> bool:
        return _suffix(self.files[0]) == ".tar"

    def read(self) -> Iterator[tuple[int, Sample]]:
        """Yield each sample with the number of its file."""
        if self.is_sharded:
            with ThreadPoolExecutor(16) as pool:
                for start in range(0, len(self.files), 64):
                    shards = pool.map(
                        lambda path: read_shard(path, self._dialect(path)), self.files[start : start + 64]
                    )
                    yield from ((number, sample) for number, samples in enumerate(shards, start) for sample in samples)
            return
        count = 0
        for number, path in enumerate(self.files):
            dialect, before = self._dialect(path), 0
            for nth, (line, row) in enumerate(_read_rows(Path(path)), 1):
                place = f"{path}:{line}" + f" (row {nth})" * (line == before)  # JSON is often all on one line.
                yield number, to_sample(row, count, place, dialect)
                count, before = count + 1, line

    def _dialect(self, path: str) -> Dialect:
        config = self.config
        root = config.media_root or (path.rpartition("/")[0] if is_url(path) else str(Path(path).parent))
        name = config.name or PurePosixPath(config.path).name
        return Dialect(name, _absolute(root), config.caption_prompt, config.frame_rate)


def find_sources(config: SourceConfig, key: str) -> list[Source]:
    """Check the paths, without reading any sample. A mixture gives several sources, and anything else one."""
    if (
        config.media_root
        and not is_url(config.media_root)
        and not (root := Path(config.media_root).expanduser()).is_dir()
    ):
        raise VidllmError(f"{key}.media_root: {root} is no folder.{near(root)}")
    files = _expand(config.path, key)
    if _suffix(files[0]) in (".yaml", ".yml"):
        return [source for file in files for source in _read_mixture(Path(file), config)]
    for file in files:
        if _suffix(file) not in (*_READERS, ".tar") or (_suffix(file) == ".tar") != (_suffix(files[0]) == ".tar"):
            raise VidllmError(
                f"{key}.path: cannot read {file}. A source is files of the kinds {', '.join(_READERS)}; a mixture "
                "in .yaml; or plain .tar shards. Unpack a compressed file first."
            )
        if is_url(file) and _suffix(file) != ".tar":
            raise VidllmError(f"{key}.path: only shards are read from a URL. Download {file}.")
    return [Source(config, [_absolute(file) if _suffix(file) == ".tar" else file for file in files], key)]


def _expand(pattern: str, key: str) -> list[str]:
    if is_url(pattern) and pattern.partition("://")[0] not in SCHEMES:
        raise VidllmError(f"{key}.path: vidllm runs no pipe: command, and reads only {', '.join(SCHEMES)} URLs.")
    if not is_url(pattern):
        pattern = str(Path(pattern.replace("\\", "/")).expanduser())
        if Path(pattern).is_file():
            return [pattern]
        if Path(pattern).is_dir() or "*" in Path(pattern).name:
            folder, names = (
                (Path(pattern), "*.tar") if Path(pattern).is_dir() else (Path(pattern).parent, Path(pattern).name)
            )
            if not (found := [str(path) for path in folder.glob(names) if not path.name.startswith(".")]):
                raise VidllmError(
                    f"{key}.path: {folder} has no {names}. Name an annotation file, or a folder of shards."
                )
            return sorted(found, key=natural_order)
    try:
        files = list(islice(braceexpand(pattern), MAX_FILES + 1))
    except ValueError:
        raise VidllmError(f"{key}.path: the braces in {pattern} do not pair up.") from None
    if len(files) > MAX_FILES:
        raise VidllmError(f"{key}.path: {pattern} names over {MAX_FILES:,} files.")
    for file in files:
        if not is_url(file) and not Path(file).is_file():
            raise VidllmError(f"{key}.path: {file} is no file.{near(Path(file))}")
    return files


def _read_mixture(path: Path, outer: SourceConfig) -> Iterator[Source]:
    """LLaVA-NeXT's list of `datasets`. Its paths start from its own folder, or failing that from the working one."""
    if outer.sampling_strategy != "all":
        raise VidllmError(f"{path} is a mixture. Give each of its entries a sampling_strategy, not the whole.")
    try:
        mixture = yaml.safe_load(path.read_bytes()) if path.stat().st_size <= MAX_MIXTURE_BYTES else None
    except (yaml.YAMLError, RecursionError) as error:
        raise VidllmError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
    entries = mixture.get("datasets") if isinstance(mixture, dict) else None
    if not entries or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise VidllmError(f"{path}: a mixture has a list under `datasets`, of entries with a json_path.")
    for number, entry in enumerate(entries):
        key, own = f"{path}: datasets.{number}", {}
        for name, value in entry.items():
            if name not in (*_MIXTURE_KEYS, *_MIXTURE_HINTS):
                raise VidllmError(f"{key}.{name} is not a setting.{did_you_mean(str(name), _MIXTURE_KEYS)}")
            if name in _MIXTURE_KEYS and value is not None:
                own[_MIXTURE_KEYS[name]] = value
        try:
            config = SourceConfig(**outer.model_dump(exclude={"path", "weight"}) | own)
        except ValidationError as error:
            raise VidllmError(f"{key}.{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}.") from None
        if _suffix(config.path) in (".yaml", ".yml"):
            raise VidllmError(f"{key}: a mixture cannot hold another.")
        config.path, config.weight = _beside(path.parent, config.path), config.weight * outer.weight
        if "media_root" in own:
            config.media_root = _beside(Path(outer.media_root or path.parent), own["media_root"])
        yield from find_sources(config, key)


def _beside(folder: Path, path: str) -> str:
    path = path.replace("\\", "/")
    return path if is_url(path) or (Path(path).exists() and not (folder / path).exists()) else str(folder / path)


def _read_rows(path: Path) -> Iterator[tuple[int, Any]]:
    try:
        yield from _READERS[_suffix(str(path))](path)
    except UnicodeDecodeError:
        with path.open(encoding="utf-8", errors="replace") as file:
            line = next(number for number, text in enumerate(file, 1) if "\ufffd" in text)
        raise VidllmError(f"{path}:{line}: the text is not UTF-8. Save the file as UTF-8.") from None
    except OSError as error:
        raise VidllmError(f"Cannot read {path}: {error}.") from None


def _suffix(path: str) -> str:
    return PurePosixPath(path.partition("?")[0] if is_url(path) else path).suffix.lower()


def _absolute(path: str) -> str:
    return path if is_url(path) else str(Path(path).expanduser().absolute())
