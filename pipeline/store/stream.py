"""Reading one stream: which clips it holds, and their rows."""

from collections import defaultdict
from contextlib import suppress
from typing import Any, TypedDict

import msgspec
import numpy as np

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import ClipProblem, FrameSettings, Slots, clip_problems
from vqa_pipe.pipeline.store.files import METADATA, Files
from vqa_pipe.pipeline.store.format import (
    PART_NAME,
    SHARD,
    UNLISTED,
    ClipEntry,
    FailedEntry,
    Node,
    PartMetadata,
    StreamMetadata,
    checksum,
)

_decode_part = msgspec.json.Decoder(Node[PartMetadata]).decode
_decode_slots = msgspec.json.Decoder(Slots).decode
_CRC_BYTES = 4


class Damaged(InputError):
    """Stored data is not as it was written."""


class StreamInfo(TypedDict):
    clips: int
    clips_with_cues: int
    clips_transcribed: int  # whose cues a model made from speech
    slots: int
    feature_bytes: int
    parts: int
    missing_parts: list[str]
    failed: list[ClipProblem]
    settings: dict[str, Any] | None  # the fields of `FrameSettings`
    made_with: dict[str, list[str]]


def slots_of(entry: ClipEntry) -> Slots:
    try:
        return _decode_slots(entry.slots)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return Slots((), (), (), ())  # reading the clip's rows then reports the damage


def list_parts(sizes: dict[str, int]) -> tuple[list[str], list[str]]:
    """From the files in a group of parts: the parts that have their metadata, and those that do not."""
    folders = sorted(filter(PART_NAME.fullmatch, {name.partition("/")[0] for name in sizes}))
    described = [part for part in folders if f"{part}/{METADATA}" in sizes]
    return described, sorted(set(folders).difference(described))


