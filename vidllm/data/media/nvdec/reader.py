"""Read a video's chosen frames with NVDEC. All of this runs in the process that `decoder` starts."""

import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from av.codec.hwaccel import HWAccel
from torch.multiprocessing.reductions import reduce_tensor

from vidllm.compat.pyav import PlaneArray
from vidllm.data.media import pyav_reader
from vidllm.data.media.decoder_process import answer_requests, become_decoder
from vidllm.data.media.frame_sampling import Sampling
from vidllm.data.media.nvdec import pixels
from vidllm.data.media.packet_index import open_video, pixel_aspect, scan
from vidllm.data.media.resizing import ResizeRule, TorchResize, shown_width
from vidllm.data.storage import open_file
from vidllm.types import Media, Resize

SHARED_BYTES = 16 << 20
"""The size of the buffer on the GPU through which one worker gets its frames."""
# In these every decoder gives the same samples. In MPEG-2 and MPEG-4 they may drift apart.
_CODECS = {"h264", "hevc", "vp8", "vp9"}
_SAMPLE_BYTES: dict[str | None, int] = {"yuv420p": 1, "yuvj420p": 1, "yuv420p10le": 2}
_FULL_RANGE = 2

Deliver = Callable[[tuple[int, ...], int, Any], None]
"""Takes the shape of all frames, how many more of them the shared buffer now holds, and at first a handle to that."""


class Decoded(NamedTuple):
    """All of a `Video` but its frames, which were delivered already."""

    times: np.ndarray
    duration: float


class Declined(NamedTuple):
    """Says that the CPU must decode a video."""

    reason: str


class _Unsupported(Exception):
    pass


class _Worker(threading.local):
    device: torch.device
    buffer: torch.Tensor | None = None


_worker = _Worker()


def read(media: Media, sampling: Sampling, resize: Resize | ResizeRule, deliver: Deliver) -> Decoded | Declined:
    """Deliver the frames that `read_media` would choose."""
    try:
        with open_file(media.files[0]) as file:
            container, stream = open_video(file)
            with container:
                codec = stream.codec_context
                size, aspect = (codec.width, codec.height), pixel_aspect(stream)
                if (
                    codec.codec.canonical_name not in _CODECS
                    or codec.pix_fmt not in _SAMPLE_BYTES
                    or any(n % 2 for n in size)
                ):
                    odd = " and of an odd size" if any(n % 2 for n in size) else ""
                    return Declined(f"it is {codec.codec.canonical_name} in {codec.pix_fmt}{odd}")
                sample_bytes = _SAMPLE_BYTES[codec.pix_fmt]
                packets = scan(file, container, stream, until=media.end)
            if not packets.seekable:
                return Declined("its timestamps are absent or jump")
            chosen = sampling.choose(packets.timeline, media.start, media.end)
            with closing(pyav_reader.seek_frames(file, packets, set(chosen.tolist()), _accelerator())) as decoded:
                _send(_converted(decoded, chosen, size, aspect, sample_bytes, resize), len(chosen), deliver)
    except _Unsupported as error:
        return Declined(str(error))
    except av.FFmpegError as error:
        return Declined(f"NVDEC does not take it ({error.strerror})")
    return Decoded(sampling.times(packets.timeline, chosen, media.start, media.end), packets.timeline.duration)


def serve(descriptor: int, device: torch.device) -> None:
    """Answer each socket that the parent sends over this one, in a thread of its own."""
    become_decoder()
    control, _worker.device = socket.socket(fileno=descriptor), device
    try:
        # FFmpeg must be the first to open the GPU, since it refuses a context with other flags than its own.
        _first_user = (accelerator := _accelerator()) and accelerator.create(av.Codec("h264", "r"))
        torch.zeros(1, device=device)
    except (av.FFmpegError, RuntimeError) as error:
        control.send(f"the GPU cannot be opened for it ({str(error).splitlines()[0]})".encode())
        return
    torch.backends.cuda.matmul.allow_tf32 = True  # Bytes are exact in it, and the filters' error is far below one.
    control.send(b"ready")
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        threading.Thread(target=_answer, args=(descriptors[0], device), daemon=True).start()


def _answer(descriptor: int, device: torch.device) -> None:
    _worker.device = device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with suppress(OSError):  # The parent has gone.
        answer_requests(descriptor)


def _accelerator() -> HWAccel | None:
    """On a CPU, where only the tests run this, FFmpeg's own decoders stand in."""
    if _worker.device.type != "cuda":
        return None
    return HWAccel("cuda", str(_worker.device.index), allow_software_fallback=False, is_hw_owned=True)


def _converted(
    decoded: Iterator[tuple[int, av.VideoFrame]],
    chosen: np.ndarray,
    size: tuple[int, int],
    aspect: float,
    sample_bytes: int,
    resize: Resize | ResizeRule | TorchResize,
) -> Iterator[torch.Tensor]:
    """Yield uint8 [height, width, 3] for each of `chosen`."""
    turn = None
    for number, (wanted, repeats) in enumerate(Counter(chosen.tolist()).items()):
        index, frame = next(decoded, (None, None))
        if index != wanted or frame is None:
            raise _Unsupported("seeking does not find all of its frames")
        if (frame.width, frame.height) != size:
            raise _Unsupported("its size changes, or it is cropped at the left or top")
        turn = turn if number else pyav_reader.orientation(frame)
        matrix = pyav_reader.STAND_IN_MATRIX.get(frame.colorspace, frame.colorspace)
        rgb = pixels.to_rgb(*_planes(frame, sample_bytes), matrix, frame.color_range == _FULL_RANGE)
        rgb = pixels.upright(rgb, turn)
        width = shown_width(rgb.shape[2], pyav_reader.turned_aspect(aspect, turn))
        if isinstance(resize, ResizeRule):
            resize = resize.for_frames(len(chosen), rgb.shape[1], rgb.shape[2], width)
        yield from [pixels.resized(rgb, resize, width)] * repeats


def _planes(frame: av.VideoFrame, sample_bytes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the frame's brightness and colour, where they lie."""
    on_gpu = _worker.device.type == "cuda"
    if not on_gpu:
        layout = "nv12" if sample_bytes == 1 else "p010le"
        frame = frame.reformat(format=layout, src_color_range=frame.color_range, dst_color_range=frame.color_range)
    planes = (PlaneArray(frame, index, sample_bytes) for index in (0, 1))
    luma, chroma = (torch.as_tensor(plane if on_gpu else np.asarray(plane), device=_worker.device) for plane in planes)
    return luma, chroma


def _send(frames: Iterator[torch.Tensor], count: int, deliver: Deliver) -> None:
    held = 0
    for number, frame in enumerate(frames, 1):
        if not (room := SHARED_BYTES // frame.numel()):
            raise _Unsupported(f"a resized frame takes over {SHARED_BYTES >> 20} MiB")
        handle = None
        if _worker.buffer is None:
            _worker.buffer = torch.empty(SHARED_BYTES, dtype=torch.uint8, device=frame.device)
            handle = reduce_tensor(_worker.buffer)
        _worker.buffer[held * frame.numel() :][: frame.numel()].view(frame.shape).copy_(frame)
        if (held := held + 1) == room or number == count or handle:
            if frame.is_cuda:
                torch.cuda.current_stream().synchronize()
            deliver((count, *frame.shape), held, handle)
            held = 0
