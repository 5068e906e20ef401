"""Find the files that a source stands for, and read them as samples."""

import glob
import os.path
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath

from braceexpand import braceexpand
from pydantic import ValidationError

from vidllm import plugins
from vidllm.config import SourceConfig
from vidllm.config.loading import is_text_setting
from vidllm.config.yaml_files import parse_yaml
from vidllm.data.annotations import format_1
from vidllm.data.annotations.audit import Audit
from vidllm.data.annotations.field_mapping import FieldMapping
from vidllm.data.annotations.folder_reader import Folder, class_question, has_media, has_media_in_folders, read_folder
from vidllm.data.annotations.join import Join
from vidllm.data.annotations.purpose import Purpose
from vidllm.data.annotations.readers import SUFFIXES, read_records, read_with_plugin
from vidllm.data.annotations.samples import SourceOptions, to_samples
from vidllm.data.annotations.tar_reader import read_shard, shard_samples
from vidllm.data.media.file_names import natural_order
from vidllm.data.storage import SCHEMES, is_url
from vidllm.errors import VidllmError, did_you_mean, suggest_path, without_secrets
from vidllm.types import Sample

MAX_FILES = 1_000_000
MAX_MIXTURE_BYTES = 10_000_000
_MIXTURE_KEYS = {
    **{key: key for key in SourceConfig.model_fields},
    "json_path": "path",
    **dict.fromkeys(("data_root", "data_folder"), "media_root"),
}
_MIXTURE_HINTS = ("media_type", "video_read_type", "data_type")  # The files themselves tell these.


@dataclass(frozen=True)
class Source:
    """The files of one source, with the settings by which they are read."""

    config: SourceConfig
    files: list[str]
    key: str
    """What an error calls it, such as `data.train.0`."""
    format_1: bool = False
    """Whether to read it as the release of format 1 did, for a run that began then."""
    purpose: Purpose = field(default_factory=Purpose)

    @property
    def is_sharded(self) -> bool:
        """Whether the files are WebDataset shards."""
        return _suffix(self.files[0]) == ".tar" and not self.config.format

    @cached_property
    def folder(self) -> Folder | None:
        """The content of a source that is a folder of media."""
        if is_url(self.files[0]) or not (path := Path(self.files[0])).is_dir():
            return None
        purpose = self.purpose
        folder = read_folder(path, not purpose.is_unlabelled, purpose.has_stills, purpose.format_2)
        if self.config.question or self.config.templates.prompt or purpose.is_unlabelled:
            return folder
        labels = [record["label"] for record in folder.records]
        if len(set(labels)) == 1 and not purpose.format_2 and not purpose.question:
            raise VidllmError(f"{path} has only the class {labels[0]}. Name the folder that holds one for each class.")
        question = purpose.question or class_question(labels)
        return folder._replace(records=[record | {"question": question} for record in folder.records])

    @property
    def plugin_reader(self) -> plugins.RegisteredReader | None:
        """The user's own reader for the files, if `format` names one."""
        return plugins.READERS.get(self.config.format, f"{self.key}.format") if self.config.format else None

    @cached_property
    def mapping(self) -> FieldMapping:
        """How the fields of a record map to the parts of a sample."""
        return FieldMapping(self.config, self.key, self.purpose.is_unlabelled, self.purpose.format_2)

    def read(self, audit: Audit) -> Iterator[tuple[int, Sample]]:
        """Yield each sample with the number of its file."""
        if self.is_sharded:
            yield from self._read_shards(audit)
            return
        count, join = 0, self.config.join and Join(self.config.join)
        if self.folder:
            options = self.source_options(self.files[0] + "/.")
            for own in self.folder.records:
                record = {name: value for name, value in own.items() if name != "label"}
                record |= {"answer": own["label"]} if "label" in own else {}
                place = f"{self.files[0]}/{own['id']}"
                yield from (
                    (0, one) for one in to_samples(join.add_to(record) if join else record, 0, place, options, audit)
                )
            return
        for number, path in enumerate(self.files):
            source_options, before = self.source_options(path), 0
            if self.plugin_reader:
                records = read_with_plugin(Path(path), self.plugin_reader.read)
            else:
                records = read_records(Path(path), self.config.records, self.mapping.columns, self.format_1)
            for nth, (line, record) in enumerate(records, 1):
                location = f"{path}:{line}" + (
                    f" (row {nth})" if line == before else ""
                )  # JSON is often all on one line.
                if self.format_1:
                    yield (
                        number,
                        format_1.to_sample(
                            record, count, location, source_options, in_table=_suffix(path) in (".csv", ".tsv")
                        ),
                    )
                else:
                    samples = to_samples(
                        join.add_to(record) if join else record, count, location, source_options, audit
                    )
                    yield from ((number, sample) for sample in samples)
                count, before = count + 1, line

    def source_options(self, path: str) -> SourceOptions:
        """Return the options for the records in one of the files."""
        config = self.config
        root = config.media_root or (path.rpartition("/")[0] if is_url(path) else os.path.dirname(path) or ".")  # noqa: PTH120
        name = config.name or PurePosixPath(without_secrets(config.path)).name
        return SourceOptions(
            name, _absolute(root), config.caption_prompt, config.frame_rate, self.mapping, purpose=self.purpose
        )

    def _read_shards(self, audit: Audit) -> Iterator[tuple[int, Sample]]:
        with ThreadPoolExecutor(16) as pool:
            for start in range(0, len(self.files), 64):
                shards = pool.map(lambda path: read_shard(path, not self.format_1), self.files[start : start + 64])
                for number, groups in enumerate(shards, start):
                    source_options = self.source_options(self.files[number])
                    for key, members in groups.items():
                        given = key, members, f"{without_secrets(self.files[number])}:{key}", source_options
                        samples = [format_1.shard_sample(*given)] if self.format_1 else shard_samples(*given, audit)
                        yield from ((number, sample) for sample in samples)


