"""A run's folder. docs/training.md describes it."""

import fcntl
import io
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import IO

import msgspec
from msgspec.structs import replace

from vqa_pipe.pipeline.core.atomic import sweep, write_bytes
from vqa_pipe.pipeline.core.context import task_context
from vqa_pipe.pipeline.core.errors import InputError, cause, flag
from vqa_pipe.pipeline.core.hashing import content_hash
from vqa_pipe.pipeline.core.outputs import check_out
from vqa_pipe.pipeline.training.files import Versioned, is_checkpoint, read_json, reading, write_json
from vqa_pipe.pipeline.training.recipe import AnyRecipe
from vqa_pipe.pipeline.training.seen import Seen
from vqa_pipe.pipeline.training.tasks import SPLITS

SETTINGS = "run.json"
ENSEMBLE = "ensemble.json"
SEEN = "seen.json"
_PREDICTIONS = [f"predictions-{split}.{extension}" for split in SPLITS for extension in ("jsonl", "json", "txt")]
Epoch = dict[str, int | float | str | bool]  # a line of metrics.jsonl


class RunSettings(Versioned, frozen=True, kw_only=True):
    recipe: AnyRecipe
    dataset: str
    store: str
    store_fingerprint: str  # of its frame settings
    data_fingerprint: str  # of all that training and validation read
    versions: dict[str, str]
    started: str | None = None  # when its first epoch began, in ISO 8601; format 1 does not have it

    def trains_like(self, other: "RunSettings") -> bool:
        return replace(self, started=other.started, format_version=other.format_version) == other


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def best(self) -> Path:
        return self.folder / "best.safetensors"

    @property
    def last(self) -> Path:
        return self.folder / "last.safetensors"

    @property
    def metrics(self) -> Path:
        return self.folder / "metrics.jsonl"

    @property
    def events(self) -> Path:
        return self.folder / "tensorboard/events.out.tfevents.0"

    def exists(self) -> bool:
        return os.path.isfile(self.folder / SETTINGS)

    def settings(self) -> RunSettings:
        return read_json(self.folder / SETTINGS, RunSettings)

    def history(self) -> list[Epoch]:
        if not self.metrics.exists():
            return []
        with reading(self.metrics):
            return msgspec.json.Decoder(Epoch).decode_lines(self.metrics.read_bytes())

    def write_history(self, history: list[Epoch]) -> None:
        if find_spec("tensorboard") and not self.events.parent.is_file():
            write_bytes(self.events, _events(history))
        write_bytes(self.metrics, msgspec.json.Encoder().encode_lines(history))

    def checkpoint(self) -> Path:
        """`best`, which must exist."""
        if not self.best.exists():
            raise InputError(f"{self.folder} has no checkpoint yet: run its `vqa-pipe train` command again")
        return self.best

    def best_epoch(self) -> Epoch | None:
        return next((line for line in reversed(self.history()) if line["best"]), None)

    def checksum(self) -> str:
        with reading(self.best):
            return content_hash([str(self.best)])

    def finished(self) -> bool:
        return self.exists() and is_complete(self.history(), self.settings().recipe)

    def can_go_on(self, settings: RunSettings) -> bool:
        """Whether this is a run of these very settings, and its files allow training to go on or to be skipped."""
        with suppress(InputError):
            needed = [self.best] if self.finished() else [self.best, self.last]
            return self.settings().trains_like(settings) and all(map(is_checkpoint, needed))
        return False

    def _is_ours(self, folder: Path) -> bool:
        """Another program may write a run.json too. If ours is damaged, the checkpoints show that the run is ours."""
        with suppress(InputError):
            return bool(self.settings())
        return is_checkpoint(self.best) or is_checkpoint(self.last) or holds_only_hidden_files(folder)

    def check(self, settings: RunSettings, overwrite: bool) -> None:
        """Raise unless training with these settings may use this folder."""
        check_out(self.folder, self._is_ours, folder=True)
        for path in (self.best, self.last, self.metrics, self.folder / SEEN):
            if path.is_dir():
                raise InputError(f"{path} is a folder, where the run needs a file: move it away")
        if overwrite or not (self.best.exists() or self.last.exists()):
            return
        old = self.settings()
        before, now = msgspec.to_builtins(old.recipe), msgspec.to_builtins(settings.recipe)
        changes = [f"{flag(name)} {_as_typed(before[name])}" for name in before if before[name] != now.get(name)]
        if changes or old.data_fingerprint != settings.data_fingerprint:
            difference = changes[0] if changes else "other questions, clips or word vectors"
            difference = "other code" if difference.startswith(("--code", "--network")) else difference
            raise InputError(f"{self.folder} holds a run with {difference}: name another --out, or add --overwrite")

    @contextmanager
    def claimed(self, settings: RunSettings, seen: Seen, overwrite: bool, wait_seconds: float) -> Iterator[None]:
        """Hold the folder against other trainers, with these settings in it. The lock dies with the process.

        `overwrite` discards the run there, unless it is an unfinished run with these same settings.
        """
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = open(self.folder / ".lock", "a")  # noqa: SIM115
        except OSError as error:
            raise InputError(f"cannot write to {self.folder}: {cause(error)}; name another --out") from None
        with lock:
            self._acquire(lock, time.monotonic() + wait_seconds)
            self.check(settings, overwrite)
            sweep(self.folder)
            discard = overwrite and (not self.can_go_on(settings) or self.finished())
            if discard or not (self.best.exists() or self.last.exists()):
                predictions = [self.folder / name for name in _PREDICTIONS]
                for path in (self.last, self.best, self.metrics, self.events, self.folder / SEEN, *predictions):
                    if path.is_file() or path.is_symlink():
                        path.unlink()
                started: str | None = datetime.now(UTC).isoformat(timespec="seconds")
            else:
                started = self.settings().started
            write_json(self.folder / SETTINGS, replace(settings, started=started))
            write_bytes(self.folder / SEEN, msgspec.json.encode(seen))
            yield

    def _acquire(self, lock: IO[str], deadline: float) -> None:
        while True:
            try:
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise InputError(f"{self.folder} is being trained by another process: wait for it") from None
            except OSError:
                return  # some cluster file systems have no locks
            task_context().stop_if_unwanted()
            time.sleep(0.1)


