"""The `generate` workload: vidllm's generator and transformers', on Qwen3-VL-2B's shapes with random weights.

Eight videos each get eight sampled answers of 256 tokens. Both sides start from decoded frames, and each is timed after
a rehearsal. A decoding step is the whole time less that of a single token, over the other 255. transformers copies a
video's keys for each answer, so it takes a few videos a call, with those of like lengths together.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import pretrained_workloads
import torch
import transformers as tf
import videos
import workloads
from peer_decoding import cudnn_for_the_prefill_alone
from transformers.video_utils import VideoMetadata

from vidllm.config import SourceConfig
from vidllm.data.dataset import Dataset
from vidllm.data.media.reader import LocalReader
from vidllm.families.loading import open_model
from vidllm.inference.generator import Generator
from vidllm.model.generation.completions import Stopping
from vidllm.model.generation.sampling import Decoding
from vidllm.pipeline.loaded_model import LoadedModel, load_whole
from vidllm.pipeline.media_loader import load_alone
from vidllm.types import Example

COPIES = 8
TOKENS = 256
REHEARSED_TOKENS = 8
STATIC_TOKENS = 13
"""With a static cache every step does the same work, so only these are timed, and the rest follow from them."""
PEERS = ["static:2", "dynamic:1"]
"""transformers' cache, and its videos a call. With a static cache it compiles the step, and replays it as a graph.

With a dynamic one, several videos need a mask, and so get a kernel that is slow for single queries.
"""


def seconds_of(work: Callable[[int], object], tokens: int) -> float:
    began = time.perf_counter()
    work(tokens)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def report(name: str, work: Callable[[int], object], tokens: int, timed_tokens: int) -> None:
    work(REHEARSED_TOKENS)
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    first = seconds_of(work, 1)
    step = (seconds_of(work, timed_tokens) - first) / (timed_tokens - 1)
    peak = torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_available() else 0
    print(f"| {name} | {first + step * (tokens - 1):.2f} | {1000 * step:.1f} | {peak:.1f} |", flush=True)


def ours(loaded: LoadedModel, prompts: list[Example], tokens: int) -> None:
    vars(loaded).pop("remembered_features", None)  # So that the tower's time counts, as it does for the peer.
    Generator(loaded, prompts).generate(Decoding(temperature=1, seed=0), Stopping((), tokens), COPIES)


def peer_inputs(folder: Path, prompts: list[Example], device: torch.device) -> Any:
    processor = tf.AutoProcessor.from_pretrained(folder)
    texts = []
    frames = []
    metadata = []
    for prompt in prompts:
        with av.open(str(prompt.sample.media[0].files[0])) as video:
            decoded = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
        indices = [round(moment * videos.RATE) for moment in prompt.visual_inputs[0].plan.times]
        frames.append(decoded[indices])
        metadata.append(VideoMetadata(len(decoded), videos.RATE, frames_indices=indices))
        question = prompt.sample.question.replace("<video>", "").strip()
        turn = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": question}]}
        texts.append(processor.apply_chat_template([turn], add_generation_prompt=True))
    options = {"padding": True, "padding_side": "left", "size": {"shortest_edge": 4096, "longest_edge": 10**9}}
    inputs = processor(
        text=texts, videos=frames, video_metadata=metadata, do_sample_frames=False, return_tensors="pt", **options
    )
    return inputs.to(device)


def peer(model: Any, batches: list[Any], cache: str, tokens: int) -> None:
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "cache_implementation": cache}
    with cudnn_for_the_prefill_alone() if cache == "dynamic" else nullcontext():
        for inputs in batches:
            model.generate(**inputs, **options, do_sample=True, top_k=0, num_return_sequences=COPIES)


def report_peer(cache: str, size: int, model: Any, folder: Path, prompts: list[Example], tokens: int) -> None:
    by_length = sorted(prompts, key=lambda prompt: -len(prompt.input_ids))
    title = f"transformers, {cache} cache, videos a call: {size}"
    batches = [peer_inputs(folder, by_length[i : i + size], model.device) for i in range(0, len(prompts), size)]
    visual_tokens = sum((inputs["input_ids"] == model.config.video_token_id).sum() for inputs in batches)
    assert visual_tokens == sum(prompt.num_visual_tokens for prompt in prompts)
    # A static cache has this size from the first call on, so that a short rehearsal compiles all.
    model._previous_max_cache_length = len(by_length[0].input_ids) + tokens
    try:
        report(
            title,
            partial(peer, model, batches, cache),
            tokens,
            min(tokens, STATIC_TOKENS) if cache == "static" else tokens,
        )
    except torch.OutOfMemoryError:
        print(f"| {title} | Out of memory | | |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "vidllm-bench")
    parser.add_argument("--peers", nargs="*", default=PEERS, metavar="CACHE:VIDEOS", help="transformers' settings")
    parser.add_argument("--toy", action="store_true", help="try the benchmark itself on a tiny model, with no GPU")
    args = parser.parse_args()
    if not args.toy and not torch.cuda.is_available():
        sys.exit("The benchmark needs a GPU. To try it without one, add --toy.")
    args.work.mkdir(parents=True, exist_ok=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    seconds = [1, 2] if args.toy else workloads.mixed_steps(1)[0]
    tokens = 4 if args.toy else TOKENS
    folder = pretrained_workloads.make_model(args.work, "qwen3-vl-2b", args.toy)
    annotations = videos.make_data(args.work, "generate", seconds, web=False, questions=1, pairs=False)
    manifest = open_model(folder)
    manifest.video.max_tokens = 10**6
    loaded = load_whole(manifest, device)
    samples = Dataset([SourceConfig(path=str(annotations))], 0, "data")
    prompts = [load_alone(loaded.processor, sample.as_prompt(), LocalReader())[0] for sample in samples]
    print(f"The prompts have {sum(prompt.num_visual_tokens for prompt in prompts):,} visual tokens.\n")
    print("| Generator | Seconds | Milliseconds a decoding step | Peak GiB |\n|---|---|---|---|")
    report("vidllm", partial(ours, loaded, prompts), tokens, tokens)
    del loaded
    if not args.peers:
        return
    model = tf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    for cache, size in (setting.split(":") for setting in args.peers):
        report_peer(cache, int(size), model, folder, prompts, tokens)


if __name__ == "__main__":
    main()
