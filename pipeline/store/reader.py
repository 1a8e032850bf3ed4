"""Reading a store."""

import logging
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import DEFAULT_STREAM, SPEECH, Cue, Question, Slots
from vqa_pipe.pipeline.store.files import METADATA, Files, files_at
from vqa_pipe.pipeline.store.format import (
    TEXT,
    ClipEntry,
    Node,
    StoreMetadata,
    StreamMetadata,
    TextMetadata,
    TextSummary,
)
from vqa_pipe.pipeline.store.metadata import read_metadata
from vqa_pipe.pipeline.store.stream import Damaged, Stream, StreamInfo

if TYPE_CHECKING:
    from vqa_pipe.pipeline.store.text import Text

log = logging.getLogger(__name__)
_MEND_COPY = "copy the store again, or run `vqa-pipe extract` to mend it"


@dataclass(frozen=True)
class StoredClip:
    id: str
    features: np.ndarray  # [slots, width], or under --grid [slots, N, N, width]
    frame_indices: np.ndarray  # int64 [slots]: each row's frame in its source, from 0
    times: np.ndarray  # float64 [slots]: that frame's time in its source, in seconds
    sources: list[str]  # each row's file, under the dataset's root
    captions: list[str]  # one for each slot under midpoint sampling, otherwise none
    _entry: ClipEntry

    @property
    def cues(self) -> list[Cue]:
        """Its dialogue, under any sampling. Times that are not known are NaN."""
        return cues_of(self._entry)

    @property
    def transcribed_by(self) -> str | None:
        """The model that made its cues from speech; None if they are subtitles."""
        return self._entry.transcribed_by


def cues_of(entry: ClipEntry) -> list[Cue]:
    times = entry.cue_times or [(math.nan, math.nan)] * len(entry.captions)
    return [Cue(*span, text) for span, text in zip(times, entry.captions, strict=True) if text]


class StoreInfo(StreamInfo):
    """The fields of `StreamInfo` are those of the first of `streams`."""

    store: str
    format_version: int
    dataset: str
    options: dict[str, Any]
    streams: dict[str, StreamInfo]
    missing_streams: list[str]
    transcripts: StreamInfo | None
    text: TextSummary | None


def open_store(path: str | os.PathLike[str]) -> "Store":
    """Open the store in a folder or at an fsspec URL, as it is at this moment."""
    store = Store.at(files_at(path))
    if store is None:
        raise InputError(f"{path}: there is no store here; `vqa-pipe extract` makes one")
    for stream in store.selected:
        if stream.missing_parts:
            log.warning("%s lacks %d of its parts, and the clips in them", store.url, len(stream.missing_parts))
    return store


def find_store(store: "StoreLike") -> "Store":
    """The store given, or else the only one in stores/."""
    if store is not None:
        return store if isinstance(store, Store) else open_store(store)
    found = sorted(Path("stores").glob("*.zarr"))
    if not found:
        raise InputError("there is no store in stores/: make one with `vqa-pipe extract`, or name one with --store")
    if len(found) > 1:
        raise InputError(f"name a store with --store: there are {', '.join(map(str, found))}")
    return open_store(found[0])


def _reopened(url: str, streams: list[str]) -> "Store":
    return open_store(url).select(streams)


