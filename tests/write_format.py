"""Write tests/formats/format-N.zip: runs, exports and shards of the present format, with the losses that they give.

Run it once for each new format. The archives that are there stand for what users have, and never change.
"""

import json
import shutil
from functools import partial

import conftest  # noqa: F401  It sets the environment.
from support import ranks, tiny
from support.data import write_data
from support.families import make_released
from support.faults import stopping_after
from support.formats import starting_from, write_archive
from support.runs import LORA, OFFLOAD, read_lines
from vidllm.artifacts.manifest import FORMAT
from vidllm.cli.pack import pack
from vidllm.config.loading import load_config, to_yaml
from vidllm.export.exporter import export_model

SETTINGS = """
model: {llm: ROOT/llama, tower: ROOT/clip-vision, tower_layer: 1}
video: {max_frames: 4}
data: {train: [{path: ROOT/data/train.json}], workers: 1}
train: {steps: 4, batch_size: 3, precision: fp32, warmup: 1, eps: 1e-5, lr: {connector: 1e-2, llm: 3e-3}}
log: {tensorboard: false}
"""
FAMILY = ["model={init_from: ROOT/qwen3_vl, lora: {rank: 2, tower: true}, add_tokens: [<t0>, it is]}", "video={}"]
RUNS = {
    "full": [*OFFLOAD, "train.lr.tower=1e-3", "data.train.0.path=ROOT/frame-shards"],
    "lora": [LORA, "zero.stage=2", "model.connector={type: llama_vid, bert: ROOT/bert, queries: 2}"],
    "connector": [
        *("train.lr.llm=null", "zero.stage=0", "data.train.0.path=ROOT/video-shards"),
        "model.connector={type: perceiver, tokens: 2, clip_frames: 2, layers: 1, heads: 1}",
    ],
    "family": [*FAMILY, "train.lr.tower=1e-3", "data.train.0.path=ROOT/family-shards"],
}
EXPORTS = {"stock": ("full", False), "bundle": ("lora", False), "adapter": ("lora", True)}
EXPORTS |= {"family-merged": ("family", False), "family-adapter": ("family", True)}


def write(root, scratch, group):
    def configure(*overrides):
        return load_config(scratch / "run.yaml", [override.replace("ROOT", str(root)) for override in overrides])

    def train(config, patch=None):
        group.run(ranks.train, config, patch)
        return [(row["loss"], row["grad_norm"]) for row in read_lines(config.output_dir / "metrics.jsonl")]

    for name in ("llama", "clip-vision", "bert"):
        tiny.make_model(name, root / name)
    make_released("qwen3_vl", root / "qwen3_vl")
    write_data(root / "data")
    (scratch / "run.yaml").write_text(SETTINGS.replace("ROOT", str(root)))
    pack(configure(), root / "video-shards", frames=False, shard_size=3)
    pack(configure(), root / "frame-shards", frames=True, shard_size=3)
    pack(configure(*FAMILY), root / "family-shards", frames=True, shard_size=3)

    losses = {}
    for name, overrides in RUNS.items():
        losses[name] = train(configure(*overrides, f"output_dir={scratch / name}"))
        config = configure(*overrides, f"output_dir={root / name}")
        train(config, partial(stopping_after, 2))
        shutil.rmtree(root / name / "ranks")
    (root / "config.yaml").write_text(to_yaml(configure(f"output_dir={root / 'new'}")))
    for name, (run, adapter) in EXPORTS.items():
        export_model(root / run, root / name, adapter)
        losses[name] = train(starting_from(root, name, scratch / name))
    (root / "about.json").write_text(json.dumps({"root": str(root), "losses": losses}))


if __name__ == "__main__":
    write_archive(f"format-{FORMAT}", write, 2)
