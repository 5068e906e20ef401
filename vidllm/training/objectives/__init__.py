"""Objectives turn the model's log-probabilities into the loss. `base.py` has the interface."""

from vidllm.config import TrainConfig
from vidllm.training.objectives.base import Objective
from vidllm.training.objectives.sft import SupervisedFineTuning


def build_objective(train: TrainConfig) -> Objective:
    """Return the objective that `train.objective` names."""
    match train.objective.type:
        case "sft":
            return SupervisedFineTuning(train.router_aux_loss)
