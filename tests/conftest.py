import functools
import itertools
import json
import logging
import os
import sys
from pathlib import Path

os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
os.environ.update(TRANSFORMERS_VERBOSITY="error")
if not os.environ.get("VIDLLM_TEST_GPU"):
    os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")

import hypothesis
import pytest
import yaml
from PIL import Image

import ranks as ranks_module
import tiny
from vidllm.config_file import load_config

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")


def llava_row(id_, medium, *texts):
    turns = [{"from": ("human", "gpt")[number % 2], "value": text} for number, text in enumerate(texts)]
    return {"id": id_, "conversations": turns} | ({"image" if "png" in medium else "video": medium} if medium else {})


# Two at a time, these make updates of: long video and text; text alone; image and video; two videos.
ROWS = [
    llava_row("long", "9s.mp4", "<video>\nwhat is in the video?", "a red ball moves, and then a blue ball moves"),
    llava_row("text", "", "why?", "it is"),
    llava_row("text-turns", "", "how many?", "one", "and then?", "two green"),
    llava_row("text-long", "", "what is a ball?", "a ball is a ball is a ball. " * 4),
    llava_row("image", "still.png", "what is in <image> it?", "blue"),
    llava_row("short", "1s.mp4", "<image>\nwhy?", "red"),
    llava_row("turns", "3s.mp4", "what moves?", "a ball", "how many?", "two"),
    llava_row("late-tag", "5s.mp4", "what is it?\n<video>", "é 猫 green"),
]


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["VIDLLM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def warnings():
    """The list of vidllm's warnings in this process, which grows as they come."""
    said, handler, logger = [], logging.Handler(logging.WARNING), logging.getLogger("vidllm")
    handler.emit = lambda record: said.append(record.getMessage())
    logger.addHandler(handler)
    yield said
    logger.removeHandler(handler)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Return the folder of a tiny model, by its name in tiny.py."""
    root = tmp_path_factory.mktemp("models")
    return functools.cache(lambda name: str(tiny.make_model(name, root / name)))


def write_data(folder):
    """Write the media of ROWS, and ROWS as train.json."""
    folder.mkdir(exist_ok=True)
    for seconds in (1, 3, 5, 9):
        tiny.write_video(folder / f"{seconds}s.mp4", seconds, seed=seconds)
    Image.fromarray(tiny.pictures(1, height=70, width=45)[0]).save(folder / "still.png")
    (folder / "train.json").write_text(json.dumps(ROWS, indent=1))
    return folder


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def ranks():
    """Return the process group of a given size."""
    groups = {count: ranks_module.Ranks(count) for count in (1, 2, 3)}
    yield groups.__getitem__
    for group in groups.values():
        group.close()


@pytest.fixture(scope="session")
def config_file(tmp_path_factory, model, data):
    folder = tmp_path_factory.mktemp("config")
    # Small weights would otherwise stay whole on every rank, and hide a missing gather.
    strict = {"stage3_param_persistence_threshold": 0, "enable_sanity_checks": True}
    small = {"reduce_bucket_size": 5000, "stage3_prefetch_bucket_size": 5000, "stage3_max_reuse_distance": 0}
    (folder / "strict.json").write_text(json.dumps({"zero_optimization": strict | small}))
    settings = {
        "model": {"llm": model("llama"), "tower": model("siglip")},
        "video": {"fps": 1, "max_frames": 8, "chunk_frames": 2, "connector_frames": 4},
        "data": {"train": [{"path": str(data / "train.json")}], "shuffle": False, "workers": 1},
        "train": {
            **{"steps": 4, "batch_size": 2, "lr": {"connector": 1e-2, "llm": 3e-3}, "precision": "fp32"},
            **{"schedule": "constant", "warmup": 0, "weight_decay": 0.1, "eps": 1e-5},
        },
        "zero": {"config": str(folder / "strict.json")},
        "log": {"tensorboard": False},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(settings))
    return folder / "run.yaml"


@pytest.fixture(scope="session")
def configure(config_file, tmp_path_factory):
    """Return the tiny config with some overrides, and a new output folder unless they name one."""
    root, numbers = tmp_path_factory.mktemp("runs"), itertools.count()
    return lambda *overrides: load_config(config_file, [f"output_dir={root / str(next(numbers))}", *overrides])


@pytest.fixture(scope="session")
def train(ranks):
    """Train on some ranks, and return the run's metrics."""

    def run(count, config, patch=None):
        ranks(count).run(ranks_module.train, config, patch)
        return read_lines(config.output_dir / "metrics.jsonl")

    return run


def source(folder, rows, media_root, split="train"):
    """Write the rows, and return the override that makes them the only source."""
    (folder / f"{split}.json").write_text(json.dumps(rows))
    return f"data.{split}=[{{path: {folder / f'{split}.json'}, media_root: {media_root}}}]"


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_same_run(metrics, expected, tolerance=1e-3):
    """`expected` is another run's metrics, or a list of losses and gradient norms."""
    expected = [(row["loss"], row["grad_norm"]) if isinstance(row, dict) else row for row in expected]
    assert [row["step"] for row in metrics] == list(range(1, len(expected) + 1))
    assert [row["loss"] for row in metrics] == pytest.approx([loss for loss, _ in expected], rel=tolerance)
    assert [row["grad_norm"] for row in metrics] == pytest.approx([norm for _, norm in expected], rel=tolerance)


NVME = ("zero.offload_optimizer=nvme", "zero.offload_params=nvme")
LORA = "model.lora={rank: 4, alpha: 8}"
OFFLOAD = ("zero.offload_optimizer=cpu", "zero.offload_params=cpu")
