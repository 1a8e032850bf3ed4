"""Opening a media file as data, and seeing whether all of it is there."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from vqa_pipe.pipeline import limits
from vqa_pipe.pipeline.errors import ClipError, cause

# Only formats that hold their own pictures. Playlists and scripts (hls, dash, concat) would open other files or URLs.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,gif,gif_pipe,apng,mpeg,mpegts,mpegvideo,m4v,h264,hevc,obu,flv,asf,ogg,mxf,"
    "dv,rm,ivf,nut,yuv4mpegpipe,mjpeg,jpeg_pipe,png_pipe,webp_pipe,bmp_pipe",
    "protocol_whitelist": "file",
}
_GIF_OPTIONS = {"analyzeduration": "1"}  # its header says all, and FFmpeg would parse seconds of frames besides
DECODER_OPTIONS = {"max_pixels": str(limits.FRAME_PIXELS)}
_CUT_SHORT = "the file is cut short"


@contextmanager
def open_container(path: str) -> Iterator[InputContainer]:
    try:
        if not os.path.isfile(path):
            raise ClipError("it is not a regular file" if os.path.exists(path) else "the file is missing")
        with open(path, "rb") as file:
            if not (start := file.read(4)):
                raise ClipError("the file is empty")
        options = _OPTIONS | DECODER_OPTIONS | (_GIF_OPTIONS if start == b"GIF8" else {})
        container = av.open(f"file:{os.path.abspath(path)}", options=options, metadata_errors="replace")
    except (PermissionError, MemoryError) as error:
        raise ClipError(cause(error)) from None
    except (av.FFmpegError, OSError) as error:
        raise ClipError(f"it is not a video, or is damaged or cut short ({cause(error)})") from None
    with container:
        yield container


def video_streams(container: InputContainer) -> list[VideoStream]:
    """The streams that could be the picture, FFmpeg's choice first. Cover art is not one."""
    best = container.streams.best("video")
    streams = [
        stream for stream in container.streams.video if not stream.disposition & av.stream.Disposition.attached_pic
    ]
    if not streams:
        raise ClipError("it has no video stream")
    return sorted(streams, key=lambda stream: best is None or stream.index != best.index)


def check_whole(path: str, container: InputContainer, stream: VideoStream) -> None:
    """Fail if the file's own structure says that there should be more of it."""
    size, name = os.path.getsize(path), container.format.name.partition(",")[0]
    entries = stream.index_entries
    if name == "mov" and len(entries) and (last := entries[len(entries) - 1]).pos + last.size > size:
        raise ClipError(f"{_CUT_SHORT}: its index points past its end")
    if name in _STATED_SIZE:
        with open(path, "rb") as file:
            if _STATED_SIZE[name](file, size) > size:
                raise ClipError(f"{_CUT_SHORT}: it stops inside " + ("a frame" if name == "gif" else "its data"))


def _gif_size(file: BinaryIO, size: int) -> int:
    """The end of the last block that the file begins. A missing trailer alone loses nothing."""
    data = file.read()

    def palette(flags: int) -> int:
        return 3 << (flags & 7) + 1 if flags & 0x80 else 0

    try:
        position = 13 + palette(data[10])
        awaits_frame = False
        while position < size and data[position] in b"!,":
            if data[position] == ord(","):
                position, awaits_frame = position + 11 + palette(data[position + 9]), False
            else:
                position, awaits_frame = position + 2, awaits_frame or data[position + 1] == 0xF9
            while length := data[position]:
                position += length + 1
            position += 1
    except IndexError:
        return size + 1
    # A download that stopped in a file made at its full size leaves zeros, not a trailer.
    zero_filled = position < size and data[position] == 0 and not data[position:].strip(b"\0") and size - position > 16
    return size + 1 if (awaits_frame and position >= size) or zero_filled else position


def _mp4_size(file: BinaryIO, size: int) -> int:
    position = 0
    while position + 8 <= size:
        file.seek(position)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        length = long_length if length == 1 else length
        if length < 8 or (position + length > size and kind not in (b"moof", b"moov")):
            break  # the index says whether any missing media data is needed
        position += length
    return position


def _matroska_size(file: BinaryIO, size: int) -> int:
    """The end of the segment; a live recording leaves it unknown."""
    for _ in ("header", "segment"):
        file.seek(4, os.SEEK_CUR)
        first = (file.read(1) or b"\xff")[0]
        width = 9 - first.bit_length()
        length = int.from_bytes(bytes([first]) + file.read(width - 1)) & ((1 << 7 * width) - 1)
        if length == (1 << 7 * width) - 1 or width > 8:
            return size
        end = file.tell() + length
        file.seek(min(end, size))
    return end


def _avi_size(file: BinaryIO, size: int) -> int:
    position = 0
    while (header := file.read(8))[:4] == b"RIFF" and header[4:] not in (b"\0\0\0\0", b"\xff\xff\xff\xff"):
        position += 8 + int.from_bytes(header[4:], "little")
        file.seek(position)
    return position


_STATED_SIZE = {"gif": _gif_size, "mov": _mp4_size, "matroska": _matroska_size, "avi": _avi_size}
