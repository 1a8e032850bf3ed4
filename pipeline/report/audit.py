"""Likely mistakes in a store, found from its records alone."""

from collections import defaultdict
from typing import NamedTuple

from vqa_pipe.pipeline.store.reader import Store

_LEAST_COVERED = 0.5
_SHORTEST_JUDGED_SECONDS = 30


class Finding(NamedTuple):
    title: str
    meaning: str
    clips: list[str]


def audit(store: Store) -> list[Finding]:
    facts = {clip: entry.facts for clip, entry in store.entries.items() if entry.facts}
    splits = defaultdict(set)
    for question in store.questions(include_missing=True):
        for clip in question.clips:
            splits[store.content(clip) or clip, question.task].add((question.split, clip))
    findings = [
        Finding(
            "Stills",
            "Every sampled frame is the same picture. A download may have given a preview image in place of the video.",
            [clip for clip, seen in facts.items() if seen.frames == 1 or seen.distinct == 1 < store.slots(clip)],
        ),
        Finding(
            "Black frames",
            "At least a quarter of the sampled frames are black.",
            [clip for clip, seen in facts.items() if 4 * seen.black >= store.slots(clip)],
        ),
        Finding(
            "Clips in two splits",
            "One task has questions on the clip or its copies in different splits, so its scores may be too high.",
            sorted({clip for found in splits.values() if len(dict(found)) > 1 for _, clip in found}),
        ),
        Finding(
            "Subtitles that cover little",
            "The captions span less than half of the video. They may be cut short, or belong to another cut.",
            [clip for clip, seen in facts.items() if _covers_little(store, clip, seen.seconds or 0)],
        ),
    ]
    return [finding for finding in findings if finding.clips]


def _covers_little(store: Store, clip: str, seconds: float) -> bool:
    if seconds < _SHORTEST_JUDGED_SECONDS or not any(store.entries[clip].captions):
        return False
    slots = store.slot_table(clip)
    times = [time or 0 for time in slots.times]
    return len(slots.files) == 1 and max(times) - min(times) < _LEAST_COVERED * seconds
