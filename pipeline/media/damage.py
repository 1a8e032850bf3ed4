"""Whether all of a file is there, by what its container states.

FFmpeg plays what it can of a file that is cut short, or that a download made at its full size and left with holes of
zeros. So each format's chain of sizes is followed here. A chain that leads past the end or into zeros is damage. One
that leads to anything else is left to the decoder, since real files bend their formats' rules.
"""

import os
import struct
import zlib
from collections.abc import Callable

from av.container import InputContainer
from av.video.stream import VideoStream

from vqa_pipe.pipeline.core.errors import ClipError
from vqa_pipe.pipeline.media.container import format_name

_ZEROS = bytes(16)
_BLOCK_BYTES = 2**24


class _File:
    def __init__(self, descriptor: int, heartbeat: Callable[[], None]) -> None:
        self._descriptor, self._heartbeat, self.size = descriptor, heartbeat, os.fstat(descriptor).st_size

    def read(self, position: int, count: int) -> bytes:
        self._heartbeat()
        return os.pread(self._descriptor, count, position)

    def header(self, position: int) -> bytes:
        """The first 16 bytes of what should begin here."""
        data = self.read(position, len(_ZEROS))
        if data == _ZEROS:
            raise hole(position)
        return data.ljust(len(_ZEROS), b"\0")

    def must_reach(self, position: int) -> None:
        if position > self.size:
            raise ClipError("the file is cut short: it stops inside its data")

    def must_lack(self, zeros: int) -> None:
        for start in range(0, self.size, _BLOCK_BYTES):
            if (at := self.read(start, _BLOCK_BYTES + zeros).find(bytes(zeros))) >= 0:
                raise hole(start + at)


def hole(position: int) -> ClipError:
    return ClipError(f"it is damaged or half downloaded: it has only zeros at byte {position:,}")


def check_whole(path: str, container: InputContainer, stream: VideoStream, heartbeat: Callable[[], None]) -> None:
    with open(path, "rb") as opened:
        file, name, entries = _File(opened.fileno(), heartbeat), format_name(container), stream.index_entries
        if name == "mov" and len(entries) and (last := entries[len(entries) - 1]).pos + last.size > file.size:
            raise ClipError("the file is cut short: its index points past its end")
        if name in _CHECKS:
            _CHECKS[name](file)


def check_whole_webp(path: str, heartbeat: Callable[[], None]) -> None:
    with open(path, "rb") as opened:
        _riff(_File(opened.fileno(), heartbeat))


def _gif(file: _File) -> None:
    """A missing trailer alone loses nothing."""
    data = file.read(0, file.size)

    def palette(flags: int) -> int:
        return 3 << (flags & 7) + 1 if flags & 0x80 else 0

    try:
        position, awaits_frame = 13 + palette(data[10]), False
        while position < file.size and data[position] in b"!,":
            if data[position] == ord(","):
                position, awaits_frame = position + 11 + palette(data[position + 9]), False
            else:
                position, awaits_frame = position + 2, awaits_frame or data[position + 1] == 0xF9
            while length := data[position]:
                position += length + 1
            position += 1
    except IndexError:
        position, awaits_frame = file.size, True
    if awaits_frame and position >= file.size:
        raise ClipError("the file is cut short: it stops inside a frame")
    file.header(position)


def _mp4(file: _File) -> None:
    """Without fragments, the index says whether any missing media data is needed."""
    position, fragmented = 0, False
    while position + 8 <= file.size:
        header = file.header(position) if fragmented else file.read(position, 16).ljust(16, b"\0")
        length, kind, long_length = struct.unpack(">I4sQ", header)
        length, fragmented = long_length if length == 1 else length, fragmented or kind == b"moof"
        if length < 8:
            return
        if kind in (b"moof", b"moov"):
            file.must_reach(position + length)
        if kind == b"sidx" and length < _BLOCK_BYTES:
            file.must_reach(position + length + _indexed_bytes(file.read(position, length)))
        position += length


def _indexed_bytes(sidx: bytes) -> int:
    """How much of the file a segment index says comes after it."""
    table = sidx[40 if sidx[8:9] == b"\1" else 32 :]
    return sum(int.from_bytes(table[at : at + 4]) & 0x7FFFFFFF for at in range(0, len(table) - 11, 12))