def find_sources(
    config: SourceConfig, key: str, format_1: bool = False, purpose: Purpose | None = None
) -> list[Source]:
    """Check the paths, without reading any sample. A mixture gives several sources, and anything else one."""
    purpose = purpose or Purpose()
    if (
        config.media_root
        and not is_url(config.media_root)
        and not (root := Path(config.media_root).expanduser()).is_dir()
    ):
        raise VidllmError(f"{key}.media_root: {root} is not a folder.{suggest_path(root)}")
    folder = Path(config.path).expanduser()
    if not config.format and os.path.isdir(folder) and _is_folder_of_media(folder, purpose):  # noqa: PTH112
        return [Source(config, [str(folder)], key, purpose=purpose)]
    files = _expand(config.path, key)
    if config.format:
        plugins.READERS.get(config.format, f"{key}.format")
        if config.records or any(map(is_url, files)):
            raise VidllmError(f"{key}.format is for local files, and does not go with `records`. Remove one.")
    elif _suffix(files[0]) in (".yaml", ".yml"):
        return [source for file in files for source in _read_mixture(Path(file), config, format_1, purpose)]
    for file in () if config.format else files:
        if _suffix(file) not in (*SUFFIXES, ".tar") or (_suffix(file) == ".tar") != (_suffix(files[0]) == ".tar"):
            raise VidllmError(
                f"{key}.path: cannot read {file}. A source is files of the kinds {', '.join(SUFFIXES)}; a mixture "
                "in .yaml; or plain .tar shards. Unpack a compressed file first."
            )
        if is_url(file) and _suffix(file) != ".tar":
            raise VidllmError(f"{key}.path: only shards are read from a URL. Download {file}.")
        if config.records and _suffix(file) != ".json":
            raise VidllmError(f"{key}.records is for a .json file, not for {file}. Remove it.")
    if config.join and not config.format and _suffix(files[0]) == ".tar":
        raise VidllmError(f"{key}.join is for annotation files, not for shards. Remove it.")
    if config.join and not (
        (other := Path(config.join.path).expanduser()).is_file() and other.suffix.lower() in SUFFIXES
    ):
        raise VidllmError(
            f"{key}.join.path: {other} is not a file of the kinds {', '.join(SUFFIXES)}.{suggest_path(other)}"
        )
    files = [_absolute(file) if _suffix(file) == ".tar" else file for file in files]
    return [Source(config, files, key, format_1, purpose)]


def _is_folder_of_media(folder: Path, purpose: Purpose) -> bool:
    """A tar file beside class folders is a backup, and not a shard."""
    if not any(folder.glob("*.tar")):
        return has_media(folder)
    return not purpose.format_2 and not (folder / "pack.json").exists() and has_media_in_folders(folder)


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


def _read_mixture(path: Path, outer: SourceConfig, format_1: bool, purpose: Purpose) -> Iterator[Source]:
    """LLaVA-NeXT's list of `datasets`. Its paths start from its own folder, or failing that from the working one."""
    if outer.sampling_strategy != "all":
        raise VidllmError(f"{path} is a mixture. Give each of its entries a sampling_strategy, not the whole.")
    if path.stat().st_size > MAX_MIXTURE_BYTES:
        raise VidllmError(f"{path} is over {MAX_MIXTURE_BYTES:,} bytes, which is too large for a mixture.")

    def is_text(key: tuple[str, ...]) -> bool:
        return len(key) > 1 and is_text_setting(("data", "train", _MIXTURE_KEYS.get(key[1], ""), *key[2:]))

    mixture = parse_yaml(path.read_bytes(), str(path), is_text, repeats_allowed=format_1)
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
            config.ignore = list(dict.fromkeys([*outer.ignore, *config.ignore]))
        except ValidationError as error:
            [problem, *_] = error.errors()
            raise VidllmError(f"{'.'.join(map(str, (key, *problem['loc'])))}: {problem['msg']}.") from None
        if _suffix(config.path) in (".yaml", ".yml"):
            raise VidllmError(f"{key}: a mixture cannot hold another.")
        config.path, config.weight = _beside(path.parent, config.path), config.weight * outer.weight
        if "media_root" in own:
            config.media_root = _beside(Path(outer.media_root or path.parent), own["media_root"])
        if "join" in own and config.join:
            config.join.path = _beside(path.parent, config.join.path)
        yield from find_sources(config, key, format_1, purpose)


def _beside(folder: Path, path: str) -> str:
    path = path.replace("\\", "/")
    return path if is_url(path) or (Path(path).exists() and not (folder / path).exists()) else str(folder / path)


def _suffix(path: str) -> str:
    return PurePosixPath(path.partition("?")[0] if is_url(path) else path).suffix.lower()


def _absolute(path: str) -> str:
    return path if is_url(path) else str(Path(path).expanduser().absolute())
