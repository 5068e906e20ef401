"""Put a record's sound files among its other media, by their `<audio>` tags."""

import re
from collections.abc import Sequence

from vidllm.data.media.file_names import FRAME_ARCHIVE_SUFFIX, is_image
from vidllm.errors import BadSample, pluralize
from vidllm.types import TAG, Media, Message
from vidllm.types.samples import SOUND_TAG

_TAGS = re.compile(rf"({TAG}(?:\s*{SOUND_TAG})?|{SOUND_TAG})")


def place_sounds(
    messages: Sequence[Message], seen: Sequence[Media], sounds: Sequence[Media]
) -> tuple[tuple[Message, ...], tuple[Media, ...]]:
    """Return the messages with one TAG for each medium, and the media in that order.

    The messages have a TAG for each of `seen` already. A sound whose tag follows a video's becomes that video's track.
    """
    waiting_seen = iter(seen)
    waiting_sounds = iter(sounds)
    media: list[Media] = []

    def place(found: re.Match[str]) -> str:
        if found[0] == SOUND_TAG:
            media.append(next(waiting_sounds))
            return TAG
        media.append(shown := next(waiting_seen))
        if found[0] == TAG:
            return TAG
        sound = next(waiting_sounds)
        if not _takes_a_track(shown) or sound.start or sound.end is not None:
            media.append(sound)
            return found[0].replace(SOUND_TAG, TAG)
        media[-1] = shown._replace(track=sound.files[0])
        return TAG

    placed = tuple(
        message if message.role == "assistant" else message._replace(content=_TAGS.sub(place, message.content))
        for message in _with_sound_tags(messages, len(seen), len(sounds))
    )
    return placed, tuple(media)


def _takes_a_track(shown: Media) -> bool:
    """Say whether a sound file can be a medium's track. An image has none, and packed frames hold their own."""
    name = str(shown.files[0])
    is_still = shown.kind == "image" or (shown.kind == "video" and is_image(name))
    return not is_still and not name.endswith(FRAME_ARCHIVE_SUFFIX)


def _with_sound_tags(messages: Sequence[Message], seen: int, sounds: int) -> list[Message]:
    """Return the messages with a tag for each sound. Without any, the sounds go with the other media, one to each."""
    prompts = [turn for turn, message in enumerate(messages) if message.role != "assistant"]
    tags = sum(messages[turn].content.count(SOUND_TAG) for turn in prompts)
    if tags and tags != sounds:
        way_out = "Add a path or remove a tag." if tags > sounds else "Add a tag or remove a path."
        raise BadSample(f"{pluralize(tags, SOUND_TAG + ' tag')} but {pluralize(sounds, 'sound file')}. {way_out}")
    if tags:
        return list(messages)
    if seen and seen != sounds:
        raise BadSample(f"it is not clear where its audio belongs. Write an {SOUND_TAG} tag for each file.")
    first = next((turn for turn in prompts if messages[turn].role == "user"), None)
    if first is None:
        raise BadSample("it has media but no user turn to put them in.")
    tagged = list(messages)
    for turn in prompts:
        opening = f"{SOUND_TAG}\n" * sounds if turn == first and not seen else ""
        content = opening + messages[turn].content.replace(TAG, f"{TAG}\n{SOUND_TAG}")
        tagged[turn] = messages[turn]._replace(content=content)
    return tagged
