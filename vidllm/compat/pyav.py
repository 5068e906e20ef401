"""What vidllm needs of FFmpeg's packets that PyAV does not offer."""

import ctypes

from av import Packet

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
