"""Greedy generation under sequence parallelism. Each rank keeps the keys and values of its own heads alone."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from vidllm.data.batching.packing import dummy_micro_batch
from vidllm.distributed import collectives
from vidllm.model.ops.kv_cache import KVCache
from vidllm.pipeline.loaded_model import LoadedModel
from vidllm.types import IGNORE_INDEX, AttentionLayout, MicroBatch
from vidllm.vision.features import RememberedFeatures


def generate_split(
    loaded: LoadedModel, prompts: MicroBatch, features: RememberedFeatures, limit: int
) -> list[list[int]]:
    """Collective. Return the tokens of an answer to each prompt of a whole micro-batch, without its stop token."""
    stop_ids = loaded.processor.chat.stop_ids
    cache = KVCache(prompts.attention.lengths)
    ends = np.cumsum(prompts.attention.lengths) - 1
    batch = prompts
    answers: list[list[int]] = [[] for _ in prompts.samples]
    for count in range(1, limit + 1):
        is_open = not all(set(answer) & set(stop_ids) for answer in answers)
        if not collectives.any_rank(is_open):  # Under ZeRO-3 all ranks call the model until every answer has ended.
            break
        part = loaded.preparer.own_part(_predicting_at_ends(batch)) if is_open else dummy_micro_batch()
        ids = loaded.model.next_tokens(part, features(part.visual_inputs), cache, loaded.choose_policy)
        if is_open:
            answers = [[*answer, id_] for answer, id_ in zip(answers, ids, strict=True)]
            batch = _one_token_each(ids, prompts.position_ids[..., ends] + count)
    return [list(takewhile(lambda id_: id_ not in stop_ids, answer)) for answer in answers]


def _predicting_at_ends(batch: MicroBatch) -> MicroBatch:
    ends = np.cumsum(batch.attention.lengths) - 1
    targets = np.full(len(ends), IGNORE_INDEX)
    return replace(batch, logit_positions=ends, target_ids=targets, label_counts=(1,) * len(ends))


def _one_token_each(ids: Sequence[int], positions: np.ndarray) -> MicroBatch:
    layout = AttentionLayout((1,) * len(ids))
    return replace(dummy_micro_batch(), input_ids=np.array(ids), position_ids=positions, attention=layout)
