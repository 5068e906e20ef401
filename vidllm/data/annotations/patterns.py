"""Find the files that a source's path stands for: by its braces and stars, or as a mixture."""

import glob
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from braceexpand import braceexpand
from pydantic import ValidationError

from vidllm import plugins
from vidllm.config import SourceConfig
from vidllm.config.loading import is_text_setting
from vidllm.config.yaml_files import parse_yaml
from vidllm.data.annotations.readers.files import SUFFIXES
from vidllm.data.annotations.readers.folders import has_media, has_media_in_folders, is_media_file
from vidllm.data.annotations.records.field_mapping import ReadOptions
from vidllm.data.annotations.sources import Source, absolute, suffix_of
from vidllm.data.media.file_names import natural_order
from vidllm.data.storage import SCHEMES, is_url
from vidllm.errors import VidllmError, did_you_mean, suggest_path

MAX_FILES = 1_000_000
MAX_MIXTURE_BYTES = 10_000_000
_MIXTURE_KEYS = {
    **{key: key for key in SourceConfig.model_fields},
    "json_path": "path",
    **dict.fromkeys(("data_root", "data_folder"), "media_root"),
}
_MIXTURE_HINTS = ("media_type", "video_read_type", "data_type")  # The files themselves tell these.


def find_sources(config: SourceConfig, key: str, options: ReadOptions) -> list[Source]:
    """Check the paths, without reading any sample. A mixture gives several sources, and anything else one."""
    root = Path(config.media_root or "").expanduser()
    if not is_url(config.media_root or "") and not root.is_dir():
        raise VidllmError(f"{key}.media_root: {root} is not a folder.{suggest_path(root)}")
    folder = Path(config.path).expanduser()
    if not config.format and os.path.isdir(folder) and _is_folder_of_media(folder, options):  # noqa: PTH112
        return [Source(config, [str(folder)], key, options)]
    if options.is_unlabelled and not config.format and is_media_file(folder):
        return [Source(config, [str(folder.parent)], key, options, folder.name)]
    files = _expand(config.path, key)
    if config.format:
        plugins.READERS.get(config.format, f"{key}.format")
        if config.records or any(map(is_url, files)):
            raise VidllmError(f"{key}.format is for local files, and does not go with `records`. Remove one.")
    elif suffix_of(files[0]) in (".yaml", ".yml"):
        return [source for file in files for source in _read_mixture(Path(file), config, options)]
    for file in () if config.format else files:
        if suffix_of(file) not in (*SUFFIXES, ".tar") or (suffix_of(file) == ".tar") != (suffix_of(files[0]) == ".tar"):
            raise VidllmError(
                f"{key}.path: cannot read {file}. A source is files of the kinds {', '.join(SUFFIXES)}; a mixture "
                "in .yaml; or plain .tar shards. Unpack a compressed file first."
            )
        if is_url(file) and suffix_of(file) != ".tar":
            raise VidllmError(f"{key}.path: only shards are read from a URL. Download {file}.")
        if config.records and suffix_of(file) != ".json":
            raise VidllmError(f"{key}.records is for a .json file, not for {file}. Remove it.")
    if config.join and not config.format and suffix_of(files[0]) == ".tar":
        raise VidllmError(f"{key}.join is for annotation files, not for shards. Remove it.")
    other = Path(config.join.path).expanduser() if config.join else None
    if other and not (other.is_file() and other.suffix.lower() in SUFFIXES):
        raise VidllmError(
            f"{key}.join.path: {other} is not a file of the kinds {', '.join(SUFFIXES)}.{suggest_path(other)}"
        )
    files = [absolute(file) if suffix_of(file) == ".tar" else file for file in files]
    return [Source(config, files, key, options)]


def _is_folder_of_media(folder: Path, options: ReadOptions) -> bool:
    """Say whether a folder is read as media and not as shards. A tar file beside class folders is a backup."""
    if not any(folder.glob("*.tar")):
        return has_media(folder)
    return not options.format_2 and not (folder / "pack.json").exists() and has_media_in_folders(folder)


