"""Putting a clip's subtitles into its entry, under any sampling."""

from itertools import accumulate, pairwise

from msgspec.structs import replace

from vqa_pipe.pipeline.core.errors import ClipError
from vqa_pipe.pipeline.core.records import Clip, Sampling
from vqa_pipe.pipeline.media.sampling import cues_inside
from vqa_pipe.pipeline.store.format import ClipEntry


def with_dialogue(entry: ClipEntry, clip: Clip, sampling: Sampling) -> ClipEntry:
    """The entry with the clip's captions and their times. Cues that start after the video ends are left out."""
    stats, captions, problem = entry.stats, clip.captions if clip.has_subtitles else (), clip.subtitle_problem
    times = tuple((cue.start_seconds, cue.end_seconds) for cue in clip.cues or ())
    if clip.scene_captions and stats and stats.seconds:
        lengths = stats.source_seconds if len(captions) > 1 else (stats.seconds,)
        times = tuple(pairwise([0.0, *accumulate(lengths)]))
    if sampling == "midpoints":
        captions = clip.captions[: entry.rows]
    elif not clip.cues and not clip.scene_captions:
        captions = ()
    elif clip.cues and stats and stats.seconds is not None:
        try:
            captions = captions[: len(cues_inside(clip, stats.seconds))]
        except ClipError as error:
            captions, problem = (), str(error)
    return replace(
        entry,
        captions=captions,
        cue_times=times[: len(captions)],
        subtitle_problem=problem,
        track=clip.track,
        transcribed_by=clip.transcribed_by,
    )


def late_cues(entry: ClipEntry, clip: Clip) -> int:
    return len(clip.cues) - len(entry.captions) if clip.cues and entry.captions else 0
