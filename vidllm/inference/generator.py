"""Prefill a batch's prompts once, and go on from there: to generate answers, and to score given ones.

Prompts on the same video share a *prefix*, which goes through the LLM once and is stored once. All that follows it is
text, which reads the prefix's keys from the cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from vidllm.compat.torch import to_device
from vidllm.data.batching.packing import collate, dummy_micro_batch, predicting_at_ends, text_micro_batch
from vidllm.data.batching.prefix_sharing import common_length, first_predicting
from vidllm.model.generation.completions import Completion, Stopping
from vidllm.model.generation.fallback import generate_padded
from vidllm.model.generation.loop import DecodingLoop, Prompts
from vidllm.model.generation.sampling import AnswerKey, Decoding, Sampler
from vidllm.model.ops.kv_cache import AnswerCache, KVCache
from vidllm.model.ops.range_attention import has_range_kernel
from vidllm.pipeline.loaded_model import LoadedModel
from vidllm.types import IGNORE_INDEX, Example, MicroBatch
from vidllm.vision.features import Inputs

_SCORED_LOGITS = 1 << 26
"""How many logits one pass of scoring may make, unless a single answer has more."""
_SCORED_TOKENS = 8192


class _Prefill(NamedTuple):
    cache: KVCache
    logits: torch.Tensor  # [sequences, vocabulary]; those after each one's last token


class Generator:
    """Generates and scores answers to a batch of prompts. Its methods are collective among `loaded.peers`."""

    def __init__(
        self,
        loaded: LoadedModel,
        prompts: Sequence[Example],
        scored: Sequence[Example] = (),
        features: Callable[[Inputs], list[torch.Tensor]] | None = None,
    ) -> None:
        """`scored` are labelled examples that will be scored. The prefixes end where those can go on from them."""
        self._loaded = loaded
        self._features = features or loaded.remembered_features
        self._prompts = prompts
        self._prefixes: dict[object, Example] = {}
        for prompt in prompts:
            prefix = self._prefixes.setdefault(self._key(prompt), prompt)
            self._prefixes[self._key(prompt)] = _beginning(prefix, common_length(prefix, prompt))
        for example in scored:
            prefix = self._prefixes.get(self._key(example), example)
            if prefix is not example and first_predicting(example) + 1 >= example.media_end:
                self._prefixes[self._key(example)] = _beginning(prefix, _usable_length(prefix, example))
        self._numbers = {key: number for number, key in enumerate(self._prefixes)}

    @property
    def prefix_tokens(self) -> int:
        """How many tokens the prefill stores. Not collective."""
        return sum(len(prefix.input_ids) for prefix in self._prefixes.values())

    @property
    def is_prefilled(self) -> bool:
        """Whether the prefill has been made. The first method that needs it makes it. Not collective."""
        return "_prefill" in vars(self)

    def continues_a_prefix(self, example: Example) -> bool:
        """Say whether `log_probs` can take a labelled example. Not collective."""
        prefix = self._prefixes.get(self._key(example))
        return prefix is not None and _usable_length(prefix, example) == len(prefix.input_ids)

    @torch.no_grad()
    def generate(self, decoding: Decoding, stopping: Stopping, copies: int = 1, step: int = 0) -> list[Completion]:
        """Return so many answers to the first prompt, then to the second, and so on.

        An answer's draws follow from the seed, `step`, its sample's number and which copy it is.
        """
        model = self._loaded.model
        peers = self._loaded.peers
        keys = [AnswerKey(step, prompt.sample.number, copy) for prompt in self._prompts for copy in range(copies)]
        # A rank with no prompt makes its passes with one answer that has ended.
        answers = [Completion() for _ in keys] or [Completion(has_ended=True)]
        sampler = Sampler(decoding, keys or [AnswerKey(0, 0, 0)], model.device)
        if model.fast_path.own_attention:
            prompts = self._prefilled_prompts(copies)
            can_replay = model.fast_path.replays and not self._loaded.is_sharded
            replays = can_replay and has_range_kernel(model.chunked.dummy_features)
            next_logits = self._next_logits_in_parts if self._loaded.dims.sequence else model.next_logits
            DecodingLoop(next_logits, prompts, sampler, stopping, replays).run(answers, peers.any)
        else:
            batch = _collated([prompt for prompt in self._prompts for _ in range(copies)])
            features = self._features(batch.visual_inputs)
            generate_padded(model, batch, features, answers, sampler, stopping, peers.size > 1)
        return answers[: len(keys)]

    @torch.no_grad()
    def log_probs(self, examples: Sequence[Example]) -> list[torch.Tensor]:
        """Return the log-probabilities of the label tokens of each example, which must continue a prefix."""
        model = self._loaded.model
        prefill = self._prefill
        parents = [self._numbers[self._key(example)] for example in examples]
        starts = [prefill.cache.lengths[parent] for parent in parents]
        rests = list(map(_scored_rest, examples, starts))
        # A label right after the prefix needs no pass: the prefill has its logits.
        firsts = np.array([example.labels[start] for example, start in zip(examples, starts, strict=True)], np.int64)
        places = to_device(np.array([parents, firsts.clip(0)], np.int64), model.device)
        of_firsts = prefill.logits.float().log_softmax(-1)[places[0], places[1]].cpu()
        found = [of_firsts[index : index + int(first != IGNORE_INDEX)] for index, first in enumerate(firsts)]
        for indices in self._loaded.peers.in_step(_passes(rests, prefill.logits.shape[1]), []):
            batch = _joined([rests[index] for index in indices]) if indices else dummy_micro_batch()
            continued = [parents[index] for index in indices] or [0]
            cache = KVCache(batch.attention.lengths, model.device, prefill.cache, continued, is_kept=False)
            output = model(self._loaded.preparer.own_part(batch), [], self._loaded.choose_policy, cache)
            for index, values in zip(indices, output.log_probs.cpu().split(batch.label_counts), strict=False):
                found[index] = torch.cat([found[index], values])
        return found

    @cached_property
    def _prefill(self) -> _Prefill:
        batch = _collated(list(self._prefixes.values()))
        cache = KVCache(batch.attention.lengths, self._loaded.model.device)
        return _Prefill(cache, self._logits(predicting_at_ends(batch), cache))

    def _prefilled_prompts(self, copies: int) -> Prompts:
        """Return where each answer starts, after a pass for what the prompts have beyond their prefixes."""
        cache, logits = self._prefill
        sequences = [self._numbers[self._key(prompt)] for prompt in self._prompts]
        starts = [cache.lengths[sequence] for sequence in sequences]
        each = zip(self._prompts, starts, strict=True)
        rests = [_Text(prompt.input_ids[start:], prompt.position_ids[..., start:]) for prompt, start in each]
        longer = [index for index, rest in enumerate(rests) if len(rest.ids)]
        logits = logits[sequences or [0]]
        needs_pass = self._loaded.peers.any(bool(longer))
        if longer:
            batch = predicting_at_ends(_joined(rests))
            cache = KVCache(batch.attention.lengths, logits.device, cache, sequences)
            logits[longer] = self._logits(batch, cache)
            sequences = list(range(len(rests)))
        elif needs_pass:
            self._logits(dummy_micro_batch(), None)
        if not self._prompts:
            return Prompts(cache, [0], logits, np.ones(1, np.int64))
        positions = np.stack([prompt.position_ids[..., -1] for prompt in self._prompts], -1).repeat(copies, -1)
        return Prompts(cache, np.repeat(sequences, copies).tolist(), logits.repeat_interleave(copies, 0), positions)

    def _logits(self, batch: MicroBatch, cache: KVCache | AnswerCache | None) -> torch.Tensor:
        part = self._loaded.preparer.own_part(batch)
        return self._loaded.model.logits(part, self._features(part.visual_inputs), self._loaded.choose_policy, cache)

    def _next_logits_in_parts(self, ids: torch.Tensor, positions: torch.Tensor, cache: AnswerCache) -> torch.Tensor:
        """Make a pass under sequence parallelism, where the host deals the tokens out to the ranks."""
        return self._logits(text_micro_batch(ids.cpu().numpy(), positions.cpu().numpy(), [1] * len(ids)), cache)

    def _key(self, example: Example) -> object:
        """Return what is equal in the examples that share a prefix. Those of text alone share only within a sample."""
        if example.media_end:
            return self._loaded.sharing.opening(example)
        return example.sample.number, example.input_ids[0]


class _Text(NamedTuple):
    """Tokens that follow a prefix."""

    ids: np.ndarray
    positions: np.ndarray
    targets: np.ndarray = np.empty(0, np.int64)
    """If they are scored, the label after each."""


def _collated(examples: Sequence[Example]) -> MicroBatch:
    return collate(examples) if examples else dummy_micro_batch()


def _beginning(example: Example, length: int) -> Example:
    """Return an example's first tokens, which must hold all its visual ones."""
    ids = example.input_ids[:length]
    return replace(
        example, input_ids=ids, labels=example.labels[:length], position_ids=example.position_ids[..., :length]
    )


