"""What runs inside a Dask worker: it keeps what each command's setup made, and hands it to that command's tasks."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.executors.executor import Setup

_IDLE_SECONDS = 900  # after which it is taken to belong to a command that was killed
Key = tuple[str, str]  # the command and the worker


@dataclass
class _Kept:
    value: Any
    close: Callable[[], None]
    tasks: list[object] = field(default_factory=list)  # that are running
    used_at: float = field(default_factory=time.monotonic)


_kept: dict[Key, _Kept] = {}
_lock = threading.Lock()


def set_up(key: Key, setup: Setup, wanted_version: str) -> None:
    if version("vqa-pipe") != wanted_version:
        raise InputError(f"it has vqa-pipe {version('vqa-pipe')}, not {wanted_version}: install the same everywhere")
    with _lock:
        for other, kept in list(_kept.items()):
            if time.monotonic() - kept.used_at > _IDLE_SECONDS and not kept.tasks:
                _kept.pop(other).close()
        stack = ExitStack()
        _kept[key] = _Kept(stack.enter_context(setup()), stack.close)


def run_task(key: Key | None, task: Callable[[Any], Any]) -> Any:
    """`key` is None for work that has no setup."""
    if key is None:
        return task(None)
    kept = _kept[key]
    kept.tasks.append(task)
    try:
        return task(kept.value)
    finally:
        kept.tasks.pop()
        kept.used_at = time.monotonic()


def release(command: str) -> None:
    for key in [key for key in _kept if key[0] == command]:
        if kept := _kept.pop(key, None):
            threading.Thread(target=kept.close).start()  # not in the worker's event loop, which calls this
