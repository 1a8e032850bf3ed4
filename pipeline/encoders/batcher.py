"""Batches that span clips, in which a picture that was seen lately is not computed again."""

import time
from collections import OrderedDict, deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from vqa_pipe.pipeline.encoders.embedder import Embedder

_REMEMBERED_PICTURES, _REMEMBERED_VALUES = 8192, 2**24


@dataclass
class _Batch:
    crops: list[np.ndarray] = field(default_factory=list)
    future: Future[np.ndarray] | None = None


class PendingFeatures(NamedTuple):
    """A picture's features, which may not be computed yet."""

    batch: _Batch
    position: int

    def features(self) -> np.ndarray:
        assert self.batch.future is not None, "flush first"
        return self.batch.future.result()[self.position]


def are_ready(rows: list[PendingFeatures]) -> bool:
    futures = {row.batch.future for row in rows}
    return all(each and each.done() and not each.cancelled() and each.exception() is None for each in futures)


class NoModel:
    """A `Batcher` for a stream of sampling alone, whose rows have no values and are ready at once."""

    def __init__(self) -> None:
        self._batch = _Batch(future=(future := Future[np.ndarray]()))
        future.set_result(np.empty((1, 0), np.float32))

    def add(self, digest: bytes, crop: np.ndarray) -> PendingFeatures:
        return PendingFeatures(self._batch, 0)

    def flush(self) -> None:
        """Nothing is ever waiting."""

    drain = flush


class Batcher:
    def __init__(self, embedder: "Embedder", row_values: int, dtype: str) -> None:
        self._most_remembered = min(_REMEMBERED_PICTURES, _REMEMBERED_VALUES // row_values)
        self._embedder, self._dtype, self._open = embedder, dtype, _Batch()
        self._recent: OrderedDict[bytes, PendingFeatures] = OrderedDict()
        self._running: deque[Future[np.ndarray]] = deque()
        self.computed = 0
        self.waited_seconds = 0.0

    def add(self, digest: bytes, crop: np.ndarray) -> PendingFeatures:
        """Blocks while the model has enough to do, which in turn holds back the decoders and bounds memory."""
        if digest in self._recent:
            self._recent.move_to_end(digest)
            return self._recent[digest]
        row = self._recent[digest] = PendingFeatures(self._open, len(self._open.crops))
        if len(self._recent) > self._most_remembered:
            self._recent.popitem(last=False)
        self._open.crops.append(crop)
        if len(self._open.crops) >= self._embedder.batch_size:
            self.flush()
        return row

    def flush(self) -> None:
        """Start the open batch, full or not."""
        batch, self._open = self._open, _Batch()
        if batch.crops:
            self.computed += len(batch.crops)
            batch.future, batch.crops = self._embedder.submit(batch.crops, self._dtype), []
            self._running.append(batch.future)
        self._wait(2 * self._embedder.lanes.count)

    def drain(self) -> None:
        self.flush()
        self._wait(0)

    def _wait(self, most_running: int) -> None:
        started = time.perf_counter()
        while len(self._running) > most_running:
            self._running.popleft().result()
        self.waited_seconds += time.perf_counter() - started
