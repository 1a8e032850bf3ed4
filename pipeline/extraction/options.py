"""The options of `extract`, checked before any work starts."""

import importlib.util
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta, Struct

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Decoder, Precision, Sampling
from vqa_pipe.pipeline.datasets.manifest import AnswerFormat, Manifest, Rate, Role, Steps, load_manifest
from vqa_pipe.pipeline.encoders.weights import RESNET152
from vqa_pipe.pipeline.extraction.stages import GROUPS

Positive = Annotated[int, Meta(ge=1)]
_OVERRIDES = ("sampling", "frames", "word_vectors", "subtitle_encoding", "subtitle_language", "frames_fps", "answers")


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """As in docs/commands.md. None leaves a choice to the dataset's manifest."""

    dataset: str
    root: str | None = None
    out: str | None = None
    sampling: Sampling | None = None
    frames: Steps | None = None
    backbone: str = RESNET152
    weights: str | None = None
    features: str | None = None
    features_name: Annotated[str, Meta(min_length=1, max_length=200)] | None = None
    precision: Precision = "auto"
    device: str = "auto"
    cores: Positive | None = None
    decoder: Decoder = "pyav"
    word_vectors: str | None = None
    subtitle_encoding: str | None = None
    subtitle_language: str | None = None
    frames_fps: Rate | None = None
    answers: AnswerFormat | None = None
    questions: str | tuple[str, ...] = ()
    columns: str | dict[str, str] = {}
    stages: str | tuple[str, ...] = GROUPS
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
    def checked(cls, given: dict[str, Any]) -> "Options":
        plain = {key: _plain(value) for key, value in given.items()}
        try:
            options = msgspec.convert({key: value for key, value in plain.items() if value is not None}, cls)
        except msgspec.ValidationError as error:
            message = re.sub(
                r"(.*) - at `\$\.(\w+)`", lambda found: f"--{found[2].replace('_', '-')}: {found[1]}", str(error)
            )
            raise InputError(message) from None
        if not options.groups or not set(options.groups) <= set(GROUPS):
            raise InputError(f"--stages takes {', '.join(GROUPS)} or both, not {options.stages!r}")
        places = [
            name for name in ("scheduler", "scheduler_file", "cluster", "shard", "client") if getattr(options, name)
        ]
        if len(places) > 1:
            raise InputError(f"give only one of {' and '.join('--' + name.replace('_', '-') for name in places)}")
        if options.features and (options.weights or options.backbone != RESNET152 or set(places) - {"shard"}):
            raise InputError("--features computes nothing, so it takes no --backbone, --weights or cluster")
        if options.features_name and not options.features:
            raise InputError("--features-name names the model that made imported features: give --features with it")
        if options.decoder == "decord" and importlib.util.find_spec("decord") is None:
            raise InputError("--decoder decord needs the extra: pip install 'vqa-pipe[decord]'")
        options.own_share([])
        return options

    @property
    def groups(self) -> Sequence[str]:
        return self.stages.replace(",", " ").split() if isinstance(self.stages, str) else self.stages

    def manifest(self) -> Manifest:
        overrides = {name: getattr(self, name) for name in _OVERRIDES}
        overrides["question_files"] = ((self.questions,) if isinstance(self.questions, str) else self.questions) or None
        manifest = load_manifest(self.dataset, columns=self._columns() or None, **overrides)
        if self.frames and manifest.sampling != "uniform":
            raise InputError("--frames is the number of equal steps: give --sampling uniform with it")
        return manifest

    def _columns(self) -> dict[str, str]:
        if isinstance(self.columns, dict):
            pairs = list(self.columns.items())
        else:
            pairs = [pair.partition("=")[::2] for pair in self.columns.split(",")]
        columns = {role.strip().lower(): name for role, name in pairs}
        if not all(columns.values()) or not columns.keys() <= set(get_args(Role)):
            raise InputError(f"--columns takes pairs such as video=vid,answer=gt, for: {', '.join(get_args(Role))}")
        return columns

    def root_folder(self, manifest: Manifest) -> Path:
        return Path(self.root or f"data/{manifest.name}").expanduser()

    def own_share(self, items: list[Any]) -> list[Any]:
        """The items that fall to this command under --limit and --shard."""
        shard = "/".join(map(str, self.shard)) if isinstance(self.shard, tuple) else self.shard or "0/1"
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", shard.replace(" ", ""))
        if match is None or int(match[1]) >= int(match[2]):
            raise InputError(f"--shard {shard} must be I/N with I from 0 to N - 1")
        return items[: self.limit][int(match[1]) :: int(match[2])]
