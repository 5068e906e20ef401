"""Write each possible answer as the model has worded its own, so that their probabilities agree with what it says."""

import os.path
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from vidllm.data.processing.processor import Processor
from vidllm.scoring.answer_kinds import OTHER, class_of
from vidllm.scoring.answers import split_reasoning
from vidllm.scoring.multiple_choice import options_in
from vidllm.types import IGNORE_INDEX, Example, Message

_CASES: list[Callable[[str], str]] = [str, lambda text: text[:1].upper() + text[1:], str.lower, str.upper, str.title]


def alternatives(
    processor: Processor, prompt: Example, possible: Mapping[str, str], said: str | None
) -> dict[str, Example]:
    """Return for each possible answer an example whose labels are that answer. `said` is what the model generated.

    If that names one of them, each takes its place after the same words, in the same case, and how the sentence ends is
    left open. Otherwise each is a whole answer, after the model's reasoning. Reasoning that was cut off gives none.
    """
    chat = processor.chat
    thought, rest = split_reasoning(said or "", chat.opens_thought) if said is not None else ("", "")
    if rest is None or not possible:
        return {}
    if wording := _wording(rest, possible, prompt.sample.question):
        start, texts = wording
        return _continued(prompt, {name: chat.token_ids(thought + rest[:start] + text) for name, text in texts.items()})
    if thought:
        opening = thought + rest[: len(rest) - len(rest.lstrip())]
        endings = {name: [*chat.token_ids(opening + text), chat.end_of_turn] for name, text in possible.items()}
        return _continued(prompt, endings)
    asked = prompt.sample
    inputs = prompt.visual_inputs
    return {
        name: processor.encode(replace(asked, messages=(*asked.messages, Message("assistant", text))), inputs)
        for name, text in possible.items()
    }


def shares(examples: Mapping[str, Example], log_probs: Sequence[float]) -> dict[str, float]:
    """Return each answer's share of the probability. One that begins another, as "no" does "no-ball", gives that up."""
    if not examples:
        return {}
    tokens = [tuple(example.labels[example.labels != IGNORE_INDEX]) for example in examples.values()]
    weights = np.exp(np.array(log_probs) - max(log_probs))
    by_tokens = dict(zip(tokens, range(len(tokens)), strict=True))
    remaining = weights.copy()
    for ids, weight in zip(tokens, weights, strict=True):
        shorter = (by_tokens[ids[:end]] for end in range(len(ids) - 1, 0, -1) if ids[:end] in by_tokens)
        for index in islice(shorter, 1):
            remaining[index] -= weight
    remaining = remaining.clip(0)
    return dict(zip(examples, (remaining / remaining.sum()).tolist(), strict=True))


def _wording(answer: str, possible: Mapping[str, str], question: str) -> tuple[int, dict[str, str]] | None:
    """Return where an answer names a possible one, and all of them in that spelling."""
    options = options_in(question)
    forms = [possible, {name: name for name in possible}, options] if options.keys() == possible.keys() else [possible]
    chosen = class_of(answer, possible, question)
    searched = answer.rfind("<answer>") + 1
    found: list[tuple[int, int, int, dict[str, str]]] = []
    for form in forms:
        for case in _CASES[: 1 if options and form is not options else None]:
            texts = {name: case(unicodedata.normalize("NFC", text)) for name, text in form.items()}
            if len({*texts.values()}) < len(texts) or not all(texts.values()):
                continue
            for name in texts if chosen == OTHER else [chosen]:
                if place := re.compile(rf"(?<![^\W_]){re.escape(texts[name])}(?![^\W_])").search(answer, searched):
                    found.append((place.start(), -len(place[0]), len(found), texts))
    if not found:
        return None
    start, _, _, texts = min(found)
    return start, texts


def _continued(prompt: Example, answers: Mapping[str, list[int]]) -> dict[str, Example]:
    """Return the prompt with each answer's tokens after it. Those that all answers begin with get no label."""
    common = min(len(os.path.commonprefix(list(answers.values()))), min(map(len, answers.values())) - 1)
    examples = {}
    for name, ids in answers.items():
        positions = prompt.position_ids[..., -1:] + np.arange(1, len(ids) + 1)
        examples[name] = replace(
            prompt,
            sample=replace(prompt.sample),  # Results find their examples by the samples' identities.
            input_ids=np.append(prompt.input_ids, ids),
            labels=np.append(prompt.labels, [IGNORE_INDEX] * common + ids[common:]),
            position_ids=np.concatenate([prompt.position_ids, positions], -1),
        )
    return examples
