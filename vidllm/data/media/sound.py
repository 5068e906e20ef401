"""Decode sound as 16 kHz mono, with each sample at the time at which a player would play it."""

import io
import math
from collections.abc import Iterator
from itertools import chain
from typing import IO

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer

from vidllm.data.media.packet_cache import packets_of
from vidllm.data.media.packet_index import Clock, open_container, video_stream
from vidllm.data.media.planning import MediaInfo
from vidllm.errors import BadSample
from vidllm.types import SAMPLE_RATE, FileRef, SoundSpan

_MARGIN = 1.0
"""So many seconds are decoded before and after a clip, since codecs and the resampler need what stands around it."""
_GAP = 0.05
"""Timestamps that are off by more seconds mark a gap or an overlap. Less is how containers round them."""
_SEEKS_EXACTLY = {"mov", "matroska", "wav", "flac", "ogg", "mpegts", "mpeg", "flv", "aiff"}
_STATES_ITS_LENGTH = {"mov", "matroska", "flac"}


def probe(ref: FileRef, file: IO[bytes], end: float | None) -> MediaInfo:
    """Return how long a file's sound lasts, or at least that it lasts until `end`."""
    origin, _ = _video_clock(ref, file, end)
    container, stream = _open(file)
    with container:
        first = None
        reached = 0.0
        held = 0.0
        for packet, start in _packets(stream):
            first = _first_sample(stream, start) if first is None else first
            reached = max(reached, start + _seconds(stream, packet.duration) - (first if origin is None else origin))
            held += _seconds(stream, packet.duration)
            if end is not None and reached > end + _MARGIN:
                return MediaInfo.of_sound(reached)
        if reached <= 0:
            raise BadSample("its sound has no samples.")
        stated = _stated_seconds(container, stream)
        if origin is None and (reached < 0.99 * stated - 0.2 or _is_short_wave(file)):
            raise BadSample(f"the file is cut off after {reached:.1f} s. Get a complete copy.")
        if _format_of(container) == "flac" and held < reached - 0.2:  # FFmpeg passes over frames that fail their check.
            raise BadSample(f"its sound is damaged: {reached - held:.1f} of {reached:.1f} s cannot be read.")
        # The last packet may be filled up with samples that are not played.
        return MediaInfo.of_sound(stated if 0 < reached - stated < 0.1 else reached)


def decode(ref: FileRef, file: IO[bytes], span: SoundSpan) -> np.ndarray:
    """Return the span's samples as int16. Where the file has none, there is silence."""
    origin, may_seek = _video_clock(ref, file, span.start + span.seconds)
    for seeks in (may_seek and span.start > 2 * _MARGIN, False):
        container, stream = _open(file)
        with container:
            packets = _packets(stream)
            first = next(packets, None)
            if not first:
                break
            zero = _first_sample(stream, first[1]) if origin is None else origin
            start = zero + span.start
            if seeks and _format_of(container) in _SEEKS_EXACTLY:
                packets = _packets_from(stream, start - _MARGIN)
                first = next(packets, None)
                if not first or first[1] > start - _MARGIN / 2:  # Some containers overshoot.
                    continue
            mixer = _Mixer(zero, span)
            for frame, time in _frames(stream, chain([first], packets), start, start + span.seconds):
                mixer.add(frame, time)
            return mixer.finish()
    return np.zeros(span.samples, np.int16)


def _stated_seconds(container: InputContainer, stream: AudioStream) -> float:
    """Return the length in a file's header, or 0 where FFmpeg only guesses it from the bit rate."""
    kind = _format_of(container)
    has_lame_header = kind == "mp3" and bool(stream.start_time)  # Only that header states the encoder's delay.
    if kind not in _STATES_ITS_LENGTH and not has_lame_header:
        return 0
    return _seconds(stream, stream.duration) or (container.duration or 0) / av.time_base


def _open(file: IO[bytes]) -> tuple[InputContainer, AudioStream]:
    container = open_container(file, "sound file")
    stream = container.streams.best("audio") or next(iter(container.streams.audio), None)
    if not isinstance(stream, AudioStream):
        raise BadSample("it has no sound.")
    if stream.codec_context is None:
        raise BadSample("FFmpeg has no decoder for its sound. Convert that to AAC.")
    return container, stream


def _video_clock(ref: FileRef, file: IO[bytes], end: float | None) -> tuple[float | None, bool]:
    """Return the time of the first shown frame, if the file has frames, and whether its clock runs without jumps."""
    with open_container(file, "sound file") as container:
        stream = video_stream(container)
        if stream is None:
            return None, _format_of(container) not in ("mpegts", "mpeg", "ogg")
        tick = _seconds(stream, 1)
        stated = stream.start_time or 0
    packets = packets_of(ref, file, end)
    return tick * (int(packets.pts[packets.shown[0]]) if packets.timed else stated), not packets.shifts.any()


def _first_sample(stream: AudioStream, first_packet: float) -> float:
    """Return the time of the first sample that is played. An encoder's delay comes before it."""
    if stream.start_time is None:
        return max(first_packet, 0)
    start = _seconds(stream, stream.start_time)
    return max(start, 0) if start > -0.1 else start


