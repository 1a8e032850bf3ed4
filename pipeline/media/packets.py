"""A video's packets, read without decoding them: a fast forecast of its frames."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from vqa_pipe.pipeline.core import limits
from vqa_pipe.pipeline.core.errors import ClipError
from vqa_pipe.pipeline.media.container import format_name
from vqa_pipe.pipeline.media.damage import hole
from vqa_pipe.pipeline.media.sampling import Timeline

_NO_TIME = np.iinfo(np.int64).min
_PACKET = np.dtype([("pts", "i8"), ("dts", "i8"), ("duration", "i8"), ("key", "?"), ("shown", "?")])
# Codecs and containers in which each packet is one frame with its own time, and decoding can start at a key frame.
_SKIPPABLE_CODECS = frozenset({"h264", "hevc", "av1", "vp8", "vp9", "mjpeg", "prores"})
_TIMED_FORMATS = frozenset({"mov", "matroska", "mpegts", "flv"})
_JUMPING_FORMATS = frozenset({"mpegts", "mpeg"})  # a broadcaster's clock is set anew at every splice
_JUMP_SECONDS = 10  # as in FFmpeg; a shorter gap is a pause
_ZEROS = bytes(16)
_PROGRESSIVE = (0, 1)  # FFmpeg's field orders "unknown" and "progressive"


@dataclass(frozen=True)
class Packets:
    rows: np.ndarray  # `_PACKET`, in the order of the file
    tick_seconds: float
    start_seconds: float
    frame_ticks: float  # the usual length of a frame
    decode_times_only: bool  # AVI stores no presentation times
    clock_may_jump: bool
    skippable: bool  # the forecast can be relied on without decoding everything

    @classmethod
    def read(
        cls, container: InputContainer, stream: VideoStream, demuxed: Iterable[av.Packet], heartbeat: Callable[[], None]
    ) -> "Packets":
        codec, name = stream.codec_context.codec.canonical_name, format_name(container)
        may_skip = name in _TIMED_FORMATS and codec in _SKIPPABLE_CODECS

        def describe(number: int, packet: av.Packet) -> tuple[int, int, int, bool, bool]:
            heartbeat()
            if number >= limits.FRAMES_PER_FILE:
                raise ClipError(f"it has more than the limit of {limits.FRAMES_PER_FILE:,} frames")
            if may_skip and memoryview(packet)[:16] == _ZEROS:  # which would go unseen unless it is decoded
                raise hole(packet.pos or 0)
            pts, dts = (_NO_TIME if time is None else time for time in (packet.pts, packet.dts))
            return (
                pts,
                dts,
                packet.duration or 0,
                packet.is_keyframe,
                not packet.is_discard and _is_shown(codec, packet),
            )

        packets = enumerate(packet for packet in demuxed if packet.size)
        rows = np.fromiter((describe(*numbered) for numbered in packets), _PACKET)
        tick = float(stream.time_base or 1)
        return cls(
            rows,
            tick,
            (container.start_time or 0) / av.time_base,
            1 / float(stream.guessed_rate or stream.average_rate or 25) / tick,
            name == "avi",
            name in _JUMPING_FORMATS,
            may_skip and stream.codec_context.field_order in _PROGRESSIVE and _is_regular(rows),
        )

    @property
    def shown_pts(self) -> np.ndarray:
        return self._shown()["pts"]

    def _shown(self) -> np.ndarray:
        """The rows of the frames that are shown, in order of time."""
        shown = self.rows.compress(self.rows["shown"])
        order = shown["pts"].argsort(kind="stable")
        return shown[order]

    def forecast(self) -> Timeline:
        shown = self._shown()
        return self.timeline(
            [None if pts == _NO_TIME else pts for pts in shown["pts"].tolist()], shown["duration"].tolist()
        )

    def timeline(self, stamps: list[int | None], durations: list[int]) -> Timeline:
        """From the frames' times in ticks. Where one is missing or the clock jumps, play goes on at its pace."""
        if self.decode_times_only and len(stamps) == len(self.rows) and _NO_TIME not in self.rows["dts"]:
            stamps = self.rows["dts"].tolist()
        ticks: list[float] = []
        shift, next_tick = 0.0, self.start_seconds / self.tick_seconds
        longest_pause = _JUMP_SECONDS / self.tick_seconds if self.clock_may_jump else np.inf
        for stamp, duration in zip(stamps, durations, strict=True):
            if stamp is not None and ticks and not ticks[-1] <= stamp + shift <= next_tick + longest_pause:
                shift = next_tick - stamp
            ticks.append(next_tick if stamp is None else stamp + shift)
            next_tick = ticks[-1] + (duration if duration > 0 else self.frame_ticks)
        seconds = np.round(np.array([*ticks, next_tick]) * self.tick_seconds - self.start_seconds, 6) + 0.0
        return Timeline(seconds[:-1], float(seconds[-1]))

    def shares(self, wanted_pts: Collection[int], most: int) -> list[list[int]]:
        """The times in one to `most` parts, which share no group of pictures and so can be decoded apart."""
        times = np.array(sorted(wanted_pts), np.int64)
        starts = np.flatnonzero(np.diff(self._key_packets(times))) + 1
        cuts = starts[np.diff(starts * most // max(1, len(times)), prepend=0) > 0]
        return [share.tolist() for share in np.split(times, cuts)]

    def needed(self, wanted_pts: Collection[int]) -> np.ndarray:
        """bool [packets]: from each wanted frame's key frame to its own, and the first, which sets the decoder up."""
        pts = self.rows["pts"]
        lasts = np.flatnonzero(np.isin(pts, list(wanted_pts)) & self.rows["shown"])
        firsts = self._key_packets(pts[lasts])
        needed = np.zeros(len(pts), bool)
        for first, last in dict(zip(firsts.tolist(), lasts.tolist(), strict=True)).items():
            needed[first : last + 1] = True
        needed[0] = True
        return needed

    def _key_packets(self, times: np.ndarray) -> np.ndarray:
        """The packet from which each of these frames must be decoded.

        It is found by time: in an open group of pictures, a frame stored after a key frame may need the group before.
        """
        keys = np.flatnonzero(self.rows["key"])
        return keys[np.searchsorted(self.rows["pts"][keys], times, side="right") - 1]


def _is_regular(rows: np.ndarray) -> bool:
    """It starts with a key frame that is first in time too, and every frame has a time of its own."""
    if not len(rows) or not rows["key"][0]:
        return False
    pts, keys = rows["pts"], np.flatnonzero(rows["key"])
    latest_before = np.maximum.accumulate(pts)[keys[1:] - 1]
    distinct = len(np.unique(pts[rows["shown"]])) == rows["shown"].sum()
    return bool(pts[0] == pts.min() != _NO_TIME and distinct and (pts[keys[1:]] >= latest_before).all())


def _is_shown(codec: str, packet: av.Packet) -> bool:
    """VP8 and VP9 may give a packet to a frame that is only a reference for others."""
    if codec not in ("vp8", "vp9"):
        return True
    data = memoryview(packet)
    if codec == "vp8":
        return bool(data[0] & 0x10)
    is_superframe = data[-1] & 0xE0 == 0xC0
    header = data[0] << 1 if data[0] & 0x30 == 0x30 else data[0]  # profile 3 has one more bit
    return is_superframe or bool(header & 0b1010)  # show_existing_frame, show_frame
