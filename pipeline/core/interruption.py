"""Long work on a cluster's worker gets no Ctrl-C, so it asks now and then whether it is still wanted."""

from collections.abc import Callable
from contextvars import ContextVar

# Raises an exception if the work in this thread should stop. Outside a worker, signals do that.
stop_check: ContextVar[Callable[[], None]] = ContextVar("stop_check", default=lambda: None)


def stop_if_unwanted() -> None:
    stop_check.get()()
