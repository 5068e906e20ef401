"""Objectives turn the model's log-probabilities into the loss. `base.py` has the interface."""

import numpy as np

from vidllm.config import DpoConfig, TrainConfig
from vidllm.training.objectives.base import Objective
from vidllm.training.objectives.dpo import DirectPreferenceOptimization
from vidllm.training.objectives.sft import SupervisedFineTuning


def build_objective(train: TrainConfig, reference: np.ndarray | None = None) -> Objective:
    """Return the objective that `train.objective` names. DPO needs the reference's log-probabilities."""
    if isinstance(train.objective, DpoConfig):
        assert reference is not None
        return DirectPreferenceOptimization(train.objective, reference, train.router_aux_loss)
    return SupervisedFineTuning(train.router_aux_loss)
