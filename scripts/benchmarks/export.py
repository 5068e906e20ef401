"""Measure the host memory of `vidllm export` for the 1.5B workload, with random weights. Needs no GPU."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import workloads

from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import Manifest
from vidllm.artifacts.tensors import write_tensors
from vidllm.config import ModelConfig, SamplingConfig
from vidllm.families.loading import family_of
from vidllm.families.spec import resolve_model_spec


def make_checkpoint(work: Path) -> Path:
    """Write what export reads of a checkpoint: all but the optimizer."""
    parts = ModelConfig(llm=str(workloads.make_llm(work, "1.5b")), tower=str(workloads.make_tower(work, toy=False)))
    spec, folder = resolve_model_spec(parts, train_llm=True), work / "checkpoint-1"
    write_tensors(folder / "connector", family_of(spec).connector_weights(seed=0).items())
    spec.connector_weights = WeightsRef(name=str(folder / "connector"))
    Manifest(kind="checkpoint", model=spec, video=SamplingConfig(), precision="bf16").write(folder)
    return folder


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint, out = make_checkpoint(Path(scratch)), Path(scratch, "out")
        began, resident, own = time.monotonic(), 0, 0
        with subprocess.Popen([sys.executable, "-m", "vidllm", "export", checkpoint, out]) as export:
            while export.poll() is None:
                now = psutil.Process(export.pid).memory_info()
                resident, own = max(resident, now.rss), max(own, now.rss - now.shared)
                time.sleep(0.02)
        size = sum(file.stat().st_size for file in out.glob("*.safetensors"))
        print(f"A model of {size / 2**30:.1f} GiB took {time.monotonic() - began:.0f} s.")
        print(f"Peak memory: {resident / 2**30:.1f} GiB resident, {own / 2**30:.1f} GiB without mapped files.")
