"""What a store's metadata holds. docs/store.md describes the layout."""

import re
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
import xxhash
from msgspec import Struct

from vqa_pipe.pipeline.core.records import FrameSettings, Slots, Track, VideoStats

FORMAT = "vqa-pipe"
FORMAT_VERSION = 1
SHARD = "c.0.0"  # a part's one data file
TEXT = "text"
# Anything with another name was put there by someone else, and is neither read nor removed.
GROUP_NAME = re.compile(r"parts-[0-9a-f]{16}")
PART_NAME = re.compile(r"[0-9]{6}-[0-9a-f]{16}")

T = TypeVar("T")


class Node(Struct, Generic[T]):
    """A `zarr.json`, as far as we read it."""

    attributes: T


class Origin(Struct, frozen=True):
    """The dataset that a store mirrors."""

    id: str  # stays the same when the dataset is edited or moved
    root: str  # where it was at the last `extract`
    sample: dict[str, str]  # `<kind>:<hash>` of a few clips' files, which identify it while the store holds no clip


class Contents(Struct, frozen=True):
    """What the store held when the last `extract` finished, and so what a copy of it must hold."""

    parts: tuple[str, ...] = ()
    replaced: dict[str, str] = {}  # for each clip that has an outdated entry, the part with its current one
    text: bool = False


class StoreMetadata(Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    dataset: str
    settings: FrameSettings | None = None  # None until frames are extracted
    parts: str | None = None  # the group of parts made with these settings
    origin: Origin | None = None  # None in a store of version 0.1.0
    contents: Contents = Contents()

    @property
    def dataset_id(self) -> str | None:
        return self.origin.id if self.origin else None


class ClipEntry(Struct, frozen=True, gc=False, tag="done", tag_field="status", omit_defaults=True):
    """A complete clip: where its rows are, and what they were made from."""

    part: str
    start: int
    stop: int
    checksum: str
    plan: str  # fingerprint of its sources' names and its cue times
    stamp: str  # of its sources' sizes and times
    content: str  # of their bytes
    slots: msgspec.Raw  # `Slots`, parsed only when the clip is read
    captions: tuple[str, ...] = ()
    facts: VideoStats | None = None
    size: int | None = None  # of its sources, in bytes
    track: Track | None = None


class FailedEntry(Struct, frozen=True, gc=False, tag="failed", tag_field="status", omit_defaults=True):
    reason: str
    unlisted: bool = False  # the clip has left the dataset, so it is neither complete nor a failure


UNLISTED = FailedEntry("it is no longer in the dataset", unlisted=True)


class PartMetadata(Struct):
    """A part's attributes. Of several entries for one clip, the one in the last part by name holds."""

    clips: dict[str, ClipEntry | FailedEntry]
    rows: int = 0
    chunk_rows: int = 1
    shard_bytes: int = 0
    made_with: dict[str, str] = {}
    dataset_root: str = ""  # where the videos were


class TextMetadata(Struct, frozen=True):
    """The attributes of `text/`: which of its groups are current."""

    tokens: str
    vectors: str
    summary: dict[str, Any]
    training: dict[str, Any]


def group_metadata(attributes: object) -> bytes:
    node = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    return msgspec.json.format(msgspec.json.encode(node))


def checksum(features: np.ndarray, slots: Slots) -> str:
    digest = xxhash.xxh3_64(features.data)
    digest.update(msgspec.json.encode(slots))
    return digest.hexdigest()
