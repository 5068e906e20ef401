"""A few frames of the media that a line of a run's files names."""

from vidllm.data.media.planning import MediaInfo, Sampling
from vidllm.data.media.reader import Reader, read_planned
from vidllm.errors import VidllmError
from vidllm.pipeline.workers import WorkerPool
from vidllm.report.html import thumbnail
from vidllm.report.runs import Line
from vidllm.types import FramePlan, Media, Resize

_FRAMES = 4
_MOST_MEDIA = 3
_EDGE = 200
_TIMEOUT = 60


def picture_workers() -> WorkerPool:
    """Return workers whose readers `pictures_of` takes."""
    return WorkerPool(2, "pyav", _TIMEOUT)


def pictures_of(line: Line, reader: Reader) -> list[list[tuple[str, str]] | str]:
    """Return the pictures of each of a line's first media."""
    return [_pictures(Media.from_json(values), reader) for values in line.get("media", [])[:_MOST_MEDIA]]


def _pictures(media: Media, reader: Reader) -> list[tuple[str, str]] | str:
    """Return a few of a medium's frames with their times, or why there are none."""

    def make_plan(info: MediaInfo) -> FramePlan:
        if info.kind == "archive":
            return info.plan_all(media, _FRAMES)
        return info.plan_evenly(media, Sampling(max_frames=_FRAMES, is_fixed=True), Resize(_EDGE, _EDGE, "longest"))

    if media.kind == "sound":
        return f"{media.files[0]} is a sound."
    try:
        video = read_planned(reader, media, make_plan)
    except (VidllmError, OSError) as error:
        return str(error)
    return [(thumbnail(frame, _EDGE), f"{time:.1f} s") for frame, time in zip(video.frames, video.times, strict=True)]
