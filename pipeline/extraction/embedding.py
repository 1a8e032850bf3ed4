"""The task that decodes some clips, embeds their frames and writes them. It is the same here and on a cluster."""

from collections import defaultdict, deque
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vqa_pipe.pipeline.core.context import task_context
from vqa_pipe.pipeline.core.errors import Stopped, cause
from vqa_pipe.pipeline.core.records import Clip, Decoder
from vqa_pipe.pipeline.encoders.batcher import Batcher, NoModel, PendingFeatures, are_ready
from vqa_pipe.pipeline.extraction.engine import Engine, made_with
from vqa_pipe.pipeline.extraction.parts import Outcome, PartBuffer, Stored
from vqa_pipe.pipeline.extraction.sources import video_plan_fingerprint
from vqa_pipe.pipeline.media.pool import Arrays
from vqa_pipe.pipeline.media.requests import Decoded, DecodeRequest
from vqa_pipe.pipeline.media.worker import Finished
from vqa_pipe.pipeline.store.writer import NewRows, PartWriter

_MOST_WAITING_CLIPS = 256
_MOST_DECODER_THREADS = 16  # each reads the file from its start


class ClipToDo(NamedTuple):
    clip: Clip
    streams: dict[str, Stored]  # those that need it


@dataclass(frozen=True)
class EmbedClips:
    """It reports the numbers of frames and of clips that it has done, as it goes."""

    root: str
    decoder: Decoder
    writers: dict[str, PartWriter]
    todo: list[ClipToDo]

    def __call__(self, engine: Engine) -> Outcome:
        outcome, todo = Outcome(), {each.clip.id: each for each in self.todo}
        embedders = engine.embedders
        settings = {each: self.writers[name].settings for name, each in embedders.items()}
        batchers = {each: Batcher(each, own.row_values, own.dtype) for each, own in settings.items()}
        try:
            with ExitStack() as stack:
                streams = {}
                for name in engine.streams:
                    batcher = batchers[embedders[name]] if name in embedders else NoModel()
                    feed = _StreamFeed(self, self.writers[name], batcher, engine, outcome)
                    streams[name] = stack.enter_context(closing(feed))
                events = stack.enter_context(engine.decoders()).decode(self._requests(engine))
                for event in outcome.seconds.waiting("waiting for decoders", stack.enter_context(closing(events))):
                    if engine.closed:
                        raise Stopped("the worker was told to stop")
                    _take(event, streams, todo, outcome)
                for batcher in batchers.values():
                    batcher.drain()
        except RuntimeError as error:  # how torch reports a device's faults
            raise Stopped(f"the model failed on {engine.device}: {cause(error)}") from error
        for embedder, batcher in batchers.items():
            outcome.computed += batcher.computed
            outcome.seconds.add({"waiting for the model": batcher.waited_seconds})
            outcome.ran_on |= {f"{embedder.lanes.place}, {mode}" for mode in embedder.used}
        return outcome

    def _requests(self, engine: Engine) -> list[DecodeRequest]:
        """Clips are decoded side by side, and the cores that this leaves over are shared among them."""
        threads = min(_MOST_DECODER_THREADS, max(1, engine.cores // len(self.todo)))
        ways = {
            name: (w.settings.rule, w.settings.preprocess) for name, w in self.writers.items() if w.settings.preprocess
        }
        # A ResNet hardly notices the quick resize. A transformer can, and fp32 promises more than it could keep.
        quick = frozenset(
            name
            for name, embedder in engine.embedders.items()
            if embedder.is_resnet and self.writers[name].settings.precision != "fp32"
        )
        return [
            DecodeRequest(self.root, clip, {name: ways[name] for name in streams}, self.decoder, threads, quick)
            for clip, streams in self.todo
        ]


def _take(
    event: Arrays | Finished | None, streams: dict[str, "_StreamFeed"], todo: dict[str, ClipToDo], outcome: Outcome
) -> None:
    if isinstance(event, Arrays):
        for (name, digest), crop in event.labelled:
            streams[name].add_picture(event.clip_id, digest, crop)
        task_context().report(len(event.labelled), 0)
    elif isinstance(event, Finished):
        repeats = sum(streams[name].end_clip(todo[event.clip_id], result) for name, result in event.results.items())
        task_context().report(repeats, 1)
        outcome.seconds.add({"decoders' processor time": event.cpu_seconds})
    for stream in streams.values():
        stream.keep_up(decoders_are_slow=event is None)


class _StreamFeed:
    """One stream's clips on their way from the decoders, through the model, to the store."""

    def __init__(
        self, task: EmbedClips, writer: PartWriter, batcher: Batcher | NoModel, engine: Engine, outcome: Outcome
    ) -> None:
        self._name, self._settings = writer.stream, writer.settings
        self._batcher, self._started = batcher, engine.started
        self._decoding: defaultdict[str, dict[bytes, PendingFeatures]] = defaultdict(dict)  # by clip and picture
        self._waiting: deque[tuple[ClipToDo, Decoded, list[PendingFeatures]]] = deque()  # for the model
        embedder = engine.embedders.get(self._name)
        self._parts = PartBuffer(writer, outcome, task.root, lambda: made_with(embedder) | {"decoder": task.decoder})

    def add_picture(self, clip_id: str, digest: bytes, crop: np.ndarray) -> None:
        self._decoding[clip_id][digest] = self._batcher.add(digest, crop)

    def end_clip(self, todo: ClipToDo, result: Decoded | str) -> int:
        """Returns how many of the clip's slots repeat another's picture."""
        pictures = self._decoding.pop(todo.clip.id, {})
        if isinstance(result, str):
            self._parts.fail(todo.clip, result, todo.streams[self._name])
            return 0
        self._waiting.append((todo, result, [pictures[digest] for digest in result.digests]))
        return len(result.digests) - len(pictures)

    def keep_up(self, decoders_are_slow: bool) -> None:
        if len(self._waiting) > _MOST_WAITING_CLIPS:  # clips of repeated pictures would otherwise pile up
            self._batcher.drain()
        elif decoders_are_slow:
            self._batcher.flush()
        self._collect()
        self._parts.write_if_old(self._started)

    def close(self) -> None:
        with closing(self._parts):
            self._collect()

    def _collect(self) -> None:
        while self._waiting and are_ready(self._waiting[0][2]):
            (clip, stored), decoded, rows = self._waiting.popleft()
            features = np.array([row.features() for row in rows], self._settings.dtype)
            if np.isfinite(features).all():
                plan = video_plan_fingerprint(clip, self._settings.sampling)
                self._parts.add(clip, NewRows.of(features, decoded.slots, plan, *decoded.files, decoded.stats))
            else:
                reason = (
                    f"its features are not finite in {self._settings.dtype}: check --weights, or give --precision fp32"
                )
                self._parts.fail(clip, reason, stored[self._name])
