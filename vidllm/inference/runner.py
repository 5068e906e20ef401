"""Run a loaded model on questions: for their labels' log-probabilities, for answers, and for possible answers' odds."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import torch

from vidllm.data.batching.packing import collate, concatenate, dummy_micro_batch, pack
from vidllm.errors import BadSample, VidllmError
from vidllm.inference.alternatives import alternatives, shares
from vidllm.inference.generator import Generator
from vidllm.model.activations.policy import free_memory
from vidllm.model.generation.completions import Stopping
from vidllm.model.generation.sampling import Decoding
from vidllm.model.llm import cached_elements
from vidllm.pipeline.loaded_model import LoadedModel
from vidllm.pipeline.ordered_loader import Question
from vidllm.types import Example, MicroBatch, Sample

PossibleAnswers = Callable[[Sample], Mapping[str, str]]
"""Gives by their names the few answers that a sample may have, or none."""
_GREEDY = Decoding()


class Runner:
    """Runs a model on one batch of questions, with one prefill. Every method is collective among `loaded.peers`."""

    def __init__(self, loaded: LoadedModel, questions: Sequence[Question]) -> None:
        self._loaded = loaded
        self._questions = questions
        self._conversations = [e for one in questions if one.sample.has_answer for e in one.conversations]
        prompts = [question.prompt for question in questions]
        self._generator = Generator(loaded, prompts, self._conversations)

    def log_probs(self) -> tuple[torch.Tensor, MicroBatch]:
        """Return the log-probability of each label token, on the CPU, and a micro-batch that has them in that order."""
        found = self._score(self._conversations)
        return (torch.cat(found), collate(self._conversations)) if found else (torch.zeros(1), dummy_micro_batch())

    def answers(
        self, limit: int, decoding: Decoding = _GREEDY, on_token: Callable[[int], None] | None = None
    ) -> list[str]:
        """Return an answer of up to `limit` tokens to each question, with any white space around it."""
        if limit < 1:
            raise VidllmError(f"max_new_tokens should be 1 or more, not {limit}.")
        chat = self._loaded.processor.chat
        completions = self._generator.generate(decoding, Stopping(chat.stop_ids, limit, on_token))
        return [chat.decode(completion.text_ids, strip=False) for completion in completions]

    def probabilities(self, possible_answers: PossibleAnswers, answers: Sequence[str | None]) -> list[dict[str, float]]:
        """Return how likely each possible answer to each question is, among those, given what `answers` gave."""
        by_question = [
            self._alternatives(question.prompt, possible_answers(question.sample), answer)
            for question, answer in zip(self._questions, answers, strict=True)
        ]
        log_probs = iter(self._score([example for found in by_question for example in found.values()]))
        return [shares(found, [next(log_probs).sum().item() for _ in found]) for found in by_question]

    @cached_property
    def _scores_from_prefill(self) -> bool:
        """Whether the prompts' keys may be kept for scoring. A long video's may fit only when none are."""
        model = self._loaded.model
        elements = self._generator.prefix_tokens * cached_elements(self._loaded.family.llm_config)
        needed = elements * model.chunked.dummy_features.itemsize / self._loaded.dims.split
        is_short = not self._loaded.peers.any(needed > free_memory(model.device) / 2)
        return model.fast_path.packing and (is_short or self._generator.is_prefilled)

    def _score(self, examples: Sequence[Example]) -> list[torch.Tensor]:
        """Return the log-probabilities of each example's label tokens."""
        if not self._loaded.peers.any(bool(examples)):
            return []
        found: dict[int, torch.Tensor] = {}
        if self._scores_from_prefill:
            continuing = list(filter(self._generator.continues_a_prefix, examples))
            found.update(zip(map(id, continuing), self._generator.log_probs(continuing), strict=True))
        others = [example for example in examples if id(example) not in found]
        found.update(zip(map(id, others), self._score_whole(others), strict=True))
        return [found[id(example)] for example in examples]

    @torch.no_grad()
    def _score_whole(self, examples: Sequence[Example]) -> list[torch.Tensor]:
        """Score examples as training does, from their first token on."""
        loaded = self._loaded
        sequences = loaded.sharing.sequences([(example,) for example in examples])
        by_sample: dict[int, torch.Tensor] = {}
        for parts in loaded.peers.in_step(pack(sequences, loaded.preparer.max_tokens), []):
            batch = loaded.preparer.own_part(concatenate(parts)) if parts else dummy_micro_batch()
            output = loaded.model(batch, loaded.remembered_features(batch.visual_inputs), loaded.choose_policy)
            by_sample.update(
                zip(map(id, batch.samples), output.log_probs.cpu().split(batch.label_counts), strict=False)
            )
        return [by_sample[id(example.sample)] for example in examples]

    def _alternatives(self, prompt: Example, possible: Mapping[str, str], said: str | None) -> dict[str, Example]:
        with suppress(BadSample):  # The other ranks are about to run the model, so it is too late to drop the sample.
            return alternatives(self._loaded.processor, prompt, possible, said)
        return {}
