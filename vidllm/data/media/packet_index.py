"""Learn from a video's packets, without decoding any, when each frame is shown and whether the file is whole."""

import io
import re
import struct
import uuid
from array import array
from dataclasses import dataclass, replace
from typing import IO, Any

import av
import numpy as np
from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.video.stream import VideoStream

from vidllm.data.media.planning import Timeline
from vidllm.data.media.resizing import MAX_PIXELS, check_size
from vidllm.errors import BadSample
from vidllm.types import PictureSize

# Before version 19, PyAV refuses a file whose title or other tags are not UTF-8, unless it is told otherwise.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
NO_TIME = -(2**63)
# Packets come in decoding order, which is never this many seconds from the order of showing.
REORDER_SECONDS = 30
# Where a container's clock may jump, ffmpeg takes these steps back and ahead for jumps, in seconds.
_JUMP_BACK = 0.1
_JUMP_AHEAD = 10
_TAIL = 1 << 17
_TS_PACKETS = (188, 192, 204)
_ASF_FILE_PROPERTIES = uuid.UUID("8CABDCA1-A947-11CF-8EE4-00C00C205365").bytes_le


@dataclass(frozen=True)
class PacketIndex:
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
    shifts: np.ndarray
    """What was added to each packet's timestamps, to close the jumps of the file's clock."""
    seekable: bool
    """Whether decoding can start at any key frame."""
    size: PictureSize
    """As the header has it, before any turn."""
    stated_duration: float
    codec: str
    pixel_format: str | None
    has_sound: bool
    is_cut_off: bool = False


def open_container(file: IO[bytes], kind: str, hwaccel: HWAccel | None = None) -> InputContainer:
    """Return a file's container, or raise `BadSample`. `kind` is what the file should be."""
    file.seek(0)
    try:
        # An empty whitelist keeps a playlist that poses as a video from opening other files or the network.
        options = {"protocol_whitelist": "none"}
        return av.open(file, "r", container_options=options, buffer_size=1 << 17, hwaccel=hwaccel, **_ANY_TAGS)
    except (av.FFmpegError, OSError) as error:
        if lacks_index(file):
            raise BadSample("the file is cut off: its index (the moov atom) is missing.") from None
        raise BadSample(f"it is not a {kind}, or its header is damaged ({error.strerror}).") from None


def video_stream(container: InputContainer) -> VideoStream | None:
    """Return the stream that a player shows. A sound file's cover is none."""
    stream = container.streams.best("video")
    return (
        stream if isinstance(stream, VideoStream) and not stream.disposition & stream.disposition.attached_pic else None
    )


def open_video(file: IO[bytes], hwaccel: HWAccel | None = None) -> tuple[InputContainer, VideoStream]:
    """Return a file's container and its video stream, or raise `BadSample` with the reason that it has none."""
    container = open_container(file, "video", hwaccel)
    stream = video_stream(container)
    if container.format.name == "tty":  # FFmpeg will render a text file.
        raise BadSample("it is not a video, but text.")
    if stream is None:
        as_sound = ", only audio. To take it as a sound, name it as a record's `audio` or convert it to WAV."
        raise BadSample("it has no video stream" + (as_sound if container.streams.audio else "."))
    if stream.codec_context is None:
        raise BadSample("FFmpeg has no decoder for its video codec. Convert it to H.264.")
    check_size(stream.codec_context.width, stream.codec_context.height)
    stream.codec_context.thread_count = 1  # The parallelism is in the workers.
    stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
    return container, stream


def stated_duration(container: InputContainer, stream: VideoStream) -> float | None:
    """Return what the header says, in seconds."""
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return container.duration / av.time_base if container.duration else None


def stated_size(stream: VideoStream) -> PictureSize:
    """Return the size in the header."""
    codec = stream.codec_context
    return PictureSize(codec.height, codec.width, float(stream.sample_aspect_ratio or codec.sample_aspect_ratio or 1))


def scan(file: IO[bytes], until: float | None = None) -> PacketIndex:
    """Read the packets' headers: all of them, or those up to a little past `until` seconds."""
    container, stream = open_video(file)
    assert stream.time_base is not None
    tick = float(stream.time_base)
    clock = Clock(tick, container)
    rows = array("q")
    ends: dict[int, int] = {}
    is_whole = True
    with container:
        for packet in container.demux():
            if packet.pts is not None:
                ends[packet.stream_index] = max(ends.get(packet.stream_index, 0), packet.pts + (packet.duration or 0))
            if packet.stream_index != stream.index or not packet.size:
                continue
            shift = clock.shift(packet)
            pts = NO_TIME if packet.pts is None else packet.pts + shift
            dts = NO_TIME if packet.dts is None else packet.dts + shift
            rows.extend((pts, dts, packet.pos or 0, packet.duration or 0, packet.is_keyframe, packet.is_discard, shift))
            is_damaged = packet.is_corrupt
            if until is not None and NO_TIME not in (pts, rows[0]) and (pts - rows[0]) * tick > until + REORDER_SECONDS:
                is_whole = False
                break
        if not rows:
            raise BadSample("the file is cut off: its video stream has no frames.")
        packets = _tabulate(np.frombuffer(rows, np.int64).reshape(-1, 7), container, stream)
        if not is_whole:
            duration = max(packets.timeline.duration, packets.stated_duration)
            return replace(packets, timeline=packets.timeline._replace(duration=duration))
        reached = max((end * (container.streams[n].time_base or 0) for n, end in ends.items()), default=0)
        ends_early = is_damaged or _ends_early(container, stream, packets, float(reached))
        return replace(packets, is_cut_off=ends_early or is_cut_off(file, container.format.name))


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


