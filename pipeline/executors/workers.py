"""A cluster's workers as they come and go, and calls on a chosen one.

Calls are pinned, and repeated by us if their worker is lost. Left to itself, Dask would give a worker as many tasks
as it has threads, and blame them all when it dies.
"""

import logging
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

from distributed import Client, KilledWorker, Status, get_worker
from distributed.comm import get_address_host

from vqa_pipe.pipeline.core.context import TaskContext, running_in
from vqa_pipe.pipeline.core.errors import Stopped

log = logging.getLogger(__name__)
T = TypeVar("T")

POLL_SECONDS = 0.25
_REMINDER_SECONDS = 60
_CONNECTION_TRIES = 3
_SCHEDULER_LOST = "the Dask scheduler was lost; finished work is kept, and the same command goes on from here"


class WorkerLost(Exception):
    pass


def _on_worker(rank: int, function: Callable[..., T], *arguments: Any) -> T:
    """Dask assigns no GPU, and never interrupts a call, even when its client or its worker has left."""
    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]

    def stop_if_unwanted() -> None:
        if task.state == "cancelled" or worker.status not in (Status.running, Status.paused):
            raise WorkerLost

    with running_in(TaskContext(rank, worker.state.nthreads, stop_if_unwanted)):
        return function(*arguments)


@dataclass
class Worker:
    client: Client
    address: str
    threads: int
    rank: int  # among the workers of its machine
    gone: threading.Event = field(default_factory=threading.Event)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        done, key = threading.Event(), f"{function.__name__}-{uuid.uuid4().hex}"
        if self.gone.is_set() or self.client.status != "running":
            raise WorkerLost
        future = self.client.submit(_on_worker, self.rank, function, *arguments, workers=[self.address], key=key)
        future.add_done_callback(lambda _: done.set())
        try:
            while not done.wait(POLL_SECONDS):
                if self.gone.is_set():
                    raise WorkerLost
            while not self.gone.is_set():
                with suppress(TimeoutError):  # a result is fetched from its worker, which may be lost just then
                    return future.result(timeout=10)
                if future.status == "error":
                    raise future.exception()
            raise WorkerLost
        except (KilledWorker, CancelledError):
            raise WorkerLost from None
        except OSError:
            if future.status == "error":
                raise
            raise WorkerLost from None  # the connection broke while the result was being fetched
        finally:
            future.release()


class Workers:
    def __init__(self, client: Client, check_alive: Callable[[], None] | None = None) -> None:
        """`check_alive` raises `Stopped` if no worker will ever join."""
        self.client, self._check_alive = client, check_alive
        self.present: dict[str, Worker] = {}
        self._remind_at = time.monotonic() + 5

    def refresh(self) -> list[Worker]:
        """Note who has left, and return those who have joined."""
        threads = self._threads_by_address()
        for address in self.present.keys() - threads.keys():
            self.present.pop(address).gone.set()
        joined = []
        for address in sorted(threads.keys() - self.present.keys()):
            host = get_address_host(address)
            ranks = {worker.rank for other, worker in self.present.items() if get_address_host(other) == host}
            rank = next(rank for rank in count() if rank not in ranks)
            self.present[address] = Worker(self.client, address, threads[address], rank)
            joined.append(self.present[address])
        if not self.present and self._check_alive:
            self._check_alive()
        if not self.present and time.monotonic() > self._remind_at:
            self._remind_at = time.monotonic() + _REMINDER_SECONDS
            log.info("waiting for a worker to join %s", self.client.scheduler.address)
        return joined

    def _threads_by_address(self) -> dict[str, int]:
        """One broken connection does not mean that the scheduler has gone, so a new one is tried."""
        for _ in range(_CONNECTION_TRIES):
            try:
                if self.client.status == "running":
                    return self.client.sync(self.client.scheduler.ncores, callback_timeout=15)
            except TimeoutError:
                break
            except (OSError, AttributeError, CancelledError):
                time.sleep(POLL_SECONDS)
        raise Stopped(_SCHEDULER_LOST)

    def abandon(self) -> None:
        """End every call that is waiting."""
        for worker in self.present.values():
            worker.gone.set()
