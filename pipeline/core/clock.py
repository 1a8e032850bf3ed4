"""Where the time went."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


class Clock(dict[str, float]):
    """Seconds by activity."""

    def add(self, seconds: Mapping[str, float]) -> None:
        for name, value in seconds.items():
            self[name] = self.get(name, 0.0) + value

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.add({name: time.perf_counter() - started})

    def waiting(self, name: str, items: Iterable[T]) -> Iterator[T]:
        """The same items, timing how long each takes to come."""
        started = time.perf_counter()
        for item in items:
            self.add({name: time.perf_counter() - started})
            yield item
            started = time.perf_counter()
