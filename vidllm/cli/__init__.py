"""The `vidllm` command. Each command imports what it needs, so that help and config errors are instant."""

import gc
import json
import logging
import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from vidllm import __version__
from vidllm.config.loading import is_text_setting, load_config
from vidllm.config.yaml_files import parse_yaml
from vidllm.distributed.launchers import adopt_ranks
from vidllm.errors import VidllmError, pluralize, printable_lines
from vidllm.plugins import import_plugins
from vidllm.progress import current_activity, working_on
from vidllm.runtime.console import Console

app = typer.Typer(
    help="Train video language models with DeepSpeed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigFile = Annotated[Path, typer.Option("--config", help="The run's YAML file.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY.PATH=VALUE]...", help="Settings to override.")]
LocalRank = Annotated[int, typer.Option("--local_rank", "--local-rank", hidden=True)]  # Launchers add it.
Plugins = Annotated[
    list[str] | None, typer.Option("--plugin", metavar="MODULE", help="A module or .py file that has the connector.")
]
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="An export, checkpoint, run, pretrained model or peft adapter.")
]
MediaRoot = Annotated[str | None, typer.Option(help="Where the records' files are. Default: beside the records.")]
System = Annotated[str | None, typer.Option(help="A system prompt.")]
Temperature = Annotated[float, typer.Option(help="Above 0, answers are sampled. At 0 they are greedy.")]
TopP = Annotated[float, typer.Option(help="Sample among the likeliest tokens that have this probability in all.")]
TopK = Annotated[int | None, typer.Option(help="Sample among this many of the likeliest tokens.")]
Seed = Annotated[int | None, typer.Option(help="Makes the sampling repeatable.")]


@contextmanager
def _importing() -> Iterator[None]:
    """Import a command's libraries inside this. Looking for garbage among their objects would take seconds."""
    gc.disable()
    try:
        with working_on("loading libraries"):
            yield
    finally:
        gc.freeze()
        gc.enable()


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"vidllm {__version__}")
        raise typer.Exit


@app.callback()
def options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Take the options that come before a command."""


@app.command(name="init")
def init_command(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A folder for each class, or an annotation file.")],
    overrides: Overrides = None,
    model: Annotated[str | None, typer.Option(help="A hub id or a folder, in place of the recipe's model.")] = None,
    recipe: Annotated[str, typer.Option(help="The recipe to start from, such as qwen3_vl_lora.")] = "clips",
    question: Annotated[str | None, typer.Option(help="The question for records that have only a label.")] = None,
    media_root: MediaRoot = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Write settings that suit a machine without a GPU.")] = False,
    gpu_memory: Annotated[float | None, typer.Option(min=0.001, help="GiB of the GPU, if not this machine's.")] = None,
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("run.yaml"),
) -> None:
    """Write a config for your data."""
    with _importing():
        from vidllm.cli.init import init

    source = {"path": data, "media_root": media_root, "question": question}
    given = {key: value for key, value in source.items() if value is not None}
    print(init(out, recipe, model, given, cpu, overrides or [], gpu_memory))


@app.command()
def train(config: ConfigFile, overrides: Overrides = None, local_rank: LocalRank = 0) -> None:
    """Train, or continue the run in output_dir. For several ranks, use deepspeed, torchrun, srun or mpirun."""
    from vidllm.runtime.launch import launch

    launch(load_config(config, overrides or []))


@app.command()
def export(
    source: Annotated[str, typer.Argument(metavar="RUN_OR_CHECKPOINT")],
    out: Annotated[Path, typer.Argument(metavar="OUT")],
    adapter: Annotated[bool, typer.Option("--adapter", help="Keep LoRA as a peft adapter; do not merge it.")] = False,
    plugin: Plugins = None,
) -> None:
    """Write the model in transformers' format where that fits, and otherwise as a vidllm bundle."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # Saving makes transformers import DeepSpeed, which would warn.
    with _importing():
        from vidllm.export.exporter import export_model

    import_plugins(plugin or [])
    kind = export_model(source, out, adapter)
    kinds = {"onevision": "transformers LlavaOnevision model", "transformers": "transformers model"}
    print(f"Wrote {out}, a {(kinds | {'adapter': 'peft adapter', 'bundle': 'vidllm bundle'})[kind]}.")


