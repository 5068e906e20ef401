"""Load a trained model, and ask it about videos."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import TextStreamer

from vidllm.artifacts.manifest import Task
from vidllm.data.media.file_names import is_sound
from vidllm.data.media.reader import LocalReader
from vidllm.data.processing.media_format import UNLIMITED
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.errors import BadSample, VidllmError, pluralize
from vidllm.families.loading import open_model
from vidllm.inference.runner import Runner
from vidllm.model.generation.sampling import Decoding
from vidllm.pipeline.loaded_model import LoadedModel, load_whole
from vidllm.pipeline.media_loader import MediaLoader
from vidllm.pipeline.ordered_loader import Question, ordered_batches
from vidllm.pipeline.workers import WorkerPool
from vidllm.scoring.tasks import as_asked_in_training, as_trained
from vidllm.types import FileRef, Media, Message, Role, Sample, place_media

MAX_NEW_TOKENS = 256

VideoPath = str | Path | None


def load(path: str | Path, device: str | torch.device | None = None, dtype: torch.dtype | None = None) -> "Assistant":
    """Return an `Assistant` for an export, a checkpoint, a run's newest checkpoint or a pretrained model.

    By default it runs on a GPU in the precision of its training, or else on the CPU in fp32.
    """
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise VidllmError(f"dtype should be a torch.dtype, such as torch.bfloat16, not {dtype!r}.")
    manifest = open_model(path)
    target = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    return Assistant(load_whole(manifest, target, dtype), manifest.tasks)


class Assistant:
    """A trained model that answers questions, with the frame sampling and the prompt of its training.

    Answers are greedy, unless a method gets `temperature`, and optionally `top_p`, `top_k` and `seed`. `frame_rate` is
    that of a folder of frames. `start` and `end` cut a clip out of the video, in seconds.
    """

    def __init__(self, loaded: LoadedModel, tasks: Sequence[Task]) -> None:
        self.loaded = loaded
        self.tasks = tasks

    def chat(
        self,
        video: VideoPath,
        prompt: str,
        max_new_tokens: int = MAX_NEW_TOKENS,
        system: str | None = None,
        frame_rate: float | None = None,
        start: float | None = None,
        end: float | None = None,
        **sampling: Any,
    ) -> str:
        """Answer one question about a video, an image or a sound, or with None about nothing."""
        return self.conversation(video, system, frame_rate, start, end).ask(prompt, max_new_tokens, **sampling)

    def chat_batch(
        self,
        videos: Sequence[VideoPath],
        prompts: Sequence[str],
        max_new_tokens: int = MAX_NEW_TOKENS,
        batch_size: int = 8,
        system: str | None = None,
        frame_rate: float | None = None,
        **sampling: Any,
    ) -> list[str]:
        """Answer each prompt about the video beside it, `batch_size` at a time. Each video is encoded only once."""
        if len(videos) != len(prompts):
            raise VidllmError(f"Got {pluralize(len(videos), 'video')} but {pluralize(len(prompts), 'prompt')}.")
        by_video: dict[object, list[Sample]] = {}
        for number, (video, prompt) in enumerate(zip(videos, prompts, strict=True)):
            question = as_asked_in_training(prompt, self.tasks) if video else prompt
            sample = _as_prompt([Message("user", question)], _media(video, frame_rate), number)
            by_video.setdefault(video and str(video), []).append(as_trained(sample, self.tasks, system))
        decoding = Decoding(**sampling)
        most_tokens = self.loaded.family.llm_traits.dynamic_rope_from or UNLIMITED
        answers: dict[int, str] = {}
        with WorkerPool(0, "pyav", None) as workers:
            for batch in ordered_batches(by_video.values(), self.loaded.preparer, workers, batch_size, most_tokens):
                for dropped in batch.dropped.values():
                    raise BadSample(dropped.reason)
                texts = Runner(self.loaded, batch.questions).answers(max_new_tokens, decoding)
                answers.update(zip((question.sample.number for question in batch.questions), texts, strict=True))
        return [answers[number].strip() for number in range(len(prompts))]

    def conversation(
        self,
        video: VideoPath,
        system: str | None = None,
        frame_rate: float | None = None,
        start: float | None = None,
        end: float | None = None,
    ) -> "Conversation":
        """Return a new conversation about a video, an image or a sound."""
        if not 0 <= (start or 0) < (math.inf if end is None else end):
            raise VidllmError(f"A clip cannot run from {start or 0:g} s to {'the end' if end is None else end}.")
        clip = tuple(media._replace(start=start, end=end) for media in _media(video, frame_rate))
        return Conversation(self, clip, system)


class Turn(NamedTuple):
    """One message of a conversation."""

    role: Role
    content: str


class Conversation:
    """Several turns about one video, which is decoded and encoded only once."""

    def __init__(self, assistant: Assistant, media: tuple[Media, ...], system: str | None) -> None:
        self._tasks = assistant.tasks
        self._loaded = assistant.loaded
        self._loader = MediaLoader(assistant.loaded.processor, LocalReader())
        self._media = media
        self._loader.conversations(_as_prompt([Message("user", "?")], media))  # A bad file is found at once.
        self.messages = [Turn("system", system)] if system else []

    def ask(
        self,
        prompt: str,
        max_new_tokens: int = MAX_NEW_TOKENS,
        on_text: Callable[[str], None] | None = None,
        **sampling: Any,
    ) -> str:
        """Return the answer. `on_text` gets it piece by piece as it is generated."""
        is_first = not any(turn.role == "user" for turn in self.messages)
        question = as_asked_in_training(prompt, self._tasks) if is_first and self._media else prompt
        turns = [*self.messages, Turn("user", question)]
        sample = _as_prompt([Message(*turn, learn=False) for turn in turns], self._media)
        if is_first:
            sample = as_trained(sample, self._tasks)
            if len(sample.messages) > len(turns):
                turns.insert(0, Turn("system", sample.messages[0].content))
        streamer = _Streamer(self._loader.processor.chat, on_text) if on_text else None
        prompts = self._loader.conversations(replace(sample, number=len(turns)))
        runner = Runner(self._loaded, [Question(sample, prompts, prompts[0])])
        [answer] = runner.answers(max_new_tokens, Decoding(**sampling), streamer.add if streamer else None)
        if streamer:
            streamer.end()
        self._media = sample.media
        self.messages = [*turns, Turn("assistant", answer.strip())]
        return answer.strip()


def _media(video: VideoPath, frame_rate: float | None) -> tuple[Media, ...]:
    if video is None:
        return ()
    return (Media("sound" if is_sound(str(video)) else "video", (FileRef(str(video)),), frame_rate=frame_rate),)


def _as_prompt(messages: Sequence[Message], media: tuple[Media, ...], number: int = 0) -> Sample:
    """Return the sample of these messages. Its number decides the random draws of its answer."""
    return Sample(number, "the prompt", "", *place_media(messages, media, []), number=number)


class _Streamer(TextStreamer):
    def __init__(self, chat: ChatFormat, on_text: Callable[[str], None]) -> None:
        super().__init__(chat, strip=False)  # It needs only `decode`.
        self._on_text = on_text

    def add(self, id_: int) -> None:
        """Take the next token."""
        self.put(torch.tensor([id_]))

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._on_text(text)
