"""The default decoder: frames as a player shows them, decoding only what is needed."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import TypeVar

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream
from PIL import Image

from vqa_pipe.pipeline.core import limits
from vqa_pipe.pipeline.core.errors import ClipError, cause
from vqa_pipe.pipeline.media.container import DECODER_OPTIONS, format_name, open_container, video_streams
from vqa_pipe.pipeline.media.damage import check_whole
from vqa_pipe.pipeline.media.display import TOO_LARGE, Display, Geometry
from vqa_pipe.pipeline.media.packets import Packets

T = TypeVar("T")
_MOST_KEPT_BYTES = 32 * 2**20


class _ForecastWrong(Exception):
    """The decoder's frames are not those that the packets promised."""


class PyAVVideo:
    """`timeline` starts as the packets' forecast. `frames` corrects it if decoding shows otherwise."""

    def __init__(self, path: str, heartbeat: Callable[[], None], threads: int = 1, keep: bool = False) -> None:
        """With `keep`, a small GIF's packets stay in memory, since finding them again costs a tenth of decoding."""
        self._may_keep = keep
        self.path, self._heartbeat, self._threads, self._counted = path, heartbeat, threads, False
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
            raise ClipError(TOO_LARGE)
        check_whole(self.path, container, stream, self._heartbeat)
        self.stream_index, self.geometry = index, Geometry.of(container, stream)
        name = format_name(container)
        keeps = self._may_keep and name == "gif" and os.path.getsize(self.path) <= _MOST_KEPT_BYTES
        self._kept = list(container.demux(stream)) if keeps else []
        self.packets = Packets.read(container, stream, self._kept or container.demux(stream), self._heartbeat)
        self._skipping, self._header_suffices = self.packets.skippable, name in ("mov", "matroska")
        self.timeline = self.packets.forecast()
        return len(self.timeline) > 0

    def frames(self, indices: Collection[int]) -> Iterator[tuple[int, Image.Image]]:
        """Each frame with its index. If an index comes twice, the later frame is the right one."""
        if self._skipping:
            try:
                shown = self.packets.shown_pts
                wanted = {int(shown[index]): index for index in indices}
                shares = self.packets.shares(wanted, self._threads)
                promised = set(shown.tolist())
                passes = [self._decode_needed({pts: wanted[pts] for pts in share}, promised) for share in shares]
                yield from passes[0] if len(passes) == 1 else _side_by_side(passes)
                return
            except (_ForecastWrong, av.FFmpegError):
                self._skipping = False
        if indices or not self._counted:
            yield from self._decode_all(set(indices))

    def _decode_needed(self, wanted: dict[int, int], promised: set[int]) -> Iterator[tuple[int, Image.Image]]:
        """`wanted` gives each frame's index by its time. `promised` has the times of all the frames."""
        needed, display = self.packets.needed(wanted), Display(self.geometry)
        with open_container(self.path, header_only=self._header_suffices) as container:
            stream = self._stream(container)
            codec = _prepared(stream.codec_context)
            # H.264 marks the frames that no other refers to. HEVC's mark holds only within a temporal layer.
            skips = codec.name == "h264"
            packets = (packet for packet in container.demux(stream) if packet.size)
            for number, packet in zip(range(np.flatnonzero(needed)[-1] + 1), packets, strict=False):
                self._heartbeat()
                if not needed[number]:
                    continue
                codec.skip_frame = "NONREF" if skips and packet.pts not in wanted else "DEFAULT"
                frames = codec.decode(packet)
                display.decoded(packet, codec)
                if number + 1 == len(needed) or not needed[number + 1]:
                    frames += codec.decode(None)
                    codec.flush_buffers()
                for frame in frames:
                    display.see(frame)
                    if frame.pts not in promised or frame.is_corrupt or frame.interlaced_frame or display.turns_change:
                        raise _ForecastWrong
                    if frame.pts in wanted:
                        yield wanted.pop(frame.pts), display.picture(frame)
        if wanted:
            raise _ForecastWrong

    def _decode_all(self, indices: set[int]) -> Iterator[tuple[int, Image.Image]]:
        stamps: list[int | None] = []
        durations: list[int] = []
        display = Display(self.geometry)
        with ExitStack() as stack:
            packets: Iterable[av.Packet] = self._kept
            if self._kept:
                codec = _prepared(av.CodecContext.create("gif", "r"))
            else:
                stream = self._stream(container := stack.enter_context(open_container(self.path)))
                codec, packets = _prepared(stream.codec_context), container.demux(stream)
            for packet in packets:
                self._heartbeat()
                try:
                    frames = codec.decode(packet) if packet.size or packet.dts is None else []
                except av.FFmpegError as error:
                    if not stamps and not packet.is_keyframe:
                        continue  # a recording may start in the middle of a group of pictures
                    if not stamps and isinstance(error, av.ArgumentError):  # all that FFmpeg says of `max_pixels`
                        raise ClipError(f"it is damaged, or {TOO_LARGE}") from None
                    raise ClipError(f"it is damaged after frame {len(stamps)} ({cause(error)})") from None
                display.decoded(packet, codec)
                for frame in frames:
                    display.see(frame)
                    if frame.is_corrupt:
                        raise ClipError(f"it is damaged or cut short at frame {len(stamps)}")
                    if len(stamps) in indices:
                        yield len(stamps), display.picture(frame)
                    stamps.append(frame.best_effort_timestamp)
                    durations.append(frame.duration)
        if not stamps:
            raise ClipError("none of its frames can be decoded")
        self.timeline, self._counted = self.packets.timeline(stamps, durations), True

    def _stream(self, container: InputContainer) -> VideoStream:
        stream = container.streams[self.stream_index]
        assert isinstance(stream, VideoStream)
        return stream


def _prepared(codec: av.VideoCodecContext) -> av.VideoCodecContext:
    codec.thread_count = 1  # with threads of its own, FFmpeg does not mark every damaged frame
    codec.options = dict(DECODER_OPTIONS)
    return codec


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
