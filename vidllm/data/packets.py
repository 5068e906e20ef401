"""Learn when each frame of a video is shown, and what it takes to decode it, without decoding anything."""

from array import array
from dataclasses import dataclass
from typing import IO

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from vidllm.data.pictures import MAX_PIXELS, check_size
from vidllm.data.sampling import Timeline
from vidllm.errors import BadSample

NO_TIME = -(2**63)
# Packets come in decoding order, which is never this many seconds from the order of showing.
_REORDER_SECONDS = 30


@dataclass(frozen=True)
class Packets:
    """A video stream's packets, in decoding order."""

    pts: np.ndarray
    dts: np.ndarray
    position: np.ndarray
    keys: np.ndarray
    """Which packets are key frames."""
    shown: np.ndarray
    """Which packet holds each frame of the timeline."""
    timeline: Timeline
    timed: bool
    """Whether timestamps tell frames apart. If not, `shown` means nothing and the timeline is a guess."""


def open_video(file: IO[bytes]) -> tuple[InputContainer, VideoStream]:
    file.seek(0)
    try:
        # An empty whitelist keeps a playlist that poses as a video from opening other files or the network.
        container = av.open(file, "r", container_options={"protocol_whitelist": "none"}, buffer_size=1 << 17)
    except (av.FFmpegError, OSError) as error:
        file.seek(4)
        if file.read(4) == b"ftyp":
            raise BadSample("the file is cut off: its index (the moov atom) is missing.") from None
        raise BadSample(f"it is not a video ({error.strerror}).") from None
    stream = container.streams.best("video")
    if container.format.name == "tty":  # FFmpeg will render a text file.
        raise BadSample("it is not a video, but text.")
    if not isinstance(stream, VideoStream) or stream.disposition & stream.disposition.attached_pic:
        raise BadSample("it has no video stream" + (", only audio." if container.streams.audio else "."))
    if stream.codec_context is None:
        raise BadSample("FFmpeg has no decoder for its video codec. Convert it to H.264.")
    check_size(stream.codec_context.width, stream.codec_context.height)
    stream.codec_context.thread_count = 1  # The parallelism is in the workers.
    stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
    return container, stream


def scan(container: InputContainer, stream: VideoStream, until: float | None = None) -> Packets:
    """Read the packets' headers, up to a little past `until` seconds."""
    assert stream.time_base is not None
    tick, rows, reached, whole = float(stream.time_base), array("q"), 0.0, True
    for packet in container.demux():
        if packet.pts is not None and packet.time_base:
            base = packet.time_base
            reached = max(reached, (packet.pts + (packet.duration or 0)) * base.numerator / base.denominator)
        if packet.stream_index != stream.index or not packet.size:
            continue
        pts, dts = (NO_TIME if time is None else time for time in (packet.pts, packet.dts))
        rows.extend((pts, dts, packet.pos or 0, packet.duration or 0, packet.is_keyframe, packet.is_discard))
        damaged = packet.is_corrupt
        if until is not None and NO_TIME not in (pts, rows[0]) and (pts - rows[0]) * tick > until + _REORDER_SECONDS:
            whole = False
            break
    if not rows:
        raise BadSample("the file is cut off: its video stream has no frames.")
    packets = _tabulate(np.frombuffer(rows, np.int64).reshape(-1, 6), container, stream)
    if whole and (damaged or _ends_early(container, stream, packets, reached)):
        raise BadSample(f"the file is cut off after {packets.timeline.duration:.1f} s. Get a whole copy.")
    return packets


def timeline_of(times: np.ndarray, last_length: int, stream: VideoStream) -> Timeline:
    """Make a timeline from ascending timestamps in the stream's ticks, or from the frame rate if some are absent."""
    assert stream.time_base is not None
    interval = 1 / float(stream.guessed_rate or stream.average_rate or 25)
    if (times == NO_TIME).any():
        return Timeline(np.arange(len(times)) * interval, len(times) * interval)
    starts = (times - times[0]) * stream.time_base.numerator / stream.time_base.denominator
    if last_length > 1:
        interval = float(last_length * stream.time_base)
    elif len(starts) > 1:  # Some containers store no length, which FFmpeg reports as 0 or 1 tick.
        interval = float(np.median(np.diff(starts))) or interval
    return Timeline(starts, float(starts[-1]) + interval)


def _tabulate(table: np.ndarray, container: InputContainer, stream: VideoStream) -> Packets:
    pts, dts, position, length, key, discard = table.T
    keys = np.flatnonzero(key)
    # AVI stores only the decoding order, so with reordered frames FFmpeg's timestamps are guesses.
    guessed = container.format.name == "avi" and stream.codec_context.has_b_frames
    timed = len(keys) > 0 and not guessed and not (pts == NO_TIME).any()
    visible = discard == 0
    if timed:  # What precedes the first key frame cannot be decoded, so no player shows it.
        visible &= (np.arange(len(pts)) >= keys[0]) & (pts >= pts[keys[0]])
    if not visible.any():
        raise BadSample("it shows no frame.")
    times = pts if timed else dts
    shown = np.flatnonzero(visible)
    shown = shown[np.argsort(times[shown], kind="stable")]
    timed = timed and bool((np.diff(pts[shown]) > 0).all())
    return Packets(pts, dts, position, keys, shown, timeline_of(times[shown], int(length[shown[-1]]), stream), timed)


def _ends_early(container: InputContainer, stream: VideoStream, packets: Packets, reached: float) -> bool:
    """Say whether the header promises more than the file holds."""
    assert stream.time_base is not None
    slack = 0.01 * packets.timeline.duration + 3 * packets.timeline.duration / len(packets.shown)
    match container.format.name.split(",")[0]:
        case "mov":
            return len(packets.pts) < sum(entry.size > 0 for entry in stream.index_entries)
        case "avi":
            return packets.timeline.duration + slack < stream.frames * stream.time_base
        case "matroska" | "flv":
            return reached + slack < (container.duration or 0) / av.time_base
    return False
