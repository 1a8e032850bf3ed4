"""What a store's metadata holds. docs/store.md describes the layout."""

import re
from typing import Any, Generic, NotRequired, TypedDict, TypeVar

import msgspec
import numpy as np
import xxhash
from msgspec import Struct, field

from vqa_pipe.pipeline.core.records import DEFAULT_STREAM, FrameSettings, Slots, TextModel, Track, VideoStats

FORMAT = "vqa-pipe"
FORMAT_VERSION = 2
SHARD = "c.0.0"  # a part's one data file
TEXT, STREAMS = "text", "streams"
PART_BYTES = 16 * 2**20  # a part is written once it is this large
# Anything with another name was put there by someone else, and is neither read nor removed.
GROUP_NAME = re.compile(r"parts-[0-9a-f]{16}")
TEXT_GROUP_NAME = re.compile(r"(tokens|vectors|sentences)-[0-9a-f]{16}")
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


class StoreMetadata(Struct, frozen=True, kw_only=True):
    """The attributes of the store's root."""

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    dataset: str
    origin: Origin | None = None  # None in a store of version 0.1.0
    options: dict[str, Any] = {}  # those of `extract` that say how to read the dataset, as they were last given
    # What the store held when the last `extract` finished, and so what a copy of it must hold.
    streams: tuple[str, ...] = ()
    text: bool = False
    parts: str | None = None  # that of the stream `frames`, for readers that use Zarr alone

    @property
    def dataset_id(self) -> str | None:
        return self.origin.id if self.origin else None


class Contents(Struct, frozen=True):
    """What a stream held when the last `extract` finished, and so what a copy of it must hold."""

    parts: tuple[str, ...] = ()
    replaced: dict[str, str] = {}  # for each clip that has an outdated entry, the part with its current one


class StreamMetadata(Struct, frozen=True, kw_only=True):
    """The attributes of `streams/<name>`. Each stream has its own file, so that writers of two streams never clash."""

    settings: FrameSettings
    parts: str  # the group of parts made with these settings, as a path in the store
    source: str | None = None  # where --weights or --features was at the last `extract`
    contents: Contents = Contents()

    @property
    def model(self) -> str:
        """How to load a model of transformers again: its folder, or its name with its revision."""
        return self.source or self.settings.pinned_backbone


def stream_folder(name: str) -> str:
    return f"{STREAMS}/{name}"


def parts_prefix(name: str) -> str:
    """How the paths of a stream's groups of parts begin. Those of `frames` stay where format 1 has them."""
    return "" if name == DEFAULT_STREAM else f"{stream_folder(name)}/"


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
    captions: tuple[str, ...] = ()  # its dialogue; under midpoint sampling, one caption for each row
    cue_times: tuple[tuple[float, float], ...] = ()  # when each caption starts and ends, if that is known
    subtitle_problem: str | None = None  # why it has no captions, though it has subtitles
    stats: VideoStats | None = field(default=None, name="facts")
    size: int | None = None  # of its sources, in bytes
    track: Track | None = None
    transcribed_by: str | None = None  # the model that made its captions from speech

    @property
    def rows(self) -> int:
        return self.stop - self.start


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


class WordCoverage(TypedDict):
    """The shares of the vocabulary, and of the running text, that have a vector."""

    words: float
    tokens: float


class TextSummary(TypedDict):
    tokenizer: str
    word_vectors: str
    questions: int
    tasks: dict[str, dict[str, int]]  # the number of questions in each split of each task
    vocabulary: int
    vector_width: NotRequired[int]
    coverage: NotRequired[WordCoverage]
    sentences: NotRequired[int]  # distinct ones, where they have vectors
    sentence_encoders: NotRequired[dict[str, int]]  # the width of each, by the text encoder's name or the stream's


class SentenceGroup(Struct, frozen=True):
    group: str
    model: TextModel
    width: int
    of_stream: bool  # the model is that of the stream with the same name


class TextMetadata(Struct, frozen=True):
    """The attributes of `text/`: which of its groups are current."""

    tokens: str
    vectors: str
    summary: TextSummary
    training: dict[str, Any]
    sentences: dict[str, SentenceGroup] = {}

    @property
    def groups(self) -> set[str]:
        return {self.tokens, self.vectors, *(each.group for each in self.sentences.values())}


def group_metadata(attributes: object) -> bytes:
    node = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    return msgspec.json.format(msgspec.json.encode(node))


def checksum(features: np.ndarray, slots: Slots) -> str:
    digest = xxhash.xxh3_64(features.data)
    digest.update(msgspec.json.encode(slots))
    return digest.hexdigest()
