"""The teacher: a frozen model that every rank holds whole, with its own tower, frames and prompt."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vidllm.artifacts.tensors import DTYPES
from vidllm.config import Config, DataConfig, DistillConfig, SamplingConfig
from vidllm.data.batching.packing import concatenate, pack
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.errors import VidllmError, format_list, pluralize
from vidllm.families.building import sharing_of
from vidllm.families.defaults import sample_limit
from vidllm.families.loading import family_of, open_model
from vidllm.model.fast_path import FastPath
from vidllm.pipeline.loaded_model import LoadedModel, load_on_every_rank
from vidllm.pipeline.preparer import GroupPreparer
from vidllm.scoring.tasks import as_trained
from vidllm.types import Example, Message

KEY = "train.objective.teacher"
FILE = "teacher.json"


class Teacher:
    """The teacher's description, and after `load` its weights."""

    def __init__(self, settings: DistillConfig, template_arguments: Mapping[str, Any]) -> None:
        """The student's `template_arguments` hold for it too, so that both think or neither does."""
        self._name = settings.teacher
        manifest = open_model(settings.teacher, KEY)
        video = SamplingConfig(**dict(settings.teacher_video.overrides)).over(manifest.video)
        arguments = manifest.model.chat_template_kwargs | dict(template_arguments)
        spec = manifest.model.model_copy(update={"chat_template_kwargs": arguments})
        self.manifest = manifest.model_copy(update={"video": video, "model": spec})
        self.family = family_of(spec)
        self.loaded: LoadedModel | None = None

    def require_tokens_of(self, student: ChatFormat, reads_answers: bool) -> None:
        """Raise a `VidllmError` unless the student's tokens mean the same to it, and it writes answers alike."""
        own = self.family.chat.tokenizer.get_vocab()
        if others := sorted(
            (id_, token) for token, id_ in student.tokenizer.get_vocab().items() if own.get(token) != id_
        ):
            raise VidllmError(
                f"{KEY}: the tokenizers differ. {self._name} lacks {pluralize(len(others), 'token')} of the student's, "
                f"or has other ids for them: {format_list(repr(token) for _, token in others)}. Choose a teacher with "
                "the student's tokenizer."
            )
        if student.opens_thought != self.family.chat.opens_thought:
            raise VidllmError(
                f"{KEY}: only the {'student' if student.opens_thought else 'teacher'}'s prompt opens a reasoning, so "
                "the two would not be answering alike. Choose a teacher that thinks as the student does, or set "
                "enable_thinking in model.chat_template_kwargs."
            )
        if reads_answers and _answer_tokens(student) != _answer_tokens(self.family.chat):
            raise VidllmError(
                f"{KEY}: the chat template of {self._name} writes an answer with other tokens than the student's. "
                "Set train.objective.on_policy=1, or choose another teacher."
            )

    def require_as_in(self, checkpoint: Path) -> None:
        """Raise a `VidllmError` if the run has had another teacher."""
        if json.loads((checkpoint / FILE).read_bytes())["identity"] != self.manifest.identity():
            raise VidllmError(
                f"{KEY}: {self._name} is not the model that taught {checkpoint}. Name that one, or start a new run "
                "with model.init_from."
            )

    def note_in(self, checkpoint: Path) -> None:
        """Record in a checkpoint which model it is."""
        (checkpoint / FILE).write_text(json.dumps({"identity": self.manifest.identity()}) + "\n")

    def load(self, config: Config, device: torch.device) -> None:
        """Collective. Load its weights, in the run's precision."""
        data = DataConfig(**config.data.model_dump(include={"cache", "cache_gib", "cache_features"}))
        own = config.model_copy(update={"data": data})  # The run's limit on tokens follows the student's context.
        self.loaded = load_on_every_rank(self.manifest, device, own, True, DTYPES[config.train.precision])

    def preparer(self, config: Config) -> GroupPreparer:
        """Return what prepares samples as it was trained to see them."""
        form = partial(as_trained, tasks=self.manifest.tasks)
        if self.loaded:
            return replace(self.loaded.preparer, form=form)
        limit = sample_limit(DataConfig(), self.family)
        processor = self.family.processor(self.manifest.video, limit, self.manifest.max_sample_tokens)
        try:
            fast_path = FastPath.choose(
                self.family.llm_traits, config.train.model_copy(update={"router_aux_loss": None}), False, limit
            )
        except VidllmError as error:
            raise VidllmError(f"{KEY}: {error}") from None
        return GroupPreparer(processor, sharing_of(self.family, fast_path, limit), None, form=form)

    @torch.no_grad()
    def head_inputs(self, examples: Sequence[Example]) -> torch.Tensor:
        """Collective in a sequence group. Return a row for each label token, of which its head makes the logits."""
        loaded = self.loaded
        assert loaded is not None
        last = self.family.llm_config.get_text_config().vocab_size - 1  # The student may have more spare rows.
        known = [(replace(example, input_ids=example.input_ids.clip(max=last)),) for example in examples]
        found: dict[int, torch.Tensor] = {}
        for parts in pack(loaded.sharing.sequences(known), loaded.preparer.max_tokens):
            batch = loaded.preparer.own_part(concatenate(parts))
            rows = loaded.model.head_inputs(batch, loaded.features.features(batch.visual_inputs), loaded.choose_policy)
            found.update(zip(map(id, batch.samples), rows.split(batch.label_counts), strict=True))
        return torch.cat([found[id(example.sample)] for example in examples])


def _answer_tokens(chat: ChatFormat) -> list[int]:
    tokens = chat.encode([Message("user", "Why?"), Message("assistant", "It is red.")])
    return tokens.ids[tokens.labelled].tolist()
