"""What a run writes down: its settings, metrics, skipped samples and predictions. Rank 0 only."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vidllm.config import Config
from vidllm.config.loading import to_yaml
from vidllm.errors import VidllmError
from vidllm.training.metrics.trackers import Trackers


class MetricsLogger:
    def __init__(self, config: Config, deepspeed: dict[str, Any], done: int, trackers: Trackers) -> None:
        """Forget whatever an earlier job wrote after update `done`, since those updates run again."""
        self._folder, self._trackers = config.output_dir, trackers
        with _writing(self._folder):
            (self._folder / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
            (self._folder / "deepspeed.json").write_text(json.dumps(deepspeed, indent=2) + "\n")
            _keep_until(self._folder / "skipped.jsonl", done)
            self._last = _keep_until(self._folder / "metrics.jsonl", done)
            for file in self._folder.glob("eval/step-*.jsonl"):
                if (step := file.stem.removeprefix("step-")).isdigit() and int(step) > done:
                    file.unlink()

    def metrics(self, values: Mapping[str, Any]) -> None:
        with _writing(file := self._folder / "metrics.jsonl"), file.open("ab") as stream:
            self._last = stream.tell(), dict(values)
            stream.write(_line(values))
        self._trackers.log(values["step"], values)

    def evaluation(self, step: int, values: Mapping[str, Any], predictions: Iterable[Mapping[str, Any]]) -> None:
        """Add to the last update's line. The predictions' file comes last, and shows that all is written."""
        with _writing(file := self._folder / "metrics.jsonl"), file.open("r+b", buffering=0) as stream:
            stream.seek(self._last[0])
            stream.write(_line(self._last[1] | dict(values)))
            stream.truncate()
        write_lines(partial := self._folder / "eval" / ".partial", predictions, "w")
        partial.replace(partial.with_name(f"step-{step}.jsonl"))
        self._trackers.log(step, values)

    def skipped(self, rows: Iterable[Mapping[str, Any]]) -> None:
        write_lines(self._folder / "skipped.jsonl", rows, "a")


def write_lines(file: Path, rows: Iterable[Mapping[str, Any]], mode: str) -> None:
    with _writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open(f"{mode}b") as stream:
            stream.writelines(map(_line, rows))


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VidllmError(f"Cannot write {path}: {error.strerror}.") from None


def _line(row: Mapping[str, Any]) -> bytes:
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def was_evaluated(run: Path, step: int) -> bool:
    return (run / "eval" / f"step-{step}.jsonl").exists()


def _keep_until(file: Path, step: int) -> tuple[int, dict[str, Any]]:
    """Cut off the later steps. Return where the last step's line that stays begins, and what it says."""
    with file.open("a+b") as stream:
        stream.seek(0)
        end, last, is_ended = 0, (0, {"step": step}), True
        for line in stream:
            try:
                row = json.loads(line)
                if row["step"] > step:
                    break
                last = end, row
            except (ValueError, KeyError, TypeError):
                if not line.endswith(b"\n"):  # A kill can leave half a line. Any other is the user's, and stays.
                    break
            end, is_ended = end + len(line), line.endswith(b"\n")
        stream.truncate(end)
        stream.write(b"" if is_ended else b"\n")
    return last
