"""Answer unlabelled records, or one prompt on each video of a folder, whole or in windows."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vidllm.artifacts.atomic import append_lines, write_lines
from vidllm.artifacts.manifest import Task
from vidllm.config import Config, DataConfig, SourceConfig
from vidllm.data.annotations.records.field_mapping import ReadOptions
from vidllm.data.dataset import Dataset
from vidllm.distributed import collectives
from vidllm.errors import VidllmError, format_list, pluralize
from vidllm.families.loading import family_class, open_model
from vidllm.inference.assistant import MAX_NEW_TOKENS
from vidllm.inference.runner import PossibleAnswers, Runner
from vidllm.model.generation.sampling import Decoding
from vidllm.pipeline.loaded_model import LoadedModel, launched_device, load_on_every_rank
from vidllm.pipeline.ordered_loader import OrderedBatch, batches_in_step, questions_in_step
from vidllm.pipeline.workers import Dropped, WorkerPool, start_workers
from vidllm.prediction.answer_file import earlier_lines, input_digests
from vidllm.prediction.events import Line, Search
from vidllm.prediction.scan import load_windows
from vidllm.prediction.windows import Windows, check_window, measure
from vidllm.progress import progress_bar
from vidllm.scoring.answer_kinds import option_answers
from vidllm.scoring.tasks import as_trained, task_of
from vidllm.types import Sample

log = logging.getLogger(__name__)

_MOST_TOKENS = 1024
"""By default an answer may be as long as those of the training, up to so many tokens."""
_ONLY_TASK = 0.9
"""The share of its training samples from which a question is a model's default."""


def predict(
    model: str | Path,
    records: str | Path | Mapping[str, Any],
    out: str | Path,
    *,
    prompt: str | None = None,
    system: str | None = None,
    classes: Sequence[str] = (),
    probabilities: bool = False,
    max_new_tokens: int | None = None,
    batch_size: int | None = None,
    cache: str | Path | None = None,
    window: float | None = None,
    stride: float | None = None,
    find: str | None = None,
    threshold: float | None = None,
    **sampling: Any,
) -> list[Line]:
    """Write a line for each record to `out`, and return the lines. The same call goes on after an interruption.

    `records` is an annotation file, a video, a folder of media, or the settings of a source. `prompt` and `system` are
    for the records that have none. `classes` each get a probability, and with `probabilities` so do a question's
    options. A model that was trained on one question has that, its system prompt and its classes as the defaults.
    With `window`, each video gives a line for so many seconds, every `stride` seconds. The class `find` is predicted
    from a probability of `threshold` on, and its windows are merged into events.
    Under a launcher or in a process group this is collective, and the ranks share the records.
    """
    out = Path(out).expanduser()
    decoding = Decoding(**sampling)
    check_window(window, stride)
    defaults = Config(data=DataConfig(cache=Path(cache) if cache else None))
    with ExitStack() as stack:
        device = stack.enter_context(launched_device(out.parent, defaults.train.timeout))
        manifest = open_model(model)
        if max_new_tokens is None:
            max_new_tokens = max([MAX_NEW_TOKENS, *(min(task.longest_answer, _MOST_TOKENS) for task in manifest.tasks)])
        if not find and len(classes) == 1 and (window or any(classes[0] in task.classes for task in manifest.tasks)):
            [find] = classes  # Alone, it would have a probability of 1.
            classes = ()
        dataset = _read(records, prompt, system, classes, manifest.tasks)
        possible_answers = partial(_possible_answers, classes, probabilities, manifest.tasks)
        if probabilities and not any(possible_answers(sample) for sample in dataset if not sample.error):
            raise VidllmError(
                "Probabilities need the possible answers, and no question lists options. Give the classes."
            )
        search = _search(find, threshold, dataset, possible_answers)
        workers = stack.enter_context(start_workers(defaults.video, None, device))
        samples: Dataset | Windows = dataset
        if window:
            from vidllm.prediction.timeline import require_free, write_findings  # It imports matplotlib.

            if search:
                collectives.run_on_rank0(partial(require_free, out), "looking at the files of the events")
            spans = collectives.run_on_rank0(partial(measure, dataset, workers), "measuring the videos")
            samples = Windows(dataset, spans, window, stride or window, manifest.tasks)
        about: Line = {"classes": list(classes), "probabilities": probabilities}
        about |= {"max_new_tokens": max_new_tokens} | asdict(decoding)
        inputs = collectives.run_on_rank0(partial(input_digests, samples), "identifying the videos")

        def claim() -> dict[int, Line]:
            return stack.enter_context(earlier_lines(out, about | {"model": manifest.identity()}, inputs))

        lines = collectives.run_on_rank0(claim, "reading the earlier answers")
        done = frozenset(lines)
        if len(done) < len(samples):
            workers.warm_up(family_class(manifest.model).has_own_processor, len(samples) - len(done))
            loaded = stack.enter_context(closing(load_on_every_rank(manifest, device, defaults, is_limited=False)))
            counts = {"total": len(samples), "initial": len(done), "disable": collectives.rank() > 0}
            bar = stack.enter_context(progress_bar(None, "Answering", **counts, unit=" records"))
            answer = partial(_answer, loaded, samples, possible_answers, max_new_tokens, decoding)
            in_order = stack.enter_context(start_workers(defaults.video, 1, device))
            for batch in _batches(loaded, samples, done, workers, in_order, batch_size):
                by_rank = collectives.all_gather_object(answer(batch), "the answers")
                new: list[Line] = [line | {"input": inputs[line["number"]]} for of_rank in by_rank for line in of_rank]
                collectives.run_on_rank0(partial(append_lines, out, new), "writing the answers")
                lines |= {line["number"]: line for line in new}
                bar.update(len(new))
        ordered = [search.decided(lines[number]) if search else lines[number] for number in range(len(samples))]
        collectives.run_on_rank0(lambda: write_lines(out, ordered), "sorting the answers")
        if search and isinstance(samples, Windows):
            collectives.run_on_rank0(partial(write_findings, out, samples, ordered, search), "writing the events")
    _warn_of_errors(ordered)
    return ordered


