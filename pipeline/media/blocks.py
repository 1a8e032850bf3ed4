"""Memory that a decoder shares with its pool, so that its arrays reach the model without being copied."""

import ctypes
import mmap
import os
import sys
import tempfile
import weakref
from typing import IO

import numpy as np

_BLOCKS = 16  # only those that are ever needed at once take up memory
_BLOCK_ARRAYS, _BLOCK_BYTES = 36, 6 * 2**20  # the most that a block holds, unless one array is larger
_CLOSE_ON_EXEC = 1


def memory_file() -> IO[bytes]:
    """It is not in /dev/shm, which is small in a container. Some builds of Python lack `os.memfd_create`."""
    if sys.platform != "linux":
        return tempfile.TemporaryFile()
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"frames", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "r+b")


class Blocks:
    """A file's memory in equal blocks. The decoder writes to the `current` one alone."""

    def __init__(self, file: IO[bytes], largest_array_bytes: int) -> None:
        size = largest_array_bytes * max(1, min(_BLOCK_ARRAYS, _BLOCK_BYTES // largest_array_bytes))
        file.truncate(_BLOCKS * size)
        self._memory = memoryview(mmap.mmap(file.fileno(), 0))
        self.current, *self._free = (slice(number * size, (number + 1) * size) for number in range(_BLOCKS))

    def take(self, used_bytes: int) -> np.ndarray:
        """The current block's bytes. It is used again once no array refers to it. The last free block is copied."""
        block = np.frombuffer(self._memory[self.current], np.uint8, used_bytes)
        if not self._free:
            return block.copy()
        weakref.finalize(block, self._free.append, self.current)
        self.current = self._free.pop()
        return block
