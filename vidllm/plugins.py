"""The connectors, record readers, scorers and metrics that users register from modules of their own.

A module is imported only when the user names it, under `plugins` in a config or with `--plugin`. A model's folder
records just the name of its connector, and never causes an import.
"""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import marshal
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from vidllm.errors import VidllmError, did_you_mean, suggest_path
from vidllm.types import Prediction

T = TypeVar("T")
_BUILT_IN_METRICS = """
    samples skipped trained_on loss accuracy accuracy_low accuracy_high baseline likeliest_accuracy precision recall
    rouge_l iou p_value balanced_accuracy f1 micro_f1 auc average_precision mae rmse mae_baseline pearson spearman
    unread_numbers valid_json field_accuracy field_mae
"""


RecordReader = Callable[[Path], Iterable[Mapping[str, Any]]]
"""Yields an annotation file's records, always in the same order. They are then treated as a JSON file's would be."""


Scorer = Callable[[Prediction], float]
"""Judges a generated answer. Evaluation reports the mean, and training may take it as a reward."""


Metric = Callable[[list[Prediction]], float]
"""Computes one value from all of an evaluation's predictions."""


class RegisteredReader(NamedTuple):
    """A record reader, and a text that changes when its code does, so that no cached index outlives the code."""

    read: RecordReader
    version: str


class RegisteredConnector(NamedTuple):
    """A connector's class, and the class of its settings."""

    build: Callable[..., Any]
    config_class: Any


class Registry(Generic[T]):
    """One kind of plug-in, by name. Registering a name again replaces the entry, as when a notebook's cell is rerun."""

    def __init__(self, kind: str, built_in: tuple[str, ...] = (), reserved: tuple[str, ...] = ()) -> None:
        self._kind = kind
        self.built_in = built_in
        self._taken = built_in + reserved
        self._entries: dict[str, T] = {}

    def check_name(self, name: str) -> None:
        """Raise a `VidllmError` if nothing can be registered under this name."""
        if callable(name):
            raise VidllmError(f"A {self._kind}'s decorator needs a name in parentheses, such as ('mine').")
        if not isinstance(name, str) or not name.isidentifier() or name in self._taken:
            raise VidllmError(f"A {self._kind} cannot be registered as {name!r}. Give it a new name, such as 'mine'.")

    def add(self, name: str, entry: T) -> None:
        """Register an entry."""
        self._entries[name] = entry

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def get(self, name: str, key: str, others: Iterable[str] = ()) -> T:
        """Return the entry that the setting `key` names. `others` are further names that the setting takes."""
        if name not in self._entries:
            known = [*self.built_in, *others, *self._entries]
            listed = f" The known ones are {', '.join(known)}." if known else ""
            raise VidllmError(
                f"{key}: there is no {self._kind} {name!r}.{did_you_mean(name, known)}{listed} If it is your own, name "
                "its module under `plugins` in the config or with --plugin, or import it in Python."
            )
        return self._entries[name]


CONNECTORS: Registry[RegisteredConnector] = Registry(
    "connector", built_in=("mlp", "perceiver", "llama_vid"), reserved=("released",)
)
READERS: Registry[RegisteredReader] = Registry("record reader")
SCORERS: Registry[Scorer] = Registry("scorer", reserved=tuple(_BUILT_IN_METRICS.split()))
METRICS: Registry[Metric] = Registry("metric", reserved=tuple(_BUILT_IN_METRICS.split()))


def register_reader(name: str, version: int = 1) -> Callable[[RecordReader], RecordReader]:
    """Return a decorator that makes a `RecordReader` available to sources, as `format: NAME`.

    Files are read again when the reader's module changes. Raise `version` if something else changes what it yields.
    """
    READERS.check_name(name)

    def register(reader: RecordReader) -> RecordReader:
        READERS.add(name, RegisteredReader(reader, f"{version} {_digest_of_code(reader)}"))
        return reader

    return register


def register_scorer(name: str) -> Callable[[Scorer], Scorer]:
    """Return a decorator that makes a `Scorer` available as `eval.scorers: [NAME]`, and as a reward."""
    SCORERS.check_name(name)

    def register(scorer: Scorer) -> Scorer:
        SCORERS.add(name, scorer)
        return scorer

    return register


def register_metric(name: str) -> Callable[[Metric], Metric]:
    """Return a decorator that makes a `Metric` available as `eval.metrics: [NAME]`."""
    METRICS.check_name(name)

    def register(metric: Metric) -> Metric:
        METRICS.add(name, metric)
        return metric

    return register


def import_plugins(names: Iterable[str]) -> None:
    """Import each module, once. A name is a `.py` file's path, or a module in sys.path or the working folder."""
    for name in names:
        if name.endswith(".py"):
            _import_file(Path(name).expanduser())
        else:
            _import_module(name)


def _import_module(name: str) -> None:
    if not all(part.isidentifier() for part in name.split(".")):
        raise VidllmError(f"plugins: {name} is neither a module's name nor the path of a .py file.")
    folder = str(Path.cwd())
    sys.path.append(folder)  # A console script does not have it there.
    try:
        importlib.invalidate_caches()
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # The plug-in is there, but one of its own imports fails.
            raise
        raise VidllmError(f"plugins: there is no module {name}, in {folder} or on Python's path.") from None
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]


def _import_file(path: Path) -> None:
    if not path.is_file():
        raise VidllmError(f"plugins: {path} is not a file.{suggest_path(path)}")
    name = f"vidllm_plugin_{hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]}"
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _digest_of_code(function: RecordReader) -> str:
    """Hash the function's whole module if that is a file, and in a notebook the function alone."""
    if isinstance(function, functools.partial):
        return f"{_digest_of_code(function.func)} {function.args} {function.keywords}"
    file = getattr(inspect.getmodule(function), "__file__", None)
    code = Path(file).read_bytes() if file and Path(file).is_file() else marshal.dumps(getattr(function, "__code__", 0))
    return hashlib.sha256(code).hexdigest()
