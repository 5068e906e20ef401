"""Set up one rank's process, whichever launcher started it, and run the training in it."""

import signal
import traceback
from importlib.util import find_spec

from vidllm.artifacts import hub
from vidllm.artifacts.manifest import checkpoints
from vidllm.config import Config
from vidllm.data.annotations.sources import find_sources
from vidllm.distributed.heartbeat import START_TIMEOUT, Heartbeat
from vidllm.distributed.launchers import prepare_environment
from vidllm.errors import VidllmError, suggest_path
from vidllm.families.resolve import require_parts
from vidllm.runtime.console import Console
from vidllm.runtime.watchdog import STOP_SIGNAL, Watchdog


def check_paths(config: Config) -> None:
    """Refuse what can be seen to be wrong without importing torch."""
    model = config.model
    require_parts(model)
    names = {"llm": model.llm, "tower": model.tower, "init_from": model.init_from}
    names["connector.bert"] = getattr(model.connector, "bert", None)
    for key, name in names.items():
        if name and not name.startswith(hub.OPEN_CLIP):
            hub.check_name(name, f"model.{key}")
    for key, file in {"model.chat_template": model.chat_template, "zero.config": config.zero.config}.items():
        if file and not file.is_file():
            raise VidllmError(f"{key}: {file} is no file.{suggest_path(file)}")
    for split in ("train", "eval"):
        for number, source in enumerate(getattr(config.data, split)):
            # What only today's reading refuses is left for later, lest it stop the resume of an earlier release's run.
            find_sources(source, f"data.{split}.{number}", format_1=bool(checkpoints(config.output_dir)))


def launch(config: Config) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [STOP_SIGNAL])  # It waits until the watchdog is there to hear it.
    check_paths(config)
    if not config.data.train:
        raise VidllmError("data.train names no source. Add one, such as `train: [{path: train.json}]`.")
    if config.model.lora and config.train.lr.llm is None:
        raise VidllmError("model.lora is set, but train.lr.llm is not, so the adapters would not train. Set a rate.")
    if config.log.wandb and not find_spec("wandb"):
        raise VidllmError("log.wandb needs the wandb package. Run `pip install wandb`.")
    rank, ranks = prepare_environment(config.output_dir / "ranks")
    try:
        heartbeat = Heartbeat(config.output_dir / "ranks", rank)
    except OSError as error:
        raise VidllmError(f"output_dir: cannot write to {config.output_dir}: {error.strerror}.") from None
    heartbeat.timeout = max(config.train.timeout, START_TIMEOUT)
    log_file = config.output_dir / "train.log" if rank == 0 else heartbeat.folder / f"{rank}.log"
    console = Console.capture(log_file, speaks=rank == 0)
    watchdog = Watchdog(heartbeat, ranks, console)
    try:
        from vidllm.training import trainer  # Imported only now, so that the libraries' greetings go to the log.

        trainer.main(config, heartbeat, watchdog, console)
    except VidllmError as error:
        watchdog.fail(str(error))
    except Exception:
        watchdog.fail(f"{traceback.format_exc()}This happened on {heartbeat.status}.", maybe_a_symptom=True)
    watchdog.stop()
    heartbeat.close()
