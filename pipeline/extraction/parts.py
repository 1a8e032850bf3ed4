"""Gathering finished clips into parts, and counting them."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from vqa_pipe.pipeline.core.clock import Clock
from vqa_pipe.pipeline.core.records import Clip
from vqa_pipe.pipeline.extraction.dialogue import late_cues, with_dialogue
from vqa_pipe.pipeline.store.format import PART_BYTES, FailedEntry
from vqa_pipe.pipeline.store.writer import Change, NewRows, PartWriter

# A part is also written when it is this old. Early parts come sooner, so that a short run keeps its work too.
_PART_SECONDS = (5.0, 240.0)


class Stored(NamedTuple):
    """What a stream holds of a clip that is to be done."""

    failure: str | None = None  # which is not written a second time
    is_protected: bool = False  # a good entry of the same video, which no failure replaces


@dataclass
class Outcome:
    """What a task did. Clips are named by their stream and their id."""

    extracted: set[tuple[str, str]] = field(default_factory=set)
    failed: dict[tuple[str, str], str] = field(default_factory=dict)
    late_cues: dict[str, int] = field(default_factory=dict)  # by clip
    slots: int = 0
    computed: int = 0  # distinct pictures that went through a model
    seconds: Clock = field(default_factory=Clock)
    ran_on: set[str] = field(default_factory=set)

    def add(self, other: "Outcome") -> None:
        self.extracted |= other.extracted
        self.failed |= other.failed
        self.late_cues |= other.late_cues
        self.slots += other.slots
        self.computed += other.computed
        self.seconds.add(other.seconds)
        self.ran_on |= other.ran_on


class PartBuffer:
    """One stream's finished clips. They are written in a thread, so that the work goes on meanwhile."""

    def __init__(
        self, writer: PartWriter, outcome: Outcome, root: str = "", made_with: Callable[[], dict[str, str]] = dict
    ) -> None:
        self._writer, self._outcome, self._root, self._made_with = writer, outcome, root, made_with
        self._changes: dict[str, Change] = {}
        self._bytes, self._opened_at = 0, time.monotonic()
        self._thread = ThreadPoolExecutor(1, "write")
        self._writing: Future[str] | None = None

    def add(self, clip: Clip, rows: NewRows) -> None:
        entry = with_dialogue(rows.entry, clip, self._writer.settings.sampling)
        self._changes[clip.id] = NewRows(rows.features, entry)
        self._outcome.extracted.add((self._writer.stream, clip.id))
        self._outcome.slots += entry.rows
        if late := late_cues(entry, clip):
            self._outcome.late_cues[clip.id] = late
        self._bytes += rows.features.nbytes
        if self._bytes >= PART_BYTES:
            self._write()

    def fail(self, clip: Clip, reason: str, stored: Stored) -> None:
        self._outcome.failed[self._writer.stream, clip.id] = reason
        if stored.failure != reason and not stored.is_protected:
            self._changes[clip.id] = FailedEntry(reason)

    def write_if_old(self, work_started: float) -> None:
        now = time.monotonic()
        if now - self._opened_at >= min(max((now - work_started) / 2, _PART_SECONDS[0]), _PART_SECONDS[1]):
            self._write()

    def close(self) -> None:
        """Write what is left. This is also done after Ctrl-C, so that finished clips are kept."""
        with self._thread:
            self._write()
            self._wait()

    def _write(self) -> None:
        if self._changes:
            changes, self._changes, self._bytes, self._opened_at = self._changes, {}, 0, time.monotonic()
            self._wait()
            self._writing = self._thread.submit(self._writer.write, changes, self._made_with(), self._root)

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            with self._outcome.seconds.timing("waiting for the store"):
                writing.result()
