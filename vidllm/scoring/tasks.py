"""Find what a data set asks: its recurring questions, their classes, and which sources pose the same task."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple

from vidllm.artifacts.manifest import Task
from vidllm.config import SamplingConfig
from vidllm.data.dataset import Dataset
from vidllm.data.processing.tokenization import without_tags
from vidllm.data.splits import class_folders
from vidllm.errors import format_list
from vidllm.scoring.answer_kinds import asks_for_order, may_be_a_class, option_answers, reference_spans
from vidllm.scoring.answers import final_answer
from vidllm.scoring.multiple_choice import plain
from vidllm.scoring.values import json_value, label_set, quantity
from vidllm.types import Message, Sample
from vidllm.types.samples import ANY_TAG

log = logging.getLogger(__name__)
MOST_CLASSES = 20
_MOST_LABELS = 200
_MOST_SAMPLES = 20_000
_LEAST_SHARE = 0.05
_OFTEN = 10
"""A question that is asked so many times is a task of its own."""


class Exchange(NamedTuple):
    """A sample's last question, without its media tags, and its final answer."""

    source: str
    question: str
    answer: str

    @classmethod
    def of(cls, sample: Sample) -> "Exchange":
        """Return the exchange of a sample that has no error."""
        return cls(sample.source, without_tags(sample.question), final_answer(sample.answer))


def find_tasks(dataset: Dataset, classes: Sequence[str] | None = None) -> list[Task]:
    """Return the questions that are asked about many videos or images, the commonest first.

    `classes` are those of `eval.classes`. They and the names of folders are classes, whatever they look like.
    """
    folders = {plain(name) for _, names in class_folders(dataset) for name in names}
    samples = [sample for sample in dataset.up_to(_MOST_SAMPLES) if not sample.error]
    by_prompt: dict[tuple[str, ...], list[Sample]] = {}
    for sample in samples:
        turns = sample.messages[:-1] if sample.has_answer else sample.messages
        if len(sample.media) == 1 and [message.role for message in turns] in (["user"], ["system", "user"]):
            by_prompt.setdefault(tuple(message.content for message in turns), []).append(sample)
    tasks = [
        Task(
            prompt=prompt,
            system=next(iter(system), None),
            **_possible_answers(list(map(Exchange.of, asked)), classes or (), folders),
            share=len(asked) / len(samples),
            longest_answer=max(len(sample.answer.encode()) for sample in asked),
            has_images=all(sample.media[0].kind == "image" for sample in asked),
            has_sounds=all(sample.media[0].kind == "sound" for sample in asked),
            has_clips=2 * sum(bool(sample.media[0].start) for sample in asked) >= len(asked),
            video=_commonest_settings(asked),
        )
        for (*system, prompt), asked in by_prompt.items()
        if len(asked) >= max(2, _LEAST_SHARE * len(samples))
    ]
    return sorted(tasks, key=lambda task: -task.share)


def unevaluated_classes(tasks: Sequence[Task], evaluated: Dataset) -> list[str]:
    """Return a warning for each task that is evaluated without some of its classes."""
    answers: dict[str, set[str]] = {}
    for exchange in (Exchange.of(sample) for sample in evaluated.up_to(_MOST_SAMPLES) if not sample.error):
        answers.setdefault(exchange.question, set()).add(plain(exchange.answer))
    found = ((task.classes, answers.get(without_tags(task.prompt))) for task in tasks)
    missing = ([name for name in classes if plain(name) not in given] for classes, given in found if given)
    return [
        f"The evaluation has no sample of {format_list(names)}, so it cannot show whether the model finds those. "
        "Hold more out, or pool the folds of data.holdout.folds."
        for names in missing
        if names
    ]


def _possible_answers(exchanges: Sequence[Exchange], classes: Sequence[str], folders: Set[str]) -> dict[str, Any]:
    """Return a task's classes or its labels."""
    answers = {plain(exchange.answer) for exchange in exchanges}
    if answers <= {*map(plain, classes)}:
        return {"classes": list(classes)}
    labels = [] if answers <= folders else _labels(exchanges)
    return {"labels": labels} if labels else {"classes": _classes(exchanges)}


