"""What vidllm needs of FFmpeg's packets and frames that PyAV does not offer."""

import ctypes

from av import Packet, VideoFrame

_DISCARD = 4


class _AvPacket(ctypes.Structure):
    """The first fields of FFmpeg's AVPacket."""

    _fields_ = (
        *(("buf", ctypes.c_void_p), ("pts", ctypes.c_int64), ("dts", ctypes.c_int64), ("data", ctypes.c_void_p)),
        *(("size", ctypes.c_int), ("stream_index", ctypes.c_int), ("flags", ctypes.c_int)),
    )


def discard_frame(packet: Packet) -> None:
    """Have a packet decoded only for the frames that refer to it, as an edit list does. PyAV only reads this flag."""
    # A Packet begins with Python's header and Cython's table of methods, and then points to its AVPacket.
    pointer = ctypes.c_void_p.from_address(id(packet) + object.__basicsize__ + ctypes.sizeof(ctypes.c_void_p))
    fields = _AvPacket.from_address(pointer.value or 0)
    if (fields.data, fields.size) != (packet.buffer_ptr, packet.size):
        raise RuntimeError("this version of PyAV lays its packets out differently")
    fields.flags |= _DISCARD


class PlaneArray:
    """A plane of an NV12 or P010 frame, as torch reads arrays on the GPU and numpy those on the host, with no copy.

    Plane 0 is [height, width], and plane 1 [height / 2, width / 2, 2]. PyAV 19.1's own DLPack export fails on the GPU.
    """

    def __init__(self, frame: VideoFrame, index: int, sample_bytes: int) -> None:
        self._plane = plane = frame.planes[index]  # It keeps the memory alive.
        shape = (frame.height // 2, frame.width // 2, 2) if index else (frame.height, frame.width)
        self.__array_interface__ = self.__cuda_array_interface__ = {
            "version": 3,
            "data": (plane.buffer_ptr, False),
            "typestr": f"<u{sample_bytes}",
            "shape": shape,
            "strides": (plane.line_size, *(2 * sample_bytes, sample_bytes)[1 - index :]),
        }
