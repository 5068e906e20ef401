"""What the objectives that train on the model's own answers share: sampling, packing, and a record of the answers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from vidllm.artifacts.atomic import write_lines, writing
from vidllm.artifacts.rollout_files import rollout_file, rollout_steps
from vidllm.config import Config, RolloutSettings, TrainConfig
from vidllm.data.batching.packing import concatenate, pack
from vidllm.data.batching.prefix_sharing import first_predicting
from vidllm.data.processing.conversations import Conversations
from vidllm.data.processing.media_format import UNLIMITED
from vidllm.data.processing.tokenization import ChatFormat, without_tags
from vidllm.distributed import collectives
from vidllm.errors import BadSample
from vidllm.inference.generator import Generator
from vidllm.model.activations.policy import free_memory
from vidllm.model.generation.completions import Completion, Stopping
from vidllm.model.generation.memory import generation_bytes
from vidllm.model.generation.sampling import Decoding
from vidllm.model.video_llm import evaluating
from vidllm.objectives.base import Job, Objective, Step
from vidllm.pipeline.loaded_model import LoadedModel
from vidllm.pipeline.rank_batch import RankBatch
from vidllm.types import Example, MicroBatch, Sample
from vidllm.vision.features import FeatureSource

_SAMPLING_SHARE = 0.7
_SAMPLING_BYTES_ON_CPU = 2 << 30
_MOST_ANSWERS = 512
"""In one call of the generator. A pass over more takes longer in proportion."""


@dataclass
class Rollout:
    """The answers that were sampled for one record."""

    sample: Sample
    """As the data has it, with its own answer if it has one."""
    prompt: Example
    answers: list[Completion]


class RolloutObjective(Objective):
    """An objective whose steps begin by sampling answers."""

    def __init__(self, train: TrainConfig, settings: RolloutSettings) -> None:
        super().__init__(train)
        self._sampling = settings
        self._metrics: dict[str, float] = {}

    def meet(self, config: Config, chat: ChatFormat) -> None:
        self._config = config
        self._chat = chat

    def check(self, split: str, sample: Sample) -> None:
        if split == "eval" and not sample.has_answer:
            raise BadSample("it has no answer, which an evaluation needs.")

    def start(self, job: Job) -> None:
        """Collective. Remove the answers that an earlier job sampled for the steps that will run again."""
        run = job.config.output_dir
        for step in rollout_steps(run) if collectives.rank() == 0 else ():
            if step > job.step:
                with suppress(OSError):
                    rollout_file(run, step).unlink()

    def step_metrics(self) -> dict[str, float]:
        return self._metrics

    def roll_out(self, step: Step, prompts: Sequence[Example], features: FeatureSource) -> list[Rollout]:
        """Collective. Return answers to these prompts, by the model as it is."""
        loaded = step.loaded
        settings = self._sampling
        copies = settings.answers_each
        decoding = Decoding(settings.temperature, settings.top_p, settings.top_k, self._config.seed)
        stopping = Stopping(self._chat.stop_ids, settings.max_new_tokens)
        answers: list[Completion] = []
        step.begin("rollout", "sampling answers")
        with evaluating(loaded.model), loaded.gathered():
            for some in loaded.peers.in_step(_calls(loaded, prompts, settings), []):
                generator = Generator(loaded, some, features=features.features)
                answers += generator.generate(decoding, stopping, copies, step.number)
                del generator  # Its cache must go before the next one comes.
                step.begin("rollout", "sampling answers")
        samples = {sample.number: sample for sample in step.batch.samples}
        return [
            Rollout(samples[prompt.sample.number], prompt, answers[index * copies : (index + 1) * copies])
            for index, prompt in enumerate(prompts)
        ]

    def repacked(self, step: Step, conversations: Sequence[Conversations]) -> RankBatch:
        """Return the step's batch with these conversations in place of those that were loaded."""
        loaded = step.loaded
        alike: dict[object, list[Conversations]] = {}
        for examples in conversations:
            alike.setdefault(examples[0].visual_inputs or examples[0].sample.number, []).append(examples)
        sequences = [sequence for same in alike.values() for sequence in _shared(loaded, same)]
        return step.batch.with_micro_batches(
            loaded, list(map(concatenate, pack(sequences, loaded.preparer.max_tokens)))
        )

    def record(self, step: Step, rollouts: Sequence[Rollout], more: Sequence[list[dict[str, Any]]] = ()) -> None:
        """Collective. Set the metrics of the step's answers, and write those down if that is due.

        `more` has further keys for the line of each answer of each rollout.
        """
        own = rollouts if step.loaded.dims.is_first_of_replica else []
        answers = [answer for rollout in own for answer in rollout.answers]
        sums = [(len(answer.token_ids), not answer.has_ended, sum(answer.entropies)) for answer in answers]
        every = self._config.log.rollouts_every
        is_due = bool(every) and step.number % every == 0
        lines = [
            (rollout.sample.number, self._line(rollout, answer) | (more[index][copy] if more else {}))
            for index, rollout in enumerate(own if is_due else [])
            for copy, answer in enumerate(rollout.answers)
        ]
        by_rank = collectives.all_gather_object((sums, lines), f"the answers of step {step.number}")
        self._metrics = _answer_metrics([row for of_rank, _ in by_rank for row in of_rank])
        if is_due:
            ordered = sorted(chain.from_iterable(of_rank for _, of_rank in by_rank), key=lambda pair: pair[0])
            collectives.run_on_rank0(lambda: self._write(step.number, ordered), "writing the sampled answers")

    def _line(self, rollout: Rollout, answer: Completion) -> dict[str, Any]:
        sample = rollout.sample
        return {
            "id": sample.id,
            "number": sample.number,
            "text": self._chat.decode(answer.text_ids),
            "token_ids": answer.token_ids,
            "ended": answer.has_ended,
            "question": without_tags(sample.question),
            "reference": sample.answer,
            "media": [media.to_json() for media in sample.media],
        }

    def _write(self, step: int, numbered: Sequence[tuple[int, dict[str, Any]]]) -> None:
        file = rollout_file(self._config.output_dir, step)
        with writing(file):
            file.parent.mkdir(exist_ok=True)
            write_lines(file, (line for _, line in numbered))


