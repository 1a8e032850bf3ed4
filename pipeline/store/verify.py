"""Checking every byte of a store against its checksums."""

import logging
import os
from dataclasses import dataclass

from vqa_pipe.pipeline.core.errors import Stopped
from vqa_pipe.pipeline.store.files import METADATA
from vqa_pipe.pipeline.store.format import SHARD, TEXT, FailedEntry
from vqa_pipe.pipeline.store.reader import Damaged, Store, open_store
from vqa_pipe.pipeline.store.writer import PartWriter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verification:
    verified: int  # clips that are as they were written
    damaged: list[dict[str, str]]  # {clip, reason}
    problems: list[str]  # damage that belongs to no one clip

    @property
    def ok(self) -> bool:
        return not self.damaged and not self.problems


_DAMAGED = "damaged in the store"


def verify(path: str | os.PathLike[str]) -> Verification:
    """Read the whole store. Damaged clips are marked as failed, so that the next `extract` redoes them."""
    store = open_store(path)
    found = {clip: f"{_DAMAGED}: {reason}" for clip, reason in (store.lost | _damaged_clips(store)).items()}
    if found and not store.missing_parts:  # a copy may be under way, and a mark would hide what it brings
        try:
            PartWriter.after(store).write({clip: FailedEntry(reason) for clip, reason in found.items()})
        except Stopped as error:
            log.warning("the damaged clips could not be marked: %s", error)
    damaged = {clip: reason for clip, reason in store.failures.items() if reason.startswith(_DAMAGED)} | found
    return Verification(
        verified=len(store.entries.keys() - damaged.keys()),
        damaged=[{"clip": clip, "reason": reason} for clip, reason in sorted(damaged.items())],
        problems=_other_problems(store),
    )


def _damaged_clips(store: Store) -> dict[str, str]:
    parts: dict[str, list[str]] = {}
    for clip, entry in store.entries.items():
        parts.setdefault(entry.part, []).append(clip)
    damaged: dict[str, str] = {}
    for part, clips in parts.items():
        bad = _unreadable_by_zarr(store, part, clips)
        for clip in clips:
            try:
                store.clip(clip)
            except Damaged:
                bad.add(clip)
        damaged |= dict.fromkeys(bad, f"wrong checksum in {store.root.parts}/{part}")
    return damaged


def _unreadable_by_zarr(store: Store, part: str, clips: list[str]) -> set[str]:
    """Zarr checks what our reader does not need: the array's metadata, the shard's index, and whole chunks."""
    from vqa_pipe.pipeline.store.arrays import unreadable_rows

    files = {name: store.files.read(f"{store.root.parts}/{part}/{name}") for name in (METADATA, SHARD)}
    spans = {clip: slice(store.entries[clip].start, store.entries[clip].stop) for clip in clips}
    return unreadable_rows(files, spans)


def _other_problems(store: Store) -> list[str]:
    problems = [
        f"{store.root.parts}/{part}/{METADATA} is missing or unreadable; `vqa-pipe extract` redoes its clips"
        for part in sorted({*store.unreadable_parts, *store.missing_parts})
    ]
    if store.text_metadata is not None or store.root.contents.text:
        try:
            _ = store.stored_text
        except Damaged as error:
            problems.append(str(error))
    elif TEXT in store.files.children():
        problems.append(f"{TEXT}/{METADATA} is missing or unreadable; `vqa-pipe extract` makes the text again")
    return problems
