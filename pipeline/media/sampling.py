"""Which frame each slot of a clip takes. This is the only place that knows the rules."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from vqa_pipe.pipeline.core.errors import ClipError
from vqa_pipe.pipeline.core.records import Clip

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


def choose_frames(clip: Clip, timelines: Sequence[Timeline], steps: int | None) -> list[tuple[int, int]]:
    """(source, frame) for each slot: at `steps` equal steps, or at the captions' midpoints if that is None."""
    if steps is not None:
        starts = [0, *accumulate(map(len, timelines))]
        frames = [(2 * step + 1) * starts[-1] // (2 * steps) for step in range(steps)]
        sources = [bisect_right(starts, frame) - 1 for frame in frames]
        return [(source, frame - starts[source]) for source, frame in zip(sources, frames, strict=True)]
    if clip.scene_captions is not None:
        return [(source, frame_at(scene.times, scene.end_seconds / 2)) for source, scene in enumerate(timelines)]
    if not clip.cues:
        return choose_frames(clip, timelines, steps=1)
    (timeline,) = timelines
    if np.isnan(timeline.end_seconds):
        raise ClipError(f"{clip.sources[0]} is a folder of frames: give its rate with --frames-fps")
    cues = [cue for cue in clip.cues if cue.start_seconds <= timeline.end_seconds + TOLERANCE_SECONDS]
    if 2 * len(cues) < len(clip.cues):
        raise ClipError(
            f"the subtitles do not fit {clip.sources[0]}: {len(clip.cues) - len(cues)} of {len(clip.cues)} cues "
            f"start after it ends at {timeline.end_seconds:.1f} s"
        )
    if clip.frame_count is not None and abs(len(timeline) - clip.frame_count) <= _SPARE_FRAMES:
        return [(0, min(cue.frame_index or 0, len(timeline) - 1)) for cue in cues]
    return [(0, frame_at(timeline.times, cue.midpoint_seconds)) for cue in cues]
