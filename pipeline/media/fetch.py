"""A clip's sampled pictures, from whichever decoder suits each of its sources."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol, TypeVar

import av
import numpy as np
from PIL import Image

from vqa_pipe.pipeline.core.errors import ClipError, cause
from vqa_pipe.pipeline.core.records import Clip, Decoder, SamplingRule, Slots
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
    rules: Sequence[SamplingRule],
    take: Callable[[Image.Image, list[int]], list[T]],
    decoder: Decoder = "pyav",
    heartbeat: Callable[[], None] = lambda: None,
    threads: int = 1,
) -> tuple[list[tuple[Slots, list[T]]], list[Timeline]]:
    """Decode the frames of all the rules in one pass. Returns each rule's slots and values, and the sources' timelines.

    `take` gets each picture with the numbers of the rules that chose it, and gives a value for each of those.
    `heartbeat` is called for as long as decoding makes progress.
    """
    videos: list[Video] = []
    for source in clip.sources:
        with _named(source):
            videos.append(open_video(os.path.join(root, source), clip.frames_fps, decoder, heartbeat, threads))

    taken: dict[tuple[int, int, int], T] = {}  # by rule, source and frame

    def choose() -> list[list[tuple[int, int]]]:
        return [choose_frames(clip, [video.timeline for video in videos], rule) for rule in rules]

    def still_missing() -> set[tuple[int, int, int]]:
        return {(rule, *pick) for rule, picks in enumerate(choose()) for pick in picks} - taken.keys()

    missing = still_missing()
    while missing:
        wanted: list[dict[int, list[int]]] = [{} for _ in videos]
        for rule, number, index in sorted(missing):
            wanted[number].setdefault(index, []).append(rule)
        for number, video in enumerate(videos):
            with _named(clip.sources[number]):
                for index, image in video.frames(wanted[number].keys()):
                    for rule, value in zip(wanted[number][index], take(image, wanted[number][index]), strict=True):
                        taken[rule, number, index] = value
        tried, missing = missing, still_missing()  # decoding may have corrected a timeline, and with it the choice
        if tried <= missing:
            _, number, index = min(missing)
            raise ClipError(f"{clip.sources[number]}: frame {index} cannot be decoded")

    timelines = [video.timeline for video in videos]
    sampled = [
        (_slots(clip, timelines, picks), [taken[rule, *pick] for pick in picks]) for rule, picks in enumerate(choose())
    ]
    return sampled, timelines


def _slots(clip: Clip, timelines: list[Timeline], picks: list[tuple[int, int]]) -> Slots:
    times = [float(timelines[source].times[index]) for source, index in picks]
    sources, indices = zip(*picks, strict=True)
    return Slots(clip.sources, sources, indices, tuple(None if np.isnan(time) else time for time in times))


@contextmanager
def _named(source: str) -> Iterator[None]:
    try:
        yield
    except (ClipError, av.FFmpegError, OSError) as error:
        raise ClipError(f"{source}: {cause(error)}") from None