def _expand(pattern: str, key: str) -> list[str]:
    if is_url(pattern):
        if pattern.partition("://")[0] not in SCHEMES:
            raise VidllmError(f"{key}.path: vidllm runs no pipe: command, and reads only {', '.join(SCHEMES)} URLs.")
        return _braces(pattern, key)
    path = Path(pattern.replace("\\", "/")).expanduser()
    if path.is_file():
        return [str(path)]
    if path.is_dir() or ("*" in path.name and "{" not in path.name and path.parent.is_dir()):
        folder, names = (path, "*.tar") if path.is_dir() else (path.parent, path.name)
        if not (found := [str(file) for file in folder.glob(names) if not file.name.startswith(".")]):
            raise VidllmError(
                f"{key}.path: {folder} has no {names}. Name an annotation file, or a folder of shards or of classes."
            )
        return sorted(found, key=natural_order)
    files = []
    for one in _braces(str(path), key):
        if Path(one).is_file():
            files.append(one)
        elif matches := glob.glob(glob.escape(one).replace("[*]", "*")) if "*" in one else []:  # noqa: PTH207
            files += sorted(matches, key=natural_order)
        else:
            raise VidllmError(
                f"{key}.path: {one} {'matches no' if '*' in one else 'is not a'} file.{suggest_path(Path(one))}"
            )
    return files


def _braces(pattern: str, key: str) -> list[str]:
    try:
        files = list(islice(braceexpand(pattern), MAX_FILES + 1))
    except ValueError:
        raise VidllmError(f"{key}.path: the braces in {pattern} do not pair up.") from None
    if len(files) > MAX_FILES:
        raise VidllmError(f"{key}.path: {pattern} names over {MAX_FILES:,} files.")
    return files


def _read_mixture(path: Path, outer: SourceConfig, options: ReadOptions) -> Iterator[Source]:
    """Yield the sources of LLaVA-NeXT's `datasets`. Paths start from its folder, or else from the working one."""
    if outer.sampling_strategy != "all":
        raise VidllmError(f"{path} is a mixture. Give each of its entries a sampling_strategy, not the whole.")
    if path.stat().st_size > MAX_MIXTURE_BYTES:
        raise VidllmError(f"{path} is over {MAX_MIXTURE_BYTES:,} bytes, which is too large for a mixture.")

    def is_text(key: tuple[str, ...]) -> bool:
        return len(key) > 1 and is_text_setting(("data", "train", _MIXTURE_KEYS.get(key[1], ""), *key[2:]))

    mixture = parse_yaml(path.read_bytes(), str(path), is_text, repeats_allowed=options.format == 1)
    entries = mixture.get("datasets") if isinstance(mixture, dict) else None
    if not entries or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise VidllmError(f"{path}: a mixture has a list under `datasets`, of entries with a json_path.")
    for number, entry in enumerate(entries):
        key = f"{path}: datasets.{number}"
        given = {}
        for name, value in entry.items():
            if name not in (*_MIXTURE_KEYS, *_MIXTURE_HINTS):
                raise VidllmError(f"{key}.{name} is not a setting.{did_you_mean(str(name), _MIXTURE_KEYS)}")
            if name in _MIXTURE_KEYS and value is not None:
                given[_MIXTURE_KEYS[name]] = value
        try:
            config = SourceConfig(**outer.model_dump(exclude={"path", "weight"}) | given)
            config.ignore = list(dict.fromkeys([*outer.ignore, *config.ignore]))
        except ValidationError as error:
            [problem, *_] = error.errors()
            raise VidllmError(f"{'.'.join(map(str, (key, *problem['loc'])))}: {problem['msg']}.") from None
        if suffix_of(config.path) in (".yaml", ".yml"):
            raise VidllmError(f"{key}: a mixture cannot hold another.")
        config.path = _beside(path.parent, config.path)
        config.weight = config.weight * outer.weight
        if "media_root" in given:
            config.media_root = _beside(Path(outer.media_root or path.parent), given["media_root"])
        if "join" in given and config.join:
            config.join.path = _beside(path.parent, config.join.path)
        yield from find_sources(config, key, options)


def _beside(folder: Path, path: str) -> str:
    path = path.replace("\\", "/")
    return path if is_url(path) or (Path(path).exists() and not (folder / path).exists()) else str(folder / path)
