"""What an executor is asked to do, and the executors that need no cluster."""

import concurrent.futures
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from vqa_pipe.pipeline.core.context import TaskContext, running_in

Item = TypeVar("Item")
Result = TypeVar("Result")
# It makes what a worker keeps from one task to the next, such as a model. It must be picklable.
Setup = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Work(Generic[Item, Result]):
    """Items to be done. With a `cost`, a task takes several of them. Without, it takes one, and a whole worker."""

    items: Sequence[Item]
    task: Callable[[list[Item]], Callable[[Any], Result]]  # a picklable call, which is given what the setup made
    name: Callable[[Item], str]
    cost: Callable[[Item], float] | None = None
    late_setup: Setup | None = None  # for workers that join after `start`
    # After a worker is lost: the result for those of its items that it had finished, and the other items.
    salvage: Callable[[list[Item]], tuple[Result | None, list[Item]]] = lambda items: (None, items)
    on_progress: Callable[..., None] = lambda *progress: None  # hears `task_context().report` in this process


@dataclass(frozen=True)
class Ended(Generic[Item, Result]):
    items: list[Item]
    result: Result | Exception


class Executor(Protocol):
    def wait_for_workers(self) -> None:
        """Return once there is a worker."""

    def start(self, setup: Setup) -> None:
        """Call `setup` on each worker that is there. An error on any of them is raised here."""

    def run(self, work: Work[Item, Result]) -> Iterator[Ended[Item, Result]]:
        """Run tasks until every item is done, and tell of each task as it ends."""

    def close(self) -> None:
        """Stop the tasks that still run, and end what the setup made."""


class LocalExecutor:
    """One task after another, in the calling thread. An error ends the work at once."""

    def __init__(self) -> None:
        self._kept: Any = None
        self._stack = ExitStack()

    def wait_for_workers(self) -> None:
        """This process is the worker."""

    def start(self, setup: Setup) -> None:
        self._kept = self._stack.enter_context(setup())

    def run(self, work: Work[Item, Result]) -> Iterator[Ended[Item, Result]]:
        for items in [list(work.items)] if work.cost else [[item] for item in work.items]:
            with running_in(TaskContext(report=work.on_progress)):
                result = work.task(items)(self._kept)
            yield Ended(items, result)

    def close(self) -> None:
        self._kept = None
        self._stack.close()


class PoolExecutor(LocalExecutor):
    """A user's own pool of processes, for work that needs no setup. The pool is left open."""

    def __init__(self, pool: concurrent.futures.Executor) -> None:
        super().__init__()
        self._pool = pool

    def run(self, work: Work[Item, Result]) -> Iterator[Ended[Item, Result]]:
        futures = {self._pool.submit(work.task([item]), None): item for item in work.items}
        for future in concurrent.futures.as_completed(futures):
            error = future.exception()
            yield Ended([futures[future]], error if isinstance(error, Exception) else future.result())
