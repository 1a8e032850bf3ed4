"""Cutting work into tasks."""

import threading
from collections import deque
from collections.abc import Sequence

_MOST_TASKS = 2000  # each costs the scheduler time, and may leave files behind


class Backlog:
    """Items' numbers, costliest first, in shares that shrink toward the end so that workers finish together."""

    def __init__(self, costs: Sequence[float]) -> None:
        self._costs, self._left = costs, sum(costs)
        self._least = self._left / _MOST_TASKS
        self._waiting = deque(sorted(range(len(costs)), key=lambda number: -costs[number]))
        self._lock = threading.Lock()

    def take(self, most_cost: float, workers: int) -> list[int]:
        """At least one item, if any is left."""
        with self._lock:
            target = max(self._least, min(most_cost, self._left / (1.5 * workers)))
            numbers: list[int] = []
            cost = 0.0
            while self._waiting and (cost < target or not numbers):
                numbers.append(self._waiting.popleft())
                cost += self._costs[numbers[-1]]
            self._left -= cost
            return numbers

    def put_back(self, numbers: list[int]) -> None:
        with self._lock:
            self._waiting.extendleft(numbers)
            self._left += sum(self._costs[number] for number in numbers)
