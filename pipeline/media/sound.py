"""A file's sound, as speech models hear it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from vqa_pipe.pipeline.core.errors import ClipError, cause

RATE = 16_000
_MOST_DRIFT_SECONDS = 0.1
_SKIPPED_SECONDS = 0.5


def sound_pieces(path: str, heartbeat: Callable[[], None]) -> Iterator[tuple[float, np.ndarray]]:
    """Mono int16 samples at `RATE`, in small pieces. A file without sound gives none.

    Each piece comes with the time at which its unbroken run of sound began, from the container's start.
    """
    import av

    from vqa_pipe.pipeline.media.container import open_container

    with open_container(path) as container:
        stream: Any = container.streams.best("audio")
        if stream is None and container.streams.audio:
            raise ClipError("its sound is in a format that cannot be decoded")
        origin = (container.start_time or 0) / av.time_base
        layout, resampler, run_start, expected = None, av.AudioResampler(), 0.0, None
        packet: Any
        for packet in container.demux(stream) if stream else ():
            heartbeat()
            try:
                frames = packet.decode()
            except av.FFmpegError as error:
                if expected is None and (packet.pts or 0) * packet.time_base - origin < _SKIPPED_SECONDS:
                    continue  # a recording may start in the middle of a packet
                raise ClipError(f"its sound is damaged after {expected or 0:.1f} s ({cause(error)})") from None
            for frame in frames:
                stated = (expected or 0) if frame.time is None else frame.time - origin
                if expected is None or stated > expected + _MOST_DRIFT_SECONDS:
                    run_start = expected = stated
                if layout != (layout := (frame.format.name, frame.layout.name, frame.sample_rate)):
                    resampler = av.AudioResampler("s16", "mono", RATE)
                expected += frame.samples / frame.sample_rate
                frame.pts = None
                yield from ((run_start, each.to_ndarray()[0]) for each in resampler.resample(frame))
        if stream and expected is None and stream.frames:
            raise ClipError("its sound is damaged from its start")
