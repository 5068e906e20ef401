"""Checks of the generator and of its attention, which run on the CPU and on a GPU."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch

from support.data import llava_row, read
from vidllm.artifacts.manifest import Manifest
from vidllm.data.media.reader import LocalReader
from vidllm.families.defaults import resolve_run
from vidllm.model.ops.range_attention import Pool, range_attention
from vidllm.pipeline.loaded_model import load_whole
from vidllm.pipeline.media_loader import MediaLoader

ASKED = [
    ("3s.mp4", "<video>\nwhat is in the video?"),
    ("3s.mp4", "<video>\nwhat is"),
    ("", "why?"),
    ("9s.mp4", "what is it?\n<video>"),
    ("3s.mp4", "<video>\nhow many red ball moves, and then a blue ball moves?"),
    ("3s.mp4", "<video>\nwhat is"),
]


def loaded_from(config, device="cpu", dtype=None):
    config, family = resolve_run(config)
    manifest = Manifest(kind="checkpoint", model=family.spec, video=config.video.kept(), precision="fp32")
    return load_whole(manifest, torch.device(device), dtype, config)


def prompts_of(loaded, data, asked=ASKED):
    """Return the prompts of these questions. Those on one video have the same visual input."""
    (file := Path(tempfile.mkdtemp()) / "asked.json").write_text(
        json.dumps([llava_row(0, *one, "red") for one in asked])
    )
    loader = MediaLoader(loaded.processor, LocalReader())
    return [loader.conversations(sample.as_prompt())[0] for sample in read(file, media_root=str(data))]


def check_range_attention(seed, device="cpu", dtype=torch.float32, tolerance=1e-5, longest=400):
    """Draw a tree of sequences, and compare each query with plain attention over the keys that it should read."""
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    key_heads, group, width, value_width = [(2, 2, 16, 16), (3, 3, 24, 8), (1, 7, 128, 128), (2, 1, 256, 256)][seed % 4]
    queries, softcap, window = rng.integers(1, longest // 2), [None, 3.0][seed % 8 == 5], [None, 37, 1][seed % 3]

    def draw(*shape):
        return torch.randn(*shape, generator=generator).to(dtype)

    pools, ranges = [], []
    for level in range(3):
        lengths = rng.integers(level == 2, longest // (1 + 4 * level), rng.integers(1, 6)) + np.array(level == 0)
        lengths[0] += 1
        ends, chosen = lengths.cumsum(), np.sort(rng.integers(len(lengths), size=queries))
        ranges.append([(ends - lengths)[chosen], ends[chosen]])
        pools.append(Pool(draw(ends[-1], key_heads, width), draw(ends[-1], key_heads, value_width)))
    query, ranges = draw(queries, key_heads * group, width), torch.tensor(np.array(ranges), dtype=torch.int32)
    on_device = [Pool(*(tensor.to(device) for tensor in pool)) for pool in pools]
    found = range_attention(query.to(device), on_device, ranges.to(device), 0.2, softcap, window).cpu()
    for index in range(queries):
        parts = [[t[start:end] for t in pool] for pool, (start, end) in zip(pools, ranges[..., index], strict=True)]
        keys, values = (
            torch.cat(t)[-(window or 10**9) :].double().repeat_interleave(group, 1) for t in zip(*parts, strict=True)
        )
        scores = torch.einsum("hw,khw->hk", query[index].double(), keys) * 0.2
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        expected = torch.einsum("hk,khw->hw", scores.softmax(-1), values)
        assert (found[index] - expected).norm() <= tolerance * expected.norm(), (seed, index)
