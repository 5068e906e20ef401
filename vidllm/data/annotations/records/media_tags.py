"""Match the `<video>` and `<image>` tags of a conversation with its media."""

import re
from collections.abc import Sequence
from typing import TypeVar

from vidllm.errors import BadSample, NoMedia, pluralize
from vidllm.types import Message

T = TypeVar("T")

TAG = "<video>"
ANY_TAG = re.compile("<video>|<image>")


def place_media(
    messages: Sequence[Message], videos: Sequence[T], images: Sequence[T]
) -> tuple[tuple[Message, ...], tuple[T, ...]]:
    """Return the messages with one TAG for each medium, and the media in that order. In answers, tags are text."""
    tags = [tag for message in messages if message.role != "assistant" for tag in ANY_TAG.findall(message.content)]
    media = [*videos, *images]
    if not tags and media:
        first = next((index for index, message in enumerate(messages) if message.role == "user"), None)
        if first is None:
            raise BadSample("it has media but no user turn to put them in.")
        opened = messages[first]._replace(content=f"{TAG}\n" * len(media) + messages[first].content)
        return (*messages[:first], opened, *messages[first + 1 :]), tuple(media)
    if videos and images:
        _require(tags.count("<video>"), "<video>", len(videos), "video")
        _require(tags.count("<image>"), "<image>", len(images), "image")
        waiting = {"<video>": iter(videos), "<image>": iter(images)}
        media = [next(waiting[tag]) for tag in tags]
    elif tags:  # LLaVA writes <image> for a video too.
        _require(len(tags), tags[0], len(media), "image" if images else "video")
    unified = (m if m.role == "assistant" else m._replace(content=ANY_TAG.sub(TAG, m.content)) for m in messages)
    return tuple(unified), tuple(media)


def _require(tags: int, tag: str, media: int, kind: str) -> None:
    if tags != media:
        way_out = "Add a path or remove a tag." if tags > media else "Add a tag or remove a path."
        if not media:
            way_out += f" If a field holds the path, name it: `fields: {{{kind}: NAME}}`."
        raise (BadSample if media else NoMedia)(
            f"{pluralize(tags, tag + ' tag')} but {pluralize(media, kind)}. {way_out}"
        )
