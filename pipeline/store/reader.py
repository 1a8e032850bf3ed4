"""Reading a store."""

import logging
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from vqa_pipe.pipeline.core.errors import InputError, cause
from vqa_pipe.pipeline.core.records import FrameSettings, Question, Slots
from vqa_pipe.pipeline.store.files import METADATA, Files, files_at
from vqa_pipe.pipeline.store.format import (
    FORMAT,
    FORMAT_VERSION,
    PART_NAME,
    SHARD,
    TEXT,
    UNLISTED,
    ClipEntry,
    FailedEntry,
    Node,
    PartMetadata,
    StoreMetadata,
    TextMetadata,
    checksum,
)

if TYPE_CHECKING:
    from vqa_pipe.pipeline.store.text import Text

log = logging.getLogger(__name__)
_decode_record = msgspec.json.Decoder(Node[PartMetadata]).decode
_decode_slots = msgspec.json.Decoder(Slots).decode
_CRC_BYTES = 4
_MEND_COPY = "copy the store again, or run `vqa-pipe extract` to mend it"


class Damaged(InputError):
    """Stored data is not as it was written."""


@dataclass(frozen=True)
class StoredClip:
    id: str
    features: np.ndarray  # [slots, width]
    frame_indices: np.ndarray  # int64 [slots]: each row's frame in its source, from 0
    times: np.ndarray  # float64 [slots]: that frame's time in its source, in seconds
    sources: list[str]  # each row's file, under the dataset's root
    captions: list[str]  # one for each slot under midpoint sampling, otherwise none


def open_store(path: str | os.PathLike[str]) -> "Store":
    """Open the store in a folder or at an fsspec URL, as it is at this moment."""
    files = files_at(path)
    root = read_root(files)
    if root is None:
        raise InputError(f"{path}: there is no store here; `vqa-pipe extract` makes one")
    store = Store(files, root)
    if store.missing_parts:
        log.warning("%s lacks %d of its parts, and the clips in them", store.url, len(store.missing_parts))
    return store


def read_root(files: Files) -> StoreMetadata | None:
    """A store's description; None where nothing is yet. Anything that is not a store is an error."""
    not_a_store = InputError(f"{files.url} is not a vqa-pipe store, and is left as it is: name another path")
    try:
        if not files.children():
            return None
        attributes = msgspec.json.decode(files.read(METADATA), type=Node[dict[str, Any]]).attributes
        if attributes.get("format") != FORMAT:
            raise not_a_store
        if attributes.get("format_version") != FORMAT_VERSION:
            raise InputError(f"{files.url} has format version {attributes.get('format_version')}: upgrade vqa-pipe")
        return msgspec.convert(attributes, StoreMetadata)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        raise not_a_store from None
    except OSError as error:
        raise InputError(f"{files.url}: {cause(error)}") from None


