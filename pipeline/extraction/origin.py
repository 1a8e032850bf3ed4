"""Whether the dataset under a root is the one that a store mirrors."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

from vqa_pipe.pipeline.core.hashing import fingerprint
from vqa_pipe.pipeline.core.records import Clip, Question
from vqa_pipe.pipeline.extraction.inputs import InputFiles
from vqa_pipe.pipeline.store.format import Origin
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.store.stream import Damaged, Stream

T = TypeVar("T")
_RECORDED_CLIPS = 32
_COMPARED_CLIPS = 200  # a larger store is judged by this many, so that a wrong root is refused quickly


def _evenly(items: Sequence[T], most: int) -> Sequence[T]:
    return items[:: max(1, -(-len(items) // most))]


def conflict(quick_hash: str, other: str) -> bool:
    """Whether two quick hashes are of different files. A video's cannot be compared with an array's."""
    return quick_hash != other and quick_hash.partition(":")[0] == other.partition(":")[0]


def describe(
    root: str, clips: list[Clip], questions: list[Question], files: InputFiles, replaced_id: str | None
) -> Origin:
    """The id comes from the dataset itself, so that commands that start at once on one dataset agree on it."""
    sample = {clip.id: files.quick_hash(clip.sources) for clip in _evenly(clips, _RECORDED_CLIPS)}
    texts = [question.text for question in _evenly(questions, _RECORDED_CLIPS)]
    return Origin(fingerprint(sample, texts, replaced_id), recorded_root(root), sample)


def recorded_root(root: str) -> str:
    return os.fsencode(os.path.realpath(root)).decode(errors="replace")


def has_its_clips(store: Store, stream: Stream, located: list[Clip], files: InputFiles) -> bool:
    """Whether most of the stream's clips are among these: by content, or by name where the files are absent."""
    clips = {clip.id: clip for clip in located}
    if not stream.entries:
        sample = store.metadata.origin.sample if store.metadata.origin else _clips_asked_about(store)
        shared = sample.keys() & clips.keys()
        fitting = [name for name in shared if not conflict(sample[name], files.quick_hash(clips[name].sources))]
        return 2 * len(fitting) > len(sample) or not sample
    compared = dict(_evenly(list(stream.entries.items()), _COMPARED_CLIPS))
    contents = files.contents(clips[clip_id] for clip_id in compared.keys() & clips.keys())
    strays = [entry for clip_id, entry in compared.items() if contents.get(clip_id, "") not in (None, entry.content)]
    if 2 * len(strays) >= len(compared):
        elsewhere = set(files.possible_copies(located, strays).values())
        strays = [entry for entry in strays if entry.content not in elsewhere]
    return 2 * len(strays) < len(compared)


def _clips_asked_about(store: Store) -> dict[str, str]:
    with suppress(Damaged):
        return {clip: "" for question in store.questions(include_missing=True) for clip in question.clips}
    return {}