class Store:
    """The streams and text of a store. It lists only clips that are complete, and checks each as it is read.

    `clip_ids`, `failures` and `questions` speak of the selected streams: `frames`, or else all, until `select` is used.
    """

    def __init__(self, files: Files, metadata: StoreMetadata, streams: dict[str, StreamMetadata]) -> None:
        self.files, self.metadata, self.stream_metadata = files, metadata, streams
        self.url, self.dataset = files.url, metadata.dataset
        self.streams = [name for name in streams if name != SPEECH]
        self.missing_streams = [name for name in metadata.streams if name not in streams]
        self._indexed: dict[str, Stream] = {}
        self._texts: list[Text] = []  # read once, also for the copies that `select` makes
        has_default = DEFAULT_STREAM in (*streams, *metadata.streams)
        self._selected = None if has_default else self.streams  # None stands for `frames`

    @classmethod
    def at(cls, files: Files, indexed: Sequence[Stream] = ()) -> "Store | None":
        """None where nothing is yet. The streams in `indexed` are not read again if their description is the same."""
        metadata, streams = read_metadata(files)
        if metadata is None:
            return None
        store = cls(files, metadata, streams)
        store._indexed = {
            each.name: each for each in indexed if each.metadata and each.metadata == streams.get(each.name)
        }
        return store

    @classmethod
    def empty(cls, files: Files) -> "Store":
        """A store that holds nothing, whatever is in its place."""
        store = cls(files, StoreMetadata(dataset=""), {})
        store.text_metadata = None
        return store

    def __reduce__(self) -> tuple[Any, ...]:
        return (_reopened, (self.url, self._selected)) if self._selected else (open_store, (self.url,))

    def __repr__(self) -> str:
        return f"<Store {self.url}: {self.dataset}, {len(self.clip_ids)} clips>"

    def select(self, streams: Sequence[str]) -> "Store":
        """The same store, with these streams selected. It lists the clips that are complete in all of them."""
        if list(streams) == [stream.name for stream in self.selected]:
            return self
        for name in streams:
            self.stream(name)
        selection = Store(self.files, self.metadata, self.stream_metadata)
        selection._indexed, selection._texts, selection._selected = self._indexed, self._texts, list(streams)
        return selection

    @cached_property
    def selected(self) -> list[Stream]:
        return [self._index(name) for name in self._selected or [DEFAULT_STREAM]]

    def stream(self, name: str | None = None) -> Stream:
        """The stream of this name; with no name, the one that is selected."""
        if name is None and len(self.selected) > 1:
            raise InputError(f"{self.url} has several streams: name one of {', '.join(self.streams)}")
        name = self.selected[0].name if name is None else name
        if name in self.missing_streams:
            raise Damaged(f"{self.url} lacks its stream {name}: {_MEND_COPY}")
        if name not in self.stream_metadata and (self.streams or name != DEFAULT_STREAM):
            raise InputError(f"{self.url} has no stream {name!r}: it has {', '.join(self.streams) or 'none'}")
        return self._index(name)

    def _index(self, name: str) -> Stream:
        if name not in self._indexed:
            self._indexed[name] = Stream(self.files, name, self.stream_metadata.get(name))
        return self._indexed[name]

    def check_complete(self) -> None:
        """Raise if a part is missing. Its clips cannot even be named, so nothing could say what was left out."""
        for stream in self.selected:
            if self.stream(stream.name).missing_parts:
                raise Damaged(f"{self.url} lacks {stream.group}/{stream.missing_parts[0]}: {_MEND_COPY}")

    @property
    def fingerprint(self) -> str:
        """Equal for two stores whose selected streams were made in the same way."""
        return "+".join(stream.settings.fingerprint for stream in self.selected if stream.metadata)

    @property
    def dataset_root(self) -> str:
        """Where the dataset was at the last `extract`; empty if that was not recorded."""
        if self.metadata.origin:
            return self.metadata.origin.root
        return next(filter(None, (part.dataset_root for part in reversed(self.selected[0].parts.values()))), "")

    @cached_property
    def clip_ids(self) -> list[str]:
        first, *others = self.selected
        return [clip_id for clip_id in first.entries if all(clip_id in stream.entries for stream in others)]

    @property
    def failures(self) -> dict[str, str]:
        """The reason for each clip that failed."""
        return {clip_id: why for stream in reversed(self.selected) for clip_id, why in stream.failures.items()}

    def content(self, clip_id: str) -> str | None:
        """A hash that is the same for all copies of the clip's video; None if the clip is not stored."""
        entry = self._identifying_stream.entries.get(clip_id)
        return entry.content if entry else None

    @cached_property
    def _identifying_stream(self) -> Stream:
        """An imported stream has hashes of its arrays, and not of the videos."""
        return min(self.selected, key=lambda stream: not stream.metadata or stream.settings.is_import)

    def clip(self, clip_id: str, stream: str | None = None) -> StoredClip:
        """A clip's rows in one stream. Without a name, that is `frames` or the only stream."""
        opened = self.stream(stream)
        entry = opened.entry(clip_id)
        features, slots = self._read(opened, clip_id, entry)
        sources = [slots.files[index] for index in slots.file_indices]
        captions = list(entry.captions) if opened.settings.row_per_caption else []
        times = np.array(slots.times, np.float64)
        return StoredClip(clip_id, features, np.array(slots.frame_indices), times, sources, captions, entry)

    def _read(self, stream: Stream, clip_id: str, entry: ClipEntry) -> tuple[np.ndarray, Slots]:
        with suppress(Damaged):
            return stream.read(entry)
        # Since the store was opened, `compact` may have moved the rows.
        now = Stream(self.files, stream.name, read_metadata(self.files)[1].get(stream.name))
        moved = now.entries.get(clip_id)
        if moved and moved.checksum == entry.checksum and moved.part != entry.part:
            stream.parts |= now.parts
            same = stream.entries.keys() & now.entries.keys()
            stream.entries |= {c: now.entries[c] for c in same if now.entries[c].checksum == stream.entries[c].checksum}
            return stream.read(moved)
        raise Damaged(
            f"{self.url}: clip {clip_id} is damaged in part {entry.part}; run `vqa-pipe verify`, then `extract`"
        )

    @cached_property
    def text_metadata(self) -> TextMetadata | None:
        try:
            data = self.files.read(f"{TEXT}/{METADATA}")
            return msgspec.json.decode(data, type=Node[TextMetadata | None]).attributes
        except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            return None

    @property
    def training(self) -> dict[str, Any]:
        """The `[training]` table of the manifest that the store was made from."""
        return self.text_metadata.training if self.text_metadata else {}

    @property
    def stored_text(self) -> "Text":
        """The text as last written, which may be older than the clips."""
        from vqa_pipe.pipeline.store.text import read_text

        if self.text_metadata is None and self.metadata.text:
            raise Damaged(f"{self.url} lacks its text: {_MEND_COPY}")
        if self.text_metadata is None:
            raise InputError(f"{self.url} holds no text: run `vqa-pipe extract` without --stages")
        if not self._texts:
            self._texts.append(read_text(self, self.text_metadata))
        return self._texts[0]

    def text(self) -> "Text":
        """Tokens, flags and word vectors. Where a stream has a row for each caption, those are known to match."""
        text = self.stored_text
        for stream in (stream for stream in self.selected if stream.metadata and stream.settings.row_per_caption):
            for clip_id, entry in stream.entries.items():
                if not text.has_captions(clip_id, entry.captions):
                    raise self.outdated_text(clip_id)
        return text

    def outdated_text(self, clip_id: str) -> InputError:
        return InputError(
            f"{self.url}: the text is older or newer than clip {clip_id}; run `vqa-pipe extract` again, on all streams"
        )

    def questions(self, include_missing: bool = False) -> list[Question]:
        """The questions whose clips are all complete; all with `include_missing`, or in a store of text alone."""
        if self.text_metadata is None and not self.metadata.text:
            return []
        questions = self.stored_text.questions
        if include_missing or not (self.streams or self.missing_streams):
            return list(questions)
        complete = set(self.clip_ids)
        return [question for question in questions if complete.issuperset(question.clips)]

    def info(self, stream: str | None = None) -> StoreInfo:
        """What the store holds and how it was made, from its metadata alone. `stream` leaves out the other streams."""
        streams = {name: self.stream(name).info() for name in ([stream] if stream else self.streams)}
        return {
            "store": self.url,
            "format_version": self.metadata.format_version,
            "dataset": self.dataset,
            "options": self.metadata.options,
            **(next(iter(streams.values()), None) or self.selected[0].info()),
            "streams": streams,
            "missing_streams": self.missing_streams,
            "transcripts": self.stream(SPEECH).info() if SPEECH in self.stream_metadata else None,
            "text": self.text_metadata.summary if self.text_metadata else None,
        }


StoreLike = Store | str | os.PathLike[str] | None
