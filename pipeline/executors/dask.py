"""Running tasks on a Dask cluster whose workers come and go."""

import logging
import queue
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from vqa_pipe.pipeline.core.errors import InputError, Stopped, cause
from vqa_pipe.pipeline.executors import resident
from vqa_pipe.pipeline.executors.backlog import Backlog
from vqa_pipe.pipeline.executors.executor import Ended, Item, Result, Setup, Work
from vqa_pipe.pipeline.executors.workers import POLL_SECONDS, Worker, WorkerLost

if TYPE_CHECKING:
    from vqa_pipe.pipeline.executors.place import Place

log = logging.getLogger(__name__)

_MOST_LOSSES = 8  # of the workers that one item was on
_TASK_SECONDS = 60  # a worker's tasks grow until they take this long
_FIRST_COST, _MOST_COST = 256, 65536
_Reports = queue.Queue[tuple[list[int], Any]]  # the numbers of a task's items, with its result or its error


class DaskExecutor:
    """An `Executor`. The items of a worker that is lost go to another."""

    def __init__(self, place: "Place") -> None:
        self._command, self._ready, self._stack = uuid.uuid4().hex, set[str](), ExitStack()
        self._workers = self._stack.enter_context(place.connected())

    def wait_for_workers(self) -> None:
        while not self._workers.refresh() and not self._workers.present:
            time.sleep(POLL_SECONDS)

    def start(self, setup: Setup) -> None:
        with ThreadPoolExecutor(64) as pool:
            try:
                checks = [pool.submit(self._set_up, worker, setup) for worker in self._workers.present.values()]
                while wait(checks, POLL_SECONDS).not_done:
                    self._workers.refresh()
            except BaseException:
                self._workers.abandon()
                raise
        for check in checks:
            with suppress(WorkerLost):
                check.result()

    def run(self, work: Work[Item, Result]) -> Iterator[Ended[Item, Result]]:
        backlog = Backlog([work.cost(item) if work.cost else 0 for item in work.items])
        reports: _Reports = queue.Queue()
        left, losses, refresh_at, joined = len(work.items), Counter[int](), 0.0, list(self._workers.present.values())
        while left:
            if time.monotonic() > refresh_at:
                joined += self._workers.refresh()
                refresh_at = time.monotonic() + POLL_SECONDS
            while joined:
                threading.Thread(target=self._enlist, args=(joined.pop(), work, backlog, reports), daemon=True).start()
            try:
                numbers, result = reports.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(result, WorkerLost):
                result, unfinished = work.salvage([work.items[number] for number in numbers])
                identities = set(map(id, unfinished))
                lost = [number for number in numbers if id(work.items[number]) in identities]
                losses.update(lost)
                if worst := [work.name(work.items[number]) for number in lost if losses[number] >= _MOST_LOSSES]:
                    result = Stopped(f"{_MOST_LOSSES} workers were lost on {worst[0]}: see their logs and their memory")
                else:
                    backlog.put_back(lost)
                    numbers = sorted(set(numbers).difference(lost))
            if numbers:
                left -= len(numbers)
                yield Ended([work.items[number] for number in numbers], result)

    def close(self) -> None:
        with self._stack:
            self._workers.abandon()
            if self._workers.client.status == "running":
                with suppress(OSError):
                    self._workers.client.run(resident.release, self._command, on_error="ignore", callback_timeout=3)

    def _set_up(self, worker: Worker, setup: Setup) -> None:
        try:
            worker.call(resident.set_up, (self._command, worker.address), setup, version("vqa-pipe"))
        except WorkerLost:
            raise
        except Exception as error:
            raise InputError(f"worker {worker.address}: {cause(error)}") from None
        self._ready.add(worker.address)

    def _enlist(self, worker: Worker, work: Work[Any, Any], backlog: Backlog, reports: _Reports) -> None:
        try:
            if work.late_setup and worker.address not in self._ready:
                self._set_up(worker, work.late_setup)
        except WorkerLost:
            return
        except InputError as error:
            log.warning("%s; it is given no work", error)
            return
        if work.cost and worker.threads > 1:  # a second task keeps the worker busy while the first starts and ends
            threading.Thread(target=self._feed, args=(worker, work, backlog, reports), daemon=True).start()
        self._feed(worker, work, backlog, reports)

    def _feed(self, worker: Worker, work: Work[Any, Any], backlog: Backlog, reports: _Reports) -> None:
        most_cost = _FIRST_COST
        key = (self._command, worker.address) if worker.address in self._ready else None
        while not worker.gone.is_set():
            numbers = backlog.take(most_cost, len(self._workers.present) * min(2, worker.threads) or 1)
            if not numbers:
                worker.gone.wait(POLL_SECONDS)  # another worker's items may yet come back
                continue
            started = time.monotonic()
            try:
                task = work.task([work.items[number] for number in numbers])
                reports.put((numbers, worker.call(resident.run_task, key, task)))
            except Exception as error:
                reports.put((numbers, error))
                if isinstance(error, WorkerLost):
                    return
            if time.monotonic() - started < _TASK_SECONDS:
                most_cost = min(2 * most_cost, _MOST_COST)
