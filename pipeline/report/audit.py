"""Likely mistakes in a store, found from its records alone."""

from collections import defaultdict
from typing import NamedTuple

from vqa_pipe.pipeline.store.format import ClipEntry
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.store.stream import slots_of

_LEAST_COVERED = 0.5
_SHORTEST_JUDGED_SECONDS = 30


class Finding(NamedTuple):
    title: str
    meaning: str
    clips: list[str]


def audit(store: Store) -> list[Finding]:
    """The findings for the selected stream."""
    entries = store.stream().entries
    stats = {clip: entry.stats for clip, entry in entries.items() if entry.stats}
    splits = defaultdict(set)
    for question in store.questions(include_missing=True):
        for clip in question.clips:
            splits[store.content(clip) or clip, question.task].add((question.split, clip))
    findings = [
        Finding(
            "Stills",
            "Every sampled frame is the same picture. A download may have given a preview image in place of the video.",
            [clip for clip, seen in stats.items() if seen.frames == 1 or seen.distinct == 1 < entries[clip].rows],
        ),
        Finding(
            "Black frames",
            "At least a quarter of the sampled frames are black.",
            [clip for clip, seen in stats.items() if 4 * seen.black >= entries[clip].rows],
        ),
        Finding(
            "Clips in two splits",
            "One task has questions on the clip or its copies in different splits, so its scores may be too high.",
            sorted({clip for found in splits.values() if len(dict(found)) > 1 for _, clip in found}),
        ),
        Finding(
            "Subtitles that cover little",
            "The captions span less than half of the video. They may be cut short, or belong to another cut.",
            [clip for clip, seen in stats.items() if _covers_little(entries[clip], seen.seconds or 0)],
        ),
    ]
    return [finding for finding in findings if finding.clips]


def _covers_little(entry: ClipEntry, seconds: float) -> bool:
    if seconds < _SHORTEST_JUDGED_SECONDS or not any(entry.captions) or len(slots_of(entry).files) > 1:
        return False
    # A store of format 1 has no cue times, but its rows are at the cues' midpoints.
    times = [sum(span) / 2 for span in entry.cue_times] or [time or 0 for time in slots_of(entry).times]
    return max(times) - min(times) < _LEAST_COVERED * seconds