def _commonest_settings(asked: Sequence[Sample]) -> dict[str, Any]:
    """Return the `video` settings that most samples of a task have, and warn if many have others."""
    [(overrides, count)] = Counter(sample.media[0].overrides for sample in asked).most_common(1)
    if count < (1 - _LEAST_SHARE) * len(asked):
        log.warning(
            f"The samples that ask {without_tags(asked[0].question)!r:.60} have different video settings. The model "
            f"keeps the commonest for that question: {dict(overrides or ()) or 'those of the run'}. To get others in "
            "`predict`, give them in --source."
        )
    return dict(overrides or ())


def task_names(exchanges: Sequence[Exchange]) -> list[tuple[str, str]]:
    """Return for each exchange what is equal in those that pose one task, so that one answer could be given to all."""
    asked = Counter(exchange.question for exchange in exchanges)
    families = _source_families(exchanges)
    return [
        ("question", question) if asked[question] >= _OFTEN else ("source", families[source])
        for source, question, _ in exchanges
    ]


class Expectations:
    """What the answers to a dataset's questions may be."""

    def __init__(self, samples: Iterable[Sample], trained: Sequence[Task] = ()) -> None:
        """The classes of the `trained` tasks count too, since a few held-out samples may lack one."""
        exchanges = [Exchange.of(sample) for sample in samples if not sample.error]
        self._families = _source_families(exchanges)
        by_question: dict[str, list[Exchange]] = {}
        by_family: dict[str, list[Exchange]] = {}
        for exchange in exchanges:
            if not option_answers(exchange.question, exchange.answer):
                by_question.setdefault(exchange.question, []).append(exchange)
                by_family.setdefault(self._families[exchange.source], []).append(exchange)
        self._of_family = {family: _classes(members) for family, members in by_family.items() if not _labels(members)}
        self._of_question = {
            question: _classes(asked) for question, asked in by_question.items() if len(asked) >= _OFTEN
        }
        for task in (task for task in trained if task.classes):
            question = without_tags(task.prompt)
            known = [Exchange("", question, name) for name in task.classes]
            self._of_question[question] = _classes(2 * (known + by_question.get(question, [])))
        self._family_has_sets = {family for family, members in by_family.items() if _labels(members)}
        self._question_has_sets = {q: bool(_labels(asked)) for q, asked in by_question.items() if len(asked) >= _OFTEN}
        self._question_has_sets |= {
            without_tags(task.prompt): not task.classes for task in trained if task.labels or task.classes
        }
        self._family_has_numbers = {family for family, members in by_family.items() if _are_numbers(members)}
        self._question_has_numbers = {
            q: _are_numbers(asked) for q, asked in by_question.items() if len(asked) >= _OFTEN
        }
        self._with_spans = {self._families[source] for source, asked, said in exchanges if reference_spans(said, asked)}

    def classes(self, sample: Sample) -> list[str]:
        """Return a sample's possible answers, if its task has only a few, which are short and recur."""
        if self.has_label_sets(sample):
            return []
        return self._of_question.get(without_tags(sample.question)) or self._of_family.get(
            self._families[sample.source], []
        )

    def has_label_sets(self, sample: Sample) -> bool:
        """Say whether the answers in a sample's task are sets of labels."""
        of_family = self._families[sample.source] in self._family_has_sets
        return self._question_has_sets.get(without_tags(sample.question), of_family)

    def has_numbers(self, sample: Sample) -> bool:
        """Say whether the answers in a sample's task are numbers."""
        of_family = self._families[sample.source] in self._family_has_numbers
        return self._question_has_numbers.get(without_tags(sample.question), of_family)

    def has_spans(self, sample: Sample) -> bool:
        """Say whether some answers in a sample's task are spans of time."""
        return self._families[sample.source] in self._with_spans


