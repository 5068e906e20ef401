"""Answer unlabelled records, or one prompt on each video of a folder."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vidllm.artifacts.atomic import append_lines, exclusively, is_stream, json_line, write_lines, writing
from vidllm.artifacts.manifest import Task
from vidllm.config import Config, DataConfig, SourceConfig
from vidllm.data.annotations.records.field_mapping import ReadOptions
from vidllm.data.dataset import Dataset
from vidllm.data.identity import digest_of
from vidllm.distributed import collectives
from vidllm.errors import VidllmError, format_list, pluralize
from vidllm.families.loading import family_class, open_model
from vidllm.inference.assistant import MAX_NEW_TOKENS
from vidllm.inference.runner import PossibleAnswers, Runner
from vidllm.model.generation.sampling import Decoding
from vidllm.pipeline.loaded_model import LoadedModel, launched_device, load_on_every_rank
from vidllm.pipeline.ordered_loader import OrderedBatch, batches_in_step
from vidllm.pipeline.workers import Dropped, start_workers
from vidllm.progress import progress_bar
from vidllm.scoring.answer_kinds import option_answers
from vidllm.scoring.tasks import as_trained, task_of
from vidllm.types import Sample

log = logging.getLogger(__name__)

Line = dict[str, Any]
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
    max_new_tokens: int = MAX_NEW_TOKENS,
    batch_size: int | None = None,
    cache: str | Path | None = None,
    **sampling: Any,
) -> list[Line]:
    """Write a line for each record to `out`, and return the lines. The same call goes on after an interruption.

    `records` is an annotation file, a folder of media, or the settings of a source. `prompt` and `system` are for the
    records that have none. `classes` each get a probability, and with `probabilities` so do a question's options. A
    model that was trained on one question has that, its system prompt and its classes as the defaults.
    Under a launcher or in a process group this is collective, and the ranks share the records.
    """
    out = Path(out).expanduser()
    decoding = Decoding(**sampling)
    defaults = Config(data=DataConfig(cache=Path(cache) if cache else None))
    with ExitStack() as stack:
        device = stack.enter_context(launched_device(out.parent, defaults.train.timeout))
        manifest = open_model(model)
        dataset = _read(records, prompt, system, classes, manifest.tasks)
        possible_answers = partial(_possible_answers, classes, probabilities, manifest.tasks)
        if probabilities and not any(possible_answers(sample) for sample in dataset if not sample.error):
            raise VidllmError(
                "Probabilities need the possible answers, and no question lists options. Give the classes."
            )
        about: Line = {"classes": list(classes), "probabilities": probabilities}
        about |= {"max_new_tokens": max_new_tokens} | asdict(decoding)
        inputs = collectives.run_on_rank0(lambda: _input_digests(dataset), "identifying the videos")

        def claim() -> dict[int, Line]:
            return stack.enter_context(_earlier_lines(out, about | {"model": manifest.identity()}, inputs))

        lines = collectives.run_on_rank0(claim, "reading the earlier answers")
        is_first = collectives.rank() == 0
        done = frozenset(lines)
        if len(done) < len(dataset):
            workers = stack.enter_context(start_workers(defaults.video, None, device))
            workers.warm_up(family_class(manifest.model).has_own_processor, len(dataset) - len(done))
            loaded = stack.enter_context(closing(load_on_every_rank(manifest, device, defaults, is_limited=False)))
            counts = {"total": len(dataset), "initial": len(done)}
            bar = stack.enter_context(progress_bar(None, "Answering", **counts, unit=" records", disable=not is_first))
            answer = partial(_answer, loaded, possible_answers, max_new_tokens, decoding)
            for batch in batches_in_step(loaded, dataset, workers, batch_size, lambda *_: None, done=done):
                by_rank = collectives.all_gather_object(answer(batch), "the answers")
                new: list[Line] = [line | {"input": inputs[line["number"]]} for of_rank in by_rank for line in of_rank]
                collectives.run_on_rank0(partial(append_lines, out, new), "writing the answers")
                lines |= {line["number"]: line for line in new}
                bar.update(len(new))
        ordered = [lines[number] for number in range(len(dataset))]
        collectives.run_on_rank0(lambda: write_lines(out, ordered), "sorting the answers")
    if failed := [f"{line['id']} ({line['error'].rstrip('.')})" for line in ordered if "error" in line]:
        log.warning(
            f"{pluralize(len(failed), 'record')} got an `error` in place of an answer: {format_list(failed, 10)}."
        )
    return ordered


class _Prompts(Dataset):
    """Unlabelled records, each asked as the model was trained."""

    system: str | None = None
    tasks: Sequence[Task] = ()

    def __getitem__(self, number: int) -> Sample:
        sample = super().__getitem__(number)
        return sample if sample.error else as_trained(sample, self.tasks, self.system)


def _answer(
    loaded: LoadedModel, possible_answers: PossibleAnswers, limit: int, decoding: Decoding, batch: OrderedBatch
) -> list[Line]:
    """Collective. Return a line for each of a batch's records."""
    runner = Runner(loaded, batch.questions)
    answers = runner.answers(limit, decoding) if batch.questions else []
    each = zip(batch.questions, answers, runner.probabilities(possible_answers, answers), strict=True)
    lines = [_line(question.sample, answer.strip(), shares) for question, answer, shares in each]
    return lines + list(map(_bad_line, batch.dropped.items()))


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