def is_complete(history: list[Epoch], recipe: AnyRecipe) -> bool:
    return len(history) >= recipe.epochs or any(line.get("stopped") == "run" for line in history[-1:])


def _as_typed(value: object) -> object:
    return ",".join(value) if isinstance(value, tuple | list) else value


def holds_only_hidden_files(folder: Path) -> bool:
    """Hidden files, such as a lock, are in no danger: a run or an ensemble writes none of their names."""
    return all(name.startswith(".") for name in os.listdir(folder))


def _events(history: list[Epoch]) -> bytes:
    """The history as a TensorBoard log. Each version begins with the one before, and a resumed run repeats no step."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    stream, elapsed = io.BytesIO(), 0.0
    writer = RecordWriter(stream)
    writer.write(Event(file_version="brain.Event:2").SerializeToString())
    for line in history:
        elapsed += float(line["seconds"])
        values = [{"tag": name, "simple_value": value} for name, value in line.items() if isinstance(value, float)]
        writer.write(Event(wall_time=elapsed, step=line["epoch"], summary={"value": values}).SerializeToString())
    return stream.getvalue()


def find_runs(path: str | os.PathLike[str]) -> list[Path]:
    """The run or ensemble in this folder, or else all those below it."""
    found = []
    for folder, below, names in os.walk(path):
        visible = [name for name in below if not name.startswith(".")]
        below[:] = sorted(visible, key=lambda name: (len(name), name))  # seed-2 before seed-10
        if SETTINGS in names or ENSEMBLE in names:
            found.append(Path(folder))
            below.clear()
    if not found:
        raise InputError(f"{path}: there is no run here; `vqa-pipe train` makes one")
    return found
