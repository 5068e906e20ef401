"""Load a trained model and ask it about videos. Needs neither DeepSpeed nor a launcher."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import TextStreamer

from vidllm.artifacts.manifest import Manifest
from vidllm.artifacts.tensors import DTYPES
from vidllm.data.annotations.media_tags import place_media
from vidllm.data.batching.packing import collate
from vidllm.data.media.read import read_media
from vidllm.data.processing.tokenization import ChatFormat, without_tags
from vidllm.errors import VidllmError, pluralize
from vidllm.families.building import load_for_inference, load_tower_with_adapters, seeded
from vidllm.families.loading import family_of, open_model
from vidllm.model.decoding import Decoding
from vidllm.model.fast_path import FastPath
from vidllm.model.video_llm import Features, greedy_decoding
from vidllm.types import Example, FileRef, Media, Message, MicroBatch, Role, Sample, VisualInput
from vidllm.vision.features import FeatureSource, RememberedFeatures, TowerFeatures
from vidllm.vision.streaming import StreamingEncoder

MAX_NEW_TOKENS = 256

VideoPath = str | Path | None


def load(path: str | Path, device: str | torch.device | None = None, dtype: torch.dtype | None = None) -> "Assistant":
    """Return an `Assistant` for an export, a checkpoint, a run's newest checkpoint or a released model.

    By default it runs on a GPU in the precision of its training, or else on the CPU in fp32.
    """
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise VidllmError(f"dtype should be a torch.dtype, such as torch.bfloat16, not {dtype!r}.")
    manifest = open_model(path)
    target = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    return Assistant(manifest, target, dtype or (torch.float32 if target.type == "cpu" else DTYPES[manifest.precision]))


class Assistant:
    """A trained model that answers questions, with the frame sampling and the prompt of its training.

    Answers are greedy, unless a method gets `temperature`, and optionally `top_p`, `top_k` and `seed`. `frame_rate` is
    that of a folder of frames.
    """

    def __init__(
        self,
        manifest: Manifest,
        device: torch.device,
        dtype: torch.dtype,
        seed: int = 0,
        fast_path: FastPath | None = None,
    ) -> None:
        manifest.model.check()
        self.family = family_of(manifest.model)
        self.processor = self.family.processor(manifest.video)
        with seeded(0):  # Modules draw their first weights, which must not move the caller's random numbers on.
            self.encoder = StreamingEncoder(
                load_tower_with_adapters(self.family, dtype).requires_grad_(False).to(device)
            )
            self.model = load_for_inference(self.family, device, dtype, seed, fast_path)
        self.feature_source: FeatureSource = TowerFeatures(self.encoder)
        self._systems = {without_tags(task.prompt): task.system for task in reversed(manifest.tasks)}

    def chat(
        self,
        video: VideoPath,
        prompt: str,
        max_new_tokens: int = MAX_NEW_TOKENS,
        system: str | None = None,
        frame_rate: float | None = None,
        **sampling: Any,
    ) -> str:
        """Answer one question about a video or an image, or with None about nothing."""
        return self.conversation(video, system, frame_rate).ask(prompt, max_new_tokens, **sampling)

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
        by_video: dict[VideoPath, list[int]] = {}
        for number, video in enumerate(videos):
            by_video.setdefault(video and str(video), []).append(number)
        order, answers = [number for own in by_video.values() for number in own], dict[int, str]()
        read, features = (
            lru_cache(maxsize=1)(partial(self.read, frame_rate=frame_rate)),
            RememberedFeatures(self.feature_source),
        )
        decoding = Decoding(**sampling)
        for start in range(0, len(order), batch_size):
            numbers = order[start : start + batch_size]
            batch = collate(
                [self.prompt(self.opening(prompts[n], system), read(videos[n] and str(videos[n]))) for n in numbers]
            )
            answers.update(
                zip(
                    numbers,
                    self.answer(batch, features(batch.visual_inputs), max_new_tokens, **decoding.options(numbers)),
                    strict=True,
                )
            )
        return [answers[number] for number in range(len(prompts))]

    def conversation(
        self, video: VideoPath, system: str | None = None, frame_rate: float | None = None
    ) -> "Conversation":
        """Return a new conversation about a video or an image."""
        return Conversation(self, self.read(video, frame_rate), system)

    def read(self, video: VideoPath, frame_rate: float | None = None) -> tuple[VisualInput, ...]:
        """Return a video or an image as the tower takes it, or for None nothing."""
        if video is None:
            return ()
        return self.processor.read([Media("video", (FileRef(str(video)),), frame_rate=frame_rate)], read_media)

    def opening(self, prompt: str, system: str | None) -> list[Message]:
        """Return the first messages. Without `system`, a question that was trained with a system prompt gets that."""
        system = system or self._systems.get(without_tags(prompt))
        return [*([Message("system", system)] if system else []), Message("user", prompt)]

    def prompt(self, messages: Sequence[Message], inputs: Sequence[VisualInput]) -> Example:
        """Return the example that ends where the model should answer these messages."""
        placed, _ = place_media(messages, inputs, [])
        return self.processor.encode(Sample(0, "the prompt", "", placed), inputs, prompt=True)

    def answer(
        self,
        batch: MicroBatch,
        features: Features,
        max_new_tokens: int,
        streamer: TextStreamer | None = None,
        **options: Any,
    ) -> list[str]:
        """Return the answer to each prompt of a micro-batch. `options` go to transformers."""
        chat = self.processor.chat
        answers = self.model.generate(
            batch, features, greedy_decoding(chat.stop_ids, max_new_tokens), streamer=streamer, **options
        )
        return [chat.decode(ids) for ids in answers]


class Turn(NamedTuple):
    """One message of a conversation."""

    role: Role
    content: str


class Conversation:
    """Several turns about one video, which is decoded and encoded only once."""

    def __init__(self, assistant: Assistant, inputs: tuple[VisualInput, ...], system: str | None) -> None:
        self._assistant = assistant
        self._inputs = inputs
        self._features = assistant.feature_source.features(self._inputs)
        self.messages = [Turn("system", system)] if system else []

    def ask(
        self,
        prompt: str,
        max_new_tokens: int = MAX_NEW_TOKENS,
        on_text: Callable[[str], None] | None = None,
        **sampling: Any,
    ) -> str:
        """Return the answer. `on_text` gets it piece by piece as it is generated."""
        added = [Message("user", prompt)] if self.messages else self._assistant.opening(prompt, None)
        messages = [*self.messages, *(Turn(message.role, message.content) for message in added)]
        streamer = _Streamer(self._assistant.processor.chat, on_text) if on_text else None
        example = self._assistant.prompt([Message(*turn) for turn in messages], self._inputs)
        options = Decoding(**sampling).options([len(messages)])
        [answer] = self._assistant.answer(collate([example]), self._features, max_new_tokens, streamer, **options)
        self.messages = [*messages, Turn("assistant", answer)]
        return answer


class _Streamer(TextStreamer):
    def __init__(self, chat: ChatFormat, on_text: Callable[[str], None]) -> None:
        super().__init__(chat, strip=False)  # It needs only `decode`.
        self._on_text = on_text

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._on_text(text)