def _usable_length(prefix: Example, example: Example) -> int:
    """Return how much of a prefix a labelled example can go on from: what it has too, before its first label."""
    return min(common_length(prefix, example), first_predicting(example) + 1)


def _scored_rest(example: Example, start: int) -> _Text:
    """Return an example's tokens from `start` on, up to the last one that predicts a label."""
    end = np.flatnonzero(example.labels != IGNORE_INDEX)[-1]
    return _Text(
        example.input_ids[start:end], example.position_ids[..., start:end], example.labels[start + 1 : end + 1]
    )


def _joined(texts: Sequence[_Text]) -> MicroBatch:
    ids, positions, targets = (np.concatenate(arrays, -1) for arrays in zip(*texts, strict=True))
    return replace(
        text_micro_batch(ids, positions, [len(text.ids) for text in texts]),
        logit_positions=np.flatnonzero(targets != IGNORE_INDEX),
        target_ids=targets[targets != IGNORE_INDEX],
        label_counts=tuple(int((text.targets != IGNORE_INDEX).sum()) for text in texts),
    )


def _passes(texts: Sequence[_Text], vocabulary: int) -> list[list[int]]:
    """Return the indices of the texts that each pass scores. Passes are bounded, so memory does not grow with them."""
    passes: list[list[int]] = []
    used = 0.0
    for index, text in enumerate(texts):
        share = max(len(text.ids) / _SCORED_TOKENS, (text.targets != IGNORE_INDEX).sum() * vocabulary / _SCORED_LOGITS)
        if not share:
            continue
        if not passes or used + share > 1:
            passes.append([])
            used = 0
        passes[-1].append(index)
        used += share
    return passes
