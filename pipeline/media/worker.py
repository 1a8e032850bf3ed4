"""The decoding process, and the messages that it exchanges with its pool. It never imports torch."""

import mmap
import os
import sys
import threading
import time
from multiprocessing.connection import Connection

import numpy as np
import xxhash
from msgspec import Struct
from PIL import Image

from vqa_pipe.pipeline.core.errors import ClipError, cause
from vqa_pipe.pipeline.core.hashing import content_hash, stamp, total_size
from vqa_pipe.pipeline.core.records import Clip, Decoder, Preprocess, Slots, VideoStats
from vqa_pipe.pipeline.media.crop import crop
from vqa_pipe.pipeline.media.sampling import Timeline

SHARED_FRAMES = 12  # the size of the memory that a worker shares with its pool
_HEARTBEAT_SECONDS = 0.5
_BLACK_LEVEL = 16


class DecodeRequest(Struct, frozen=True):
    root: str
    clip: Clip
    steps: int | None
    preprocess: Preprocess
    decoder: Decoder
    threads: int = 1


class Decoded(Struct, frozen=True):
    slots: Slots
    digests: list[bytes]  # of each slot's pixels
    facts: VideoStats
    stamp: str
    content: str
    size: int
    cpu_seconds: float


class _Sender:
    """Puts each distinct crop of a clip in the shared memory, sends their digests, and waits till they are taken."""

    def __init__(self, connection: Connection, memory: mmap.mmap, preprocess: Preprocess) -> None:
        self._connection, self._memory, self._preprocess = connection, memory, preprocess
        self._seen: set[bytes] = set()
        self.black: set[bytes] = set()
        self._held: list[bytes] = []
        self._sent_at, self._lock = time.monotonic(), threading.Lock()  # any decoding thread may send a heartbeat

    def take(self, image: Image.Image) -> bytes:
        pixels = crop(image, self._preprocess).tobytes()
        digest = xxhash.xxh3_128_digest(pixels)
        if digest not in self._seen:
            self._seen.add(digest)
            if np.frombuffer(pixels, np.uint8).max() <= _BLACK_LEVEL:
                self.black.add(digest)
            with self._lock:
                start = len(self._held) * len(pixels)
                self._memory[start : start + len(pixels)] = pixels
                self._held.append(digest)
        self.heartbeat()
        return digest

    def heartbeat(self) -> None:
        if len(self._held) == SHARED_FRAMES or time.monotonic() - self._sent_at > _HEARTBEAT_SECONDS:
            self.flush()

    def flush(self) -> None:
        with self._lock:
            self._connection.send(self._held)
            self._connection.recv()
            self._held, self._sent_at = [], time.monotonic()


def _decode(job: DecodeRequest, sender: _Sender) -> Decoded | str:
    from vqa_pipe.pipeline.media.fetch import fetch_frames

    started = time.process_time()
    timelines: list[Timeline] = []
    paths = [os.path.join(job.root, source) for source in job.clip.sources]
    try:
        before = stamp(paths)
        slots, digests = fetch_frames(
            job.root, job.clip, job.steps, sender.take, job.decoder, sender.heartbeat, timelines, job.threads
        )
        content, size = content_hash(paths, sender.heartbeat), total_size(paths)
        if stamp(paths) != before:
            return f"{job.clip.sources[0]} changed while it was being read"
    except ClipError as error:
        return str(error)
    except Exception as error:
        return f"{job.clip.sources[0]}: {cause(error)}"
    sender.flush()
    seconds = sum(timeline.end_seconds for timeline in timelines)
    black = sum(digest in sender.black for digest in digests)
    facts = VideoStats(sum(map(len, timelines)), None if np.isnan(seconds) else seconds, len(set(digests)), black)
    return Decoded(slots, digests, facts, before, content, size, time.process_time() - started)


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def main(socket_fd: int, memory_fd: int, parent: int) -> None:
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    connection, memory = Connection(socket_fd), mmap.mmap(memory_fd, 0)
    try:
        while True:
            job = connection.recv()
            connection.send(_decode(job, _Sender(connection, memory, job.preprocess)))
    except (EOFError, OSError):
        sys.exit()
