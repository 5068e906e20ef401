"""Answer unlabelled records, or one prompt on each video of a folder."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from tqdm import tqdm

from vidllm.artifacts.json_lines import append_lines, write_lines, writing
from vidllm.config import Config, SourceConfig
from vidllm.data.annotations.purpose import Purpose
from vidllm.data.batching.workers import Dropped
from vidllm.data.dataset import Dataset
from vidllm.distributed import collectives
from vidllm.errors import VidllmError, format_list, pluralize
from vidllm.evaluation.answer_kinds import last_exchange, option_answers
from vidllm.evaluation.offline import launched_device, loaded_runner, model_name
from vidllm.evaluation.workers import start_workers
from vidllm.families.loading import open_model
from vidllm.inference import MAX_NEW_TOKENS
from vidllm.model.decoding import Decoding
from vidllm.types import Message, Sample

log = logging.getLogger(__name__)

Line = dict[str, Any]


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
    batch_size: int = 8,
    cache: str | Path | None = None,
    **sampling: Any,
) -> list[Line]:
    """Write a line for each record to `out`, and return the lines. The same call goes on after an interruption.

    `records` is an annotation file, a folder of media, or the settings of a source. `prompt` and `system` are for the
    records that have none. `classes` each get a probability, and with `probabilities` so do a question's options.
    Under a launcher or in a process group this is collective, and the ranks share the records.
    """
    out, decoding = Path(out).expanduser(), Decoding(**sampling)
    dataset = _read(records, prompt, system)
    config = Config.model_validate({"output_dir": out.parent, "data": {"cache": cache and str(cache)}})

    def possible_answers(sample: Sample) -> dict[str, str]:
        options = option_answers(last_exchange(sample)[1], None) if probabilities else {}
        return options or {name: name for name in classes}

    if probabilities and not any(possible_answers(own) for own in dataset if not own.error):
        raise VidllmError("Probabilities need the possible answers, and no question lists options. Give the classes.")
    with ExitStack() as stack:
        device, manifest = stack.enter_context(launched_device(config)), open_model(model)
        about: Line = {
            "model": model_name(model, manifest),
            "weights": manifest.checksums,
            "records": dataset.fingerprint,
        }
        about |= {"system": system, "classes": list(classes), "probabilities": probabilities}
        about |= {"max_new_tokens": max_new_tokens} | asdict(decoding)
        lines = collectives.run_on_rank0(lambda: _earlier_lines(out, about), "reading the earlier answers")
        is_first, done = collectives.rank() == 0, frozenset(lines)
        bar = stack.enter_context(
            tqdm(total=len(dataset), initial=len(done), unit="record", disable=None if is_first else True)
        )
        if len(done) < len(dataset):
            runner = stack.enter_context(loaded_runner(manifest, config, device, limit=None))
            workers = stack.enter_context(start_workers(config, device))
            for examples, bad in runner.batches(dataset, workers, batch_size, lambda *_: None, possible_answers, done):
                answers = runner.answers(examples, max_new_tokens, decoding) if examples else []
                each = zip(examples, answers, runner.probabilities(examples), strict=True)
                own = [*(_line(e.sample, answer, shares) for e, answer, shares in each), *map(_bad_line, bad.items())]
                new = [line for of_rank in collectives.all_gather_object(own, "the answers") for line in of_rank]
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


class _WithSystemPrompt(Dataset):
    system: str | None = None

    def __getitem__(self, number: int) -> Sample:
        sample = super().__getitem__(number)
        if not self.system or sample.error or sample.messages[0].role == "system":
            return sample
        return replace(sample, messages=(Message("system", self.system), *sample.messages))


def _read(records: str | Path | Mapping[str, Any], prompt: str | None, system: str | None) -> Dataset:
    settings = dict(records) if isinstance(records, Mapping) else {"path": records}
    settings |= {"path": str(settings.get("path", ""))} | ({"question": prompt} if prompt else {})
    try:
        source = SourceConfig.model_validate(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        raise VidllmError(f"The source's {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None
    dataset = _WithSystemPrompt([source], 0, "INPUT", purpose=Purpose(is_unlabelled=True))
    dataset.system = system
    for warning in dataset.warnings:
        log.warning(warning)
    return dataset


def _earlier_lines(out: Path, about: dict[str, Any]) -> dict[int, Line]:
    """Return the answers that the same call has written. Only those stay, so bad records are tried again."""
    about_file, lines = out.with_name(f".{out.name}.about"), {}
    with writing(out):
        if out.exists() and out.stat().st_size:
            if not about_file.exists() or json.loads(about_file.read_bytes()) != about:
                raise VidllmError(f"{out} holds other answers: of another model, input or setting. Name another file.")
            whole = map(json.loads, out.read_bytes().split(b"\n")[:-1])  # A kill can leave half a line.
            lines = {line["number"]: line for line in whole if "error" not in line}
        write_lines(out, lines.values())
        write_lines(about_file, [about])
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