def _classes(exchanges: Sequence[Exchange]) -> list[str]:
    counts = Counter(exchange.answer for exchange in exchanges)
    if len(counts) > 4 * MOST_CLASSES:
        return []
    classes = sorted({plain(answer): answer for answer, _ in reversed(counts.most_common())}.values())
    if not 1 < len(classes) <= min(MOST_CLASSES, len(exchanges) / 2):
        return []
    questions = {exchange.answer: exchange.question for exchange in exchanges}
    return classes if all(may_be_a_class(answer, questions[answer]) for answer in classes) else []


def _labels(exchanges: Sequence[Exchange]) -> list[str]:
    """Return the labels, if the answers are sets of a few: JSON lists, or short texts that come in varying company."""
    questions = {exchange.answer: exchange.question for exchange in exchanges}
    sets = {answer: label_set(answer) for answer in questions}
    labels = sorted({label for labels in sets.values() for label in labels})
    if len(labels) > _MOST_LABELS or any(map(asks_for_order, {*questions.values()})):
        return []
    values = list(map(json_value, questions))
    if any(value is not None for value in values):
        are_lists = all(isinstance(value, list) and all(isinstance(e, str) for e in value) for value in values)
        return labels if are_lists else []
    uses = sum(len(sets[exchange.answer]) for exchange in exchanges)
    companies = Counter(label for labels in {tuple(labels) for labels in sets.values()} for label in labels)
    are_labels = all(may_be_a_class(label, "") and not label[0].isdigit() for label in labels)
    is_sentence = bool({"yes", "no"} & {*labels}) or any(map(reference_spans, questions, questions.values()))
    recombine = max(companies.values(), default=0) > 1 and 3 * len(labels) <= 2 * uses
    return labels if are_labels and recombine and not is_sentence else []


def _are_numbers(exchanges: Sequence[Exchange]) -> bool:
    """Say whether nine in ten answers are numbers in one unit."""
    found = (quantity(exchange.answer) for exchange in exchanges)
    units = Counter(unit.removesuffix("s") for _, unit in filter(None, found))
    return max(units.values(), default=0) >= 0.9 * len(exchanges)


def _source_families(exchanges: Sequence[Exchange]) -> Mapping[str, str]:
    """Map each source to one of those that pose its task: they share a question, or each holds one class alone."""
    families = {exchange.source: exchange.source for exchange in exchanges}

    def join(one: str, other: str) -> None:
        old = families[one]
        new = families[other]
        if old != new:
            families.update({source: new for source, family in families.items() if family == old})

    askers: dict[str, str] = {}
    for source, question, _ in exchanges:
        join(source, askers.setdefault(question, source))
    answers: dict[str, set[str]] = {}
    for source, _, answer in exchanges:
        answers.setdefault(families[source], set()).add(plain(answer))
    single = [family for family, given in answers.items() if len(given) == 1]
    for family in single:
        join(family, single[0])
    return families


def as_trained(sample: Sample, tasks: Sequence[Task], system: str | None = None) -> Sample:
    """Return a prompt with what it lacks of the task that has its question: a system prompt, and `video` settings."""
    task = task_of(sample.question, tasks)
    system = system or (task.system if task else None)
    if system and sample.messages[0].role != "system":
        sample = replace(sample, messages=(Message("system", system), *sample.messages))
    if not task or not task.video:
        return sample
    trained = SamplingConfig(**task.video)
    each = (SamplingConfig(**dict(media.overrides or ())).over(trained).model_dump().items() for media in sample.media)
    return replace(sample, media=tuple(m._replace(overrides=tuple(o)) for m, o in zip(sample.media, each, strict=True)))


def as_asked_in_training(question: str, tasks: Sequence[Task]) -> str:
    """Return a question about one medium with that where training had it, unless the question says where."""
    task = None if ANY_TAG.search(question) else task_of(question, tasks)
    return task.prompt if task else question


def task_of(question: str, tasks: Sequence[Task]) -> Task | None:
    """Return the commonest task with this question."""
    return next((task for task in tasks if without_tags(task.prompt) == without_tags(question)), None)
