"""What media files are called: their suffixes, the file that a name without one means, and the order of frames."""

import os.path
import re
from collections.abc import Iterable

from vidllm.data.storage import is_url
from vidllm.types import Blob, Media

PACKED_SUFFIX = ".frames.npz"
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".flv", ".gif", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
    *(".wmv", ".3gp", ".ogv", ".mxf", ".h264", ".hevc", ".ivf", ".video", PACKED_SUFFIX),
)
PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif"),
    *(".jfif", ".jp2", ".pbm", ".pnm", ".tga"),
)
_TIME_IN_NAME = re.compile(r"(.*?)(?<![\d.])(\d+(?:\.\d+)?)(\D*\.\w+)")


def is_picture(name: str) -> bool:
    return name.lower().endswith(PICTURE_SUFFIXES)


def find_file(path: str, prefer_pictures: bool = False) -> str | None:
    """Return the local path as it is if it exists, or else with the first media suffix that makes it exist."""
    known = PICTURE_SUFFIXES + VIDEO_SUFFIXES if prefer_pictures else VIDEO_SUFFIXES + PICTURE_SUFFIXES
    candidates = (path + spelling for suffix in ("", *known) for spelling in dict.fromkeys((suffix, suffix.upper())))
    return next(filter(os.path.exists, candidates), None)


def with_suffixes(media: Media) -> Media:
    """Complete the names that have no suffix. This is done when a file is read, so no index depends on it."""

    def complete(blob: Blob) -> Blob:
        if blob.offset or is_url(blob.path) or blob.path.lower().endswith(VIDEO_SUFFIXES + PICTURE_SUFFIXES):
            return blob
        return blob._replace(path=find_file(blob.path, prefer_pictures=media.kind != "video") or blob.path)

    return media._replace(blobs=tuple(map(complete, media.blobs)))


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts frame2 before frame10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def in_frame_order(names: Iterable[str]) -> list[str]:
    """Sort frames by the numbers in their names. Where those are times, 0.25 comes before 0.5."""
    names = sorted(names, key=natural_order)
    parts = [found for name in names if (found := _TIME_IN_NAME.fullmatch(name))]
    # With both 1.1 and 1.10, the numbers are no decimals.
    if len({found[1] for found in parts}) == 1 and len({float(found[2]) for found in parts}) == len(names):
        return [found[0] for found in sorted(parts, key=lambda found: float(found[2]))]
    return names