def _matroska(file: _File) -> None:
    """A live recording leaves its sizes unknown, and may stop anywhere."""
    segment, cluster = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
    position, end = 0, file.size
    while position < end:
        header = file.header(position)
        name_width = 9 - header[0].bit_length()
        width = 9 - header[name_width].bit_length()
        if name_width > 4 or width > 8:
            return
        unknown = (1 << 7 * width) - 1
        name, length = header[:name_width], int.from_bytes(header[name_width : name_width + width]) & unknown
        position += name_width + width
        if name == segment and length != unknown:
            file.must_reach(end := position + length)
        # Only a cluster with a run of zeros can hide a hole, so the blocks of others need not be followed.
        if name != segment and not (
            name == cluster
            and (length > _BLOCK_BYTES or length == unknown or bytes(256) in file.read(position, length))
        ):
            position += length


def _riff(file: _File) -> None:
    position = end = 0
    while position < end or file.read(position, 4) == b"RIFF":
        name, length = struct.unpack_from("<4sI", file.header(position))
        if name == b"RIFF":
            is_live = length in (0, 2**32 - 1)
            file.must_reach(end := file.size if is_live else position + 8 + length)
        elif not name.isascii() or position + 8 > file.size:
            return
        position += 12 if name in (b"RIFF", b"LIST") else 8 + length + length % 2


def _flv(file: _File) -> None:
    """A live recording states neither size nor duration, and may stop anywhere."""
    start = file.read(0, 4096)

    def stated(name: bytes) -> float:
        value = start.partition(len(name).to_bytes(2) + name + b"\0")[2][:8]
        return struct.unpack(">d", value)[0] if len(value) == 8 else 0

    position = int.from_bytes(start[5:9]) + 4
    while position < file.size:
        header = file.header(position)
        if header[0] & 0x1F not in (8, 9, 18):
            return
        position += 11 + int.from_bytes(header[1:4]) + 4
    if stated(b"duration") > 0:
        file.must_reach(position - 4)
    if stated(b"filesize") > 1.01 * file.size:  # tools that add to the metadata leave it a little out
        raise ClipError("the file is cut short: it is smaller than it states")


def _ogg(file: _File) -> None:
    position, is_last = 0, False
    while position < file.size and not (is_last and file.read(position, 4) != b"OggS"):
        if file.header(position)[:4] != b"OggS":
            return
        header = file.read(position, 27 + 255).ljust(27, b"\0")
        length, is_last = 27 + header[26] + sum(header[27 : 27 + header[26]]), bool(header[5] & 4)
        file.must_reach(position + length)
        if bytes(256) in (page := file.read(position, length)) and not _has_its_checksum(page):
            raise hole(position + page.index(bytes(256)))
        position += length
    if not is_last:
        raise ClipError("the file is cut short: it lacks its last page")


def _has_its_checksum(page: bytes) -> bool:
    """Ogg's CRC is zlib's with the bits of every byte in the opposite order."""
    mirror = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
    crc = zlib.crc32((page[:22] + bytes(4) + page[26:]).translate(mirror), 2**32 - 1) ^ (2**32 - 1)
    return crc.to_bytes(4).translate(mirror) == page[22:26]


def _asf(file: _File) -> None:
    """Its packets all have one size, and each begins with a header that is not zeros."""
    properties = file.read(0, 2**16).partition(bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365"))[2]
    if len(properties) >= 84:
        (size,), (flags, _, packet_bytes) = (
            struct.unpack_from("<Q", properties, 24),
            struct.unpack_from("<3I", properties, 72),
        )
        is_live = flags & 1
        file.must_reach(0 if is_live else size)
        file.must_lack(2 * min(max(packet_bytes, 2**13), 2**20))


def _png(file: _File) -> None:
    position, name = 8, b""
    while name != b"IEND":
        file.must_reach(position + 12)
        length, name = struct.unpack_from(">I4s", file.header(position))
        position += 12 + length


def _mxf(file: _File) -> None:
    position = 0
    while position < file.size and file.header(position).startswith(b"\x06\x0e\x2b\x34"):
        first, *rest = file.read(position + 16, 9).ljust(9, b"\0")
        width = first - 0x80 if first >= 0x80 else 0
        position += 17 + width + (int.from_bytes(rest[:width]) if width else first)
    file.must_reach(position)


def _ivf(file: _File) -> None:
    position = 32
    while position < file.size:
        position += 12 + int.from_bytes(file.header(position)[:4], "little")
    file.must_reach(position)


_CHECKS: dict[str, Callable[[_File], None]] = {
    "gif": _gif,
    "mov": _mp4,
    "matroska": _matroska,
    "avi": _riff,
    "mxf": _mxf,
    "flv": _flv,
    "ogg": _ogg,
    "asf": _asf,
    "apng": _png,
    "ivf": _ivf,
    # These two state no length, but no packet of theirs is this long.
    "mpegts": lambda file: file.must_lack(1024),
    "mpeg": lambda file: file.must_lack(2**17),
}
