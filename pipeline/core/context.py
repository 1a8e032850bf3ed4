"""What a running task may know of the place that it runs in, and how it talks back to its executor."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class TaskContext:
    worker_rank: int | None = None  # its worker's number among those of one machine; None outside a cluster
    cores: int | None = None  # that its worker has
    stop_if_unwanted: Callable[[], None] = lambda: None  # a worker gets no Ctrl-C, so long work calls this often
    report: Callable[..., None] = lambda *progress: None  # reaches the command only if it runs in the same process


_OUTSIDE_A_TASK = TaskContext()
_current = ContextVar("task_context", default=_OUTSIDE_A_TASK)


def task_context() -> TaskContext:
    return _current.get()


@contextmanager
def running_in(context: TaskContext) -> Iterator[None]:
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)
