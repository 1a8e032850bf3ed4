"""Decoders in processes of their own, so that a crash or a hang costs one clip."""

import mmap
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import IO, Any

import numpy as np

from vqa_pipe.pipeline.media.worker import Finished, Request

STALL_SECONDS = 60.0  # without any progress; a video may take as long as it needs
_START = "import sys; from vqa_pipe.pipeline.media.worker import main; main(*map(int, sys.argv[1:]))"


@dataclass(frozen=True)
class Arrays:
    """What a request has sent of a clip that is still being decoded."""

    clip_id: str
    labelled: list[tuple[Any, np.ndarray]]


def _memory_file() -> IO[bytes]:
    """Some builds of Python, such as conda's, have no `memfd_create`, even on Linux."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("frames"), "r+b")
    return tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)


class _Process:
    """A plain subprocess: `multiprocessing` would run the user's script again, and cannot start in a Dask worker."""

    def __init__(self, size: int) -> None:
        ours, theirs = socket.socketpair()
        with theirs, _memory_file() as file:
            file.truncate(size)
            self._memory = mmap.mmap(file.fileno(), size)
            fds = (theirs.fileno(), file.fileno())
            self.popen = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, *map(str, (*fds, os.getpid()))],
                pass_fds=fds,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the command, which then ends its decoders
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
            )
        self.connection = Connection(ours.detach())

    def decode(self, request: Request) -> Iterator[Arrays | Finished]:
        try:
            self.connection.send(request)
            while self.connection.poll(STALL_SECONDS):
                message = self.connection.recv()
                if isinstance(message, Finished):
                    yield message
                    return
                used_bytes, held = message
                copied = np.frombuffer(self._memory, np.uint8, used_bytes).copy()
                self.connection.send(None)
                labelled = [(label, np.ndarray(shape, dtype, copied, start)) for label, shape, dtype, start in held]
                if labelled:
                    yield Arrays(request.clip.id, labelled)
            self.kill()
            reason = f"hung for {STALL_SECONDS:.0f} s"
        except (EOFError, OSError):
            status = self.popen.wait()
            reason = f"crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"
        name = request.clip.sources[0] if len(request.clip.sources) == 1 else request.clip.id
        yield Finished(request.clip.id, dict.fromkeys(request.streams, f"{name}: its decoder {reason}"))

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()


class DecoderPool:
    """`started` processes start at once, and the rest when needed. All stay for later requests until `close`.

    Each shares `shared_bytes` of memory with this process, which must hold the largest array that it sends.
    """

    def __init__(self, size: int, shared_bytes: int, started: int = 0) -> None:
        self._shared_bytes = shared_bytes
        self._processes = [_Process(shared_bytes) if number < started else None for number in range(size)]

    def decode(self, requests: Sequence[Request]) -> Generator[Arrays | Finished | None, None, None]:
        """Each request's arrays and then its end, mixed with others'; None when nothing has come for a while."""
        pending = iter(requests)
        events: queue.Queue[Arrays | Finished | BaseException] = queue.Queue(2 * len(self._processes))
        stop = threading.Event()

        def put(event: Arrays | Finished | BaseException) -> None:
            while not stop.is_set():
                with suppress(queue.Full):
                    return events.put(event, timeout=0.1)

        def serve(number: int) -> None:
            try:
                for request in pending:
                    if stop.is_set():
                        return
                    process = self._processes[number]
                    if process is None or process.popen.poll() is not None:
                        process = self._processes[number] = _Process(self._shared_bytes)
                    for event in process.decode(request):
                        put(event)
            except BaseException as error:
                put(error)

        threads = [
            threading.Thread(target=serve, args=(number,), daemon=True) for number in range(len(self._processes))
        ]
        remaining = len(requests)
        try:
            for thread in threads:
                thread.start()
            while remaining:
                try:
                    event = events.get(timeout=0.5)
                except queue.Empty:
                    yield None
                    continue
                if isinstance(event, BaseException):
                    raise event
                remaining -= isinstance(event, Finished)
                yield event
        finally:
            stop.set()
            while remaining and any(thread.is_alive() for thread in threads):
                self.close()
                stop.wait(0.01)

    def close(self) -> None:
        for process in self._processes:
            if process:
                process.kill()
