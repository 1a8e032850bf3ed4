"""The decoding process, and the messages that it exchanges with its pool. It never imports torch."""

import mmap
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from msgspec import Struct

from vqa_pipe.pipeline.core.errors import ClipError, cause
from vqa_pipe.pipeline.core.hashing import content_hash, stamp, total_size
from vqa_pipe.pipeline.core.memory import keep_freed_memory
from vqa_pipe.pipeline.core.records import Clip

T = TypeVar("T")
_HEARTBEAT_SECONDS = 0.5


class Request(Protocol):
    """Work on one clip, which is pickled and run in a decoding process."""

    @property
    def clip(self) -> Clip: ...

    @property
    def streams(self) -> Collection[str]: ...

    def run(self, sender: "Sender") -> Mapping[str, Any]:
        """Send the clip's arrays. Returns each stream's result, or as a string, the reason that it has none."""


class Finished(Struct, frozen=True):
    """The end of a request, with what it returned."""

    clip_id: str
    results: Mapping[str, Any]
    cpu_seconds: float = 0


class FileState(NamedTuple):
    """A clip's files as they were while they were read."""

    stamp: str
    content: str
    size: int


class Sender:
    """Fills a block of the shared memory with arrays, and hands it over to the pool in exchange for another."""

    def __init__(self, connection: Connection, memory: memoryview, block: slice) -> None:
        self._connection, self._memory, self._block = connection, memory, memory[block]
        self._held: list[tuple[Any, tuple[int, ...], str, int]] = []  # each array's label, shape, type and start
        self._used_bytes = 0
        self._sent_at, self._lock = time.monotonic(), threading.RLock()  # any decoding thread may send a heartbeat

    def send(self, label: object, array: np.ndarray) -> None:
        with self._lock:
            if self._used_bytes + array.nbytes > len(self._block):
                self._flush()
            self._block[self._used_bytes : self._used_bytes + array.nbytes] = array.data.cast("B")
            self._held.append((label, array.shape, array.dtype.str, self._used_bytes))
            self._used_bytes += array.nbytes

    def heartbeat(self) -> None:
        if time.monotonic() - self._sent_at > _HEARTBEAT_SECONDS:
            self._flush()

    def finish(self, finished: Finished) -> None:
        self._connection.send((self._used_bytes, self._held, finished))

    def _flush(self) -> None:
        with self._lock:
            self._connection.send((self._used_bytes, self._held, None))
            self._block = self._memory[self._connection.recv()]
            self._held, self._used_bytes, self._sent_at = [], 0, time.monotonic()


def reading(root: str, clip: Clip, sender: Sender, read: Callable[[], T]) -> tuple[T, FileState]:
    """What `read` returns, and the state of the clip's files, which must not change meanwhile."""
    paths = [os.path.join(root, source) for source in clip.sources]
    before = stamp(paths)
    result, files = read(), FileState(before, content_hash(paths, sender.heartbeat), total_size(paths))
    if stamp(paths) != before:
        raise ClipError(f"{clip.sources[0]} changed while it was being read")
    return result, files


def failure(clip: Clip, error: Exception) -> str:
    return str(error) if isinstance(error, ClipError) else f"{clip.sources[0]}: {cause(error)}"


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def main(socket_fd: int, memory_fd: int, parent: int) -> None:
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    keep_freed_memory()
    import_module("vqa_pipe.pipeline.media.fetch")  # now, while the command is still loading its model
    connection, memory = Connection(socket_fd), memoryview(mmap.mmap(memory_fd, 0))
    try:
        while True:
            request, block = connection.recv()
            started, sender = time.process_time(), Sender(connection, memory, block)
            results = request.run(sender)
            sender.finish(Finished(request.clip.id, results, time.process_time() - started))
    except (EOFError, OSError):
        sys.exit()
