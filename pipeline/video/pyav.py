"""The default decoder: frames as a player shows them, decoding only what is needed."""

import struct
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from fractions import Fraction
from typing import TypeVar

import av
import numpy as np
from av.container import InputContainer
from av.video.plane import VideoPlane
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream
from PIL import Image

from vqa_pipe.pipeline import limits
from vqa_pipe.pipeline.errors import ClipError, cause
from vqa_pipe.pipeline.video.container import DECODER_OPTIONS, check_whole, open_container, video_streams
from vqa_pipe.pipeline.video.images import on_black
from vqa_pipe.pipeline.video.packets import Packets

T = TypeVar("T")

# By the signs of a display matrix's upper left four entries.
_TURNS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
_TOO_LARGE = f"its frames have more than the limit of {limits.FRAME_PIXELS:,} pixels"


class _ForecastWrong(Exception):
    """The decoder's frames are not those that the packets promised."""


class PyAVVideo:
    """`timeline` starts as the packets' forecast. `frames` corrects it if decoding shows otherwise."""

    def __init__(self, path: str, beat: Callable[[], None], threads: int = 1) -> None:
        self.path, self._beat, self._threads, self._counted = path, beat, threads, False
        with open_container(path) as container:
            candidates = [stream.index for stream in video_streams(container)]
            if any(self._read_packets(container, index) for index in candidates[:1]):
                return
        for index in candidates[1:]:  # the best stream was an empty track
            with open_container(path) as container:
                if self._read_packets(container, index):
                    return
        raise ClipError("it has no frames")

    def _read_packets(self, container: InputContainer, index: int) -> bool:
        stream = container.streams[index]
        assert isinstance(stream, VideoStream)
        if stream.codec_context is None:
            raise ClipError("FFmpeg has no decoder for its video")
        if stream.codec_context.width * stream.codec_context.height > limits.FRAME_PIXELS:
            raise ClipError(_TOO_LARGE)
        check_whole(self.path, container, stream)
        self.stream_index, self.pixel_aspect = index, stream.sample_aspect_ratio or Fraction(1)
        self.packets = Packets.read(container, stream, self._beat)
        self._skipping = self.packets.skippable
        self.timeline = self.packets.forecast()
        return len(self.timeline) > 0

    def frames(self, indices: Collection[int]) -> Iterator[tuple[int, Image.Image]]:
        """Each frame with its index. If an index comes twice, the later frame is the right one."""
        if self._skipping:
            try:
                shown = self.packets.shown_pts
                wanted = {int(shown[index]): index for index in indices}
                shares = self.packets.shares(wanted, self._threads)
                yield from _side_by_side([self._decode_needed({pts: wanted[pts] for pts in share}) for share in shares])
                return
            except (_ForecastWrong, av.FFmpegError):
                self._skipping = False
        if indices or not self._counted:
            yield from self._decode_all(set(indices))

    def _decode_needed(self, wanted: dict[int, int]) -> Iterator[tuple[int, Image.Image]]:
        """`wanted` gives each frame's index by its time."""
        needed, converter = self.packets.needed(wanted), VideoReformatter()
        promised = set(self.packets.shown_pts.tolist())
        with open_container(self.path) as container:
            stream = self._decoding(container)
            codec = stream.codec_context
            # H.264 marks the frames that no other refers to. HEVC's mark holds only within a temporal layer.
            skips = codec.name == "h264"
            packets = (packet for packet in container.demux(stream) if packet.size)
            for number, packet in zip(range(np.flatnonzero(needed)[-1] + 1), packets, strict=False):
                self._beat()
                if not needed[number]:
                    continue
                codec.skip_frame = "NONREF" if skips and packet.pts not in wanted else "DEFAULT"
                frames = codec.decode(packet)
                if number + 1 == len(needed) or not needed[number + 1]:
                    frames += codec.decode(None)
                    codec.flush_buffers()
                for frame in frames:
                    if frame.pts not in promised or frame.is_corrupt or frame.interlaced_frame:
                        raise _ForecastWrong
                    if frame.pts in wanted:
                        yield wanted.pop(frame.pts), self._picture(frame, converter)
        if wanted:
            raise _ForecastWrong

    def _decode_all(self, indices: set[int]) -> Iterator[tuple[int, Image.Image]]:
        stamps: list[int | None] = []
        durations: list[int] = []
        converter = VideoReformatter()
        with open_container(self.path) as container:
            for packet in container.demux(self._decoding(container)):
                self._beat()
                try:
                    frames = packet.decode() if packet.size or packet.dts is None else []
                except av.FFmpegError as error:
                    if not stamps and not packet.is_keyframe:
                        continue  # a recording may start in the middle of a group of pictures
                    if not stamps and isinstance(error, av.ArgumentError):  # all that FFmpeg says of `max_pixels`
                        raise ClipError(f"it is damaged, or {_TOO_LARGE}") from None
                    raise ClipError(f"it is damaged after frame {len(stamps)} ({cause(error)})") from None
                for frame in frames:
                    assert isinstance(frame, av.VideoFrame)
                    if frame.is_corrupt:
                        raise ClipError(f"it is damaged or cut short at frame {len(stamps)}")
                    if len(stamps) in indices:
                        yield len(stamps), self._picture(frame, converter)
                    stamps.append(frame.best_effort_timestamp)
                    durations.append(frame.duration)
        if not stamps:
            raise ClipError("none of its frames can be decoded")
        self.timeline, self._counted = self.packets.timeline(stamps, durations), True

    def _decoding(self, container: InputContainer) -> VideoStream:
        stream = container.streams[self.stream_index]
        assert isinstance(stream, VideoStream)
        stream.codec_context.thread_count = 1  # with threads of its own, FFmpeg does not mark every damaged frame
        stream.codec_context.options = dict(DECODER_OPTIONS)
        return stream

    def _picture(self, frame: av.VideoFrame, converter: VideoReformatter) -> Image.Image:
        width = max(1, round(frame.width * self.pixel_aspect))
        if width * frame.height > limits.FRAME_PIXELS:
            raise ClipError(_TOO_LARGE)
        has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
        layout = "rgba" if has_alpha else "rgb24"
        if width == frame.width:
            plane = converter.reformat(frame, format=layout, interpolation="BICUBIC", threads=1).planes[0]
        else:
            plane = _stretched(frame, width, layout).planes[0]
        if has_alpha and not _is_opaque(plane):
            image = on_black(_image(plane, "RGBA", "RGBA"))
        else:
            image = _image(plane, "RGB", "RGBX" if has_alpha else "RGB")
        if matrix := frame.side_data.get("DISPLAYMATRIX"):
            a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
            signs = np.sign((a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0))
            if (turn := _TURNS.get(tuple(signs.tolist()))) is not None:
                return image.transpose(turn)
        return image


