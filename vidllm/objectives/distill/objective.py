"""A step of distillation: choose each record's answer, and bring the student near the teacher on its tokens."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from vidllm.config import Config, DistillConfig, TrainConfig
from vidllm.data.processing.conversations import Conversations
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.distributed import collectives
from vidllm.errors import BadSample
from vidllm.families.base import Family
from vidllm.families.building import count_all_weights
from vidllm.model.ops.losses import Score
from vidllm.model.video_llm import ModelOutput
from vidllm.objectives.base import Job, Loss, MemoryUse, Step, StepTotals, StepWork, with_router_loss
from vidllm.objectives.distill.teacher import Teacher
from vidllm.objectives.rollouts import RolloutObjective
from vidllm.pipeline.preparer import GroupPreparer
from vidllm.types import Example, MicroBatch, Sample

log = logging.getLogger(__name__)


class Distillation(RolloutObjective):
    """The mean of the generalised Jensen-Shannon divergence over a step's answer tokens."""

    def __init__(self, train: TrainConfig, settings: DistillConfig) -> None:
        super().__init__(train, settings)
        self._settings = settings
        self._twins: dict[int, Example] = {}
        """The step's conversations as the teacher takes them, by the `id` of the student's samples."""

    def meet(self, config: Config, chat: ChatFormat) -> None:
        super().meet(config, chat)
        self._teacher = Teacher(self._settings, chat.template.arguments)
        self._teacher.require_tokens_of(chat, reads_answers=self._settings.on_policy < 1)

    def memory_use(self, config: Config, family: Family, memory: float) -> MemoryUse:
        return MemoryUse(count_all_weights(Teacher(self._settings, {}).family, with_tower=True), holds_features=True)

    def check(self, split: str, sample: Sample) -> None:
        super().check(split, sample)
        if not sample.has_answer and not self._settings.on_policy:
            raise BadSample("it has no answer, and train.objective.on_policy is 0.")

    def preparer(self, plain: GroupPreparer, split: str) -> GroupPreparer:
        preparer = super().preparer(plain, split)
        if split != "train":
            return preparer
        form = Sample.as_prompt if self._settings.on_policy == 1 else preparer.form
        return replace(preparer, form=form, teacher=self._teacher.preparer(self._config))

    def start(self, job: Job) -> None:
        super().start(job)
        if job.is_finished:
            return
        if job.checkpoint:
            collectives.run_on_rank0(partial(self._teacher.require_as_in, job.checkpoint), "comparing the teacher")
        log.info("Loading the teacher")
        self._teacher.load(job.config, job.device)
        self._of_teacher = self._teacher.preparer(job.config)
        log.info(f"For the teacher: {self._of_teacher.processor.format.describe()}")

    def save(self, checkpoint: Path) -> None:
        self._teacher.note_in(checkpoint)

    def close(self) -> None:
        if self._teacher.loaded:
            self._teacher.loaded.close()

    def prepare_step(self, step: Step) -> StepWork:
        given: list[Conversations] = []
        prompts = []
        for examples in step.batch.conversations:
            if self._is_sampled(step.number, examples[0].sample):
                prompts.append(self._prompt_of(step, examples[0]))
            else:
                given.append(examples)
        features = step.encode() if self._settings.on_policy else step.loaded.features
        rollouts = self.roll_out(step, prompts, features) if self._settings.on_policy else []
        self.record(step, rollouts)
        conversations = given + [(rollout.prompt.with_answer(rollout.answers[0].token_ids),) for rollout in rollouts]
        self._twins = {id(e.sample): e.twin for examples in conversations for e in examples if e.twin}
        batch = self.repacked(step, conversations)
        return StepWork(batch, StepTotals.sum(map(self.count, batch.micro_batches)), features)

    def score(self, batch: MicroBatch) -> Score | None:
        if not batch.samples:
            return None
        assert self._teacher.loaded is not None
        rows = self._teacher.head_inputs([self._twins.pop(id(sample)) for sample in batch.samples])
        return partial(_divergence, self._teacher.loaded.model.head, rows, self._settings)

    def loss(self, output: ModelOutput, batch: MicroBatch, totals: StepTotals) -> Loss:
        value = output.log_probs.sum() / totals.label_tokens
        return with_router_loss(Loss(value, {"loss": value}), output, batch, totals.samples, self.router_weight)

    def _is_sampled(self, step: int, sample: Sample) -> bool:
        draw = np.random.default_rng([self._config.seed, step, sample.number]).random()
        return not sample.has_answer or draw < self._settings.on_policy

    def _prompt_of(self, step: Step, example: Example) -> Example:
        if not example.sample.has_answer:
            return example
        twin = example.twin
        assert twin is not None
        of_teacher = self._of_teacher.processor.encode(twin.sample.as_prompt(), twin.visual_inputs)
        return replace(step.loaded.processor.encode(example.sample.as_prompt(), example.visual_inputs), twin=of_teacher)


def _divergence(
    head: Callable[[torch.Tensor], torch.Tensor],
    rows: torch.Tensor,
    settings: DistillConfig,
    logits: torch.Tensor,
    _: torch.Tensor,
    indices: torch.Tensor,
) -> torch.Tensor:
    """Return each token's divergence. Of vocabularies that differ in their spare rows, only the common part counts."""
    of_teacher = head(rows[indices])
    common = min(logits.shape[1], of_teacher.shape[1])
    student, teacher = (
        (both[:, :common].float() / settings.temperature).log_softmax(1) for both in (logits, of_teacher)
    )
    beta = settings.beta
    if beta in (0, 1):
        return _kl(student, teacher) if beta else _kl(teacher, student)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def _kl(log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(1)
