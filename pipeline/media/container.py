"""Opening a media file as data, and seeing whether all of it is there."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from vqa_pipe.pipeline.core import limits
from vqa_pipe.pipeline.core.errors import ClipError, cause

# Only formats that hold their own pictures. Playlists and scripts (hls, dash, concat) would open other files or URLs.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,gif,gif_pipe,apng,mpeg,mpegts,mpegvideo,m4v,h264,hevc,obu,flv,asf,ogg,mxf,"
    "dv,rm,ivf,nut,yuv4mpegpipe,mjpeg,jpeg_pipe,png_pipe,webp_pipe,bmp_pipe",
    "protocol_whitelist": "file",
}
_GIF_OPTIONS = {"analyzeduration": "1"}  # its header says all, and FFmpeg would parse seconds of frames besides
_HEADER_OPTIONS = {"codec_whitelist": "none", "analyzeduration": "1", "probesize": "32"}
DECODER_OPTIONS = {"max_pixels": str(limits.FRAME_PIXELS)}
# Tags need not be UTF-8. PyAV 18, which is the last for Python 3.11, must be told so.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
_logging = threading.Lock()


@contextmanager
def open_container(path: str, *, header_only: bool = False) -> Iterator[InputContainer]:
    """With `header_only` the streams are listed, but no picture is decoded to learn more about them."""
    try:
        if not os.path.isfile(path):
            raise ClipError("it is not a regular file" if os.path.exists(path) else "the file is missing")
        with open(path, "rb") as file:
            if not (start := file.read(4)):
                raise ClipError("the file is empty")
        options = _OPTIONS | DECODER_OPTIONS | (_GIF_OPTIONS if start == b"GIF8" else {})
        options |= _HEADER_OPTIONS if header_only else {}
        container = av.open(f"file:{os.path.abspath(path)}", options=options, **_ANY_TAGS)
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


def stated_crop(container: InputContainer, stream: VideoStream) -> tuple[int, ...]:
    """How many pixels the container hides at the left, right, top and bottom.

    PyAV has no way to a stream's side data but the description that FFmpeg logs.
    """
    with _logging:
        level = av.logging.get_level()
        av.logging.set_level(av.logging.INFO)
        try:
            description = container.dumps_format()  # type: ignore[attr-defined]
        finally:
            av.logging.set_level(level)
    own = description.partition(f"\n  Stream #0:{stream.index}")[2].partition("\n  Stream #")[0]
    crop = re.search(
        r"\n +Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)", own.partition("\n    Side data:")[2], re.IGNORECASE
    )
    return tuple(map(int, crop.groups())) if crop else (0, 0, 0, 0)


def format_name(container: InputContainer) -> str:
    return container.format.name.partition(",")[0]
