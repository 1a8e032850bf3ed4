"""Checking every byte of a store against its checksums."""

import logging
import os
from collections import defaultdict
from dataclasses import dataclass

from vqa_pipe.pipeline.core.errors import Stopped
from vqa_pipe.pipeline.core.records import ClipProblem, clip_problems
from vqa_pipe.pipeline.store.files import METADATA
from vqa_pipe.pipeline.store.format import SHARD, TEXT, FailedEntry, stream_folder
from vqa_pipe.pipeline.store.reader import Store, open_store
from vqa_pipe.pipeline.store.stream import Damaged, Stream
from vqa_pipe.pipeline.store.writer import PartWriter

log = logging.getLogger(__name__)
_DAMAGED = "damaged in the store"


@dataclass(frozen=True)
class Verification:
    verified: int  # clips that are as they were written, in every stream that has them
    damaged: list[ClipProblem]
    problems: list[str]  # damage that belongs to no one clip

    @property
    def ok(self) -> bool:
        return not self.damaged and not self.problems


def verify(path: str | os.PathLike[str]) -> Verification:
    """Read the whole store. Damaged clips are marked as failed, so that the next `extract` redoes them."""
    store = open_store(path)
    streams, damaged = [store.stream(name) for name in store.stream_metadata], dict[str, str]()
    for stream in streams:
        found = {clip: f"{_DAMAGED}: {reason}" for clip, reason in (stream.lost | _damaged_clips(stream)).items()}
        if found and not stream.missing_parts:  # a copy may be under way, and a mark would hide what it brings
            try:
                PartWriter.after(store, stream.name).write({clip: FailedEntry(why) for clip, why in found.items()})
            except Stopped as error:
                log.warning("the damaged clips could not be marked: %s", error)
        damaged |= {clip: reason for clip, reason in stream.failures.items() if reason.startswith(_DAMAGED)} | found
    problems = [
        f"{stream.group}/{part}/{METADATA} is missing or unreadable; `vqa-pipe extract` redoes its clips"
        for stream in streams
        for part in sorted({*stream.unreadable_parts, *stream.missing_parts})
    ]
    problems += [
        f"{stream_folder(name)}/{METADATA} is missing or unreadable; extract that stream again with its options"
        for name in store.missing_streams
    ]
    return Verification(
        verified=len({clip for stream in streams for clip in stream.entries} - damaged.keys()),
        damaged=clip_problems(dict(sorted(damaged.items()))),
        problems=problems + _text_problems(store),
    )


def _damaged_clips(stream: Stream) -> dict[str, str]:
    from vqa_pipe.pipeline.store.arrays import unreadable_rows

    parts = defaultdict[str, dict[str, slice]](dict)
    for clip, entry in stream.entries.items():
        parts[entry.part][clip] = slice(entry.start, entry.stop)
    damaged: dict[str, str] = {}
    for part, spans in parts.items():
        # Zarr checks what our reader does not need: the array's metadata, the shard's index, and whole chunks.
        names = (METADATA, SHARD) if stream.parts[part].shard_bytes else (METADATA,)
        files = {name: stream.files.read(f"{stream.group}/{part}/{name}") for name in names}
        bad = unreadable_rows(files, spans)
        for clip in spans:
            try:
                stream.read(stream.entries[clip])
            except Damaged:
                bad.add(clip)
        damaged |= dict.fromkeys(bad, f"wrong checksum in {stream.group}/{part}")
    return damaged


def _text_problems(store: Store) -> list[str]:
    if store.text_metadata is not None or store.metadata.text:
        try:
            for encoder in store.stored_text.metadata.sentences:
                store.stored_text.sentence_vectors(encoder)
        except Damaged as error:
            return [str(error)]
    elif TEXT in store.files.children():
        return [f"{TEXT}/{METADATA} is missing or unreadable; `vqa-pipe extract` makes the text again"]
    return []
