"""Run a loaded model without training it: for log-probabilities, for answers, and for the odds of possible answers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import torch
from transformers import TextStreamer

from vidllm.data.batching.packing import collate, concatenate, dummy_micro_batch, pack
from vidllm.distributed import collectives
from vidllm.errors import BadSample
from vidllm.inference.alternatives import alternatives, shares
from vidllm.inference.split_generation import generate_split
from vidllm.model.decoding import Decoding
from vidllm.model.video_llm import greedy_decoding
from vidllm.pipeline.loaded_model import LoadedModel
from vidllm.pipeline.ordered_loader import Question
from vidllm.types import Example, MicroBatch, Sample
from vidllm.vision.features import RememberedFeatures

PossibleAnswers = Callable[[Sample], Mapping[str, str]]
"""Gives by their names the few answers that a sample may have, or none."""
_GREEDY = Decoding()


class Runner:
    """Runs a model on batches of questions, and encodes each video once. Among ranks, every method is collective."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded = loaded
        self._features = RememberedFeatures(loaded.features)

    def log_probs(self, questions: Sequence[Question]) -> tuple[torch.Tensor, MicroBatch]:
        """Return the log-probability of each label token, and the micro-batch that has them."""
        return self._run(self.loaded.sharing.sequences([question.conversations for question in questions]))

    def probabilities(
        self, questions: Sequence[Question], possible_answers: PossibleAnswers, answers: Sequence[str | None]
    ) -> list[dict[str, float]]:
        """Return how likely each possible answer to each question is, among those, given what `answers` gave."""
        each = [
            self._alternatives(question.prompt, possible_answers(question.sample), answer)
            for question, answer in zip(questions, answers, strict=True)
        ]
        sequences = self.loaded.sharing.sequences([(example,) for found in each for example in found.values()])
        sums: dict[int, float] = {}
        for parts in collectives.pad_to_longest_rank(pack(sequences, self.loaded.preparer.max_tokens), []):
            log_probs, batch = self._run(parts)
            totals = torch.stack([tokens.sum() for tokens in log_probs.split(batch.label_counts)]).tolist()
            sums.update(zip(map(id, batch.samples), totals, strict=False))
        return [shares(found, [sums[id(example.sample)] for example in found.values()]) for found in each]

    @torch.no_grad()
    def answers(
        self, prompts: Sequence[Example], limit: int, decoding: Decoding = _GREEDY, streamer: TextStreamer | None = None
    ) -> list[str]:
        """Return an answer of up to `limit` tokens to each prompt, with any white space around it."""
        batch = collate(prompts) if prompts else dummy_micro_batch()
        chat = self.loaded.processor.chat
        if self.loaded.dims.sequence:
            generated = generate_split(self.loaded, batch, self._features, limit)
        else:
            generated = self.loaded.model.generate(
                batch,
                self._features(batch.visual_inputs),
                greedy_decoding(chat.stop_ids, limit),
                streamer=streamer,
                # A rank whose answers have ended then keeps calling the model until all have.
                synced_gpus=self.loaded.is_sharded and self.loaded.dims.replicas > 1,
                **decoding.options([prompt.sample.number for prompt in prompts]),
            )
        return [chat.decode(ids, strip=False) for ids in generated[: len(prompts)]]

    @torch.no_grad()
    def _run(self, sequences: Sequence[MicroBatch]) -> tuple[torch.Tensor, MicroBatch]:
        batch = self.loaded.preparer.own_part(concatenate(sequences)) if sequences else dummy_micro_batch()
        return self.loaded.model(batch, self._features(batch.visual_inputs), self.loaded.choose_policy).log_probs, batch

    def _alternatives(self, prompt: Example, possible: Mapping[str, str], said: str | None) -> dict[str, Example]:
        with suppress(BadSample):  # The other ranks are about to run the model, so it is too late to drop the sample.
            return alternatives(self.loaded.processor, prompt, possible, said)
        return {}
