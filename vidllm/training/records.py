"""What a run writes down: its settings, metrics, skipped samples, predictions, TensorBoard and W&B. Rank 0 only."""

import json
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from vidllm.config import Config
from vidllm.config_file import to_yaml
from vidllm.errors import VidllmError


class Records:
    def __init__(self, config: Config, deepspeed: dict[str, Any], done: int) -> None:
        """Forget whatever an earlier job wrote after update `done`, since those updates run again."""
        self._folder = config.output_dir
        (self._folder / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
        (self._folder / "deepspeed.json").write_text(json.dumps(deepspeed, indent=2) + "\n")
        _keep_until(self._folder / "skipped.jsonl", done)
        self._last = _keep_until(self._folder / "metrics.jsonl", done)
        for file in self._folder.glob("eval/step-*.jsonl"):
            if (step := file.stem.removeprefix("step-")).isdigit() and int(step) > done:
                file.unlink()
        self._board = (
            SummaryWriter(self._folder / "tensorboard", purge_step=done + 1) if config.log.tensorboard else None
        )
        self._wandb = _start_wandb(config) if config.log.wandb else None

    def metrics(self, values: Mapping[str, Any]) -> None:
        file = self._folder / "metrics.jsonl"
        self._last = file.stat().st_size, dict(values)
        write_lines(file, [values], "a")
        self._track(values["step"], values)

    def evaluation(self, step: int, values: Mapping[str, Any], predictions: Iterable[Mapping[str, Any]]) -> None:
        """Add to the last update's line. The predictions' file comes last, and shows that all is written."""
        with (self._folder / "metrics.jsonl").open("r+b", buffering=0) as stream:
            stream.seek(self._last[0])
            stream.write(_line(self._last[1] | dict(values)))
            stream.truncate()
        write_lines(partial := self._folder / "eval" / ".partial", predictions, "w")
        partial.replace(partial.with_name(f"step-{step}.jsonl"))
        self._track(step, values)

    def skipped(self, rows: Iterable[Mapping[str, Any]]) -> None:
        write_lines(self._folder / "skipped.jsonl", rows, "a")

    def _track(self, step: int, values: Mapping[str, Any]) -> None:
        numbers = {key: value for key, value in values.items() if isinstance(value, int | float) and key != "step"}
        if self._board:
            for key, value in numbers.items():
                self._board.add_scalar(key, value, step)
        if self._wandb:
            self._wandb.log(numbers, step=step)

    def close(self) -> None:
        if self._board:
            self._board.close()
        if self._wandb:
            self._wandb.finish()


def write_lines(file: Path, rows: Iterable[Mapping[str, Any]], mode: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open(f"{mode}b") as stream:
            stream.writelines(map(_line, rows))
    except OSError as error:
        raise VidllmError(f"Cannot write {file}: {error.strerror}.") from None


def _line(row: Mapping[str, Any]) -> bytes:
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def was_evaluated(run: Path, step: int) -> bool:
    return (run / "eval" / f"step-{step}.jsonl").exists()


def _keep_until(file: Path, step: int) -> tuple[int, dict[str, Any]]:
    """Return where the last line that stays begins, and what it says."""
    with file.open("a+b") as stream:
        stream.seek(0)
        end, last = 0, (0, {"step": step})
        for line in stream:
            if not line.endswith(b"}\n") or (row := json.loads(line))["step"] > step:  # A kill can leave half a line.
                break
            end, last = end + len(line), (end, row)
        stream.truncate(end)
    return last


def _start_wandb(config: Config) -> Any:
    import wandb  # An extra.

    id_file = config.output_dir / "wandb-id"
    if not id_file.exists():
        id_file.write_text(uuid.uuid4().hex[:12])
    return wandb.init(
        project=config.log.wandb,
        name=config.output_dir.name,
        id=id_file.read_text(),
        resume="allow",
        dir=config.output_dir,
        config=config.model_dump(mode="json"),
    )