@app.command()
def chat(
    model: Model,
    video: Annotated[Path | None, typer.Option(help="A video, an image, a sound or a folder of frames.")] = None,
    frame_rate: Annotated[float | None, typer.Option(min=1e-6, help="Frames per second of a folder of frames.")] = None,
    start: Annotated[float | None, typer.Option(help="Where in the video the clip starts, in seconds.")] = None,
    end: Annotated[float | None, typer.Option(help="Where it ends.")] = None,
    prompt: Annotated[str | None, typer.Option(help="The question. Without it, hold a conversation.")] = None,
    system: System = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    temperature: Temperature = 0,
    top_p: TopP = 1,
    top_k: TopK = None,
    seed: Seed = None,
    plugin: Plugins = None,
) -> None:
    """Ask a model about a video."""
    if video and not video.exists():
        raise VidllmError(f"--video: {video} does not exist.")
    with _importing():
        from vidllm.inference.assistant import load
        from vidllm.model.generation.sampling import Decoding

    import_plugins(plugin or [])
    sampling = asdict(Decoding(temperature, top_p, top_k, seed))
    ask = partial(
        load(model).conversation(video, system, frame_rate, start, end).ask, max_new_tokens=max_new_tokens, **sampling
    )
    if prompt is not None:
        print(ask(prompt=prompt))
        return
    print("Ask about the video. Ctrl-D ends.", file=sys.stderr)
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            break
        if line.strip():
            ask(prompt=line.strip(), on_text=lambda text: print(text, end="", flush=True))
            print(flush=True)


@app.command(name="predict")
def predict_command(
    model: Model,
    records: Annotated[
        str, typer.Argument(metavar="INPUT", help="A video or a sound, a folder of them, or an annotation file.")
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT.jsonl", dir_okay=False)],
    prompt: Annotated[
        str | None, typer.Option(help="The question for records that have none. Default: the trained one.")
    ] = None,
    system: System = None,
    classes: Annotated[
        list[str] | None, typer.Option("--class", help="A possible answer, which gets a probability. Repeat it.")
    ] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Give each option of a multiple-choice question a probability.")
    ] = False,
    find: Annotated[
        str | None, typer.Option(help="A class to look for. With --window, its events are written too.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(help="From this probability on, that class is predicted. Default: 0.5.")
    ] = None,
    window: Annotated[float | None, typer.Option(help="Answer for each window of so many seconds.")] = None,
    stride: Annotated[
        float | None, typer.Option(help="Seconds from one window to the next. Default: the window's.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest answer. Default: 256 to 1,024, by those of the training.")
    ] = None,
    temperature: Temperature = 0,
    top_p: TopP = 1,
    top_k: TopK = None,
    seed: Seed = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Most records that a rank answers at once. Default: 32 on a GPU, else 8.")
    ] = None,
    media_root: MediaRoot = None,
    source: Annotated[str, typer.Option(help="Other keys of a source, as YAML: '{fields: {video: clip}}'.")] = "{}",
    cache: Annotated[Path | None, typer.Option(help="A folder of cached features, as data.cache names.")] = None,
    plugin: Plugins = None,
    local_rank: LocalRank = 0,
) -> None:
    """Answer each record, or one prompt on each video of a folder. If it is interrupted, the same command continues."""
    keys = parse_yaml(source, "--source", lambda key: is_text_setting(("data", "eval", *key)))
    if not isinstance(keys, dict):
        raise VidllmError("--source should be a mapping, such as '{fields: {video: clip}}'.")
    with _importing():
        from vidllm.prediction.events import events_file, page_file
        from vidllm.prediction.predict import predict

    import_plugins(plugin or [])
    lines = predict(
        model,
        keys | {"path": records} | ({"media_root": media_root} if media_root else {}),
        out,
        prompt=prompt,
        system=system,
        classes=classes or (),
        probabilities=probabilities,
        max_new_tokens=max_new_tokens,
        batch_size=batch_size,
        cache=cache,
        window=window,
        stride=stride,
        find=find,
        threshold=threshold,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        seed=seed,
    )
    if os.environ.get("RANK", "0") == "0":
        print(f"Wrote {out}, with {pluralize(sum('error' not in line for line in lines), 'answer')}.")
        if window and any("generated" in line for line in lines):
            print(f"Wrote {events_file(out)}, and {page_file(out)}, which holds frames of your videos.")
    raise typer.Exit(1 if lines and all("error" in line for line in lines) else 0)


@app.command(name="report")
def report_command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The output_dir of each run.")],
    out: Annotated[Path | None, typer.Option(dir_okay=False, help="Default: report.html in the first run.")] = None,
    mistakes: Annotated[
        int,
        typer.Option(
            min=0, max=200, help="How many of each run's mistakes to show. 0 also leaves out sampled answers."
        ),
    ] = 12,
) -> None:
    """Write one page about one or several runs: curves, time, dropped samples and the worst mistakes."""
    with _importing():
        from vidllm.report.page import write_report

    page = write_report(runs, out or runs[0] / "report.html", mistakes)
    has_frames = b"<img " in page.read_bytes() if page.is_file() else False
    print(f"Wrote {page}." + has_frames * " It holds frames of your videos; --mistakes 0 leaves them out.")


