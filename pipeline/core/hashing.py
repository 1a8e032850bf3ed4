"""Fingerprints of values and of files."""

import os
import stat
from collections.abc import Callable, Iterable

import msgspec
import xxhash


def fingerprint(*values: object) -> str:
    """A 64-bit hash of anything that JSON can hold."""
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(values))


def _files(path: str) -> list[tuple[str, os.stat_result]]:
    """A file, or the files in a folder of frames, each with its status."""
    status = os.stat(path)
    if not stat.S_ISDIR(status.st_mode):
        return [(path, status)]
    with os.scandir(path) as entries:
        return sorted((entry.path, entry.stat()) for entry in entries if entry.is_file() and entry.name[0] != ".")


def _name_inside(path: str, file: str) -> bytes:
    return os.fsencode(file[len(path) :])


def stamp(paths: Iterable[str]) -> str:
    """A hash of the files' sizes and modification times. It reads no content."""
    return fingerprint(
        [
            (_name_inside(path, file), status.st_size, status.st_mtime_ns)
            for path in paths
            for file, status in _files(path)
        ]
    )


def total_size(paths: Iterable[str]) -> int:
    return sum(status.st_size for path in paths for _, status in _files(path))


def quick_hash(paths: Iterable[str]) -> str:
    """A hash of the files' sizes and a little of their content. It tells most videos apart, but proves no match."""
    files = [file for path in paths for file in _files(path) if stat.S_ISREG(file[1].st_mode)]
    sample = b""
    for file, status in files[:1]:
        with open(file, "rb") as stream:
            stream.seek(status.st_size // 2)
            sample = stream.read(2**14)
    return fingerprint([status.st_size for _, status in files], sample)


def content_hash(paths: Iterable[str], heartbeat: Callable[[], None] = lambda: None) -> str:
    """A hash of all the files' bytes, and so equal for copies. `heartbeat` is called as the reading goes on."""
    digest = xxhash.xxh3_64()
    for path in paths:
        for file, status in _files(path):
            digest.update(msgspec.json.encode((_name_inside(path, file), status.st_size)))
            if not stat.S_ISREG(status.st_mode):
                continue  # reading a pipe would wait for ever
            with open(file, "rb", buffering=0) as stream:
                while block := stream.read(2**20):
                    digest.update(block)
                    heartbeat()
    return digest.hexdigest()
