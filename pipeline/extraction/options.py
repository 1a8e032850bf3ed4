"""The options of `extract`, checked before any work starts."""

import importlib.util
import os
import re
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

from vqa_pipe.pipeline.core.cores import check_cores
from vqa_pipe.pipeline.core.errors import InputError, flag
from vqa_pipe.pipeline.core.records import STREAM_NAME, Decoder
from vqa_pipe.pipeline.datasets.manifest import AnswerFormat, ColumnRole, PerSecond, StreamOptions

T = TypeVar("T")
Positive = Annotated[int, Meta(ge=1)]
_GROUPS = ("frames", "text")


class DatasetOptions(Struct, frozen=True, omit_defaults=True):
    """How to read the dataset. A store remembers these, and an empty value makes it forget one."""

    dataset: str | None = None
    word_vectors: str | None = None
    text_encoder: str | None = None
    transcribe: str | None = None
    subtitle_encoding: str | None = None
    subtitle_language: str | None = None
    frames_fps: PerSecond | None = None
    answers: AnswerFormat | None = None
    questions: str | tuple[str, ...] | None = None
    columns: str | dict[str, str] | None = None

    def manifest_overrides(self) -> dict[str, Any]:
        overrides = msgspec.structs.asdict(self)
        del overrides["dataset"], overrides["questions"]
        files = (self.questions,) if isinstance(self.questions, str) else self.questions
        return overrides | {"question_files": files, "columns": self.columns and _named_columns(self.columns)}


def _named_columns(given: str | dict[str, str]) -> dict[str, str]:
    pairs = given.items() if isinstance(given, dict) else [pair.partition("=")[::2] for pair in given.split(",")]
    columns = {role.strip().lower(): name for role, name in pairs}
    if not all(columns.values()) or not columns.keys() <= set(get_args(ColumnRole)):
        raise InputError(f"--columns takes pairs such as video=vid,answer=gt, for: {', '.join(get_args(ColumnRole))}")
    return columns


class Options(Struct, frozen=True, kw_only=True):
    """The keywords of `extract`."""

    dataset_options: DatasetOptions
    stream_options: StreamOptions
    root: str | None = None
    out: str | None = None
    stream: str | None = None
    device: str = "auto"
    cores: int | None = None
    decoder: Decoder = "pyav"
    stages: str | tuple[str, ...] = _GROUPS
    limit: Positive | None = None
    max_failures: Annotated[int, Meta(ge=0)] = 0
    dry_run: bool = False
    overwrite: bool = False
    progress: bool = True
    scheduler: str | None = None
    scheduler_file: str | None = None
    cluster: str | None = None
    shard: str | tuple[int, int] | None = None
    client: Any = None

    @classmethod
    def checked(cls, keywords: dict[str, Any]) -> "Options":
        given = {key: _plain(value) for key, value in keywords.items() if value is not None and value != ()}
        for name, kind in (("dataset_options", DatasetOptions), ("stream_options", StreamOptions)):
            given[name] = {key: given.pop(key) for key in kind.__struct_fields__ if key in given}
        try:
            options = msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            place = r"(.*) - at `\$\.(?:\w+_options\.)?(\w+)`"
            raise InputError(re.sub(place, lambda found: f"{flag(found[2])}: {found[1]}", str(error))) from None
        options._check()
        return options

    def _check(self) -> None:
        check_cores(self.cores)
        if not self.groups or not set(self.groups) <= set(_GROUPS):
            raise InputError(f"--stages takes {', '.join(_GROUPS)} or both, not {self.stages!r}")
        if self.stream is not None and not re.match(STREAM_NAME, self.stream):
            raise InputError(f"--stream {self.stream}: a name has up to 40 lower-case letters, digits, - and _")
        places = [name for name in ("scheduler", "scheduler_file", "cluster", "shard", "client") if getattr(self, name)]
        if len(places) > 1:
            raise InputError(f"give only one of {' and '.join(map(flag, places))}")
        if self.stream_options.features and set(places) - {"shard"}:
            raise InputError("--features computes nothing, so it takes no cluster")
        if self.decoder == "decord" and importlib.util.find_spec("decord") is None:
            raise InputError("--decoder decord needs the extra: pip install 'vqa-pipe[decord]'")
        self.own_share([])

    @property
    def names_a_cluster(self) -> bool:
        return bool(self.scheduler or self.scheduler_file or self.cluster or self.client)

    @property
    def groups(self) -> Sequence[str]:
        return self.stages.replace(",", " ").split() if isinstance(self.stages, str) else self.stages

    def own_share(self, items: list[T]) -> list[T]:
        """The items that fall to this command under --limit and --shard."""
        shard = "/".join(map(str, self.shard)) if isinstance(self.shard, tuple) else self.shard or "0/1"
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", shard.replace(" ", ""))
        if match is None or int(match[1]) >= int(match[2]):
            raise InputError(f"--shard {shard} must be I/N with I from 0 to N - 1")
        return items[: self.limit][int(match[1]) :: int(match[2])]


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
