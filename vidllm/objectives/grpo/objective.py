"""A step of GRPO: sample a group of answers for each prompt, reward them, and train on those that differ."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from vidllm.config import Config, GrpoConfig, TrainConfig
from vidllm.data.dataset import Dataset
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.distributed import collectives
from vidllm.errors import BadSample, StepRefused, VidllmError
from vidllm.families.base import Family
from vidllm.model.ops.losses import Score, token_log_probs
from vidllm.model.video_llm import ModelOutput
from vidllm.objectives.base import Job, Loss, MemoryUse, Step, StepTotals, StepWork, with_router_loss
from vidllm.objectives.first_model import FirstModel, copied_weights
from vidllm.objectives.grpo.losses import Tokens, advantages_of, policy_loss
from vidllm.objectives.grpo.review import review_rewards
from vidllm.objectives.grpo.rewards import Rewards, mean_rewards
from vidllm.objectives.rollouts import Rollout, RolloutObjective
from vidllm.pipeline.preparer import GroupPreparer
from vidllm.types import Lines, MicroBatch, Prediction, Sample

log = logging.getLogger(__name__)
_FLAT_STEPS = 3
Group = list[dict[str, float]]
"""The rewards and the advantage of each answer to one prompt."""


class Grpo(RolloutObjective):
    """The clipped policy loss of a step's sampled answers. What it keeps of an answer is by the `id` of its sample."""

    def __init__(self, train: TrainConfig, settings: GrpoConfig) -> None:
        super().__init__(train, settings)
        self._settings = settings
        self._reference: FirstModel | None = None
        self._flat_steps = 0.0
        self._advantages: dict[int, float] = {}
        self._old: dict[int, torch.Tensor] = {}
        self._of_reference: dict[int, torch.Tensor] = {}

    def meet(self, config: Config, chat: ChatFormat) -> None:
        super().meet(config, chat)
        self._rewards = Rewards(self._settings, chat)
        if self._settings.rewards.get("format") and chat.closes_thought:
            log.warning(
                "The chat template has closed the reasoning before the model begins, so `format` asks only for "
                "<answer> tags. To train reasoning, set model.chat_template_kwargs.enable_thinking=true."
            )

    def review(self, dataset: Dataset) -> list[str]:
        return review_rewards(self._rewards, self._chat, dataset, self._settings.max_new_tokens)

    def memory_use(self, config: Config, family: Family, memory: float) -> MemoryUse:
        return MemoryUse(copied_weights(config, family) if self._settings.beta else 0, holds_features=True)

    def check(self, split: str, sample: Sample) -> None:
        super().check(split, sample)
        if split == "train" and (reason := self._rewards.why_unjudged(sample)):
            raise BadSample(reason)

    def preparer(self, plain: GroupPreparer, split: str) -> GroupPreparer:
        preparer = super().preparer(plain, split)
        return replace(preparer, form=Sample.as_prompt) if split == "train" else preparer

    def start(self, job: Job) -> None:
        super().start(job)
        if self._settings.beta and not job.is_finished:
            self._reference = FirstModel(job, job.find_first_model())

    def prepare_step(self, step: Step) -> StepWork:
        features = step.encode()
        rollouts = self.roll_out(step, [examples[0] for examples in step.batch.conversations], features)
        own, all_groups = self._rewarded(step, rollouts)
        self.record(step, rollouts, own)
        if all_groups:
            self._metrics |= mean_rewards([answer for group in all_groups for answer in group])
            self._metrics["flat_groups"] = sum(map(_is_flat, all_groups)) / len(all_groups)
            self._warn_if_nothing_is_learnt()

        examples = []
        self._advantages = {}
        self._old = {}
        for rollout, group in zip(rollouts, own, strict=True):
            if self._reference or not _is_flat(group):  # Else its gradient is zero.
                for answer, values in zip(rollout.answers, group, strict=True):
                    examples.append(rollout.prompt.with_answer(answer.token_ids))
                    self._advantages[id(examples[-1].sample)] = values["advantage"]
        batch = self.repacked(step, [(example,) for example in examples])
        if self._reference:
            begin = partial(step.begin, "llm", "the reference's pass")
            found = self._reference.log_probs(step.loaded, batch.micro_batches, features, self._score, begin)
            self._of_reference = {
                id(sample): log_probs
                for own, of_batch in zip(batch.micro_batches, found, strict=True)
                for sample, log_probs in zip(own.samples, of_batch.split(own.label_counts), strict=False)
            }
        lengths = [len(answer.token_ids) for rollout in rollouts for answer in rollout.answers]
        return StepWork(batch, StepTotals(len(lengths), sum(lengths)), features, self._settings.updates)

    def score(self, batch: MicroBatch) -> Score | None:
        return self._score

    def loss(self, output: ModelOutput, batch: MicroBatch, totals: StepTotals) -> Loss:
        keys = list(map(id, batch.samples))
        lengths = batch.label_counts[: len(keys)]
        log_probs = output.log_probs[: sum(lengths)]
        nothing = log_probs.detach()[:0]
        for key, own in zip(keys, log_probs.detach().split(list(lengths)) if keys else (), strict=True):
            self._old.setdefault(key, own)  # The first update's model is the one that sampled.
        tokens = Tokens(
            lengths=lengths,
            advantages=[self._advantages[key] for key in keys],
            log_probs=log_probs,
            old=torch.cat([nothing, *(self._old[key] for key in keys)]),
            reference=torch.cat([nothing, *(self._of_reference[key] for key in keys)]) if self._reference else None,
        )
        metrics = policy_loss(tokens, totals, self._settings)
        return with_router_loss(Loss(metrics["loss"], metrics), output, batch, totals.samples, self.router_weight)

    def answer_metrics(self, prediction: Prediction) -> dict[str, float]:
        return self._rewards(prediction)

    def eval_metrics(self, lines: Lines) -> dict[str, float]:
        return super().eval_metrics(lines) | mean_rewards(list(lines))

    def sample_score(self, line: Mapping[str, Any]) -> float | None:
        return line.get("reward")

    @property
    def _score(self) -> Score | None:
        temperature = self._settings.temperature
        if temperature == 1:
            return None
        return lambda logits, target_ids, _: token_log_probs(logits.float() / temperature, target_ids)

    def _rewarded(self, step: Step, rollouts: Sequence[Rollout]) -> tuple[list[Group], list[Group]]:
        """Collective. Return this rank's groups, and those of all ranks.

        One rank of a sequence group runs the rewards, since a user's may give other values in each call.
        """
        dims = step.loaded.dims
        found: list[Group] | str = []
        try:
            found = [self._group(step, rollout) for rollout in rollouts if dims.is_first_of_replica]
        except VidllmError as error:
            found = str(error)
        by_rank = collectives.all_gather_object(found, f"the rewards of step {step.number}")
        by_replica = [groups for groups in by_rank[:: dims.split] if not isinstance(groups, str)]
        if len(by_replica) < dims.replicas:
            failure = next(message for message in by_rank if isinstance(message, str))
            raise StepRefused(f"{failure}\nMend the reward, and the same command continues the run.")
        return by_replica[dims.replica], [group for groups in by_replica for group in groups]

    def _warn_if_nothing_is_learnt(self) -> None:
        """Warn if the job's first steps have had no signal. Later ones may lack it because all is learnt."""
        self._flat_steps = self._flat_steps + 1 if self._metrics["flat_groups"] == 1 else math.inf
        if self._flat_steps == _FLAT_STEPS:
            log.warning(
                f"In each of {_FLAT_STEPS} steps all answers to a prompt have earned the same, on average "
                f"{self._metrics['reward']:.3g} in the last, so there is nothing to learn from. The manual's page on "
                "GRPO says what to try."
            )

    def _group(self, step: Step, rollout: Rollout) -> Group:
        step.begin("rollout", f"rewarding the answers to {rollout.sample.location}")
        texts = [(self._chat.decode(answer.text_ids), len(answer.token_ids)) for answer in rollout.answers]
        group = [self._rewards(self._rewards.prediction(rollout.sample, *text)) for text in texts]
        advantages = advantages_of([answer["reward"] for answer in group], self._settings)
        return [answer | {"advantage": advantage} for answer, advantage in zip(group, advantages, strict=True)]


def _is_flat(group: Group) -> bool:
    return not any(answer["advantage"] for answer in group)