class Clock:
    """Follows the clock of a broadcast or of joined files, which may jump ahead or start again."""

    def __init__(self, tick: float, container: InputContainer) -> None:
        self._tick = tick
        self._may_jump = av.format.Flags.ts_discont in av.format.Flags(container.format.flags)
        self._shift = 0
        self._last: int | None = None
        self._step = 0

    def shift(self, packet: av.Packet) -> int:
        """Return what to add to this packet's timestamps, so that it follows the one before."""
        if not self._may_jump or packet.dts is None:
            return self._shift
        step = 0 if self._last is None else packet.dts - self._last
        # A slide show's long steps are not jumps.
        if step * self._tick < -_JUMP_BACK or (step - self._step) * self._tick > _JUMP_AHEAD:
            self._shift += self._step - step
        else:
            self._step = packet.duration or step
        self._last = packet.dts
        return self._shift


def _tabulate(table: np.ndarray, container: InputContainer, stream: VideoStream) -> PacketIndex:
    pts, dts, position, length, key, discard, shifts = table.T
    keys = np.flatnonzero(key)
    codec = stream.codec_context
    # AVI stores only the decoding order, so with reordered frames FFmpeg's timestamps are guesses.
    guessed = container.format.name == "avi" and codec.has_b_frames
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
    # A palette comes with the first packet only.
    seekable = timed and not shifts.any() and codec.pix_fmt != "pal8"
    timeline = timeline_of(times[shown], int(length[shown[-1]]), stream)
    header = stated_size(stream), stated_duration(container, stream) or 0, codec.codec.canonical_name, codec.pix_fmt
    return PacketIndex(
        pts, dts, position, keys, shown, timeline, timed, shifts, seekable, *header, bool(container.streams.audio)
    )


def _ends_early(container: InputContainer, stream: VideoStream, packets: PacketIndex, reached: float) -> bool:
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


def is_cut_off(file: IO[bytes], container: str) -> bool:
    """Say whether a video file ends too early.

    `container` is FFmpeg's name for its format. An MPEG stream that was cut between two packets looks complete.
    """
    if container not in ("asf", "mpegts", "mpeg", "ogg"):
        return False
    size = file.seek(0, io.SEEK_END)
    file.seek(0 if container == "asf" else max(size - _TAIL, 0))
    data = file.read(_TAIL)
    if container == "asf":
        at = data.find(_ASF_FILE_PROPERTIES)
        is_broadcast = at < 0 or len(data) < at + 92 or data[at + 88] & 1  # Its header gives no size.
        # The stated size includes the index at the end, which no frame needs.
        return not is_broadcast and size < 0.95 * struct.unpack_from("<Q", data, at + 40)[0]
    if container == "mpegts":
        # The longer packets have a time code before their sync byte, or error correction after their payload.
        ends = [(len(data) - (204 if length == 204 else 188), length) for length in _TS_PACKETS]
        return data[-1] != 0 and not any(data[max(at - length, 0) : at + 1 : length] == b"GG" for at, length in ends)
    return not (_ogg_ends(data) if container == "ogg" else _program_stream_ends(data))


def lacks_index(file: IO[bytes]) -> bool:
    """Say whether this is an MP4 file without a whole `moov` box, which most writers put at the end."""
    size = file.seek(0, io.SEEK_END)
    at = 0
    while at + 8 <= size:
        file.seek(at)
        length, name, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        length = long_length if length == 1 else length or size - at
        if (at == 0 and name != b"ftyp") or (name in (b"moov", b"meta") and at + length <= size) or length < 8:
            return False
        at += length
    return at > 0


def _ogg_ends(tail: bytes) -> bool:
    """Say whether the last page is whole, and marked as the end of its stream."""
    page = tail[tail.rfind(b"OggS\0") :]
    return len(page) > 27 and bool(page[5] & 4) and len(page) >= 27 + page[26] + sum(page[27 : 27 + page[26]])


def _program_stream_ends(tail: bytes) -> bool:
    """Say whether some packet ends where the file does, but for an end code and padding."""
    packets = re.finditer(rb"\x00\x00\x01[\xbb-\xff](..)", tail, re.DOTALL)
    ends = (packet.end() + int.from_bytes(packet[1]) for packet in packets)
    return any(end <= len(tail) and tail[end:].strip(b"\0") in (b"", b"\x01\xb9") for end in ends)