def _shared(loaded: LoadedModel, conversations: Sequence[Conversations]) -> list[MicroBatch]:
    """Return conversations on the same media in as few sequences as they can share.

    One record's answers share its prompt however long that is, until they alone would fill a micro-batch.
    """
    first = conversations[0][0]
    if any(examples[0].sample.number != first.sample.number for examples in conversations):
        return loaded.sharing.sequences(conversations)
    runs: list[list[Conversations]] = []
    room = 0
    for examples in conversations:
        if examples[0].num_label_tokens > room:
            runs.append([])
            room = max(loaded.preparer.max_tokens or 0, first_predicting(first))
        runs[-1].append(examples)
        room -= examples[0].num_label_tokens
    whole = replace(loaded.sharing, max_tokens=UNLIMITED) if len(conversations) > 1 else loaded.sharing
    return [sequence for run in runs for sequence in whole.sequences(run)]


def _answer_metrics(answers: Sequence[tuple[int, bool, float]]) -> dict[str, float]:
    if not answers:
        return {}
    tokens, cut, entropy = map(sum, zip(*answers, strict=True))
    return {"answer_length": tokens / len(answers), "cut_answers": cut / len(answers), "entropy": entropy / tokens}


def _calls(loaded: LoadedModel, prompts: Sequence[Example], settings: RolloutSettings) -> list[list[Example]]:
    """Collective among the model's peers. Return the prompts in their order, in as few calls as fit."""
    model = loaded.model
    own_budget = _SAMPLING_SHARE * free_memory(model.device) if model.device.type == "cuda" else _SAMPLING_BYTES_ON_CPU
    budget = min(loaded.peers.gather(own_budget)) * loaded.dims.split
    copies = settings.answers_each
    element = model.chunked.dummy_features.itemsize
    calls: list[list[Example]] = []
    room = 0.0
    for prompt in prompts:
        sizes = len(prompt.input_ids), copies, settings.max_new_tokens
        needed = generation_bytes(loaded.family.llm_config, element, *sizes, model.fast_path.own_attention)
        if needed > room or (len(calls[-1]) + 1) * copies > _MOST_ANSWERS or not model.fast_path.packing:
            calls.append([])
            room = budget
        calls[-1].append(prompt)
        room -= needed
    return calls
