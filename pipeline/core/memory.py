"""Having glibc reuse freed memory. Fresh pages from the system can cost more than the arithmetic done in them."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # the parameters of `mallopt`
_USUAL_MMAP_MAX = 65536


def _set(parameter: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(parameter, value)


def keep_freed_memory() -> None:
    """For blocks of up to 32 MiB, such as a frame or a layer's output. Dask's settings would return each one."""
    _set(_MMAP_THRESHOLD, 32 * 2**20)
    _set(_TRIM_THRESHOLD, 256 * 2**20)


@contextmanager
def keeping_large_blocks() -> Iterator[None]:
    """For blocks of any size, such as a wide layer's gradient."""
    _set(_MMAP_MAX, 0)
    _set(_TRIM_THRESHOLD, 2**30)
    try:
        yield
    finally:
        _set(_MMAP_MAX, _USUAL_MMAP_MAX)
        keep_freed_memory()