def _side_by_side(iterators: list[Iterator[T]]) -> Iterator[T]:
    """Their items as they come. Each iterator runs in a thread, at most one item ahead."""
    with ThreadPoolExecutor(len(iterators)) as pool:
        running = {pool.submit(next, iterator, None): iterator for iterator in iterators}
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                iterator = running.pop(future)
                if (item := future.result()) is not None:
                    running[pool.submit(next, iterator, None)] = iterator
                    yield item


def _is_opaque(rgba: VideoPlane) -> bool:
    pixels = np.ndarray((rgba.height, rgba.width), "<u4", rgba, strides=(rgba.line_size, 4))  # type: ignore[arg-type]
    return bool(pixels.min() >> 24 == 255)


def _image(plane: VideoPlane, mode: str, layout: str) -> Image.Image:
    return Image.frombytes(mode, (plane.width, plane.height), plane, "raw", layout, plane.line_size)  # type: ignore[arg-type]


def _stretched(frame: av.VideoFrame, width: int, layout: str) -> av.VideoFrame:
    """By FFmpeg's scale filter, which unlike `reformat` knows where between the pixels the colour samples lie."""
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1))
    steps = graph.add("scale", f"{width}:{frame.height}"), graph.add("format", layout), graph.add("buffersink")
    graph.link_nodes(source, *steps).configure()
    graph.vpush(frame)
    return graph.vpull()
