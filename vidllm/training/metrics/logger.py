"""What a run writes down: into its folder, to TensorBoard and to Weights & Biases."""

import json
import logging
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from vidllm.artifacts.atomic import append_lines, json_line, writing
from vidllm.config import Config
from vidllm.config.loading import public_settings, to_yaml
from vidllm.data.dataset import Dataset
from vidllm.errors import VidllmError
from vidllm.evaluation.metrics import Evaluation
from vidllm.evaluation.results import evaluated_steps, set_aside, step_file, write_results
from vidllm.pipeline.workers import Dropped
from vidllm.training.preflight import CONFIG_HEADER

log = logging.getLogger(__name__)


class Trackers:
    """The TensorBoard writer and the Weights & Biases run. It does nothing until it is started, on rank 0."""

    def __init__(self) -> None:
        self._board: SummaryWriter | None = None
        self._wandb: Any = None

    def start(self, config: Config, done: int) -> None:
        """Start the trackers, for a run that has taken `done` steps. A missing key is found here."""
        try:
            if config.log.tensorboard:
                self._board = SummaryWriter(config.output_dir / "tensorboard", purge_step=done and done + 1)
        except OSError as error:
            raise VidllmError(f"Cannot write to {config.output_dir / 'tensorboard'}: {error.strerror}.") from None
        if config.log.wandb:
            self._wandb = _start_wandb(config)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        """Send the numbers among these values."""
        numbers = {key: value for key, value in values.items() if isinstance(value, int | float) and key != "step"}
        try:
            for key, value in numbers.items():
                if self._board:
                    self._board.add_scalar(key, value, step)
        except OSError as error:  # Its writing thread has died, and raises this from now on.
            log.warning(f"TensorBoard's file cannot be written ({error.strerror}), so it ends before step {step}.")
            self._board = None
        if self._wandb:
            self._wandb.log(numbers, step=step)

    def close(self) -> None:
        """Flush and end the trackers."""
        with suppress(OSError):
            if self._board:
                self._board.close()
        if self._wandb:
            self._wandb.finish()


def _start_wandb(config: Config) -> Any:
    import wandb  # An extra.

    id_file = config.output_dir / "wandb-id"
    try:
        if not id_file.exists():
            id_file.write_text(uuid.uuid4().hex[:12])
        return wandb.init(
            project=config.log.wandb,
            name=config.output_dir.name,
            id=id_file.read_text(),
            resume="allow",
            dir=config.output_dir,
            config=public_settings(config),
        )
    except (wandb.Error, OSError) as error:
        raise VidllmError(
            f"log.wandb: Weights & Biases did not start: {str(error).strip().rstrip('.')}. Run `wandb login`, or set "
            "WANDB_API_KEY or WANDB_MODE=offline."
        ) from None


class MetricsLogger:
    """Writes the files in a run's folder, and passes the metrics on to the trackers. Only rank 0 has one."""

    def __init__(self, config: Config, deepspeed: dict[str, Any], done: int, trackers: Trackers) -> None:
        """Forget whatever an earlier job wrote after step `done`, since those steps run again."""
        self._config = config
        self._folder = config.output_dir
        self._trackers = trackers
        with writing(self._folder):
            (self._folder / "config.yaml").write_text(CONFIG_HEADER + to_yaml(config), encoding="utf-8")
            (self._folder / "deepspeed.json").write_text(json.dumps(deepspeed, indent=2) + "\n")
            _keep_until(self._folder / "skipped.jsonl", done or -1)  # Step 0 is evaluated again.
            self._last = _keep_until(self._folder / "metrics.jsonl", done)
            for step in evaluated_steps(self._folder):
                if step > done or not done:  # Without a checkpoint, the folder may have had another run.
                    set_aside(step_file(self._folder, step))

    def metrics(self, values: Mapping[str, Any]) -> None:
        """Add a step's line to metrics.jsonl."""
        file = self._folder / "metrics.jsonl"
        with writing(file), file.open("ab") as stream:
            self._last = stream.tell(), dict(values)
            stream.write(json_line(values))
        self._trackers.log(values["step"], values)

    def evaluation(self, step: int, evaluation: Evaluation, dataset: Dataset, is_scheduled: bool) -> None:
        """Add an evaluation to its step's line, which step 0 lacks, and then write its own files."""
        if step:
            file = self._folder / "metrics.jsonl"
            with writing(file), file.open("r+b", buffering=0) as stream:
                stream.seek(self._last[0])
                stream.write(json_line(self._last[1] | evaluation))
                stream.truncate()
        origin = {"model": str(self._folder), "step": step, "scheduled": is_scheduled}
        write_results(step_file(self._folder, step), evaluation, self._config, dataset.fingerprint, **origin)
        self.skipped(step, "eval", evaluation.dropped)
        self._trackers.log(step, evaluation)

    def skipped(self, step: int, split: str, dropped: Iterable[Dropped]) -> None:
        """List dropped samples in skipped.jsonl."""
        if lines := [{"step": step, "split": split} | sample.to_json() for sample in dropped]:
            append_lines(self._folder / "skipped.jsonl", lines)


def recorded_metrics(run: Path, step: int) -> dict[str, Any]:
    """Return a step's line of metrics.jsonl, or nothing if it has none."""
    with suppress(OSError), (run / "metrics.jsonl").open("rb") as stream:
        for line in stream:
            with suppress(ValueError, KeyError, TypeError):
                values = json.loads(line)
                if values["step"] == step:
                    return values
    return {}


def _keep_until(file: Path, step: int) -> tuple[int, dict[str, Any]]:
    """Cut off the later steps. Return where the last step's line that stays begins, and what it says."""
    with file.open("a+b") as stream:
        stream.seek(0)
        end = 0
        last = (0, {"step": step})
        is_ended = True
        for line in stream:
            try:
                values = json.loads(line)
                if values["step"] > step:
                    break
                last = end, values
            except (ValueError, KeyError, TypeError):
                if not line.endswith(b"\n"):  # A kill can leave half a line. Any other is the user's, and stays.
                    break
            end = end + len(line)
            is_ended = line.endswith(b"\n")
        stream.truncate(end)
        stream.write(b"" if is_ended else b"\n")
    return last