@app.command(name="eval")
def evaluate(
    config: ConfigFile,
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[MODEL] [KEY.PATH=VALUE]...")] = None,
    predictions: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Default: eval/predictions.jsonl in output_dir.")
    ] = None,
    local_rank: LocalRank = 0,
) -> None:
    """Score MODEL, or the run's newest checkpoint, on the evaluation data. Prints the metrics as JSON."""
    overrides = list(arguments or [])
    model = overrides.pop(0) if overrides and ("=" not in overrides[0] or Path(overrides[0]).exists()) else None
    run_config = load_config(config, overrides)
    with _importing():
        from vidllm.evaluation import offline

    predictions = predictions or run_config.output_dir / "eval" / "predictions.jsonl"
    evaluation = offline.evaluate(model or run_config.output_dir, run_config, predictions)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(evaluation, indent=2, ensure_ascii=False))
        print(
            printable_lines(f"{evaluation.describe(run_config.eval)}\nThe answers are in {predictions}."),
            file=sys.stderr,
        )


@app.command(name="check")
def check_command(config: ConfigFile, overrides: Overrides = None) -> None:
    """Read every sample as training would. Lists the bad ones, and exits with 1 if there are any."""
    run_config = load_config(config, overrides or [])
    with _importing():
        from vidllm.cli.check import check

    raise typer.Exit(1 if check(run_config) else 0)


@app.command(name="plan")
def plan_command(
    config: ConfigFile,
    overrides: Overrides = None,
    gpus: Annotated[int, typer.Option(min=1, help="GPUs in all.")] = 1,
    gpu_memory: Annotated[float, typer.Option(min=0.001, help="GiB of each.")] = 80,
    gpus_per_host: Annotated[int, typer.Option(min=1, help="GPUs in one machine.")] = 8,
    data: Annotated[bool, typer.Option(help="Read the samples' sizes from the data, if it is here.")] = True,
) -> None:
    """Estimate the run's memory, with no GPU and no weights. Exits with 1 if it does not fit as it is."""
    run_config = load_config(config, overrides or [])
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    with _importing():
        from vidllm.cli.plan import report

    raise typer.Exit(0 if report(run_config, gpus, gpus_per_host, gpu_memory, data) else 1)


@app.command(name="preview")
def preview_command(
    config: ConfigFile,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The HTML file to write.")],
    overrides: Overrides = None,
    samples: Annotated[int, typer.Option(min=1, max=1000, help="How many to show.")] = 20,
) -> None:
    """Write a page of samples as the model will see them."""
    run_config = load_config(config, overrides or [])
    with _importing():
        from vidllm.cli.preview import preview

    print(f"Wrote {preview(run_config, out, samples)}.")


@app.command(name="pack")
def pack_command(
    config: ConfigFile,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder for the shards.")],
    overrides: Overrides = None,
    frames: Annotated[bool, typer.Option("--frames", help="Store sampled, resized frames in place of videos.")] = False,
    shard_size: Annotated[int, typer.Option(min=1, help="Samples per shard.")] = 256,
) -> None:
    """Write the data as WebDataset shards. If it is interrupted, the same command continues."""
    run_config = load_config(config, overrides or [])
    with _importing():
        from vidllm.cli.pack import pack

    print(pack(run_config, out, frames, shard_size))


def main(arguments: list[str] | None = None) -> None:
    """Run a command. An error that the user can fix is printed once, without a traceback."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # torchao trips a deprecation in torch when transformers imports it, which no user can act on.
    logging.getLogger("torch.utils._pytree").addFilter(lambda record: "Enum subclass" not in record.getMessage())
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # It misses a kernel that is not used.
    warnings.filterwarnings("ignore", "Triton is not supported")  # fla-core's, on a CPU, where it is not used.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    adopt_ranks()
    speaks = os.environ.get("LOCAL_RANK", "0") == "0"
    logger = logging.getLogger("vidllm")
    console = Console(sys.stderr, sys.stderr, speaks)
    logger.handlers = [console]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0].startswith("--local_rank="):  # `deepspeed --module vidllm` puts it first.
        arguments = arguments[1:]
    if arguments[:1] != ["train"]:  # That has a console of its own, and takes signals in certain threads only.
        console.watch(current_activity)
    try:
        app(arguments, prog_name="vidllm")
    except VidllmError as error:
        # Every rank has the same complaint. One makes it; the rest wait, lest the launcher kill that one first.
        if speaks:
            print(printable_lines(str(error)), file=sys.stderr)
        else:
            time.sleep(3)
        sys.exit(1)
    finally:
        console.end_progress()
        gc.freeze()  # The process ends next, and need not look for garbage first.