def _warn_of_errors(lines: Sequence[Line]) -> None:
    failed = [f"{line['id']} ({line['error'].rstrip('.')})" for line in lines if "error" in line]
    if failed:
        named = format_list(dict.fromkeys(failed), 10)
        log.warning(f"{pluralize(len(failed), 'record')} got an `error` in place of an answer: {named}.")


def _search(find: str | None, threshold: float | None, records: Dataset, possible: PossibleAnswers) -> Search | None:
    """Return what is looked for, once it is seen to be a class of the records."""
    if not find and threshold is None:
        return None
    names = dict.fromkeys(name for sample in records if not sample.error for name in possible(sample))
    if not names:
        raise VidllmError(
            "A class is found by its probability among the possible answers, and the model knows none for this "
            "question. Name each with --class, and the one to look for with --find."
        )
    if find not in names:
        problem = f"{find} is not a class." if find else "A threshold is for one class."
        raise VidllmError(f"{problem} Give --find one of {format_list(names, 20)}.")
    if len(names) < 2 or not 0 <= (threshold or 0) <= 1:
        raise VidllmError("A threshold is a probability from 0 to 1, among two or more classes.")
    return Search(str(find), 0.5 if threshold is None else threshold)


def _batches(
    loaded: LoadedModel,
    samples: Dataset | Windows,
    done: frozenset[int],
    workers: WorkerPool,
    in_order: WorkerPool,
    batch_size: int | None,
) -> Iterator[OrderedBatch]:
    """Collective. Yield this rank's share of what is left. Of windows it gets one run, so that they share frames."""
    if isinstance(samples, Dataset):
        return batches_in_step(loaded, samples, workers, batch_size, lambda *_: None, done=done)
    left = [number for number in range(len(samples)) if number not in done]
    rank = collectives.rank()
    own = {*left[len(left) * rank // collectives.world_size() : len(left) * (rank + 1) // collectives.world_size()]}
    by_video = ([n for n in samples.numbers_of(record) if n in own] for record in range(len(samples.records)))
    questions = load_windows(samples, list(filter(None, by_video)), loaded.processor, workers, in_order)
    return questions_in_step(loaded, questions, batch_size, lambda *_: None)


class _Prompts(Dataset):
    """Unlabelled records, each asked as the model was trained."""

    system: str | None = None
    tasks: Sequence[Task] = ()

    def __getitem__(self, number: int) -> Sample:
        sample = super().__getitem__(number)
        return sample if sample.error else as_trained(sample, self.tasks, self.system)


def _answer(
    loaded: LoadedModel,
    samples: Dataset | Windows,
    possible_answers: PossibleAnswers,
    limit: int,
    decoding: Decoding,
    batch: OrderedBatch,
) -> list[Line]:
    """Collective. Return a line for each of a batch's records."""
    runner = Runner(loaded, batch.questions)
    answers = runner.answers(limit, decoding) if batch.questions else []
    each = zip(batch.questions, answers, runner.probabilities(possible_answers, answers), strict=True)
    lines = [_line(question.sample, answer.strip(), shares) for question, answer, shares in each]
    return lines + [_bad_line(samples[number], dropped) for number, dropped in batch.dropped.items()]


def _possible_answers(
    classes: Sequence[str], wants_options: bool, tasks: Sequence[Task], sample: Sample
) -> dict[str, str]:
    task = task_of(sample.question, tasks)
    options = option_answers(sample.question, None) if wants_options else {}
    return options or {name: name for name in classes or (task.classes if task else [])}


def _read(
    records: str | Path | Mapping[str, Any],
    prompt: str | None,
    system: str | None,
    classes: Sequence[str],
    tasks: Sequence[Task],
) -> Dataset:
    settings: dict[str, Any] = dict(records) if isinstance(records, Mapping) else {"path": records}
    settings["path"] = str(settings.get("path", ""))
    prompt = prompt or settings.get("question")
    task = task_of(prompt, tasks) if prompt else next((task for task in tasks if task.share >= _ONLY_TASK), None)
    if task:  # Its prompt also has the video where training had it.
        prompt = task.prompt
        system = system or task.system
        classes = classes or task.classes
    settings["question"] = prompt
    folder = Path(settings["path"]).expanduser()
    inside = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    has_stills = bool(task and task.has_images) or bool(inside & {*classes})
    try:
        source = SourceConfig.model_validate(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        raise VidllmError(f"The source's {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None
    dataset = _Prompts([source], 0, "INPUT", ReadOptions(is_unlabelled=True, has_stills=has_stills))
    dataset.system = system
    dataset.tasks = tasks
    for warning in dataset.warnings:
        log.warning(warning)
    return dataset


def _line(sample: Sample, answer: str, shares: dict[str, float]) -> Line:
    return {
        "id": sample.id,
        **_bounds(sample),
        "prediction": answer,
        **({"probabilities": shares} if shares else {}),
        "files": [str(media.files[0]) for media in sample.media],
        "number": sample.number,
    }


def _bad_line(sample: Sample, dropped: Dropped) -> Line:
    problem = {"prediction": None, "error": dropped.reason, "place": dropped.location}
    return {"id": dropped.id, **({} if sample.error else _bounds(sample)), **problem, "number": sample.number}


def _bounds(sample: Sample) -> Line:
    """Return the start and the end of a sample's clip, if it has one."""
    clips = [media for media in sample.media if media.start or media.end is not None]
    return {"start": clips[0].start or 0, "end": clips[0].end} if len(clips) == len(sample.media) == 1 else {}