class Stream:
    """A stream's index, as it was when it was opened. Without `metadata`, it is one that holds nothing yet."""

    def __init__(self, files: Files, name: str, metadata: StreamMetadata | None) -> None:
        self.files, self.name, self.metadata = files, name, metadata
        self.parts: dict[str, PartMetadata] = {}
        self.holders: dict[str, str] = {}  # for each clip, the part that has its latest entry
        self.entries: dict[str, ClipEntry] = {}  # the clips that are complete
        self.failures: dict[str, str] = {}  # each with its reason
        self.lost: dict[str, str] = {}  # the failures whose rows were written, and have gone
        self.unlisted: dict[str, ClipEntry] = {}  # clips that have left the dataset, whose rows are still there
        self.unreadable_parts: list[str] = []
        self.unfinished_parts: list[str] = []  # in an object store, a part's rows arrive before its metadata
        self.missing_parts: list[str] = []
        self._chunk_offsets: dict[str, np.ndarray] = {}
        if metadata:
            self._index(metadata, self._read_parts())

    def _read_parts(self) -> set[str]:
        """Returns the parts whose rows are all there."""
        sizes = self.files.sizes(self.group)
        parts, undescribed = list_parts(sizes)
        (self.unreadable_parts if self.files.publishes_atomically else self.unfinished_parts).extend(undescribed)
        described = self.files.read_all([f"{self.group}/{part}/{METADATA}" for part in parts])
        for part, data in zip(parts, described, strict=True):
            try:
                self.parts[part] = _decode_part(data).attributes
            except (msgspec.DecodeError, UnicodeDecodeError):
                self.unreadable_parts.append(part)
        return {part for part, held in self.parts.items() if sizes.get(f"{part}/{SHARD}", 0) == held.shard_bytes}

    def _index(self, metadata: StreamMetadata, whole: set[str]) -> None:
        latest: dict[str, ClipEntry | FailedEntry] = {}
        before_unlisting: dict[str, ClipEntry | FailedEntry] = {}
        for part, held in self.parts.items():
            for clip_id in held.clips.keys() & latest.keys():
                if held.clips[clip_id] == UNLISTED != latest[clip_id]:
                    before_unlisting[clip_id] = latest[clip_id]
            latest |= held.clips
            self.holders |= dict.fromkeys(held.clips, part)
        for clip_id, part in metadata.contents.replaced.items():
            if self.holders.get(clip_id, "") < part:
                latest.pop(clip_id, None)
                self.failures[clip_id] = self.lost[clip_id] = f"{self.group}/{part} is missing"
        for clip_id, entry in sorted(latest.items()):
            if isinstance(entry, ClipEntry) and entry.part in whole:
                self.entries[clip_id] = entry
            elif isinstance(entry, ClipEntry):
                reason = f"{self.group}/{entry.part}/{SHARD} is missing or cut short"
                self.failures[clip_id] = self.lost[clip_id] = reason
            elif not entry.unlisted:
                self.failures[clip_id] = entry.reason
            elif isinstance(former := before_unlisting.get(clip_id), ClipEntry) and former.part in whole:
                self.unlisted[clip_id] = former
        self.missing_parts = [part for part in metadata.contents.parts if part not in self.parts]

    @property
    def _described(self) -> StreamMetadata:
        if self.metadata is None:
            raise InputError(f"{self.files.url} holds no frames: run `vqa-pipe extract` without --stages")
        return self.metadata

    @property
    def settings(self) -> FrameSettings:
        return self._described.settings

    @property
    def group(self) -> str:
        """The path of its parts in the store."""
        return self._described.parts

    def entries_with_unlisted(self) -> dict[str, ClipEntry]:
        """Every clip whose rows are here, whether or not it is still in the dataset."""
        return self.unlisted | self.entries

    def entry(self, clip_id: str) -> ClipEntry:
        if clip_id in self.failures:
            raise KeyError(f"clip {clip_id} failed: {self.failures[clip_id]}")
        if clip_id not in self.entries:
            raise KeyError(f"{self.files.url} has no clip {clip_id}")
        return self.entries[clip_id]

    def read(self, entry: ClipEntry) -> tuple[np.ndarray, Slots]:
        """An entry's rows and slots, checked against its checksum."""
        with suppress(FileNotFoundError, ValueError, IndexError, OverflowError):
            features, slots = self._rows(entry), slots_of(entry)
            if checksum(features, slots) == entry.checksum:
                return features, slots
        raise Damaged(f"{self.files.url}: {self.group}/{entry.part} is damaged; run `vqa-pipe verify`, then `extract`")

    def _rows(self, entry: ClipEntry) -> np.ndarray:
        """One range read, several times faster than Zarr's general reader."""
        part, settings = self.parts[entry.part], self.settings
        if not settings.width:
            return np.empty((entry.rows, 0), settings.dtype)
        shard = f"{self.group}/{entry.part}/{SHARD}"
        if entry.part not in self._chunk_offsets:
            # A shard ends with an (offset, length) pair for each chunk, and their CRC.
            index_stop = part.shard_bytes - _CRC_BYTES
            index = self.files.read(shard, index_stop - 16 * -(-part.rows // part.chunk_rows), index_stop)
            self._chunk_offsets[entry.part] = np.frombuffer(index, "<u8")[::2]
        first, skipped = divmod(entry.start, part.chunk_rows)
        offsets = self._chunk_offsets[entry.part][first : -(-entry.stop // part.chunk_rows)].tolist()
        dtype, values = np.dtype(settings.dtype), part.chunk_rows * settings.row_values
        start, stop = min(offsets), max(offsets) + values * dtype.itemsize
        if stop > part.shard_bytes:
            raise ValueError("the index points past the end")
        data = self.files.read(shard, start, stop)
        rows = np.concatenate([np.frombuffer(data, dtype, values, offset - start) for offset in offsets])
        return rows.reshape(-1, *settings.row_shape)[skipped : skipped + entry.rows]

    def info(self) -> StreamInfo:
        made_with = defaultdict(set)
        for part in {entry.part for entry in self.entries.values()}:
            for key, value in self.parts[part].made_with.items():
                made_with[key].add(value)
        return {
            "clips": len(self.entries),
            "clips_with_cues": sum(any(entry.captions) for entry in self.entries.values()),
            "clips_transcribed": sum(bool(e.transcribed_by and any(e.captions)) for e in self.entries.values()),
            "slots": sum(entry.rows for entry in self.entries.values()),
            "feature_bytes": sum(part.shard_bytes for part in self.parts.values()),
            "parts": len(self.parts),
            "missing_parts": self.missing_parts,
            "failed": clip_problems(self.failures),
            "settings": msgspec.to_builtins(self.settings) if self.metadata else None,
            "made_with": {key: sorted(values) for key, values in made_with.items()},
        }
