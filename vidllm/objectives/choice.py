"""Build the objective that a config names."""

from vidllm.config import DistillConfig, DpoConfig, GrpoConfig, TrainConfig
from vidllm.objectives.base import Objective
from vidllm.objectives.distill.objective import Distillation
from vidllm.objectives.dpo import Dpo
from vidllm.objectives.grpo.objective import Grpo


def build_objective(train: TrainConfig) -> Objective:
    """Return the objective of `train.objective`."""
    match train.objective:
        case DpoConfig():
            return Dpo(train, train.objective)
        case GrpoConfig():
            return Grpo(train, train.objective)
        case DistillConfig():
            return Distillation(train, train.objective)
    return Objective(train)