def _input_digests(dataset: Dataset) -> list[str]:
    """Return for each record what changes with its id, its prompt, or the places and the content of its media."""
    each = zip(dataset, dataset.identities(), strict=True)
    described = ((s.id, s.messages, s.tools, [media.to_json() for media in s.media], ids) for s, ids in each)
    return [f"{digest_of(values) % 2**64:016x}" for values in described]


@contextmanager
def _earlier_lines(out: Path, about: Line, inputs: Sequence[str]) -> Iterator[dict[int, Line]]:
    """Keep other jobs from the file, and yield the answers that the same call has written. Bad records are retried."""
    if is_stream(out):
        raise VidllmError(f"{out} is not a file. The answers are sorted at the end, so name one.")
    out = out.resolve()
    about_file = out.with_name(f".{out.name}.about")
    with ExitStack() as stack:
        with writing(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(exclusively(about_file))
            except BlockingIOError:
                raise VidllmError(f"Another job is writing {out}. Name another file.") from None
            content = out.read_bytes() if out.exists() else b""
            answers = _answers_in(content) if not content or about_file.read_bytes() == json_line(about) else None
            if answers is None:
                raise VidllmError(f"{out} holds other answers: of another model or setting. Name another file.")
            lines = _renumbered(answers, inputs, out)
            write_lines(out, lines.values())
            about_file.write_bytes(json_line(about))
        yield lines


def _answers_in(content: bytes) -> list[Line] | None:
    """Return the lines that have an answer, or None if the file has been changed into something else."""
    try:
        whole = map(json.loads, filter(bytes.strip, content.split(b"\n")[:-1]))  # A kill can leave half a line.
        return [line | {"input": str(line["input"])} for line in whole if "error" not in line]
    except (ValueError, KeyError, TypeError):
        return None


def _renumbered(answers: Sequence[Line], inputs: Sequence[str], out: Path) -> dict[int, Line]:
    """Return the answers by their records' present numbers, since records may have been added."""
    numbers: dict[str, list[int]] = {}
    for number, digest in reversed(list(enumerate(inputs))):
        numbers.setdefault(digest, []).append(number)
    lines = {}
    for line in answers:
        if not numbers.get(line["input"]):
            raise VidllmError(
                f"{out} holds other answers: the record, prompt or video of {line.get('id')} is not in this input. "
                "Name another file."
            )
        number = numbers[line["input"]].pop()
        lines[number] = line | {"number": number}
    return lines


def _line(sample: Sample, answer: str, shares: dict[str, float]) -> Line:
    return {
        "id": sample.id,
        "prediction": answer,
        **({"probabilities": shares} if shares else {}),
        "files": [str(media.files[0]) for media in sample.media],
        "number": sample.number,
    }


def _bad_line(numbered: tuple[int, Dropped]) -> Line:
    number, dropped = numbered
    return {"id": dropped.id, "prediction": None, "error": dropped.reason, "place": dropped.location, "number": number}
