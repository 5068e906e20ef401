"""Send the metrics to TensorBoard and to Weights & Biases."""

import logging
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from vidllm.config import Config
from vidllm.config.loading import public_settings
from vidllm.errors import VidllmError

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
