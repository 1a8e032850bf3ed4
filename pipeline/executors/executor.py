"""A `concurrent.futures.Executor` that gives each worker one call at a time, as a training run needs."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any

from vqa_pipe.pipeline.core.errors import Stopped
from vqa_pipe.pipeline.executors.workers import MOST_LOSSES, POLL_SECONDS, Worker, WorkerLost, Workers


def _with_threads(threads: int, call: Callable[[], Any]) -> Any:
    """Dask starts its workers with OMP_NUM_THREADS=1, but this call has the worker to itself."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return call()
    finally:
        torch.set_num_threads(before)


class WorkerExecutor(Executor):
    """A call whose worker is lost is made again on another. Calls still running at `shutdown` are told to stop."""

    def __init__(self, workers: Workers) -> None:
        self._workers, self._closed = workers, threading.Event()
        self._calls: queue.Queue[tuple[Future[Any], Callable[[], Any], int]] = queue.Queue()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((future, partial(function, *arguments, **keywords), 0))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._closed.set()
        self._workers.abandon()

    def _watch(self) -> None:
        try:
            while not self._closed.is_set():
                for worker in self._workers.refresh():
                    threading.Thread(target=self._serve, args=(worker,), daemon=True).start()
                self._closed.wait(POLL_SECONDS)
        except Stopped as error:
            self._workers.abandon()
            while not self._closed.is_set():
                with suppress(queue.Empty, InvalidStateError):
                    self._calls.get(timeout=POLL_SECONDS)[0].set_exception(error)

    def _serve(self, worker: Worker) -> None:
        while not worker.gone.is_set():
            try:
                future, call, losses = self._calls.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            if not losses and not future.set_running_or_notify_cancel():
                continue
            try:
                future.set_result(worker.call(_with_threads, worker.threads, call))
            except WorkerLost:
                if losses + 1 < MOST_LOSSES:
                    self._calls.put((future, call, losses + 1))
                else:
                    future.set_exception(Stopped(f"{MOST_LOSSES} workers were lost on one run: see their logs"))
            except Exception as error:
                future.set_exception(error)
