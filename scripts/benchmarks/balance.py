"""Simulate the time that ranks lose to waiting and dummy micro-batches, with the real sampler, balancing and packing.

Durations are log-normal, with a median of 20 s; 1 in 20 videos is over 100 s. A tenth of the samples are text.
The balancer knows each sample's length, as it does from the files' headers, but is a frame off for 1 video in 10.
A micro-step takes as long as the slowest rank's tower and then the slowest rank's LLM, by the 1.5B workload's FLOPs.
"""

from types import SimpleNamespace

import numpy as np
import workloads

from vidllm.data.batching.balancing import balance_across_ranks
from vidllm.data.batching.packing import pack
from vidllm.data.batching.sampler import GlobalBatchSampler, SourceInfo

SAMPLES, PER_RANK, STEPS = 200_000, 8, 30
FLOPS = workloads.flops("1.5b")


def lost(ranks: int, max_frames: int, max_tokens: int, balanced: bool) -> float:
    random = np.random.RandomState(0)
    frames = np.clip(random.lognormal(np.log(20), 1, SAMPLES).round(), 1, max_frames) * (random.rand(SAMPLES) > 0.1)
    text = random.lognormal(np.log(150), 0.7, SAMPLES)
    lengths = (frames * workloads.TOKENS_PER_FRAME + text).astype(int)
    guesses = lengths + workloads.TOKENS_PER_FRAME * random.choice([-1, 0, 1], SAMPLES, p=[0.05, 0.9, 0.05]) * (
        frames > 1
    )
    sampler, useful, spent = (
        GlobalBatchSampler([SourceInfo(SAMPLES)], PER_RANK * ranks, 0, True, STEPS, None),
        0.0,
        0.0,
    )
    for step in range(1, STEPS + 1):
        numbers = np.array(sampler.indices(step))
        by_rank = [dict.fromkeys(numbers[rank::ranks], 0) for rank in range(ranks)]
        if balanced:
            costs = [FLOPS.count(frames[n], [guesses[n]], 0) for n in numbers]
            plan = balance_across_ranks(costs, guesses[numbers].tolist(), ranks, max_tokens)
            by_rank = [
                {numbers[i]: batch for batch, batches in enumerate(plan) for i in batches[rank]}
                for rank in range(ranks)
            ]
        work = np.zeros((ranks, 64, 2))  # The tower's and the LLM's, in each micro-batch of each rank.
        for rank, own in enumerate(by_rank):
            examples = [SimpleNamespace(input_ids=range(lengths[n]), frames=frames[n]) for n in own]
            for number, batch in enumerate(pack(examples, max_tokens, list(own.values()))):
                tower = FLOPS.count(sum(example.frames for example in batch), [], 0)
                work[rank, number] = tower, FLOPS.count(0, [len(example.input_ids) for example in batch], 0)
        useful, spent = useful + work.sum() / ranks, spent + work.max(0).sum()
    return 1 - useful / spent


if __name__ == "__main__":
    print("| max_frames | max_tokens | Ranks | Round-robin | vidllm |\n|---|---|---|---|---|")
    for limits in [(32, 32768), (64, 16384), (64, 32768), (128, 32768), (256, 65536)]:
        for count in (8, 64, 512):
            figures = " | ".join(f"{lost(count, *limits, balanced):.1%}" for balanced in (False, True))
            print(f"| {limits[0]} | {limits[1]} | {count} | {figures} |", flush=True)
