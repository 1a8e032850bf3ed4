"""A decoded frame as a player shows it: cropped, with square pixels, in RGB and upright."""

import struct
from dataclasses import dataclass, field
from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer
from av.filter import Graph
from av.sidedata.sidedata import SideDataContainer
from av.video.plane import VideoPlane
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream
from PIL import Image

from vqa_pipe.pipeline.core import limits
from vqa_pipe.pipeline.core.errors import ClipError
from vqa_pipe.pipeline.media.container import format_name, stated_crop
from vqa_pipe.pipeline.media.images import on_black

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
TOO_LARGE = f"its frames have more than the limit of {limits.FRAME_PIXELS:,} pixels"
# FFmpeg 9.1 changed this default. A video must give the same features whichever version a store is extended with.
_CENTRED_COLOUR = "in_chroma_loc=center"
_FORMATS_WITHOUT_ASPECT = frozenset({"mpegts", "mpeg", "mpegvideo", "m4v", "h264", "hevc", "flv"})
_UNSUPPORTED_MATRICES = {
    8: "YCgCo",
    10: "BT.2020 constant luminance",
    11: "SMPTE 2085",
    12: "chroma-derived",
    13: "chroma-derived constant luminance",
    14: "ICtCp",
}


@dataclass(frozen=True)
class Geometry:
    """What the container says of all the frames."""

    pixel_aspect: Fraction | None  # None if it is the coded stream's, which may change
    crop: tuple[int, ...]  # left, right, top and bottom

    @classmethod
    def of(cls, container: InputContainer, stream: VideoStream) -> "Geometry":
        name = format_name(container)
        aspect = None if name in _FORMATS_WITHOUT_ASPECT else _pixel_aspect(stream)
        return cls(aspect, stated_crop(container, stream) if name in ("mov", "matroska") else (0, 0, 0, 0))


@dataclass
class Display:
    """Follows one pass of a decoder. It must `see` every frame, and then can give the `picture` of any."""

    geometry: Geometry
    turn: Image.Transpose | None = None
    turns_change: bool = False  # so a frame's turn depends on earlier frames
    _frames_seen: int = 0
    _frames_turned: int = 0
    _aspects: dict[int | None, Fraction] = field(default_factory=dict)  # by time, since frames come out late
    _aspect: Fraction = Fraction(1)
    _converter: VideoReformatter = field(default_factory=VideoReformatter)

    def decoded(self, packet: av.Packet, codec: av.VideoCodecContext) -> None:
        if self.geometry.pixel_aspect is None:
            self._aspects[packet.pts] = _pixel_aspect(codec)

    def see(self, frame: av.VideoFrame) -> None:
        """A turn inside the stream comes with one frame, and lasts. If it is sent again and again, it may also end."""
        self._aspect = self.geometry.pixel_aspect or self._aspects.pop(frame.pts, self._aspect)
        before = self.turn
        # `frame.side_data` would make a cycle, which keeps the frame's pixels until the collector runs.
        if matrix := SideDataContainer(frame).get("DISPLAYMATRIX"):  # type: ignore[call-arg]
            a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
            self.turn = _TURNS.get(tuple(np.sign((a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)).tolist()))
            self._frames_turned += 1
        elif frame.key_frame and self._frames_turned > 1:
            self.turn = None
        self.turns_change |= self._frames_seen > 0 and (
            self.turn != before or bool(self.turn is not None and not matrix)
        )
        self._frames_seen += 1

    def picture(self, frame: av.VideoFrame) -> Image.Image:
        """Of the frame that was seen last. It is RGB, or RGBX, which Pillow can leave in FFmpeg's own memory."""
        left, right, top, bottom = self.geometry.crop
        if left + right >= frame.width or top + bottom >= frame.height:
            left = right = top = bottom = 0  # FFmpeg ignores such a crop too
        kept = frame.width - left - right, frame.height - top - bottom
        width = max(1, round(kept[0] * self._aspect))
        if width * frame.height > limits.FRAME_PIXELS:
            raise ClipError(TOO_LARGE)
        has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
        is_as_coded = (width, *kept) == (frame.width, frame.width, frame.height)
        # FFmpeg's general converter rounds to four bytes differently than to three. Its special one for 4:2:0 does not.
        is_special = is_as_coded and frame.format.name in ("yuv420p", "yuvj420p") and frame.height % 2 == 0
        layout = "rgba" if has_alpha or is_special else "rgb24"
        try:
            if is_as_coded:
                plane = self._converter.reformat(frame, format=layout, interpolation="BICUBIC", threads=1).planes[0]
            else:
                crop = "crop", f"{kept[0]}:{kept[1]}:{left}:{top}"
                scale = "scale", f"{width}:{kept[1]}:{_CENTRED_COLOUR}"
                plane = _filtered(frame, crop, scale, ("format", layout)).planes[0]
        except av.FFmpegError:
            if name := _UNSUPPORTED_MATRICES.get(frame.colorspace):
                raise ClipError(f"FFmpeg cannot convert its colour matrix, {name}: encode it again as BT.709") from None
            raise
        if has_alpha and not _is_opaque(plane):
            image = on_black(_view(plane, "RGBA"))
        else:
            image = _view(plane, "RGBX" if layout == "rgba" else "RGB")
        return image if self.turn is None else image.transpose(self.turn)


def _pixel_aspect(source: VideoStream | av.VideoCodecContext) -> Fraction:
    stated = source.sample_aspect_ratio
    return Fraction(stated.numerator, stated.denominator) if stated else Fraction(1)


def _is_opaque(rgba: VideoPlane) -> bool:
    pixels = np.ndarray((rgba.height, rgba.width), "<u4", rgba, strides=(rgba.line_size, 4))  # type: ignore[arg-type]
    return bool(pixels.min() >> 24 == 255)


def _view(plane: VideoPlane, mode: str) -> Image.Image:
    return Image.frombuffer(mode, (plane.width, plane.height), plane, "raw", mode, plane.line_size, 1)  # type: ignore[arg-type]


def _filtered(frame: av.VideoFrame, *filters: tuple[str, str]) -> av.VideoFrame:
    """Unlike `reformat`, FFmpeg's scale filter can be told where between the pixels the colour samples lie."""
    graph = Graph()
    graph.threads = 1
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1))
    graph.link_nodes(source, *(graph.add(*step) for step in filters), graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull()
