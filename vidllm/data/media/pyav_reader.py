"""Decode the wanted frames of a video with PyAV, and as few others as its codec allows."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from typing import IO

import av
import numpy as np
from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream
from PIL import Image

from vidllm.compat.pyav import discard_frame
from vidllm.data.media.images import on_background
from vidllm.data.media.packet_index import NO_TIME, PacketIndex, open_video, timeline_of
from vidllm.data.media.planning import Correction, FrameCollector, Timeline
from vidllm.errors import BadSample
from vidllm.types import FramePlan

# In these codecs a frame marked as no reference really is none. In HEVC a higher temporal layer may still use it.
_SKIPPABLE = {"h264", "mpeg2video"}
# FFmpeg's scaler refuses these matrices now. The ffmpeg command has long shown them as BT.601, or as BT.2020.
STAND_IN_MATRIX = {8: 6, 10: 9, 11: 6, 12: 6, 13: 6, 14: 6}
_MOST_DAMAGE = 0.1
# Keyed by the signs of the display matrix's a, b, c and d.
_UPRIGHT = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


def decode(file: IO[bytes], packets: PacketIndex, plan: FramePlan) -> np.ndarray:
    """Return the planned frames."""
    if packets.seekable and not plan.is_counted:
        frames = Frames(plan, packets.size.pixel_aspect)
        with suppress(av.FFmpegError):
            for index, frame in seek_frames(file, packets, frames.missing):
                frames.offer(index, frame)
        if not frames.missing:
            return frames.frames
    # Timestamps were absent or untrue, or a packet is damaged, so count the frames that the decoder really gives.
    frames = Frames(plan, packets.size.pixel_aspect)
    decoded = _read_in_order(file, packets, frames)
    if len(decoded.starts) != len(packets.timeline.starts) and not plan.is_counted:
        raise Correction(timeline=decoded)
    if frames.missing:
        raise BadSample("the file has changed while it was read.")
    return frames.frames


def turned_aspect(aspect: float, turn: Image.Transpose | None) -> float:
    """Return the pixels' aspect ratio once the frame is upright."""
    sideways = ("ROTATE_90", "ROTATE_270", "TRANSPOSE", "TRANSVERSE")
    return 1 / aspect if turn is not None and turn.name in sideways else aspect


def orientation(frame: av.VideoFrame) -> Image.Transpose | None:
    """Return what turns the frame upright."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    corner = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]
    a, b, c, d = np.rint(corner / max(np.abs(corner).max(), 1)).astype(int).tolist()
    return _UPRIGHT.get((a, b, c, d))


class Frames(FrameCollector):
    """Collects a plan's frames from FFmpeg's."""

    def __init__(self, plan: FramePlan, pixel_aspect: float) -> None:
        super().__init__(plan)
        self._aspect = pixel_aspect
        self._reformatter = VideoReformatter()

    def offer(self, index: int, frame: av.VideoFrame) -> None:
        if index not in self.missing:
            return
        if not self.frames.size:  # A stream that changes size is scaled to its first, as ffmpeg does.
            self._size = frame.width, frame.height
            self._turn = orientation(frame)
        image = self._picture(frame)
        upright = image if self._turn is None else image.transpose(self._turn)
        self.add(index, upright, turned_aspect(self._aspect, self._turn))

    def _picture(self, frame: av.VideoFrame) -> Image.Image:
        frame.colorspace = STAND_IN_MATRIX.get(frame.colorspace, frame.colorspace)
        has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
        layout, mode = ("rgba", "RGBA") if has_alpha else ("rgb24", "RGB")
        try:
            plane = self._reformatter.reformat(frame, *self._size, layout, interpolation="BICUBIC", threads=1).planes[0]
        except av.FFmpegError as error:
            raise BadSample(f"FFmpeg cannot convert its colours to RGB ({error.strerror}).") from None
        image = Image.frombuffer(mode, self._size, plane, "raw", mode, plane.line_size, 1)  # type: ignore[arg-type]
        return on_background(image) if has_alpha else image


def seek_frames(
    file: IO[bytes], packets: PacketIndex, indices: Iterable[int], hwaccel: HWAccel | None = None
) -> Generator[tuple[int, av.VideoFrame]]:
    """Yield the frames with these indices in the timeline, as far as seeking finds them."""
    container, stream = open_video(file, hwaccel)
    with container:
        yield from seek_in_stream(stream, packets, indices, is_on_gpu=bool(hwaccel))


def seek_in_stream(
    stream: VideoStream, packets: PacketIndex, indices: Iterable[int], is_on_gpu: bool = False
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Do what `seek_frames` does, in a file that is open."""
    wanted = {int(packets.shown[index]): index for index in indices if index < len(packets.shown)}
    by_time = {int(packets.pts[packet]): index for packet, index in wanted.items()}
    codec = stream.codec_context

    def decoded(packet: av.Packet | None) -> list[tuple[int, av.VideoFrame]]:
        return [(by_time[frame.pts or 0], frame) for frame in codec.decode(packet) if (frame.pts or 0) in by_time]

    for first, last in _runs(packets, sorted(wanted)):
        for number, packet in zip(range(first, last + 1), _packets_from(stream, packets, first), strict=False):
            if codec.name in _SKIPPABLE:
                codec.skip_frame = "DEFAULT" if number in wanted else "NONREF"
            if is_on_gpu and number not in wanted:  # Handing a frame out would wait for the GPU's compute units.
                discard_frame(packet)
            yield from decoded(packet)
        yield from decoded(None)
        codec.flush_buffers()