def _packets(stream: AudioStream) -> Iterator[tuple[av.Packet, float]]:
    """Yield the packets from the present place on, with their times. Jumps of the file's clock are closed."""
    container = stream.container
    assert isinstance(container, InputContainer)
    clock = Clock(_seconds(stream, 1), container)
    following = 0
    for packet in container.demux(stream):
        if packet.size:
            packet.pts = following if packet.pts is None else packet.pts + clock.shift(packet)
            following = packet.pts + (packet.duration or 0)
            yield packet, _seconds(stream, packet.pts)


def _packets_from(stream: AudioStream, time: float) -> Iterator[tuple[av.Packet, float]]:
    container = stream.container
    assert isinstance(container, InputContainer)
    try:
        container.seek(round(time * av.time_base))
    except av.FFmpegError:
        return iter(())
    return _packets(stream)


def _frames(
    stream: AudioStream, packets: Iterator[tuple[av.Packet, float]], start: float, end: float
) -> Iterator[tuple[av.AudioFrame, float | None]]:
    """Yield the decoded frames around a clip, with their times. One packet may be lost, as at a recording's cut."""
    count = 0
    damaged = 0
    for packet, time in packets:
        if time > end + _MARGIN:
            break
        if time + _seconds(stream, packet.duration) < start - _MARGIN and packet.duration:
            continue
        is_inside = start <= time + _seconds(stream, packet.duration) and time < end
        count += is_inside
        try:
            for frame in stream.decode(packet):
                yield frame, None if frame.pts is None else _seconds(stream, frame.pts)
        except av.FFmpegError:
            damaged += is_inside
    if damaged > 1 or damaged == count > 0:
        raise BadSample(f"its sound is damaged: {damaged:,} of {count:,} packets cannot be decoded.")
    yield from ((frame, None) for frame in stream.decode(None))


class _Mixer:
    """Resamples frames, and writes them to their places in a clip."""

    def __init__(self, zero: float, span: SoundSpan) -> None:
        """`zero` is the time on the file's clock from which the span counts."""
        self._zero = zero
        self._first = round(span.start * SAMPLE_RATE)
        self._samples = np.zeros(span.samples, np.int16)
        self._resampler: av.AudioResampler | None = None
        self._kind: tuple[object, ...] = ()
        self._next_time = zero
        self._place = 0

    def add(self, frame: av.AudioFrame, time: float | None) -> None:
        """Take the next frame. Without a time, it follows the last."""
        time = self._next_time if time is None else time
        kind = frame.sample_rate, frame.layout.name, frame.format.name
        if not self._resampler or kind != self._kind or abs(time - self._next_time) > _GAP:
            self.finish()
            self._resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
            self._kind = kind
            self._next_time = time
            # It starts where both rates have a sample, so that a clip has the samples of the whole.
            index = round((time - self._zero) * frame.sample_rate)
            early = index % (frame.sample_rate // math.gcd(frame.sample_rate, SAMPLE_RATE))
            self._place = (index - early) * SAMPLE_RATE // frame.sample_rate - self._first
            if early:
                self._resample(self._resampler, _silence(frame, early))
        frame.pts = None
        self._next_time += frame.samples / frame.sample_rate
        self._resample(self._resampler, frame)

    def finish(self) -> np.ndarray:
        """Write what the resampler holds back, and return the clip."""
        if self._resampler:
            self._write(self._resampler.resample(None))
        return self._samples

    def _resample(self, resampler: av.AudioResampler, frame: av.AudioFrame) -> None:
        try:
            self._write(resampler.resample(frame))
        except av.FFmpegError:
            raise BadSample(f"FFmpeg cannot mix its sound ({frame.layout.name}) down. Save it as mono.") from None

    def _write(self, frames: list[av.AudioFrame]) -> None:
        for frame in frames:
            inside = frame.to_ndarray()[0, max(-self._place, 0) : max(len(self._samples) - self._place, 0)]
            self._samples[max(self._place, 0) :][: len(inside)] = inside
            self._place += frame.samples


def _silence(like: av.AudioFrame, samples: int) -> av.AudioFrame:
    frame = av.AudioFrame(like.format.name, like.layout, samples)
    frame.sample_rate = like.sample_rate
    for plane in frame.planes:
        plane.update((b"\x80" if like.format.bits == 8 else b"\0") * plane.buffer_size)
    return frame


def _is_short_wave(file: IO[bytes]) -> bool:
    """Say whether a WAV file has less than its header says. One that was written to a pipe says far too much."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    header = file.read(8)
    return header.startswith(b"RIFF") and 1.01 * size < int.from_bytes(header[4:], "little") < 0x7FFF0000


def _seconds(stream: av.stream.Stream, ticks: int | None) -> float:
    return float((ticks or 0) * (stream.time_base or 0))


def _format_of(container: InputContainer) -> str:
    return container.format.name.split(",")[0]
