"""Load a trained model and ask it about videos. Needs neither DeepSpeed nor a launcher."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import TextStreamer

from vidllm.artifacts.manifest import Manifest, open_model
from vidllm.artifacts.tensors import DTYPES
from vidllm.config import VideoConfig
from vidllm.data.annotations.media_tags import place_media
from vidllm.data.batching.packing import collate
from vidllm.data.media.read import Video, read_media
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.errors import VidllmError, pluralize
from vidllm.families.composed import Assembly
from vidllm.model.connectors.chunked import connector_calls
from vidllm.types import Example, FileRef, Media, Message, Role, Sample
from vidllm.vision.streaming import StreamingEncoder

MAX_NEW_TOKENS = 256

VideoPath = str | Path | None


def load(path: str | Path, device: str | torch.device | None = None, dtype: torch.dtype | None = None) -> "Assistant":
    """Load an export, a checkpoint, a run's newest checkpoint or a stock LlavaOnevision model.

    By default it runs on a GPU in the precision of its training, or else on the CPU in fp32.
    """
    manifest = open_model(path)
    place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    return Assistant(manifest, place, dtype or (torch.float32 if place.type == "cpu" else DTYPES[manifest.precision]))


class Assistant:
    """Answers greedily, with the frames and the prompt of its training."""

    def __init__(self, manifest: Manifest, device: torch.device, dtype: torch.dtype) -> None:
        manifest.model.check()
        self.assembly = Assembly(manifest.model)
        self.processor = self.assembly.processor(manifest.video, max_tokens=0)
        self.encoder = StreamingEncoder(self.assembly.tower(dtype).to(device))
        self.model = self.assembly.model(dtype).to(device)

    def chat(
        self, video: VideoPath, prompt: str, max_new_tokens: int = MAX_NEW_TOKENS, system: str | None = None
    ) -> str:
        """Answer one question about a video or an image, or with None about nothing."""
        return self.conversation(video, system).ask(prompt, max_new_tokens)

    def chat_batch(
        self,
        videos: Sequence[VideoPath],
        prompts: Sequence[str],
        max_new_tokens: int = MAX_NEW_TOKENS,
        batch_size: int = 8,
    ) -> list[str]:
        """Answer each prompt about the video beside it, `batch_size` at a time."""
        if len(videos) != len(prompts):
            raise VidllmError(f"Got {pluralize(len(videos), 'video')} but {pluralize(len(prompts), 'prompt')}.")
        answers = []
        for start in range(0, len(prompts), batch_size):
            pairs = zip(videos[start : start + batch_size], prompts[start : start + batch_size], strict=True)
            examples = [self.prompt([Message("user", prompt)], self.read(video)) for video, prompt in pairs]
            features = self.encoder(*(frames for example in examples for frames in example.frames))
            answers += self.answer(examples, features, max_new_tokens)
        return answers

    def conversation(self, video: VideoPath, system: str | None = None) -> "Conversation":
        return Conversation(self, video, system)

    def read(self, video: VideoPath) -> list[Video]:
        if video is None:
            return []
        return [read_media(Media("video", (FileRef(str(video)),)), self.processor.sampling, self.processor.resize)]

    def prompt(self, messages: Sequence[Message], videos: Sequence[Video]) -> Example:
        placed, media = place_media(messages, [Media("video", ())] * len(videos), [])
        return self.processor.encode(Sample(0, "the prompt", "", placed, media), videos, prompt=True)

    @torch.no_grad()
    def answer(
        self, examples: Sequence[Example], features: torch.Tensor, max_new_tokens: int, streamer: object = None
    ) -> list[str]:
        row = collate(examples)
        generation = {"stop_ids": self.assembly.stop_ids, "max_new_tokens": max_new_tokens, "streamer": streamer}
        answers = self.model(row, features, connector_calls(row, VideoConfig().connector_frames), generation)
        return [self.processor.chat.decode(ids) for ids in answers]


class Turn(NamedTuple):
    role: Role
    content: str


class Conversation:
    """Several turns about one video, which is decoded and goes through the tower once."""

    def __init__(self, assistant: Assistant, video: VideoPath, system: str | None) -> None:
        self._assistant = assistant
        self._videos = assistant.read(video)
        self._features = assistant.encoder(*(video.frames for video in self._videos))
        self.messages = [Turn("system", system)] if system else []

    def ask(
        self, prompt: str, max_new_tokens: int = MAX_NEW_TOKENS, on_text: Callable[[str], None] | None = None
    ) -> str:
        """Return the answer. `on_text` gets it piece by piece as it is generated."""
        messages = [*self.messages, Turn("user", prompt)]
        streamer = _Streamer(self._assistant.processor.chat, on_text) if on_text else None
        example = self._assistant.prompt([Message(*turn) for turn in messages], self._videos)
        [answer] = self._assistant.answer([example], self._features, max_new_tokens, streamer)
        self.messages = [*messages, Turn("assistant", answer)]
        return answer


class _Streamer(TextStreamer):
    def __init__(self, chat: ChatFormat, on_text: Callable[[str], None]) -> None:
        super().__init__(chat, strip=False)  # It needs only `decode`.
        self._on_text = on_text

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._on_text(text)
