"""What media files are called: their suffixes, the file that a name without one means, and the order of frames."""

import os.path
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from vidllm.data.storage import is_url
from vidllm.errors import BadSample
from vidllm.types import FileRef, Media

FRAME_ARCHIVE_SUFFIX = ".frames.npz"
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".flv", ".gif", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
    *(".wmv", ".3gp", ".ogv", ".mxf", ".h264", ".hevc", ".ivf", ".video", FRAME_ARCHIVE_SUFFIX),
)
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif"),
    *(".jfif", ".jp2", ".pbm", ".pnm", ".tga"),
)
SOUND_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".m4a", ".aac", ".ogg", ".oga", ".opus", ".wma", ".aif", ".aiff", ".ac3", ".mka"),
    *(".caf", ".amr", ".audio"),
)
_TIME_IN_NAME = re.compile(r"(.*?)(?<![\d.])(\d+(?:\.\d+)?)(\D*\.\w+)")


def is_image(name: str) -> bool:
    """Say whether a name has an image's suffix."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_sound(name: str) -> bool:
    """Say whether a name has a sound file's suffix."""
    return name.lower().endswith(SOUND_SUFFIXES)


def has_images(folder: str) -> bool:
    """Say whether this is a folder with an image in it."""
    with suppress(OSError), os.scandir(folder) as entries:
        return any(is_image(entry.name) for entry in entries)
    return False


def find_file(path: str, prefer_images: bool = False, may_be_sound: bool = False) -> str | None:
    """Return a local path as it is if it names media, or else with the first media suffix that makes it exist."""
    if os.path.isfile(path) or has_images(path):  # noqa: PTH113
        return path
    known = IMAGE_SUFFIXES + VIDEO_SUFFIXES if prefer_images else VIDEO_SUFFIXES + IMAGE_SUFFIXES
    suffixes = (*(SOUND_SUFFIXES if may_be_sound else ()), *known, "")
    candidates = (path + spelling for suffix in suffixes for spelling in dict.fromkeys((suffix, suffix.upper())))
    return next(filter(os.path.exists, candidates), None)


def with_suffixes(media: Media) -> Media:
    """Complete the names that have no suffix. This is done when a file is read, so no index depends on it."""

    def complete(ref: FileRef) -> FileRef:
        if ref.offset or is_url(ref.path) or ref.path.lower().endswith(VIDEO_SUFFIXES + IMAGE_SUFFIXES):
            return ref
        return ref._replace(
            path=find_file(ref.path, media.kind in ("image", "frames"), media.kind == "sound") or ref.path
        )

    return media._replace(files=tuple(map(complete, media.files)))


def natural_order(name: str) -> list[str | int]:
    """Return a sort key that puts frame2 before frame10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def in_frame_order(names: Iterable[str]) -> list[str]:
    """Sort frames by the numbers in their names. Where those are times, 0.25 comes before 0.5."""
    names = sorted(names, key=natural_order)
    parts = [found for name in names if (found := _TIME_IN_NAME.fullmatch(name))]
    start = max((found[1] for found in parts), key=Counter(found[1] for found in parts).__getitem__, default="")
    times = {found[0]: float(found[2]) for found in parts if found[1] == start}
    # With both 1.1 and 1.10, or with only clip.mp4.2 and clip.mp4.11, the numbers are not decimals.
    seconds = {int(time) for time in times.values()}
    if len({*times.values()}) < len(times) or (len(seconds) == 1 and 0 not in seconds):
        return names
    by_time = iter(sorted(times, key=times.__getitem__))
    return [next(by_time) if name in times else name for name in names]


def lacks_times(media: Media) -> bool:
    """Say whether a medium is a list or a folder of frames whose rate is not given."""
    if media.kind in ("image", "sound") or media.frame_rate:
        return False
    return media.kind == "frames" or _is_folder(with_suffixes(media).files[0])


def list_frames(folder: Path) -> tuple[FileRef, ...]:
    """Return the images in a folder, in the order of their numbers."""
    names = [path.name for path in folder.iterdir() if is_image(path.name) and not path.name.startswith(".")]
    if not names:
        raise BadSample("it is a folder, and holds no images that could be a video's frames.")
    return tuple(FileRef(str(folder / name), name) for name in in_frame_order(names))


def is_video_file(media: Media) -> bool:
    """Say whether a medium is read by a video decoder, and not as images or an archive."""
    ref = with_suffixes(media).files[0]
    is_other = media.kind != "video" or is_image(str(ref)) or str(ref).endswith(FRAME_ARCHIVE_SUFFIX)
    return not is_other and not _is_folder(ref)


def _is_folder(ref: FileRef) -> bool:
    return not is_url(ref.path) and os.path.isdir(ref.path)  # noqa: PTH112


def frame_files(media: Media) -> tuple[FileRef, ...]:
    """Return the images of a list or a folder of frames, and for any other medium none."""
    media = with_suffixes(media)
    if media.kind == "frames":
        return media.files
    is_folder = media.kind == "video" and _is_folder(media.files[0])
    return list_frames(Path(media.files[0].path)) if is_folder else ()
