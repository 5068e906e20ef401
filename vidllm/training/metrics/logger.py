"""What a run writes down: its settings, metrics, skipped samples and predictions."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vidllm.artifacts.output_files import append_lines, json_line, writing
from vidllm.config import Config
from vidllm.config.loading import to_yaml
from vidllm.data.dataset import Dataset
from vidllm.evaluation.metrics import Evaluation
from vidllm.evaluation.results import evaluated_steps, set_aside, step_file, write_results
from vidllm.pipeline.workers import Dropped
from vidllm.training.metrics.trackers import Trackers
from vidllm.training.preflight import CONFIG_HEADER


class MetricsLogger:
    """Writes the files in a run's folder, and passes the metrics on to the trackers. Only rank 0 has one."""

    def __init__(self, config: Config, deepspeed: dict[str, Any], done: int, trackers: Trackers) -> None:
        """Forget whatever an earlier job wrote after step `done`, since those steps run again."""
        self._config, self._folder, self._trackers = config, config.output_dir, trackers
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
        with writing(file := self._folder / "metrics.jsonl"), file.open("ab") as stream:
            self._last = stream.tell(), dict(values)
            stream.write(json_line(values))
        self._trackers.log(values["step"], values)

    def evaluation(self, step: int, evaluation: Evaluation, dataset: Dataset, is_scheduled: bool) -> None:
        """Add an evaluation to its step's line, which step 0 lacks, and then write its own files."""
        if step:
            with writing(file := self._folder / "metrics.jsonl"), file.open("r+b", buffering=0) as stream:
                stream.seek(self._last[0])
                stream.write(json_line(self._last[1] | evaluation))
                stream.truncate()
        origin = {"model": str(self._folder), "step": step, "scheduled": is_scheduled}
        write_results(step_file(self._folder, step), evaluation, self._config, dataset, **origin)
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
                if (values := json.loads(line))["step"] == step:
                    return values
    return {}


def _keep_until(file: Path, step: int) -> tuple[int, dict[str, Any]]:
    """Cut off the later steps. Return where the last step's line that stays begins, and what it says."""
    with file.open("a+b") as stream:
        stream.seek(0)
        end, last, is_ended = 0, (0, {"step": step}), True
        for line in stream:
            try:
                values = json.loads(line)
                if values["step"] > step:
                    break
                last = end, values
            except (ValueError, KeyError, TypeError):
                if not line.endswith(b"\n"):  # A kill can leave half a line. Any other is the user's, and stays.
                    break
            end, is_ended = end + len(line), line.endswith(b"\n")
        stream.truncate(end)
        stream.write(b"" if is_ended else b"\n")
    return last