def _runs(packets: PacketIndex, wanted: list[int]) -> list[list[int]]:
    """Return the spans of packets to decode: each from a key frame to the last wanted packet that needs it."""
    runs: list[list[int]] = []
    for packet in wanted:
        key = int(np.searchsorted(packets.keys, packet, side="right")) - 1
        # In an open group of pictures, a frame shown before its key frame also refers to the group before.
        while key > 0 and packets.pts[packets.keys[key]] > packets.pts[packet]:
            key -= 1
        first = int(packets.keys[key])
        while runs and first <= runs[-1][1]:
            first = min(first, runs.pop()[0])
        runs.append([first, packet])
    return runs


def _packets_from(stream: VideoStream, packets: PacketIndex, first: int) -> Iterator[av.Packet]:
    """Yield packets from number `first` on, or none if no seek reaches it.

    Containers seek by different clocks and some overshoot, so the packet is recognised by its place in the file.
    """
    container = stream.container
    assert isinstance(container, av.container.InputContainer)
    earlier = int(packets.keys[max(int(np.searchsorted(packets.keys, first)) - 1, 0)])
    for target in (packets.pts[first], packets.dts[first], packets.dts[earlier], packets.pts.min()):
        if target == NO_TIME:
            continue
        try:
            container.seek(int(target), stream=stream)
        except av.FFmpegError:
            continue
        following = (packet for packet in container.demux(stream) if packet.size)
        for packet in following:
            if (packet.pos or 0) > packets.position[first]:
                break
            if (packet.pos or 0, packet.pts) == (packets.position[first], packets.pts[first]):
                yield packet
                yield from following
                return


def shifted_packets(container: InputContainer, stream: VideoStream, packets: PacketIndex) -> Iterator[av.Packet]:
    """Yield all of a stream's packets, with the timestamps that `packets` has for them."""
    number = 0
    for packet in container.demux(stream):
        if packet.size:
            shift = int(packets.shifts[min(number, len(packets.shifts) - 1)])
            number += 1
            packet.pts, packet.dts = (None if time is None else time + shift for time in (packet.pts, packet.dts))
        yield packet


def _read_in_order(file: IO[bytes], packets: PacketIndex, frames: Frames) -> Timeline:
    """Decode every frame, and return the timeline of what came out. Damaged packets are passed over, as players do."""
    container, stream = open_video(file)
    times: list[int] = []
    length = damaged = number = 0
    with container:
        for packet in shifted_packets(container, stream, packets):
            number += bool(packet.size)
            try:
                decoded = stream.decode(packet)
            except av.FFmpegError as error:
                damaged = damaged + 1
                cause = error.strerror
                continue
            for frame in decoded:
                frames.offer(len(times), frame)
                times.append(NO_TIME if frame.pts is None else frame.pts)
                length = frame.duration
        if damaged > max(_MOST_DAMAGE * number, 1):
            raise BadSample(f"the video is damaged: {damaged:,} of its {number:,} frames cannot be decoded ({cause}).")
        if not times:
            raise BadSample("none of its frames can be decoded.")
        return timeline_of(np.sort(times), length, stream)
