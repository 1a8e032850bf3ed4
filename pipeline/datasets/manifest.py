"""Manifests: the TOML files that say where a dataset's files lie and how to treat them."""

import codecs
import os
import unicodedata
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import msgspec
import xxhash
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from vqa_pipe.pipeline.core import limits
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.hub import is_model_folder
from vqa_pipe.pipeline.core.records import STREAM_NAME, Precision, Sampling, Split
from vqa_pipe.pipeline.core.text_files import COMMON_ENCODINGS, read_toml

AnswerFormat = Literal["from-0", "from-1", "letter", "text"]
ColumnRole = Literal["video", "question", "answer", "options", "id", "type", "task", "split", "start", "end"]
Share = Annotated[float, Meta(ge=0, le=1)]
Steps = Annotated[int, Meta(ge=1, le=limits.SLOTS_PER_CLIP)]
PerSecond = Annotated[float, Meta(gt=0, le=1e6)]
StreamName = Annotated[str, Meta(pattern=STREAM_NAME)]


class StreamOptions(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What a `[streams.NAME]` table or the command's options say of a stream. None leaves the choice open."""

    sampling: Sampling | None = None
    frames: Steps | None = None
    fps: PerSecond | None = None
    backbone: str | None = None
    weights: str | None = None
    window_stride: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    grid: Annotated[int, Meta(ge=0, le=limits.GRID_SIDE)] | None = None  # 0 asks for pooled features
    precision: Precision | None = None
    features: str | None = None
    features_name: Annotated[str, Meta(min_length=1, max_length=200)] | None = None


class Layout(Struct, frozen=True, forbid_unknown_fields=True):
    """Paths under the dataset's root."""

    videos: str = "."
    questions: str = ""
    subtitles: str = ""
    frame_times: str = ""


class SplitRule(Struct, frozen=True, forbid_unknown_fields=True):
    """A split by a hash of the clip's name, so that no clip moves when others are added."""

    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    val: Share = 0
    test: Share = 0

    def __post_init__(self) -> None:
        if self.val + self.test > 1:
            raise ValueError("val and test add up to more than 1")

    def of(self, name: str) -> Split:
        draw = xxhash.xxh3_64_intdigest(name.encode(), self.seed) / 2**64
        return "val" if draw < self.val else "test" if draw < self.val + self.test else "train"


class Manifest(Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(pattern=r"^\w[\w. -]*$")]
    reader: str
    title: str = ""
    source: str = ""
    expects: tuple[str, ...] = ()  # the layout, for people to read
    sampling: Sampling = "uniform"
    frames: Steps = 36
    fps: PerSecond | None = None
    word_vectors: str = "none"
    text_encoder: str | None = None
    transcribe: str | None = None
    encodings: Annotated[tuple[str, ...], Meta(min_length=1)] = COMMON_ENCODINGS
    subtitle_encoding: str | None = None
    subtitle_language: str | None = None
    frames_fps: PerSecond | None = None
    answers: AnswerFormat | None = None
    question_files: tuple[str, ...] = ()  # as --questions
    columns: dict[ColumnRole, str] = {}  # the names that a file of questions has for these
    layout: Layout = Layout()
    split: SplitRule = SplitRule()
    streams: dict[StreamName, StreamOptions] = {}
    training: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if self.reader != "folder" and (self.question_files or self.columns):
            raise ValueError("--questions and --columns are for --dataset folder")
        for encoding in filter(None, (*self.encodings, self.subtitle_encoding)):
            try:
                "".encode(codecs.lookup(encoding).name)
            except LookupError:
                raise ValueError(f"{encoding} is not the name of a text encoding") from None


def shipped_manifests() -> dict[str, Path]:
    folder = Path(str(files("vqa_pipe.data_manifests")))
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


class DatasetSummary(TypedDict):
    name: str
    title: str
    source: str
    expects: tuple[str, ...]
    sampling: Sampling
    word_vectors: str


def catalogue() -> list[DatasetSummary]:
    manifests = map(load_manifest, shipped_manifests())
    return [msgspec.convert(asdict(manifest), DatasetSummary) for manifest in manifests]


def load_manifest(dataset: str, **overrides: object) -> Manifest:
    """A shipped manifest by name, or a user's file, which needs only what differs from its reader's own manifest."""
    shipped = shipped_manifests()
    path = shipped.get(dataset.lower(), Path(dataset))
    if not os.path.isfile(path):
        raise InputError(f"--dataset {dataset} is not a manifest file or one of: {', '.join(shipped)}")
    table = read_toml(path)
    for key in table.keys() & {"reader", "sampling", "answers"}:
        table[key] = str(table[key]).strip().lower()
    if (reader := table.get("reader")) not in shipped:
        raise InputError(f"{path}: `reader` must be one of: {', '.join(shipped)}")
    base = read_toml(shipped[reader])
    table["name"] = unicodedata.normalize("NFC", str(table.get("name", path.stem)))  # macOS stores accents apart
    for key in ("word_vectors", "text_encoder", "transcribe"):
        if isinstance(name := table.get(key), str) and name and os.path.exists(path.parent / name):
            table[key] = os.path.abspath(path.parent / name)
    try:
        manifest = msgspec.convert(_merged(base, table), Manifest, strict=False)
        manifest = replace(manifest, streams={name: _beside(path, own) for name, own in manifest.streams.items()})
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {str(error).replace('$.', '')}") from None
    try:
        given = {key: value for key, value in overrides.items() if value is not None}
        return msgspec.convert(msgspec.to_builtins(manifest) | given, Manifest)
    except msgspec.ValidationError as error:
        raise InputError(str(error)) from None


def _beside(manifest: Path, stream: StreamOptions) -> StreamOptions:
    """A path in a manifest is taken from the manifest's own folder."""
    paths = {key: os.path.expanduser(path) for key in ("weights", "features") if (path := getattr(stream, key))}
    if stream.backbone and is_model_folder(manifest.parent / stream.backbone):
        paths["backbone"] = stream.backbone
    return replace(stream, **{key: os.path.abspath(manifest.parent / path) for key, path in paths.items()})


def _merged(base: dict[str, Any], table: dict[str, Any]) -> dict[str, Any]:
    nested = {key for key in base.keys() & table.keys() if isinstance(base[key], dict) and isinstance(table[key], dict)}
    return base | table | {key: _merged(base[key], table[key]) for key in nested}
