"""Simulate the time that ranks lose to waiting and dummy micro-batches, with the real sampler, balancing and packing.

Durations are log-normal, with a median of 20 s; 1 in 20 videos is over 100 s. A tenth of the samples are text.
The balancer knows each sample's length, as it does from the files' headers, but is a frame off for 1 video in 10.
A micro-step takes as long as the slowest rank's tower and then the slowest rank's LLM, by the 1.5B workload's FLOPs.

The second table has sequence parallelism and communication, at the published rates of a cluster of H100s. Nothing of
that overlaps with computing: neither the exchanges around attention, nor ZeRO-3's gathering and reducing.
"""

from types import SimpleNamespace

import numpy as np
import workloads

from vidllm.data.batching.balancing import balance_across_ranks
from vidllm.data.batching.packing import pack
from vidllm.data.batching.sampler import GlobalBatchSampler, SourceInfo
from vidllm.model.ops.sequence_parallel import head_shares
from vidllm.types import AttentionLayout

SAMPLES, PER_RANK, STEPS = 200_000, 8, 30
FLOPS = workloads.flops("1.5b")
HIDDEN, _, LAYERS, HEADS, KEY_HEADS, _ = workloads.LLMS["1.5b"]
WEIGHT_BYTES = 2 * 1.54e9
RATE = 480e12
"""The FLOP/s of the `short` benchmark."""
NVLINK, NETWORK, LATENCY = 450e9, 8 * 50e9, 20e-6
"""Bytes a second in one direction: of a GPU in its machine, and of a machine's eight links of 400 Gbit/s."""


def micro_batch_seconds(batch: list[SimpleNamespace], split: int, random: np.random.RandomState) -> list[float]:
    """Return how long a sequence group takes over a micro-batch: in the tower, in the LLM, and in its exchanges."""
    lengths, frames = [len(example.input_ids) for example in batch], np.zeros(split)
    for example in batch:
        frames += np.roll(np.diff(example.frames * np.arange(split + 1) // split), random.randint(split))
    tokens = max(frames.max() * workloads.TOKENS_PER_FRAME, sum(lengths) / split)
    heads, key_heads = (max(map(len, own)) for own in zip(*head_shares(HEADS, KEY_HEADS, split), strict=True))
    llm = FLOPS.per_token * tokens + FLOPS.per_squared_length * sum(n**2 for n in lengths) * heads / HEADS
    # Queries, keys, values and outputs go each way once, and so do their gradients.
    received = 2 * sum(lengths) * 2 * (heads + key_heads) * HIDDEN // HEADS * 2 * (split - 1) / split
    exchanges = LAYERS * (received / NVLINK + 4 * LATENCY) if split > 1 else 0
    return [FLOPS.per_frame * frames.max() / RATE, llm / RATE, exchanges]


def lost(ranks: int, max_frames: int, max_tokens: int, balanced: bool, split: int = 1, links: bool = False) -> float:
    """Return the share of the time that is not useful work. With `links`, communication counts."""
    random, groups, limit = np.random.RandomState(0), ranks // split, max_tokens * split
    frames = np.clip(random.lognormal(np.log(20), 1, SAMPLES).round(), 1, max_frames) * (random.rand(SAMPLES) > 0.1)
    lengths = (frames * workloads.TOKENS_PER_FRAME + random.lognormal(np.log(150), 0.7, SAMPLES)).astype(int)
    errors = random.choice([-1, 0, 1], SAMPLES, p=[0.05, 0.9, 0.05]) * (frames > 1)
    guesses = lengths + workloads.TOKENS_PER_FRAME * errors
    sampler = GlobalBatchSampler([SourceInfo(SAMPLES)], PER_RANK * ranks, 0, True, STEPS, None)
    # Each micro-step gathers the weights twice and reduces their gradients once.
    sharding = 3 * (WEIGHT_BYTES / (NETWORK if ranks > 8 else NVLINK) + LAYERS * LATENCY)
    useful = spent = 0.0
    for step in range(1, STEPS + 1):
        numbers = np.array(sampler.indices(step))
        by_group = [dict.fromkeys(numbers[group::groups], 0) for group in range(groups)]
        if balanced:
            costs = [FLOPS.of_layout(frames[n], AttentionLayout((guesses[n],)), 0) for n in numbers]
            plan = balance_across_ranks(costs, guesses[numbers].tolist(), groups, limit)
            by_group = [
                {numbers[i]: batch for batch, batches in enumerate(plan) for i in batches[group]}
                for group in range(groups)
            ]
        seconds = np.zeros((groups, 64, 3))
        for group, own in enumerate(by_group):
            examples = [SimpleNamespace(input_ids=range(lengths[n]), frames=frames[n]) for n in own]
            for number, batch in enumerate(pack(examples, limit, list(own.values()))):
                seconds[group, number] = micro_batch_seconds(batch, split, random)
        useful += (
            FLOPS.of_layout(frames[numbers].sum(), AttentionLayout(tuple(lengths[numbers].tolist())), 0) / RATE / ranks
        )
        towers, llms = seconds[..., 0].max(0), (seconds[..., 1] + links * seconds[..., 2]).max(0)
        spent += towers.sum() + llms.sum() + links * sharding * np.count_nonzero(llms)
    return 1 - useful / spent


if __name__ == "__main__":
    print("| max_frames | max_tokens | Ranks | Round-robin | vidllm |\n|---|---|---|---|---|")
    for limits in [(32, 32768), (64, 16384), (64, 32768), (128, 32768), (256, 65536)]:
        for count in (8, 64, 512):
            figures = " | ".join(f"{lost(count, *limits, balanced):.1%}" for balanced in (False, True))
            print(f"| {limits[0]} | {limits[1]} | {count} | {figures} |", flush=True)
    print("\n| sequence_parallel, at 256 frames | 8 ranks | 64 ranks | 512 ranks |\n|---|---|---|---|")
    for size in (1, 2, 4, 8):
        figures = " | ".join(f"{lost(count, 256, 65536, True, size, links=True):.1%}" for count in (8, 64, 512))
        print(f"| {size} | {figures} |", flush=True)
