"""Decode with decord, for those who want the pixels of an existing LLaVA pipeline. Only decoder processes call this."""

from typing import IO

import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream
from PIL import Image

from vidllm.data.media.packet_index import PacketIndex, open_video
from vidllm.data.media.planning import FrameCollector
from vidllm.data.media.pyav_reader import orientation
from vidllm.errors import BadSample, VidllmError
from vidllm.types import FramePlan, Resize

_CODECS = {"h264", "hevc", "vp9", "mpeg4", "mpeg2video"}
_CONTAINERS = {"mov", "matroska"}
_TURNS = {None, Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_180, Image.Transpose.ROTATE_270}


def decode(file: IO[bytes], packets: PacketIndex, plan: FramePlan) -> np.ndarray:
    """Return the planned frames. decord counts packets and calls them frames, so PyAV says when to trust it."""
    try:
        import decord  # Never in the trainer: its libraries can crash CUDA's start.
    except ImportError:
        raise VidllmError(
            "video.decoder: decord is not installed, and has no wheel for some machines. Use pyav."
        ) from None
    container, stream = open_video(file)
    with container:
        reason = _why_not(container, stream, packets)
    is_squashed = isinstance(plan.resize, Resize) and plan.resize.mode == "squash"
    if packets.size.pixel_aspect != 1 and plan.resize and not is_squashed:
        reason = reason or "its pixels are not square"
    if reason:
        raise _refusal(reason)
    collector = FrameCollector(plan)
    name = getattr(file, "name", None)
    try:
        file.seek(0)
        reader = decord.VideoReader(name if isinstance(name, str) else file, num_threads=1)
        if len(reader) != len(packets.shown):
            raise _refusal(f"it counts {len(reader)} frames where {len(packets.shown)} are shown")
        for index in sorted(collector.missing):
            pixels = reader[index].asnumpy()
            reader.seek(0)  # Else it goes on decoding into memory, without bound, while the frame is resized.
            collector.add(index, Image.fromarray(pixels))
    except (decord.DECORDError, RuntimeError) as error:
        raise _refusal(f"it fails with {str(error).strip().splitlines()[0][:150]}") from None
    return collector.frames


def _why_not(container: InputContainer, stream: VideoStream, packets: PacketIndex) -> str | None:
    kind = container.format.name.split(",")[0]
    if packets.codec not in _CODECS:
        return f"it cannot read or seek in {packets.codec}"
    if kind not in _CONTAINERS or not packets.timed:
        return f"it seeks wrongly in this {kind} file"
    if len(packets.shown) != len(packets.pts):
        return "the file has frames that are never shown"
    if len(container.streams.video) > 1:
        return "the file has several video streams"
    group_starts = packets.pts[packets.keys[np.searchsorted(packets.keys, np.arange(len(packets.pts)), "right") - 1]]
    if (packets.pts < group_starts).any():
        return "the file has open groups of pictures"
    container.seek(0)
    if orientation(next(container.decode(stream))) not in _TURNS:
        return "the video is mirrored"
    return None


def _refusal(reason: str) -> BadSample:
    return BadSample(f"decord would not give the right frames: {reason}. Set video.decoder=pyav.")
