"""The task that finds the speech in some clips, transcribes it and writes the cues."""

from collections import defaultdict, deque
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np

from vqa_pipe.pipeline.core.context import task_context
from vqa_pipe.pipeline.core.errors import Stopped, cause
from vqa_pipe.pipeline.core.records import SPEECH, Cue, Slots
from vqa_pipe.pipeline.extraction.embedding import ClipToDo
from vqa_pipe.pipeline.extraction.engine import Engine, made_with
from vqa_pipe.pipeline.extraction.parts import Outcome, PartBuffer
from vqa_pipe.pipeline.media.pool import Arrays
from vqa_pipe.pipeline.media.speech import SpeechRequest
from vqa_pipe.pipeline.media.worker import FileState, Finished
from vqa_pipe.pipeline.store.writer import NewRows, PartWriter

if TYPE_CHECKING:
    from vqa_pipe.pipeline.encoders.whisper import Sound, Transcriber


@dataclass(frozen=True)
class TranscribeClips:
    """It reports the numbers of passages and of clips that it has done, as it goes."""

    root: str
    language: str | None
    writer: PartWriter
    todo: list[ClipToDo]

    def __call__(self, engine: Engine) -> Outcome:
        outcome, model = Outcome(), cast("Transcriber", engine.embedders[SPEECH])
        try:
            with ExitStack() as stack:
                parts = stack.enter_context(
                    closing(PartBuffer(self.writer, outcome, self.root, lambda: made_with(model)))
                )
                feed = _Feed(self, model, parts)
                requests = [SpeechRequest(self.root, each.clip) for each in self.todo]
                for event in stack.enter_context(closing(stack.enter_context(engine.decoders()).decode(requests))):
                    if engine.closed:
                        raise Stopped("the worker was told to stop")
                    feed.take(event)
                    parts.write_if_old(engine.started)
                feed.flush(most_running=0)
        except RuntimeError as error:  # how torch reports a device's faults
            raise Stopped(f"the speech model failed on {engine.device}: {cause(error)}") from error
        return outcome


class _Feed:
    """Passages on their way through the model, in batches that span clips."""

    def __init__(self, task: TranscribeClips, model: "Transcriber", parts: PartBuffer) -> None:
        self._language, self._model, self._parts = task.language, model, parts
        self._todo = {each.clip.id: each for each in task.todo}
        self._open: list[tuple[str, Sound]] = []
        self._ended: list[Finished] = []  # clips whose last passage is in the open batch, or before it
        self._running: deque[tuple[list[str], Future[list[list[Cue]]], list[Finished]]] = deque()
        self._cues: defaultdict[str, list[Cue]] = defaultdict(list)

    def take(self, event: Arrays | Finished | None) -> None:
        most_running = 2 * self._model.lanes.count
        if isinstance(event, Arrays):
            for sound in event.labelled:
                self._open.append((event.clip_id, sound))
                if len(self._open) == self._model.passages_at_once:
                    self.flush(most_running)
        elif event:
            self._ended.append(event)
        if event is None or not self._open:
            self.flush(most_running)

    def flush(self, most_running: int) -> None:
        """Start the open batch, and take the results that are ready. It waits while too many batches are running."""
        if self._open:
            clips, sounds = zip(*self._open, strict=True)
            future = self._model.lanes.submit(self._model.transcribe, sounds, self._language)
            self._running.append((list(clips), future, self._ended))
        elif self._running:
            self._running[-1][2].extend(self._ended)
        else:
            self._store(self._ended)
        self._open, self._ended = [], []
        while len(self._running) > most_running or (self._running and self._running[0][1].done()):
            clip_ids, future, ended = self._running.popleft()
            for clip_id, cues in zip(clip_ids, future.result(), strict=True):
                self._cues[clip_id] += cues
            task_context().report(len(clip_ids), 0)
            self._store(ended)

    def _store(self, ended: list[Finished]) -> None:
        for event in ended:
            (clip, stored), cues = self._todo[event.clip_id], self._cues.pop(event.clip_id, [])
            if isinstance(files := event.results[SPEECH], FileState):
                slots = Slots(clip.sources, (), (), (), tuple(cues))
                new = NewRows.of(np.empty((0, 0), np.float16), slots, self._language or "", *files)
                self._parts.add(clip, new)
            else:
                self._parts.fail(clip, files, stored[SPEECH])
        task_context().report(0, len(ended))
