"""Writing a store. A writer only ever adds whole, immutable parts, so any number can work at once without a lock."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec
import numpy as np
from msgspec.structs import replace

from vqa_pipe.pipeline.core.errors import InputError, Stopped, cause
from vqa_pipe.pipeline.core.records import Slots, Track, VideoStats
from vqa_pipe.pipeline.store.files import METADATA, Files
from vqa_pipe.pipeline.store.format import (
    GROUP_NAME,
    PART_NAME,
    SHARD,
    TEXT,
    ClipEntry,
    Contents,
    FailedEntry,
    PartMetadata,
    StoreMetadata,
    checksum,
    group_metadata,
)
from vqa_pipe.pipeline.store.reader import Store, read_root

_MIDPOINT_CHUNK_ROWS = 16
_MOST_CHUNK_ROWS = 256


@dataclass(frozen=True)
class Computed:
    """A clip ready to be stored; `ClipEntry` says what the fingerprints are."""

    features: np.ndarray
    slots: Slots
    captions: tuple[str, ...]
    plan: str
    stamp: str
    content: str
    facts: VideoStats | None = None
    size: int | None = None
    track: Track | None = None


@contextmanager
def writing(files: Files) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Stopped(
            f"cannot write to {files.url}: {cause(error)}. The store is valid, and the same command goes on from here"
        ) from None


def prepare_store(
    files: Files,
    root: StoreMetadata,
    overwrite: bool = False,
    opened: Store | None = None,
    seen: StoreMetadata | None = None,
    anew: bool = False,
) -> Store:
    """Make `root` the store's description, and drop whatever was made under another.

    `seen` is the description that the command was planned against. Another command may have changed it since.
    With `anew`, all that the store held then is dropped.
    """
    with writing(files):
        if seen is None:
            files.create(METADATA, group_metadata(root))
        old = read_root(files) or root
        if old.origin and root.origin and old.dataset_id not in (root.dataset_id, seen and seen.dataset_id):
            raise InputError(
                f"another command is filling {files.url} from {old.origin.root}, which is not the dataset under "
                f"{root.origin.root}: name another --out, or wait for it and give --overwrite"
            )
        if anew and old.dataset_id != root.dataset_id:
            for name in filter(None, (TEXT, old.parts)):
                files.remove(name)
        elif root.parts in (None, old.parts):  # another writer may have added frames since this one began
            root = replace(old, origin=root.origin)
        elif old.parts and not overwrite:
            raise Stopped(f"{files.url} was given other settings by another command")
        if old != root:
            files.replace(METADATA, group_metadata(root))
        if root.parts and METADATA not in files.sizes(root.parts):
            files.replace(f"{root.parts}/{METADATA}", group_metadata({}))
        for name in filter(GROUP_NAME.fullmatch, files.children()):
            if name != root.parts and read_root(files) == root:
                files.remove(name)
        files.sweep()
        store = opened if opened and opened.root == root else Store(files, root)
        for part in store.unreadable_parts:
            files.remove(f"{root.parts}/{part}")
        return store


def reopen(files: Files, root: StoreMetadata) -> StoreMetadata:
    """The store's description now, unless another command has given the store to other settings or another dataset."""
    now = read_root(files)
    if now is None or now.dataset_id != root.dataset_id or root.parts not in (None, now.parts):
        raise Stopped(f"{files.url} was removed, or given other settings or another dataset, by another command")
    return now


def record_contents(store: Store, mended: bool) -> bool:
    """Record what the store holds. Returns False if parts have come since it was opened, so that it must be done again.

    Whichever writer records last thus records all. With `mended`, the clips of missing parts have been looked for
    again, and those parts are forgotten.
    """
    old, outdated = store.root.contents, set()
    for record in store.records.values():
        for clip_id, entry in record.clips.items():
            current = store.entries.get(clip_id)
            if entry is not current and isinstance(entry, ClipEntry) and not _serves_the_same(entry, current):
                outdated.add(clip_id)
    replaced = dict(old.replaced)
    for part, record in store.records.items():
        replaced |= {clip_id: max(part, replaced.get(clip_id, "")) for clip_id in outdated & record.clips.keys()}
    parts = tuple(sorted({*store.records, *(() if mended else store.missing_parts)}))
    contents = Contents(parts, dict(sorted(replaced.items())), old.text or store.text_metadata is not None)
    if contents == old:
        return True
    with writing(store.files):
        store.files.replace(METADATA, group_metadata(replace(reopen(store.files, store.root), contents=contents)))
        files = store.files.sizes(store.root.parts) if store.root.parts else {}
    now = {name.partition("/")[0] for name in files if name.endswith(f"/{METADATA}")}
    return set(filter(PART_NAME.fullmatch, now)) <= {*store.records, *store.unreadable_parts}


def _serves_the_same(entry: ClipEntry, current: ClipEntry | None) -> bool:
    return current is not None and (entry.checksum, entry.captions) == (current.checksum, current.captions)


@dataclass(frozen=True)
class PartWriter:
    """Adds parts that supersede all those that the store held when this writer was made."""

    files: Files
    root: StoreMetadata
    generation: int

    @classmethod
    def after(cls, store: Store) -> "PartWriter":
        contents = store.root.contents
        newest = max([*store.records, *contents.parts, *contents.replaced.values()], default="0").partition("-")[0]
        return cls(store.files, replace(store.root, contents=Contents()), int(newest) + 1)

    def is_as_new(self, entry: ClipEntry) -> bool:
        """Whether this writer, or a later one, computed the entry's rows."""
        return entry.part >= f"{self.generation:06d}"

    def write(
        self,
        clips: Mapping[str, Computed | ClipEntry | FailedEntry],
        made_with: dict[str, str] | None = None,
        dataset_root: str = "",
    ) -> None:
        """Publish one part. A `ClipEntry` amends a clip's entry, and leaves its rows where they are."""
        from vqa_pipe.pipeline.store.arrays import encode_part

        settings = self.root.settings
        assert settings is not None
        part = f"{self.generation:06d}-{uuid.uuid4().hex[:16]}"
        record = PartMetadata({}, made_with=made_with or {}, dataset_root=dataset_root)
        record.chunk_rows = min(settings.frames or _MIDPOINT_CHUNK_ROWS, _MOST_CHUNK_ROWS)
        blocks = [np.empty((0, settings.width), settings.dtype)]
        for clip_id, clip in clips.items():
            if isinstance(clip, Computed):
                blocks.append(np.ascontiguousarray(clip.features, settings.dtype))
                start, record.rows = record.rows, record.rows + len(clip.features)
                slots = msgspec.Raw(msgspec.json.encode(clip.slots))
                hashes = checksum(blocks[-1], clip.slots), clip.plan, clip.stamp, clip.content
                clip = ClipEntry(
                    part, start, record.rows, *hashes, slots, clip.captions, clip.facts, clip.size, clip.track
                )
            record.clips[clip_id] = clip
        metadata, shard = encode_part(np.concatenate(blocks), record.chunk_rows)
        record.shard_bytes = len(shard)
        contents = {METADATA: msgspec.json.encode(metadata | {"attributes": record})}
        with writing(self.files):
            reopen(self.files, self.root)
            self.files.publish(f"{self.root.parts}/{part}", contents | ({SHARD: shard} if shard else {}))
