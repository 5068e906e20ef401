"""Tell from its bytes that a video file is cut off, in the containers for which FFmpeg does not say so."""

import io
import re
import struct
import uuid
from typing import IO

_TAIL = 1 << 17
_TS_PACKETS = (188, 192, 204)
_ASF_FILE_PROPERTIES = uuid.UUID("8CABDCA1-A947-11CF-8EE4-00C00C205365").bytes_le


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
    size, at = file.seek(0, io.SEEK_END), 0
    while at + 8 <= size:
        file.seek(at)
        length, name, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        length = long_length if length == 1 else length or size - at
        if (at == 0 and name != b"ftyp") or (name in (b"moov", b"meta") and at + length <= size) or length < 8:
            return False
        at += length
    return at > 0


def _ogg_ends(tail: bytes) -> bool:
    """The last page is whole, and is marked as the end of its stream."""
    page = tail[tail.rfind(b"OggS\0") :]
    return len(page) > 27 and bool(page[5] & 4) and len(page) >= 27 + page[26] + sum(page[27 : 27 + page[26]])


def _program_stream_ends(tail: bytes) -> bool:
    """Some packet ends where the file does, but for an end code and padding."""
    packets = re.finditer(rb"\x00\x00\x01[\xbb-\xff](..)", tail, re.DOTALL)
    ends = (packet.end() + int.from_bytes(packet[1]) for packet in packets)
    return any(end <= len(tail) and tail[end:].strip(b"\0") in (b"", b"\x01\xb9") for end in ends)
