"""A clip's sampled pictures, from whichever decoder suits each of its sources."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple, Protocol, TypeVar

import av
import numpy as np
from PIL import Image

from vqa_pipe.pipeline.core.errors import ClipError, cause
from vqa_pipe.pipeline.core.records import Clip, Decoder, SamplingRule, Slots
from vqa_pipe.pipeline.media.decord import DecordVideo
from vqa_pipe.pipeline.media.images import AnimatedWebP, ImageFolder
from vqa_pipe.pipeline.media.names import is_animated, suffix
from vqa_pipe.pipeline.media.pyav import PyAVVideo
from vqa_pipe.pipeline.media.sampling import Timeline, choose_frames, window_around

T = TypeVar("T")
Prepared = TypeVar("Prepared")


class Video(Protocol):
    timeline: Timeline

    def frames(self, indices: Collection[int]) -> Iterator[tuple[int, Image.Image]]:
        """Each frame with its index. Its mode is RGB or RGBX."""


def open_video(
    path: str,
    frames_fps: float | None = None,
    decoder: Decoder = "pyav",
    heartbeat: Callable[[], None] = lambda: None,
    threads: int = 1,
    is_whole_clip: bool = True,
) -> Video:
    if os.path.isdir(path):
        return ImageFolder(path, frames_fps)
    if suffix(path) == ".webp" and is_animated(path):
        return AnimatedWebP(path, heartbeat)
    return (
        DecordVideo(path, heartbeat) if decoder == "decord" else PyAVVideo(path, heartbeat, threads, keep=is_whole_clip)
    )


class _Window(NamedTuple):
    """The frames that one slot needs. Under an image model there is one."""

    rule: int
    source: int
    frames: tuple[int, ...]


def fetch_frames(
    root: str,
    clip: Clip,
    rules: Sequence[SamplingRule],
    prepare: Callable[[Image.Image, list[int]], list[Prepared]],
    take: Callable[[int, list[Prepared]], T],
    decoder: Decoder = "pyav",
    heartbeat: Callable[[], None] = lambda: None,
    threads: int = 1,
) -> tuple[list[tuple[Slots, list[T]]], list[Timeline]]:
    """Decode the frames of all the rules in one pass. Returns each rule's slots and values, and the sources' timelines.

    `prepare` gets each picture with the numbers of the rules that need it, and gives a form of it for each of those.
    `take` gets a rule's number with the forms in one slot's window, and gives the slot's value. The forms are then
    dropped, so memory does not grow with the video. `heartbeat` is called for as long as decoding makes progress.
    """
    threads = threads if all(rule.window == 1 for rule in rules) else 1  # windows need their frames in order
    videos: list[Video] = []
    for source in clip.sources:
        with _named(source):
            path, is_whole_clip = os.path.join(root, source), len(clip.sources) == 1
            videos.append(open_video(path, clip.frames_fps, decoder, heartbeat, threads, is_whole_clip))

    def choose() -> list[list[_Window]]:
        timelines = [video.timeline for video in videos]
        return [
            [
                _Window(number, source, window_around(frame, rule, len(timelines[source])))
                for source, frame in choose_frames(clip, timelines, rule)
            ]
            for number, rule in enumerate(rules)
        ]

    taken: dict[_Window, T] = {}
    chosen = choose()
    missing = set(chain(*chosen))
    while missing:
        for number, video in enumerate(videos):
            with _named(clip.sources[number]):
                for window, forms in _gathered(video, [each for each in missing if each.source == number], prepare):
                    taken[window] = take(window.rule, forms)
        chosen = choose()  # decoding may have corrected a timeline, and with it the choice
        tried, missing = missing, set(chain(*chosen)) - taken.keys()
        if tried <= missing:
            _, number, frames = min(missing)
            raise ClipError(f"{clip.sources[number]}: frame {frames[-1]} cannot be decoded")

    timelines = [video.timeline for video in videos]
    return [(_slots(clip, timelines, windows), [taken[each] for each in windows]) for windows in chosen], timelines


def _gathered(
    video: Video, windows: list[_Window], prepare: Callable[[Image.Image, list[int]], list[Prepared]]
) -> Iterator[tuple[_Window, list[Prepared]]]:
    """Each window as soon as its frames have come. Windows that overlap share the frames' prepared forms."""
    users = defaultdict(list)
    for window in sorted(windows):
        for frame in set(window.frames):
            users[frame].append(window)
    unfinished: defaultdict[_Window, dict[int, Prepared]] = defaultdict(dict)
    for frame, image in video.frames(users.keys()):
        rules = sorted({window.rule for window in users[frame]})
        forms = dict(zip(rules, prepare(image, rules), strict=True))
        for window in users[frame]:
            unfinished[window][frame] = forms[window.rule]
            if unfinished[window].keys() == set(window.frames):
                yield window, list(map(unfinished.pop(window).__getitem__, window.frames))


def _slots(clip: Clip, timelines: list[Timeline], windows: list[_Window]) -> Slots:
    picks = [(window.source, window.frames[len(window.frames) // 2]) for window in windows]
    times = [float(timelines[source].times[index]) for source, index in picks]
    sources, indices = zip(*picks, strict=True)
    return Slots(clip.sources, sources, indices, tuple(None if np.isnan(time) else time for time in times))


@contextmanager
def _named(source: str) -> Iterator[None]:
    try:
        yield
    except (ClipError, av.FFmpegError, OSError) as error:
        raise ClipError(f"{source}: {cause(error)}") from None
