"""The decoding process, and the messages that it exchanges with its pool. It never imports torch."""

import mmap
import os
import sys
import threading
import time
from importlib import import_module
from multiprocessing.connection import Connection

import numpy as np
import xxhash
from msgspec import Struct
from PIL import Image

from vqa_pipe.pipeline.core.errors import ClipError, cause
from vqa_pipe.pipeline.core.hashing import content_hash, stamp, total_size
from vqa_pipe.pipeline.core.records import Clip, Decoder, Preprocess, SamplingRule, Slots, VideoStats
from vqa_pipe.pipeline.media.crop import crop
from vqa_pipe.pipeline.media.sampling import Timeline

SHARED_FRAMES = 12  # the size of the memory that a worker shares with its pool
_HEARTBEAT_SECONDS = 0.5
_BLACK_LEVEL = 16


class DecodeRequest(Struct, frozen=True):
    root: str
    clip: Clip
    streams: dict[str, tuple[SamplingRule, Preprocess]]  # by name: which frames each takes, and how it crops them
    decoder: Decoder
    threads: int = 1


class Decoded(Struct, frozen=True):
    slots: Slots
    digests: list[bytes]  # of each slot's pixels
    stats: VideoStats
    stamp: str
    content: str
    size: int


class Finished(Struct, frozen=True):
    """The end of a request, with each stream's result or the reason that it has none."""

    clip_id: str
    results: dict[str, Decoded | str]
    cpu_seconds: float = 0


class _Sender:
    """Puts each distinct crop of a clip in the shared memory, sends their digests, and waits till they are taken."""

    def __init__(self, connection: Connection, memory: mmap.mmap, request: DecodeRequest) -> None:
        self._connection, self._memory, self._streams = connection, memory, request.streams
        self._seen: set[tuple[str, bytes]] = set()
        self.black: set[bytes] = set()
        self._held: list[tuple[str, bytes]] = []
        self._used_bytes = 0
        self._sent_at, self._lock = time.monotonic(), threading.Lock()  # any decoding thread may send a heartbeat

    def take(self, image: Image.Image, streams: list[str]) -> list[bytes]:
        """The digest of the picture's crop for each of these streams."""
        crops = {how: crop(image, how).tobytes() for how in {self._streams[stream][1] for stream in streams}}
        return [self._hold(stream, crops[self._streams[stream][1]]) for stream in streams]

    def _hold(self, stream: str, pixels: bytes) -> bytes:
        digest = xxhash.xxh3_128_digest(pixels)
        if (stream, digest) not in self._seen:
            self._seen.add((stream, digest))
            if np.frombuffer(pixels, np.uint8).max() <= _BLACK_LEVEL:
                self.black.add(digest)
            with self._lock:
                self._memory[self._used_bytes : self._used_bytes + len(pixels)] = pixels
                self._used_bytes += len(pixels)
                self._held.append((stream, digest))
        self.heartbeat()
        return digest

    def heartbeat(self) -> None:
        if len(self._held) == SHARED_FRAMES or time.monotonic() - self._sent_at > _HEARTBEAT_SECONDS:
            self.flush()

    def flush(self) -> None:
        with self._lock:
            self._connection.send(self._held)
            self._connection.recv()
            self._held, self._used_bytes, self._sent_at = [], 0, time.monotonic()


def _decode(request: DecodeRequest, streams: list[str], sender: _Sender) -> dict[str, Decoded | str]:
    """After a fault, each stream is tried alone, since the damaged frame may be one that only some of them take."""
    try:
        return dict(zip(streams, _decode_together(request, streams, sender), strict=True))
    except Exception as error:
        if len(streams) > 1:
            return {stream: _decode(request, [stream], sender)[stream] for stream in streams}
        return {
            streams[0]: str(error) if isinstance(error, ClipError) else f"{request.clip.sources[0]}: {cause(error)}"
        }


def _decode_together(request: DecodeRequest, streams: list[str], sender: _Sender) -> list[Decoded]:
    from vqa_pipe.pipeline.media.fetch import fetch_frames

    paths = [os.path.join(request.root, source) for source in request.clip.sources]
    before = stamp(paths)
    sampled, timelines = fetch_frames(
        request.root,
        request.clip,
        [request.streams[stream][0] for stream in streams],
        lambda image, numbers: sender.take(image, [streams[number] for number in numbers]),
        request.decoder,
        sender.heartbeat,
        request.threads,
    )
    content, size = content_hash(paths, sender.heartbeat), total_size(paths)
    if stamp(paths) != before:
        raise ClipError(f"{request.clip.sources[0]} changed while it was being read")
    return [
        Decoded(slots, digests, _stats(timelines, digests, sender.black), before, content, size)
        for slots, digests in sampled
    ]


def _stats(timelines: list[Timeline], digests: list[bytes], black: set[bytes]) -> VideoStats:
    lengths = tuple(timeline.end_seconds for timeline in timelines)
    return VideoStats(
        frames=sum(map(len, timelines)),
        seconds=None if np.isnan(sum(lengths)) else sum(lengths),
        distinct=len(set(digests)),
        black=sum(digest in black for digest in digests),
        source_seconds=lengths if len(lengths) > 1 else (),
    )


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def main(socket_fd: int, memory_fd: int, parent: int) -> None:
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    import_module("vqa_pipe.pipeline.media.fetch")  # now, while the command is still loading its model
    connection, memory = Connection(socket_fd), mmap.mmap(memory_fd, 0)
    try:
        while True:
            request = connection.recv()
            started, sender = time.process_time(), _Sender(connection, memory, request)
            results = _decode(request, list(request.streams), sender)
            sender.flush()
            connection.send(Finished(request.clip.id, results, time.process_time() - started))
    except (EOFError, OSError):
        sys.exit()
