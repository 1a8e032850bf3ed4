"""Which frame each slot of a clip takes. This is the only place that knows the rules."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from vqa_pipe.pipeline.core import limits
from vqa_pipe.pipeline.core.errors import ClipError
from vqa_pipe.pipeline.core.records import Clip, Cue, SamplingRule

TOLERANCE_SECONDS = 1.5e-6  # a container gives its start in whole microseconds
_SPARE_FRAMES = 2  # a cut of a film may have this many frames more or fewer than its name says


@dataclass(frozen=True)
class Timeline:
    """When each frame of a file is shown, from the container's start."""

    times: np.ndarray  # float64 [frames], rising; NaN for a folder of frames with no rate
    end_seconds: float

    def __len__(self) -> int:
        return len(self.times)


def frame_at(times: np.ndarray, seconds: float) -> int:
    """The last frame shown at or before a time; the first, if none is yet."""
    return max(0, int(np.searchsorted(times, seconds + TOLERANCE_SECONDS, side="right")) - 1)


def uniform_indices(frames: int, steps: int) -> list[int]:
    return [(2 * step + 1) * frames // (2 * steps) for step in range(steps)]


def cues_inside(clip: Clip, seconds: float) -> list[Cue]:
    """The cues that start before a video of this length ends. If most do not, they belong to another video."""
    all_cues = clip.cues or ()
    cues = [cue for cue in all_cues if cue.start_seconds <= seconds + TOLERANCE_SECONDS]
    if 2 * len(cues) < len(all_cues):
        raise ClipError(
            f"the subtitles do not fit {clip.sources[0]}: {len(all_cues) - len(cues)} of {len(all_cues)} cues "
            f"start after it ends at {seconds:.1f} s"
        )
    return cues


def choose_frames(clip: Clip, timelines: Sequence[Timeline], rule: SamplingRule) -> list[tuple[int, int]]:
    """(source, frame) for each slot. A clip of several sources counts as those joined."""
    picks = _picks(clip, timelines, rule)
    if len(picks) > rule.most_slots:
        raise ClipError(f"it has {len(picks):,} slots, and at this --grid the limit is {rule.most_slots:,}")
    return picks


def window_around(frame: int, rule: SamplingRule, frames: int) -> tuple[int, ...]:
    """The frames of a slot's window, in a file of this many frames."""
    offsets = range(-(rule.window // 2), rule.window - rule.window // 2)
    return tuple(min(max(frame + offset * rule.window_stride, 0), frames - 1) for offset in offsets)


def _picks(clip: Clip, timelines: Sequence[Timeline], rule: SamplingRule) -> list[tuple[int, int]]:
    if rule.steps:
        return _at_steps(timelines, rule.steps)
    if rule.fps:
        return _at_rate(clip, timelines, rule.fps) or _at_steps(timelines, 1)
    if clip.scene_captions is not None:
        return [(source, frame_at(scene.times, scene.end_seconds / 2)) for source, scene in enumerate(timelines)]
    if not clip.cues:
        return _at_steps(timelines, 1)
    (timeline,) = timelines
    cues = cues_inside(clip, _seconds(clip, timelines))
    if clip.frame_count is not None and abs(len(timeline) - clip.frame_count) <= _SPARE_FRAMES:
        return [(0, min(cue.frame_index or 0, len(timeline) - 1)) for cue in cues]
    return [(0, frame_at(timeline.times, cue.midpoint_seconds)) for cue in cues]


def _seconds(clip: Clip, timelines: Sequence[Timeline]) -> float:
    if np.isnan(seconds := sum(timeline.end_seconds for timeline in timelines)):
        raise ClipError(f"{clip.sources[0]} is a folder of frames: give its rate with --frames-fps")
    return seconds


def _at_steps(timelines: Sequence[Timeline], steps: int) -> list[tuple[int, int]]:
    starts = [0, *accumulate(map(len, timelines))]
    frames = uniform_indices(starts[-1], steps)
    sources = [bisect_right(starts, frame) - 1 for frame in frames]
    return [(source, frame - starts[source]) for source, frame in zip(sources, frames, strict=True)]


def _at_rate(clip: Clip, timelines: Sequence[Timeline], fps: float) -> list[tuple[int, int]]:
    """Step k is the frame shown at (k + 0.5) / fps seconds, for as long as that is inside the video."""
    steps = math.ceil((_seconds(clip, timelines) - TOLERANCE_SECONDS) * fps - 0.5)
    if steps > limits.SLOTS_PER_CLIP:
        raise ClipError(
            f"--fps {fps:g} takes {steps:,} frames of {clip.sources[0]}, and the limit is {limits.SLOTS_PER_CLIP:,}"
        )
    starts = [0.0, *accumulate(timeline.end_seconds for timeline in timelines[:-1])]
    times = [(step + 0.5) / fps for step in range(steps)]
    sources = [bisect_right(starts, time + TOLERANCE_SECONDS) - 1 for time in times]
    return [
        (source, frame_at(timelines[source].times, time - starts[source]))
        for source, time in zip(sources, times, strict=True)
    ]
