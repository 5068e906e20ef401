"""Rewards that tell a random model's answers apart."""

import os
import random

import vidllm


@vidllm.register_scorer("letters")
def letters(prediction):
    """It is the same for all answers to a record that has `flat`."""
    return 0.25 if prediction.fields.get("flat") else sum(map(ord, prediction.text)) % 7 * prediction.fields["Scale"]


@vidllm.register_scorer("scrambled")
def scrambled(prediction):
    return sum(map(ord, prediction.text)) % 7


@vidllm.register_scorer("fickle")
def fickle(_):
    return random.Random(os.urandom(8)).random()


@vidllm.register_scorer("faulty")
def faulty(prediction):
    fault = prediction.fields.get("fault") if os.path.exists(prediction.fields.get("while", "")) else None  # noqa: PTH110
    return {"raises": lambda: 1 / 0, "nan": lambda: float("nan"), None: lambda: len(prediction.text)}[fault]()
