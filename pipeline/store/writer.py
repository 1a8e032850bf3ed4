"""Writing a store. A writer only ever adds whole, immutable parts, so any number can work at once without a lock."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec
import numpy as np

from vqa_pipe.pipeline.errors import Stopped, cause
from vqa_pipe.pipeline.records import Facts, Slots
from vqa_pipe.pipeline.store.files import METADATA, Files
from vqa_pipe.pipeline.store.format import SHARD, TEXT, Done, Failed, Record, Root, checksum, group_metadata
from vqa_pipe.pipeline.store.reader import Store, read_root

_MIDPOINT_CHUNK_ROWS = 16
_MOST_CHUNK_ROWS = 256


@dataclass(frozen=True)
class Computed:
    """A clip ready to be stored; `Done` says what the fingerprints are."""

    features: np.ndarray
    slots: Slots
    captions: tuple[str, ...]
    plan: str
    stamp: str
    content: str
    facts: Facts | None = None


@contextmanager
def writing(files: Files) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Stopped(
            f"cannot write to {files.url}: {cause(error)}. The store is valid, and the same command goes on from here"
        ) from None


def prepare_store(files: Files, root: Root, overwrite: bool = False, opened: Store | None = None) -> Store:
    """Make `root` the store's description, and drop whatever was made under another."""
    with writing(files):
        old = read_root(files)
        if old and old.dataset != root.dataset:
            files.remove(TEXT)
        elif old and root.settings is None:
            root = old  # another writer may have added frames since this one, of text alone, began
        elif old and old.parts not in (None, root.parts) and not overwrite:
            raise Stopped(f"{files.url} was given other settings by another command")
        if old != root:
            files.replace(METADATA, group_metadata(root))
        if root.parts and METADATA not in files.sizes(root.parts):
            files.replace(f"{root.parts}/{METADATA}", group_metadata({}))
        for name in files.children():
            if name.startswith("parts-") and name != root.parts and read_root(files) == root:
                files.remove(name)
        files.sweep()
        store = opened if opened and opened.root == root else Store(files, root)
        for part in store.unreadable_parts:
            files.remove(f"{root.parts}/{part}")
        return store


@dataclass(frozen=True)
class PartWriter:
    """Adds parts that supersede all those that the store held when this writer was made."""

    files: Files
    root: Root
    generation: int

    @classmethod
    def after(cls, store: Store) -> "PartWriter":
        newest = max(store.records, default="0").partition("-")[0]
        return cls(store.files, store.root, int(newest) + 1)

    def is_as_new(self, entry: Done) -> bool:
        """Whether this writer, or a later one, computed the entry's rows."""
        return entry.part >= f"{self.generation:06d}"

    def write(
        self,
        clips: Mapping[str, Computed | Done | Failed],
        made_with: dict[str, str] | None = None,
        dataset_root: str = "",
    ) -> None:
        """Publish one part. A `Done` amends a clip's entry, and leaves its rows where they are."""
        from vqa_pipe.pipeline.store.arrays import encode_part

        settings = self.root.settings
        assert settings is not None
        part = f"{self.generation:06d}-{uuid.uuid4().hex[:16]}"
        record = Record({}, made_with=made_with or {}, dataset_root=dataset_root)
        record.chunk_rows = min(settings.frames or _MIDPOINT_CHUNK_ROWS, _MOST_CHUNK_ROWS)
        blocks = [np.empty((0, settings.width), settings.dtype)]
        for clip_id, clip in clips.items():
            if isinstance(clip, Computed):
                blocks.append(np.ascontiguousarray(clip.features, settings.dtype))
                start, record.rows = record.rows, record.rows + len(clip.features)
                slots = msgspec.Raw(msgspec.json.encode(clip.slots))
                hashes = checksum(blocks[-1], clip.slots), clip.plan, clip.stamp, clip.content
                clip = Done(part, start, record.rows, *hashes, slots, clip.captions, clip.facts)
            record.clips[clip_id] = clip
        metadata, shard = encode_part(np.concatenate(blocks), record.chunk_rows)
        record.shard_bytes = len(shard)
        contents = {METADATA: msgspec.json.encode(metadata | {"attributes": record})}
        with writing(self.files):
            now = read_root(self.files)
            if now is None or now.parts != self.root.parts:
                raise Stopped(f"{self.files.url} was removed or given other settings by another command")
            self.files.publish(f"{self.root.parts}/{part}", contents | ({SHARD: shard} if shard else {}))
