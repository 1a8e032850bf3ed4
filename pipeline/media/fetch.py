"""A clip's sampled pictures, from whichever decoder suits each of its sources."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

import av
import numpy as np
from PIL import Image

from vqa_pipe.pipeline.core.errors import ClipError, cause
from vqa_pipe.pipeline.core.records import Clip, Decoder, Slots
from vqa_pipe.pipeline.media.decord import DecordVideo
from vqa_pipe.pipeline.media.images import AnimatedWebP, ImageFolder
from vqa_pipe.pipeline.media.names import is_animated, suffix
from vqa_pipe.pipeline.media.pyav import PyAVVideo
from vqa_pipe.pipeline.media.sampling import Timeline, choose_frames

T = TypeVar("T")


class Video(Protocol):
    timeline: Timeline

    def frames(self, indices: Collection[int]) -> Iterator[tuple[int, Image.Image]]: ...


def open_video(
    path: str,
    frames_fps: float | None = None,
    decoder: Decoder = "pyav",
    heartbeat: Callable[[], None] = lambda: None,
    threads: int = 1,
) -> Video:
    if os.path.isdir(path):
        return ImageFolder(path, frames_fps)
    if suffix(path) == ".webp" and is_animated(path):
        return AnimatedWebP(path, heartbeat)
    return DecordVideo(path, heartbeat) if decoder == "decord" else PyAVVideo(path, heartbeat, threads)


def fetch_frames(
    root: str,
    clip: Clip,
    steps: int | None,
    take: Callable[[Image.Image], T],
    decoder: Decoder = "pyav",
    heartbeat: Callable[[], None] = lambda: None,
    timelines: list[Timeline] | None = None,
    threads: int = 1,
) -> tuple[Slots, list[T]]:
    """Hand each sampled picture to `take` as it is decoded, and return the slots with what it gave for each.

    `heartbeat` is called for as long as decoding makes progress. The sources' final timelines are added to `timelines`.
    """
    videos: list[Video] = []
    for source in clip.sources:
        with _named(source):
            videos.append(open_video(os.path.join(root, source), clip.frames_fps, decoder, heartbeat, threads))

    taken: dict[tuple[int, int], T] = {}

    def fetch(picks: list[tuple[int, int]]) -> None:
        wanted = defaultdict(set)
        for source, index in picks:
            wanted[source].add(index)
        for source, video in enumerate(videos):
            with _named(clip.sources[source]):
                taken.update(((source, index), take(image)) for index, image in video.frames(wanted[source]))

    def choose() -> list[tuple[int, int]]:
        return choose_frames(clip, [video.timeline for video in videos], steps)

    fetch(choose())
    # Decoding may have corrected a timeline, and with it the choice.
    while missing := [pick for pick in choose() if pick not in taken]:
        fetch(missing)
        if not any(pick in taken for pick in missing) and set(missing) <= set(choose()):
            raise ClipError(f"{clip.sources[missing[0][0]]}: frame {missing[0][1]} cannot be decoded")
    picks = choose()
    if timelines is not None:
        timelines += (video.timeline for video in videos)
    times = [float(videos[source].timeline.times[index]) for source, index in picks]
    sources, indices = zip(*picks, strict=True)
    slots = Slots(clip.sources, sources, indices, tuple(None if np.isnan(time) else time for time in times))
    return slots, [taken[pick] for pick in picks]


@contextmanager
def _named(source: str) -> Iterator[None]:
    try:
        yield
    except (ClipError, av.FFmpegError, OSError) as error:
        raise ClipError(f"{source}: {cause(error)}") from None
