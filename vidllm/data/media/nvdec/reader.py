"""Read a video's chosen frames with NVDEC. All of this runs in the process that `decoder` starts."""

import socket
import threading
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from av.codec.hwaccel import HWAccel
from torch.multiprocessing.reductions import reduce_tensor

from vidllm.compat.pyav import PlaneArray
from vidllm.data.media import pyav_reader
from vidllm.data.media.decoder_process import answer_requests, become_decoder
from vidllm.data.media.file_names import with_suffixes
from vidllm.data.media.nvdec import pixels
from vidllm.data.media.packet_cache import packets_of
from vidllm.data.media.packet_index import PacketIndex
from vidllm.data.media.planning import Correction, check_assumed_size
from vidllm.data.media.reader import LocalReader
from vidllm.errors import BadSample
from vidllm.types import FramePlan, Media, PictureSize

SHARED_BYTES = 16 << 20
"""The size of the buffer on the GPU through which one worker gets its frames."""
# In these every decoder gives the same samples. In MPEG-2 and MPEG-4 they may drift apart.
_CODECS = {"h264", "hevc", "vp8", "vp9"}
_SAMPLE_BYTES: dict[str | None, int] = {"yuv420p": 1, "yuvj420p": 1, "yuv420p10le": 2}
_FULL_RANGE = 2


class Chunk(NamedTuple):
    """Says that the shared buffer holds a video's next frames."""

    shape: tuple[int, ...]
    handle: Any
    """To the buffer, the first time."""


class GpuReader(LocalReader):
    """Reads for one of the rank's workers. `BadSample` here means only that the CPU must try."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._buffer: torch.Tensor | None = None
        self._chunks: Iterator[Chunk] = iter(())

    def begin(self, media: Media, plan: FramePlan) -> Chunk:
        """Start decoding, and put the first frames into the buffer."""
        self._chunks = self._in_chunks(self._frames_of(media, plan), plan.num_frames)
        return self.next_chunk(media)

    def next_chunk(self, media: Media) -> Chunk:
        """Put the next frames into the buffer."""
        try:
            return next(self._chunks)
        except Correction as correction:
            raise Correction(correction.size, None, media) from None

    def _frames_of(self, media: Media, plan: FramePlan) -> Generator[torch.Tensor, None, None]:
        """Yield uint8 [height, width, 3] for each planned frame."""
        assert plan.resize is not None
        ref = with_suffixes(media).files[0]
        with self._open(ref) as file:
            packets = packets_of(ref, file, media.end)
            sample_bytes = _sample_bytes(packets)
            accelerator = _accelerator(self._device)
            with closing(pyav_reader.seek_frames(file, packets, set(plan.indices), accelerator)) as decoded:
                for number, (wanted, repeats) in enumerate(Counter(plan.indices).items()):
                    frame = _next_frame(decoded, wanted, packets.size)
                    if not number:
                        turn = pyav_reader.orientation(frame)
                    matrix = pyav_reader.STAND_IN_MATRIX.get(frame.colorspace, frame.colorspace)
                    planes = _planes(frame, sample_bytes, self._device)
                    rgb = pixels.upright(pixels.to_rgb(*planes, matrix, frame.color_range == _FULL_RANGE), turn)
                    aspect = pyav_reader.turned_aspect(packets.size.pixel_aspect, turn)
                    size = PictureSize(rgb.shape[1], rgb.shape[2], aspect)
                    check_assumed_size(plan, size)
                    yield from [pixels.resized(rgb, plan.resize, size.shown_width)] * repeats

    def _in_chunks(self, frames: Generator[torch.Tensor, None, None], left: int) -> Iterator[Chunk]:
        for first in frames:
            room = SHARED_BYTES // first.numel()
            if not room:
                raise BadSample(f"a resized frame takes over {SHARED_BYTES >> 20} MiB")
            chunk = [first, *islice(frames, room - 1)]
            handle = None
            if self._buffer is None:
                self._buffer = torch.empty(SHARED_BYTES, dtype=torch.uint8, device=first.device)
                handle = reduce_tensor(self._buffer)
            torch.stack(chunk, out=self._buffer[: len(chunk) * first.numel()].view(-1, *first.shape))
            if first.is_cuda:
                torch.cuda.current_stream().synchronize()
            left -= len(chunk)
            if not left:
                frames.close()  # That frees the decoder's memory.
            yield Chunk((len(chunk), *first.shape), handle)


def serve(descriptor: int, device: torch.device) -> None:
    """Answer each socket that the parent sends over this one, in a thread of its own."""
    become_decoder()
    control = socket.socket(fileno=descriptor)
    try:
        # FFmpeg must be the first to open the GPU, since it refuses a context with other flags than its own.
        accelerator = _accelerator(device)
        _first_user = accelerator and accelerator.create(av.Codec("h264", "r"))
        torch.zeros(1, device=device)
    except (av.FFmpegError, RuntimeError) as error:
        control.send(f"the GPU cannot be opened for it ({str(error).splitlines()[0]})".encode())
        return
    torch.backends.cuda.matmul.allow_tf32 = True  # Bytes are exact in it, and the filters' error is far below one.
    control.send(b"ready")
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        threading.Thread(target=_answer, args=(descriptors[0], device), daemon=True).start()


def _answer(descriptor: int, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with suppress(OSError):  # The parent has gone.
        answer_requests(descriptor, GpuReader(device))


def _accelerator(device: torch.device) -> HWAccel | None:
    """Return FFmpeg's NVDEC. On a CPU, where only the tests run this, its own decoders stand in."""
    if device.type != "cuda":
        return None
    return HWAccel("cuda", str(device.index), allow_software_fallback=False, is_hw_owned=True)


def _sample_bytes(packets: PacketIndex) -> int:
    """Return the size of a video's samples, if NVDEC can give its frames."""
    is_odd = packets.size.height % 2 or packets.size.width % 2
    if packets.codec not in _CODECS or packets.pixel_format not in _SAMPLE_BYTES or is_odd:
        raise BadSample(f"it is {packets.codec} in {packets.pixel_format}{' and of an odd size' if is_odd else ''}")
    if not packets.seekable:
        raise BadSample("its timestamps are absent or jump")
    return _SAMPLE_BYTES[packets.pixel_format]


def _next_frame(decoded: Iterator[tuple[int, av.VideoFrame]], wanted: int, size: PictureSize) -> av.VideoFrame:
    try:
        index, frame = next(decoded, (None, None))
    except av.FFmpegError as error:
        raise BadSample(f"NVDEC does not take it ({error.strerror})") from None
    if index != wanted or frame is None:
        raise BadSample("seeking does not find all of its frames")
    if (frame.height, frame.width) != size[:2]:
        raise BadSample("its size changes, or it is cropped at the left or top")
    return frame


def _planes(frame: av.VideoFrame, sample_bytes: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the frame's brightness and colour, where they lie."""
    on_gpu = device.type == "cuda"
    if not on_gpu:
        layout = "nv12" if sample_bytes == 1 else "p010le"
        frame = frame.reformat(format=layout, src_color_range=frame.color_range, dst_color_range=frame.color_range)
    planes = (PlaneArray(frame, index, sample_bytes) for index in (0, 1))
    luma, chroma = (torch.as_tensor(plane if on_gpu else np.asarray(plane), device=device) for plane in planes)
    return luma, chroma
