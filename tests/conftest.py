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
os.environ.update(NVIDIA_TF32_OVERRIDE="0")  # Else cuDNN's convolutions round fp32 to ten bits, unlike the references.
if not os.environ.get("VIDLLM_TEST_GPU"):
    os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")

import gc

import hypothesis
import pytest
import yaml

from support import ranks as ranks_module
from support import tiny
from support.data import write_data
from support.families import FAMILIES, make_released
from support.reference import Reference
from support.runs import RUN, read_lines
from vidllm.config.loading import load_config

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["VIDLLM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    with ranks_module.lasting_workers():
        yield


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
    """Return the folder of a tiny model, by its name in tiny.py or families.py."""
    root = tmp_path_factory.mktemp("models")
    return functools.cache(
        lambda name: str((make_released if name in FAMILIES else tiny.make_model)(name, root / name))
    )


@pytest.fixture(scope="session")
def released(configure, model):
    """Return the tiny config for a released model, which has no other `model` key and no `video` setting."""
    chunks = "video={chunk_frames: 4, connector_frames: 3}"
    return lambda name, *overrides: configure(f"model={{init_from: {model(name)}}}", chunks, *overrides)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def ranks():
    """Return the process group of a given size."""
    groups = {count: ranks_module.Ranks(count) for count in (1, 2, 3, 4)}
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


@pytest.fixture(scope="session")
def unbroken(train, configure):
    """Return the metrics of RUN with some more settings, on one rank and without a stop."""
    return functools.cache(lambda *settings: train(1, configure(*RUN, *settings)))


@pytest.fixture(scope="session")
def plain(configure):
    """Return the losses and gradient norms that plain torch gives with some overrides."""
    return functools.cache(lambda *overrides: Reference(configure(*overrides)).train())


def pytest_collection_modifyitems(items):
    """Mark each test by what it starts. Of a test with `one_case`, all cases but the first are exhaustive."""
    seen = set()
    for item in items:
        if item.path.parent.name in ("e2e", "gpu", "benchmarks"):
            item.add_marker(item.path.parent.name)
        if "ranks" in item.fixturenames:
            item.add_marker("distributed")
        if item.get_closest_marker("one_case") and not item.get_closest_marker("exhaustive"):
            if item.function in seen:
                item.add_marker("exhaustive")
            seen.add(item.function)
    gc.freeze()  # Each export makes full collections, which would walk all that the libraries imported.
