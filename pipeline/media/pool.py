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
from typing import IO

import numpy as np

from vqa_pipe.pipeline.media.worker import SHARED_FRAMES, DecodeRequest, Finished

STALL_SECONDS = 60.0  # without any progress; a video may take as long as it needs
_START = "import sys; from vqa_pipe.pipeline.media.worker import main; main(*map(int, sys.argv[1:]))"


@dataclass(frozen=True)
class Pictures:
    """Crops of a clip that is still being decoded."""

    clip_id: str
    crops: list[tuple[str, bytes, np.ndarray]]  # each with its stream and its digest; uint8 [side, side, 3]


def _memory_file() -> IO[bytes]:
    """Conda's builds of Python have no `memfd_create`, even on Linux."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("frames"), "r+b")
    return tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)


class _Process:
    """A plain subprocess: `multiprocessing` would run the user's script again, and cannot start in a Dask worker."""

    def __init__(self, side: int) -> None:
        ours, theirs = socket.socketpair()
        size = SHARED_FRAMES * side * side * 3
        with (
            theirs,
            _memory_file() as file,
        ):
            file.truncate(size)
            self.pixels = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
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

    def decode(self, request: DecodeRequest) -> Iterator[Pictures | Finished]:
        try:
            self.connection.send(request)
            while self.connection.poll(STALL_SECONDS):
                message = self.connection.recv()
                if isinstance(message, Finished):
                    yield message
                    return
                crops, start = [], 0
                for stream, digest in message:
                    side = request.streams[stream][1].crop
                    pixels = self.pixels[start : (start := start + side * side * 3)]
                    crops.append((stream, digest, pixels.reshape(side, side, 3).copy()))
                self.connection.send(None)
                if crops:
                    yield Pictures(request.clip.id, crops)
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

    `side` is that of the largest crop.
    """

    def __init__(self, size: int, side: int, started: int = 0) -> None:
        self._side = side
        self._processes = [_Process(side) if number < started else None for number in range(size)]

    def decode(self, requests: Sequence[DecodeRequest]) -> Generator[Pictures | Finished | None, None, None]:
        """Each request's pictures and then its end, mixed with others'; None when nothing has come for a while."""
        pending = iter(requests)
        events: queue.Queue[Pictures | Finished | BaseException] = queue.Queue(2 * len(self._processes))
        stop = threading.Event()

        def put(event: Pictures | Finished | BaseException) -> None:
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
                        process = self._processes[number] = _Process(self._side)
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
