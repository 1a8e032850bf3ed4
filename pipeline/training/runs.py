"""A run's folder. docs/training.md describes it."""

import fcntl
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import msgspec

from vqa_pipe.pipeline.atomic import write_bytes
from vqa_pipe.pipeline.errors import InputError, cause
from vqa_pipe.pipeline.hashing import content_hash
from vqa_pipe.pipeline.training.files import Versioned, read_json, reading, write_json
from vqa_pipe.pipeline.training.recipe import Recipe, flag

SETTINGS = "run.json"
ENSEMBLE = "ensemble.json"
Epoch = dict[str, int | float | str | bool]  # a line of metrics.jsonl


class Settings(Versioned, frozen=True, kw_only=True):
    recipe: Recipe
    dataset: str
    store: str
    store_fingerprint: str  # of its frame settings
    data_fingerprint: str  # of all that training and validation read
    versions: dict[str, str]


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
    def tensorboard(self) -> Path:
        return self.folder / "tensorboard"

    def exists(self) -> bool:
        return os.path.isfile(self.folder / SETTINGS)

    def settings(self) -> Settings:
        return read_json(self.folder / SETTINGS, Settings)

    def history(self) -> list[Epoch]:
        if not self.metrics.exists():
            return []
        with reading(self.metrics):
            return msgspec.json.Decoder(Epoch).decode_lines(self.metrics.read_bytes())

    def write_history(self, history: list[Epoch]) -> None:
        if find_spec("tensorboard"):
            write_bytes(self.tensorboard / "events.out.tfevents.0", _events(history))
        write_bytes(self.metrics, msgspec.json.Encoder().encode_lines(history))

    def checksum(self) -> str:
        with reading(self.best):
            return content_hash([str(self.best)])

    def finished(self) -> bool:
        return self.exists() and len(self.history()) >= self.settings().recipe.epochs

    def check_unused(self) -> None:
        try:
            taken = any(not name.startswith(".") for name in os.listdir(self.folder))
        except FileNotFoundError:
            return
        except OSError as error:
            raise InputError(f"{self.folder}: {cause(error)}; name another --out") from None
        if taken:
            raise InputError(f"{self.folder} holds other files, and is left as it is: name another --out")

    def check(self, settings: Settings, overwrite: bool) -> None:
        """Raise unless training with these settings may use this folder."""
        if not self.exists():
            self.check_unused()
        elif not overwrite and (self.best.exists() or self.last.exists()):
            old = self.settings()
            before, now = msgspec.to_builtins(old.recipe), msgspec.to_builtins(settings.recipe)
            changes = [f"{flag(name)} {before[name]}" for name in before if before[name] != now.get(name)]
            if changes or old.data_fingerprint != settings.data_fingerprint:
                difference = changes[0] if changes else "other questions, clips or word vectors"
                raise InputError(f"{self.folder} holds a run with {difference}: name another --out, or add --overwrite")

    @contextmanager
    def claimed(self, settings: Settings, overwrite: bool) -> Iterator[None]:
        """Hold the folder against other trainers, with these settings in it. The lock dies with the process."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = open(self.folder / ".lock", "w")  # noqa: SIM115
        except OSError as error:
            raise InputError(f"cannot write to {self.folder}: {cause(error)}; name another --out") from None
        with lock:
            with suppress(OSError):  # some cluster file systems have no locks
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError(f"{self.folder} is being trained by another process: wait for it") from None
            self.check(settings, overwrite)
            if overwrite or not (self.best.exists() or self.last.exists()):
                for path in (self.metrics, self.last, self.best, *self.folder.glob("predictions-*")):
                    path.unlink(missing_ok=True)
                shutil.rmtree(self.tensorboard, ignore_errors=True)
            write_json(self.folder / SETTINGS, settings)
            yield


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
        below.sort(key=lambda name: (len(name), name))  # seed-2 before seed-10
        if SETTINGS in names or ENSEMBLE in names:
            found.append(Path(folder))
            below.clear()
    if not found:
        raise InputError(f"{path}: there is no run here; `vqa-pipe train` makes one")
    return found
