"""Adding parts to a stream. Each is whole and never changes, so any number of writers can work without a lock."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec
import numpy as np
from msgspec.structs import replace

from vqa_pipe.pipeline.core.errors import Stopped, cause
from vqa_pipe.pipeline.core.records import FrameSettings, Slots, VideoStats
from vqa_pipe.pipeline.store.files import METADATA, Files
from vqa_pipe.pipeline.store.format import SHARD, ClipEntry, FailedEntry, PartMetadata, StreamMetadata, checksum
from vqa_pipe.pipeline.store.metadata import read_metadata
from vqa_pipe.pipeline.store.reader import Store

_UNEVEN_CHUNK_ROWS = 16  # where clips differ in length
_MOST_CHUNK_ROWS = 256


@dataclass(frozen=True)
class NewRows:
    """A clip's features with its entry, whose place is filled in when they are written."""

    features: np.ndarray
    entry: ClipEntry

    @classmethod
    def of(
        cls,
        features: np.ndarray,
        slots: Slots,
        plan: str,
        stamp: str,
        content: str,
        size: int | None = None,
        stats: VideoStats | None = None,
    ) -> "NewRows":
        """`features` must have the stream's number type."""
        features, encoded = np.ascontiguousarray(features), msgspec.Raw(msgspec.json.encode(slots))
        place = "", 0, len(features), checksum(features, slots)
        return cls(features, ClipEntry(*place, plan, stamp, content, encoded, stats=stats, size=size))


Change = NewRows | ClipEntry | FailedEntry  # a `ClipEntry` amends a clip's entry, and leaves its rows where they are


@contextmanager
def writing(files: Files) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Stopped(
            f"cannot write to {files.url}: {cause(error)}. The store is valid, and the same command goes on from here"
        ) from None


@dataclass(frozen=True)
class PartWriter:
    """Adds parts that supersede all those that the stream held when this writer was made."""

    files: Files
    dataset_id: str | None
    stream: str
    settings: FrameSettings
    group: str
    generation: int

    @classmethod
    def after(cls, store: Store, name: str | None = None) -> "PartWriter":
        stream = store.stream(name)
        contents = store.stream_metadata[stream.name].contents
        newest = max([*stream.parts, *contents.parts, *contents.replaced.values()], default="0").partition("-")[0]
        return cls(store.files, store.metadata.dataset_id, stream.name, stream.settings, stream.group, int(newest) + 1)

    def is_as_new(self, entry: ClipEntry) -> bool:
        """Whether this writer, or a later one, computed the entry's rows."""
        return entry.part >= f"{self.generation:06d}"

    def stream_now(self) -> StreamMetadata:
        """The stream's description, unless another command has removed it or given it other settings."""
        metadata, streams = read_metadata(self.files)
        stream = streams.get(self.stream)
        if metadata and stream and (metadata.dataset_id, stream.parts) == (self.dataset_id, self.group):
            return stream
        raise Stopped(f"{self.files.url} was removed, or given other settings or another dataset, by another command")

    def write(
        self, changes: Mapping[str, Change], made_with: dict[str, str] | None = None, dataset_root: str = ""
    ) -> str:
        """Publish one part, and return its name."""
        from vqa_pipe.pipeline.store.arrays import encode_part

        name = f"{self.generation:06d}-{uuid.uuid4().hex[:16]}"
        part = PartMetadata({}, made_with=made_with or {}, dataset_root=dataset_root)
        usual_rows = self.settings.frames or (1 if self.settings.grid else _UNEVEN_CHUNK_ROWS)
        part.chunk_rows = min(usual_rows, _MOST_CHUNK_ROWS)
        blocks = [np.empty((0, self.settings.row_values), self.settings.dtype)]
        for clip_id, change in changes.items():
            if isinstance(change, NewRows):
                blocks.append(change.features.reshape(len(change.features), self.settings.row_values))
                start, part.rows = part.rows, part.rows + len(change.features)
                change = replace(change.entry, part=name, start=start, stop=part.rows)
            part.clips[clip_id] = change
        metadata, shard = encode_part(np.concatenate(blocks, casting="no"), part.chunk_rows)
        part.shard_bytes = len(shard)
        contents = {METADATA: msgspec.json.encode(metadata | {"attributes": part})}
        with writing(self.files):
            self.stream_now()
            self.files.publish(f"{self.group}/{name}", contents | ({SHARD: shard} if shard else {}))
        return name
