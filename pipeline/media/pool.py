"""Decoders in processes of their own, so that a crash or a hang costs one clip."""

import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from vqa_pipe.pipeline.media.blocks import Blocks, memory_file
from vqa_pipe.pipeline.media.worker import Finished, Request

STALL_SECONDS = 60.0  # without any progress; a video may take as long as it needs
_START = "import sys; from vqa_pipe.pipeline.media.worker import main; main(*map(int, sys.argv[1:]))"


@dataclass(frozen=True)
class Arrays:
    """What a request has sent of a clip that is still being decoded."""

    clip_id: str
    labelled: list[tuple[Any, np.ndarray]]


class _Process:
    """A plain subprocess: `multiprocessing` would run the user's script again, and cannot start in a Dask worker."""

    def __init__(self, largest_array_bytes: int) -> None:
        ours, theirs = socket.socketpair()
        with theirs, memory_file() as file:
            self._blocks = Blocks(file, largest_array_bytes)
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
            self.connection.send((request, self._blocks.current))
            while self.connection.poll(STALL_SECONDS):
                used_bytes, held, finished = self.connection.recv()
                block = self._blocks.take(used_bytes)
                if not finished:
                    self.connection.send(self._blocks.current)
                if labelled := [(label, np.ndarray(shape, dtype, block, start)) for label, shape, dtype, start in held]:
                    yield Arrays(request.clip.id, labelled)
                if finished:
                    yield finished
                    return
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
    """`started` processes start at once, and the rest when needed. All stay for later requests until `close`."""

    def __init__(self, size: int, largest_array_bytes: int, started: int = 0) -> None:
        self._start = partial(_Process, largest_array_bytes)
        self._processes = [self._start() if number < started else None for number in range(size)]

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
                        process = self._processes[number] = self._start()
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
