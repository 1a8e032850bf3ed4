"""Whether the dataset under a root is the one that a store mirrors."""

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Protocol, TypeVar

from vqa_pipe.pipeline.core.hashing import fingerprint
from vqa_pipe.pipeline.core.records import Clip, Dataset
from vqa_pipe.pipeline.store.format import ClipEntry, Origin
from vqa_pipe.pipeline.store.reader import Damaged, Store

T = TypeVar("T")
_RECORDED_CLIPS = 32
_COMPARED_CLIPS = 200  # a larger store is judged by this many, so that a wrong root is refused quickly


class Hashes(Protocol):
    """Videos, or the feature files that stand in for them."""

    def contents(self, clips: Iterable[Clip]) -> dict[str, str | None]: ...

    def mark(self, clip: Clip) -> str: ...

    def possible_copies(self, clips: Sequence[Clip], entries: Collection[ClipEntry]) -> dict[str, str | None]: ...


def _evenly(items: Sequence[T], most: int) -> Sequence[T]:
    return items[:: max(1, -(-len(items) // most))]


def conflict(mark: str, other: str) -> bool:
    """Whether two marks are of different files. Marks of different kinds cannot be compared."""
    return mark != other and mark.partition(":")[0] == other.partition(":")[0]


def describe(dataset: Dataset, root: str, hashes: Hashes, replaced_id: str | None) -> Origin:
    """The id comes from the dataset itself, so that commands that start at once on one dataset agree on it."""
    sample = {clip.id: hashes.mark(clip) for clip in _evenly(dataset.clips, _RECORDED_CLIPS)}
    questions = [question.text for question in _evenly(dataset.questions, _RECORDED_CLIPS)]
    return Origin(fingerprint(sample, questions, replaced_id), _real(root), sample)


def _real(root: str) -> str:
    return os.fsencode(os.path.realpath(root)).decode(errors="replace")


def is_same_dataset(store: Store, dataset: Dataset, root: str, hashes: Hashes) -> bool:
    """Under another root, most of the stored clips must be there: by content, or by name where the video is absent."""
    if store.dataset_root == _real(root):
        return True
    clips = {clip.id: clip for clip in dataset.clips}
    if not store.entries:
        sample = store.root.origin.sample if store.root.origin else _clips_asked_about(store)
        fitting = [name for name in sample if name in clips and not conflict(sample[name], hashes.mark(clips[name]))]
        return 2 * len(fitting) > len(sample) or not sample
    compared = {clip_id: store.entries[clip_id] for clip_id in _evenly(store.clip_ids, _COMPARED_CLIPS)}
    contents = hashes.contents(clips[clip_id] for clip_id in compared.keys() & clips.keys())
    strays = [entry for clip_id, entry in compared.items() if contents.get(clip_id, "") not in (None, entry.content)]
    if 2 * len(strays) >= len(compared):
        elsewhere = set(hashes.possible_copies(dataset.clips, strays).values())
        strays = [entry for entry in strays if entry.content not in elsewhere]
    return 2 * len(strays) < len(compared)


def _clips_asked_about(store: Store) -> dict[str, str]:
    with suppress(Damaged):
        return {clip: "" for question in store.questions(include_missing=True) for clip in question.clips}
    return {}
