"""Build the objective that a config names."""

from vidllm.config import DpoConfig, TrainConfig
from vidllm.objectives.base import Objective
from vidllm.objectives.dpo import Dpo


def build_objective(train: TrainConfig) -> Objective:
    """Return the objective of `train.objective`."""
    return Dpo(train, train.objective) if isinstance(train.objective, DpoConfig) else Objective(train)
