"""Running the frame stages on a cluster: cutting the work into tasks, and feeding each worker."""

import logging
import os
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress

from vqa_pipe.pipeline.core.errors import InputError, Stopped, cause
from vqa_pipe.pipeline.core.records import Clip
from vqa_pipe.pipeline.executors.place import Place
from vqa_pipe.pipeline.executors.workers import MOST_LOSSES, POLL_SECONDS, Worker, WorkerLost
from vqa_pipe.pipeline.extraction import remote
from vqa_pipe.pipeline.extraction.task import Outcome, Task, expected_slots
from vqa_pipe.pipeline.store.files import METADATA, probe
from vqa_pipe.pipeline.store.reader import Store

log = logging.getLogger(__name__)

_MOST_TASKS = 2000  # each task adds files to the store
_TASK_SECONDS = 60  # a worker's tasks grow until they take this long
_FIRST_COST, _MOST_COST = 256, 65536
_BYTES_PER_COST = 2**20  # a megabyte of video counts as one more frame


class Backlog:
    """Clips, costliest first, handed out in shares that shrink toward the end so that workers finish together."""

    def __init__(self, clips: list[Clip], costs: dict[str, float]) -> None:
        self._costs, self._left = costs, sum(costs.values())
        self._least = self._left / _MOST_TASKS
        self._clips = deque(sorted(clips, key=lambda clip: -costs[clip.id]))
        self._lock = threading.Lock()

    def take(self, most_cost: float, workers: int) -> list[Clip]:
        with self._lock:
            target = max(self._least, min(most_cost, self._left / (1.5 * workers)))
            clips, cost = [], 0.0
            while self._clips and cost < target:
                clips.append(self._clips.popleft())
                cost += self._costs[clips[-1].id]
            self._left -= cost
            return clips

    def put_back(self, clips: list[Clip]) -> None:
        with self._lock:
            self._clips.extendleft(clips)
            self._left += sum(self._costs[clip.id] for clip in clips)


class ClusterRunner:
    """Making one waits for a worker, and checks all that are there. Workers that join later are checked then."""

    def __init__(self, place: Place, setup: remote.Setup) -> None:
        self._setup = setup
        self._ready: set[str] = set()
        with ExitStack() as stack:
            self._workers = stack.enter_context(place.connected())
            stack.callback(self._release)
            while not self._ready:
                if not self._workers.refresh() and not self._workers.present:
                    time.sleep(POLL_SECONDS)
                    continue
                with probe(setup.files) as proof, ThreadPoolExecutor(64) as pool:
                    try:
                        checks = [
                            pool.submit(self._prepare, worker, proof) for worker in self._workers.present.values()
                        ]
                        while wait(checks, POLL_SECONDS).not_done:
                            self._workers.refresh()
                    except BaseException:
                        self._workers.abandon()
                        raise
                for check in checks:
                    with suppress(WorkerLost):
                        check.result()
            self.close = stack.pop_all().close

    def _prepare(self, worker: Worker, proof: str) -> None:
        try:
            worker.call(remote.prepare, self._setup, worker.address, worker.threads, proof)
        except WorkerLost:
            raise
        except Exception as error:
            raise InputError(f"worker {worker.address}: {cause(error)}") from None
        self._ready.add(worker.address)

    def run(self, task: Task, advance: Callable[[int], None]) -> Outcome:
        settings, outcome, losses = self._setup.settings, Outcome(), Counter[str]()
        backlog = Backlog(
            task.clips, {clip.id: expected_slots(clip, settings) + _size_cost(task, clip) for clip in task.clips}
        )
        reports: queue.Queue[tuple[list[Clip], Outcome | Exception]] = queue.Queue()
        left, refresh_at, joined = len(task.clips), 0.0, list(self._workers.present.values())
        while left:
            if time.monotonic() > refresh_at:
                joined += self._workers.refresh()
                refresh_at = time.monotonic() + POLL_SECONDS
            while joined:
                threading.Thread(target=self._enlist, args=(joined.pop(), task, backlog, reports), daemon=True).start()
            try:
                clips, report = reports.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(report, WorkerLost):
                report, lost = _salvage(task, clips)
                losses.update(clip.id for clip in lost)
                if worst := next((clip.id for clip in lost if losses[clip.id] >= MOST_LOSSES), None):
                    raise Stopped(f"{MOST_LOSSES} workers were lost while on {worst}: see their logs, and their memory")
                backlog.put_back(lost)
                clips = list(set(clips) - set(lost))
            elif isinstance(report, Exception):
                raise report if isinstance(report, Stopped) else Stopped(f"a worker failed: {cause(report)}")
            outcome.add(report)
            left -= len(clips)
            advance(sum(expected_slots(clip, settings) for clip in clips))
        return outcome

    def _enlist(self, worker: Worker, task: Task, backlog: Backlog, reports: queue.Queue) -> None:
        try:
            if worker.address not in self._ready:
                self._prepare(worker, METADATA)
        except WorkerLost:
            return
        except InputError as error:
            log.warning("%s; it is given no work", error)
            return
        if worker.threads > 1:  # a second task fills the model while the first starts and ends
            threading.Thread(target=self._feed, args=(worker, task, backlog, reports), daemon=True).start()
        self._feed(worker, task, backlog, reports)

    def _feed(self, worker: Worker, task: Task, backlog: Backlog, reports: queue.Queue) -> None:
        most_cost = _FIRST_COST
        while not worker.gone.is_set():
            clips = backlog.take(most_cost, len(self._workers.present) * min(2, worker.threads) or 1)
            if not clips:
                worker.gone.wait(POLL_SECONDS)  # another's work may yet come back
                continue
            started = time.monotonic()
            try:
                share = task.share(clips)
                reports.put((clips, worker.call(remote.extract_clips, self._setup.run, worker.address, share)))
            except Exception as error:
                reports.put((clips, error))
                return
            if time.monotonic() - started < _TASK_SECONDS:
                most_cost = min(2 * most_cost, _MOST_COST)

    def _release(self) -> None:
        self._workers.abandon()
        client = self._workers.client
        if client.status == "running":
            with suppress(OSError):
                client.run(remote.release, self._setup.run, on_error="ignore", callback_timeout=3)


def _size_cost(task: Task, clip: Clip) -> float:
    try:
        return sum(os.path.getsize(f"{task.root}/{source}") for source in clip.sources) / _BYTES_PER_COST
    except OSError:
        return 0.0


def _salvage(task: Task, clips: list[Clip]) -> tuple[Outcome, list[Clip]]:
    """What a lost task had stored already, and the clips that it had not."""
    store = Store(task.writer.files, task.writer.root)
    stored = {clip.id for clip in clips if clip.id in store.entries and task.writer.is_as_new(store.entries[clip.id])}
    slots = sum(map(store.slots, stored))
    return Outcome(extracted=len(stored), slots=slots), [clip for clip in clips if clip.id not in stored]
