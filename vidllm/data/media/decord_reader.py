"""Decode with decord, for those who want the pixels of an existing LLaVA pipeline. Only decoder processes call this."""

from typing import IO

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream
from PIL import Image

from vidllm.data.media.frame_sampling import Sampling
from vidllm.data.media.packet_index import PacketIndex, open_video, pixel_aspect, scan
from vidllm.data.media.pyav_reader import orientation
from vidllm.data.media.resizing import AnyResize, FrameResizer, ResizeRule
from vidllm.errors import BadSample, VidllmError

_CODECS = {"h264", "hevc", "vp9", "mpeg4", "mpeg2video"}
_CONTAINERS = {"mov", "matroska"}
_TURNS = {None, Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_180, Image.Transpose.ROTATE_270}


def read(
    file: IO[bytes], sampling: Sampling, start: float | None, end: float | None, resize: AnyResize
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the chosen frames, their times and the video's duration.

    decord counts packets and calls them frames, so PyAV gives the timeline and says when to trust decord.
    """
    try:
        import decord  # Never in the trainer: its libraries can crash CUDA's start.
    except ImportError:
        raise VidllmError(
            "video.decoder: decord is not installed, and has no wheel for some machines. Use pyav."
        ) from None

    container, stream = open_video(file)
    try:
        with container:
            packets = scan(file, container, stream)
            reason, aspect = _why_not(container, stream, packets), pixel_aspect(stream)
    except av.FFmpegError as error:
        raise BadSample(f"the video is damaged ({error.strerror}).") from None
    if aspect != 1 and resize and (isinstance(resize, ResizeRule) or resize.mode != "squash"):
        reason = reason or "its pixels are not square"
    if reason:
        raise _refusal(reason)
    chosen = sampling.choose(packets.timeline, start, end)
    frames, resized = {}, FrameResizer(resize, len(chosen))
    try:
        file.seek(0)
        reader = decord.VideoReader(
            getattr(file, "name", None) if isinstance(getattr(file, "name", 0), str) else file, num_threads=1
        )
        if len(reader) != len(packets.shown):
            raise _refusal(f"it counts {len(reader)} frames where {len(packets.shown)} are shown")
        for index in np.unique(chosen).tolist():
            pixels = reader[index].asnumpy()
            reader.seek(0)  # Else it goes on decoding into memory, without bound, while the frame is resized.
            frames[index] = resized(Image.fromarray(pixels))
    except (decord.DECORDError, RuntimeError) as error:
        raise _refusal(f"it fails with {str(error).strip().splitlines()[0][:150]}") from None
    times = sampling.times(packets.timeline, chosen, start, end)
    return np.stack([frames[index] for index in chosen]), times, packets.timeline.duration


def _why_not(container: InputContainer, stream: VideoStream, packets: PacketIndex) -> str | None:
    codec, kind = stream.codec_context.codec.canonical_name, container.format.name.split(",")[0]
    if codec not in _CODECS:
        return f"it cannot read or seek in {codec}"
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