class Store:
    """The clips and text of a store. It lists only clips that are complete, and checks each as it is read."""

    def __init__(self, files: Files, root: StoreMetadata) -> None:
        self.files, self.root = files, root
        self.url, self.dataset = files.url, root.dataset
        self.entries: dict[str, ClipEntry] = {}
        self.failures: dict[str, str] = {}  # clip id -> reason
        self.records: dict[str, PartMetadata] = {}
        self.unreadable_parts: list[str] = []
        self.unlisted: dict[str, ClipEntry] = {}  # clips that have left the dataset, whose rows are still there
        self.lost: dict[str, str] = {}  # the failures whose rows were written, and have gone
        self._chunk_offsets: dict[str, np.ndarray] = {}
        if root.parts:
            self._index(root.parts)
        self.missing_parts = [part for part in root.contents.parts if part not in self.records]

    def _index(self, group: str) -> None:
        sizes = self.files.sizes(group)
        folders = sorted(filter(PART_NAME.fullmatch, {name.partition("/")[0] for name in sizes}))
        parts = [part for part in folders if f"{part}/{METADATA}" in sizes]
        latest: dict[str, ClipEntry | FailedEntry] = {}
        before_unlisting: dict[str, ClipEntry | FailedEntry] = {}
        for part, data in zip(
            parts, self.files.read_all([f"{group}/{part}/{METADATA}" for part in parts]), strict=True
        ):
            try:
                record = self.records[part] = _decode_record(data).attributes
            except (msgspec.DecodeError, UnicodeDecodeError):
                self.unreadable_parts.append(part)
                continue
            for clip_id in record.clips.keys() & latest.keys():
                if record.clips[clip_id] == UNLISTED != latest[clip_id]:
                    before_unlisting[clip_id] = latest[clip_id]
            latest |= record.clips
        if self.files.publishes_atomically:  # elsewhere, a shard with no record may be on its way
            self.unreadable_parts += sorted(set(folders).difference(parts))
        whole = {part for part, record in self.records.items() if sizes.get(f"{part}/{SHARD}") == record.shard_bytes}
        for clip_id, part in self.root.contents.replaced.items():
            if part not in self.records and not any(clip_id in self.records[p].clips for p in self.records if p > part):
                latest.pop(clip_id, None)
                self.failures[clip_id] = self.lost[clip_id] = f"{group}/{part} is missing"
        for clip_id, entry in sorted(latest.items()):
            if isinstance(entry, ClipEntry) and entry.part in whole:
                self.entries[clip_id] = entry
            elif isinstance(entry, ClipEntry):
                self.failures[clip_id] = self.lost[clip_id] = f"{group}/{entry.part}/{SHARD} is missing or cut short"
            elif not entry.unlisted:
                self.failures[clip_id] = entry.reason
            elif isinstance(former := before_unlisting.get(clip_id), ClipEntry) and former.part in whole:
                self.unlisted[clip_id] = former

    def check_complete(self) -> None:
        """Raise if a part is missing. Its clips cannot even be named, so nothing could say what was left out."""
        if self.missing_parts:
            raise Damaged(f"{self.url} lacks {self.root.parts}/{self.missing_parts[0]}: {_MEND_COPY}")

    def __reduce__(self) -> tuple[Any, ...]:
        return open_store, (self.url,)

    def __repr__(self) -> str:
        return f"<Store {self.url}: {self.dataset}, {len(self.entries)} clips>"

    @property
    def settings(self) -> FrameSettings:
        if self.root.settings is None:
            raise InputError(f"{self.url} holds no frames: run `vqa-pipe extract` without --stages")
        return self.root.settings

    @property
    def fingerprint(self) -> str:
        """Equal for two stores whose features were made in the same way."""
        return self.root.settings.fingerprint if self.root.settings else ""

    @property
    def dataset_root(self) -> str:
        """Where the dataset was at the last `extract`; empty if that was not recorded."""
        if self.root.origin:
            return self.root.origin.root
        return next(filter(None, (record.dataset_root for record in reversed(self.records.values()))), "")

    def entries_with_unlisted(self) -> dict[str, ClipEntry]:
        """Every clip whose rows are here, whether or not it is still in the dataset."""
        return self.unlisted | self.entries

    @cached_property
    def clip_ids(self) -> list[str]:
        return list(self.entries)

    def slots(self, clip_id: str) -> int:
        entry = self._entry(clip_id)
        return entry.stop - entry.start

    def slot_table(self, clip_id: str) -> Slots:
        return _decode_slots(self._entry(clip_id).slots)

    def content(self, clip_id: str) -> str | None:
        """A hash that is the same for all copies of the clip's video; None if the clip is not stored."""
        entry = self.entries.get(clip_id)
        return entry.content if entry else None

    def clip(self, clip_id: str) -> StoredClip:
        entry = self._entry(clip_id)
        try:
            features, slots = self.read(entry)
        except Damaged:
            raise Damaged(
                f"{self.url}: clip {clip_id} is damaged in part {entry.part}; run `vqa-pipe verify`, then `extract`"
            ) from None
        sources = [slots.files[index] for index in slots.file_indices]
        times = np.array(slots.times, np.float64)
        return StoredClip(clip_id, features, np.array(slots.frame_indices), times, sources, list(entry.captions))

    def read(self, entry: ClipEntry) -> tuple[np.ndarray, Slots]:
        """An entry's rows and slots, checked against its checksum."""
        with suppress(FileNotFoundError, ValueError, IndexError, OverflowError, msgspec.DecodeError):
            features, slots = self._rows(entry), _decode_slots(entry.slots)
            if checksum(features, slots) == entry.checksum:
                return features, slots
        raise Damaged(f"{self.url}: part {entry.part} is damaged")

    def _entry(self, clip_id: str) -> ClipEntry:
        if clip_id in self.failures:
            raise KeyError(f"clip {clip_id} failed: {self.failures[clip_id]}")
        if clip_id not in self.entries:
            raise KeyError(f"{self.url} has no clip {clip_id}")
        return self.entries[clip_id]

    def _rows(self, entry: ClipEntry) -> np.ndarray:
        """One range read, several times faster than Zarr's general reader."""
        record, settings = self.records[entry.part], self.settings
        shard = f"{self.root.parts}/{entry.part}/{SHARD}"
        if entry.part not in self._chunk_offsets:
            # A shard ends with an (offset, length) pair for each chunk, and their CRC.
            index_stop = record.shard_bytes - _CRC_BYTES
            index = self.files.read(shard, index_stop - 16 * -(-record.rows // record.chunk_rows), index_stop)
            self._chunk_offsets[entry.part] = np.frombuffer(index, "<u8")[::2]
        first, skipped = divmod(entry.start, record.chunk_rows)
        offsets = self._chunk_offsets[entry.part][first : -(-entry.stop // record.chunk_rows)].tolist()
        dtype, values = np.dtype(settings.dtype), record.chunk_rows * settings.width
        start, stop = min(offsets), max(offsets) + values * dtype.itemsize
        if stop > record.shard_bytes:
            raise ValueError("the index points past the end")
        data = self.files.read(shard, start, stop)
        rows = np.concatenate([np.frombuffer(data, dtype, values, offset - start) for offset in offsets])
        return rows.reshape(-1, settings.width)[skipped : skipped + entry.stop - entry.start]

    @cached_property
    def text_metadata(self) -> TextMetadata | None:
        try:
            return msgspec.json.decode(self.files.read(f"{TEXT}/{METADATA}"), type=Node[TextMetadata | None]).attributes
        except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            return None

    @property
    def training(self) -> dict[str, Any]:
        """The `[training]` table of the manifest that the store was made from."""
        return self.text_metadata.training if self.text_metadata else {}

    @cached_property
    def stored_text(self) -> "Text":
        """The text as last written, which may be older than the clips."""
        from vqa_pipe.pipeline.store.text import read_text

        if self.text_metadata is None and self.root.contents.text:
            raise Damaged(f"{self.url} lacks its text: {_MEND_COPY}")
        if self.text_metadata is None:
            raise InputError(f"{self.url} holds no text: run `vqa-pipe extract` without --stages")
        return read_text(self.files, self.text_metadata)

    def text(self) -> "Text":
        """Tokens, flags and word vectors, which are known to belong to the stored clips."""
        for clip_id, entry in self.entries.items():
            if entry.captions and not self.stored_text.has_captions(clip_id, entry.captions):
                raise InputError(f"{self.url}: the text is older than clip {clip_id}; run `vqa-pipe extract` again")
        return self.stored_text

    def questions(self, include_missing: bool = False) -> list[Question]:
        """The questions whose clips are all complete; all with `include_missing`, or in a store of text alone."""
        if self.text_metadata is None and not self.root.contents.text:
            return []
        questions = self.stored_text.questions
        if include_missing or self.root.settings is None:
            return list(questions)
        return [question for question in questions if all(clip in self.entries for clip in question.clips)]

    def info(self) -> dict[str, Any]:
        """What the store holds and how it was made, from its metadata alone."""
        made_with = defaultdict(set)
        for part in {entry.part for entry in self.entries.values()}:
            for key, value in self.records[part].made_with.items():
                made_with[key].add(value)
        return {
            "store": self.url,
            "format_version": self.root.format_version,
            "dataset": self.dataset,
            "clips": len(self.entries),
            "slots": sum(entry.stop - entry.start for entry in self.entries.values()),
            "feature_bytes": sum(record.shard_bytes for record in self.records.values()),
            "parts": len(self.records),
            "missing_parts": self.missing_parts,
            "failed": [{"clip": clip, "reason": reason} for clip, reason in self.failures.items()],
            "settings": msgspec.to_builtins(self.root.settings),
            "made_with": {key: sorted(values) for key, values in made_with.items()},
            "text": self.text_metadata.summary if self.text_metadata else None,
        }
