"""Generate with transformers' own loop, for an LLM that does not run vidllm's attention."""

from collections.abc import Sequence

import torch
from transformers import GenerationConfig, LogitsProcessorList

from vidllm.model.generation.completions import Completion, Stopping
from vidllm.model.generation.sampling import Sampler
from vidllm.model.video_llm import Features, VideoLLM
from vidllm.types import MicroBatch


def generate_padded(
    model: VideoLLM,
    prompts: MicroBatch,
    features: Features,
    answers: Sequence[Completion],
    sampler: Sampler,
    stopping: Stopping,
    in_lockstep: bool,
) -> None:
    """Extend an answer to each prompt. `in_lockstep`, this is collective, and goes on until all ranks are done."""

    def choose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        ids, odds = sampler(logits)
        stopping.extend(answers, ids.tolist(), odds.tolist())
        return torch.zeros_like(logits).scatter_(1, ids[:, None], 1)

    stop_ids = list(stopping.stop_ids)
    greedy = GenerationConfig(
        do_sample=False,
        use_cache=True,
        max_new_tokens=stopping.limit,
        eos_token_id=stop_ids or None,
        pad_token_id=min(stop_ids, default=0),
    )
    with model.padded(prompts, features) as inputs:
        model.llm.generate(
            **inputs, generation_config=greedy, logits_processor=LogitsProcessorList([choose]), synced_gpus=in_lockstep
        )
