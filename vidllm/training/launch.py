"""Set up one rank's process, whichever launcher started it, and run the training in it."""

import os
import socket
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path

from vidllm import hub
from vidllm.config import Config
from vidllm.data.sources import find_sources
from vidllm.errors import VidllmError
from vidllm.model_config import require_parts
from vidllm.training.console import Console
from vidllm.training.status import START_TIMEOUT, Status
from vidllm.training.watchdog import Watchdog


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
            raise VidllmError(f"{key}: {file} is no file.{hub.near(file)}")
    for split in ("train", "eval"):
        for number, source in enumerate(getattr(config.data, split)):
            find_sources(source, f"data.{split}.{number}")


def launch(config: Config) -> None:
    check_paths(config)
    if not config.data.train:
        raise VidllmError("data.train names no source. Add one, such as `train: [{path: train.json}]`.")
    if config.model.lora and config.train.lr.llm is None:
        raise VidllmError("model.lora is set, but train.lr.llm is not, so the adapters would not train. Set a rate.")
    if config.log.wandb and not find_spec("wandb"):
        raise VidllmError("log.wandb needs the wandb package. Run `pip install wandb`.")
    rank, ranks = prepare_environment()
    try:
        status = Status(config.output_dir / "ranks", rank)
    except OSError as error:
        raise VidllmError(f"output_dir: cannot write to {config.output_dir}: {error.strerror}.") from None
    status.timeout = max(config.train.timeout, START_TIMEOUT)
    log_file = config.output_dir / "train.log" if rank == 0 else status.folder / f"{rank}.log"
    console = Console.capture(log_file, speaks=rank == 0)
    watchdog = Watchdog(status, ranks, console)
    try:
        from vidllm.training import run  # Imported only now, so that the libraries' greetings go to the log.

        run.main(config, status, watchdog, console)
    except VidllmError as error:
        watchdog.fail(str(error))
    except Exception:
        watchdog.fail(f"{traceback.format_exc()}This happened on {status.note}.", maybe_a_symptom=True)
    watchdog.stop()
    status.close()


def prepare_environment() -> tuple[int, int]:
    """Give a process with no launcher the variables of a group of one. Return the rank and the number of ranks."""
    if "RANK" not in os.environ:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    os.environ.setdefault("LOCAL_RANK", "0")
    neighbours = int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // neighbours, 1)))
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # Rows of every length would fragment it.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # DeepSpeed builds with ninja, which pip put beside this Python even if its environment was never activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
