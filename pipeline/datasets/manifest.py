"""Manifests: the TOML files that say where a dataset's files lie and how to treat them."""

import codecs
import os
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import xxhash
from msgspec import Meta, Struct

from vqa_pipe.pipeline.core import limits
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Sampling, Split, Track
from vqa_pipe.pipeline.core.text_files import COMMON_ENCODINGS, read_toml

AnswerFormat = Literal["from-0", "from-1", "letter", "text"]
Role = Literal["video", "question", "answer", "options", "id", "type", "task", "split", "start", "end"]
Share = Annotated[float, Meta(ge=0, le=1)]
Steps = Annotated[int, Meta(ge=1, le=limits.SLOTS_PER_CLIP)]
Rate = Annotated[float, Meta(gt=0, le=1e6)]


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
    word_vectors: str = "none"
    encodings: Annotated[tuple[str, ...], Meta(min_length=1)] = COMMON_ENCODINGS
    subtitle_encoding: str | None = None
    subtitle_language: str | None = None
    frames_fps: Rate | None = None
    answers: AnswerFormat | None = None
    question_files: tuple[str, ...] = ()  # as --questions
    columns: dict[Role, str] = {}  # the names that a file of questions has for these
    layout: Layout = Layout()
    split: SplitRule = SplitRule()
    imported: tuple[str, ...] | None = None  # set by --features: the clips that need no videos
    # Set by `extract`: the store's clips, which questions may name without their videos, and their subtitle tracks.
    stored: dict[str, Track | None] = {}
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


def catalogue() -> list[dict[str, Any]]:
    shown = ("name", "title", "source", "expects", "sampling", "word_vectors")
    return [{key: getattr(manifest, key) for key in shown} for manifest in map(load_manifest, shipped_manifests())]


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
    base = read_toml(shipped[reader]) | {"name": path.stem}
    if isinstance(vectors := table.get("word_vectors"), str) and os.path.exists(path.parent / vectors):
        table["word_vectors"] = str(path.parent / vectors)
    try:
        manifest = msgspec.convert(_merged(base, table), Manifest, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {str(error).replace('$.', '')}") from None
    try:
        given = {key: value for key, value in overrides.items() if value is not None}
        return msgspec.convert(msgspec.to_builtins(manifest) | given, Manifest)
    except msgspec.ValidationError as error:
        raise InputError(str(error)) from None


def _merged(base: dict[str, Any], table: dict[str, Any]) -> dict[str, Any]:
    nested = {key for key in base.keys() & table.keys() if isinstance(base[key], dict) and isinstance(table[key], dict)}
    return base | table | {key: _merged(base[key], table[key]) for key in nested}
