"""The unit of work: some clips taken through plan, decode, embed and write. It is the same here and on a cluster."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np

from vqa_pipe.pipeline.core.clock import Clock
from vqa_pipe.pipeline.core.devices import choose_device
from vqa_pipe.pipeline.core.errors import Stopped, cause
from vqa_pipe.pipeline.core.records import Clip, Decoder, FrameSettings
from vqa_pipe.pipeline.encoders.batcher import Batcher, PendingFeatures
from vqa_pipe.pipeline.extraction.survey import plan_fingerprint
from vqa_pipe.pipeline.media.pool import DecoderPool, Finished, Pictures
from vqa_pipe.pipeline.media.worker import Decoded, DecodeRequest
from vqa_pipe.pipeline.store.format import FailedEntry
from vqa_pipe.pipeline.store.writer import Computed, PartWriter

if TYPE_CHECKING:
    from vqa_pipe.pipeline.encoders.backbone import Backbone

# A part is written when it is this large or this old. Early parts come sooner, so a short run keeps its work too.
PART_BYTES = 16 * 2**20
_PART_SECONDS = (5.0, 240.0)
_MOST_WAITING_CLIPS = 256
_MOST_DECODER_THREADS = 16  # each reads the file from its start


@dataclass(frozen=True)
class Task:
    writer: PartWriter
    root: str
    clips: list[Clip]
    decoder: Decoder
    known_failures: dict[str, str]  # already in the store, so not written again
    protected: frozenset[str] = frozenset()  # stored clips whose video is unchanged, which no failure replaces

    def records(self, clip_id: str, reason: str) -> bool:
        """Whether this failure is to be written to the store."""
        return self.known_failures.get(clip_id) != reason and clip_id not in self.protected

    def share(self, clips: list[Clip]) -> "Task":
        ids = {clip.id for clip in clips}
        known = {clip_id: self.known_failures[clip_id] for clip_id in ids & self.known_failures.keys()}
        return replace(self, clips=clips, known_failures=known, protected=self.protected & ids)


@dataclass
class Outcome:
    extracted: int = 0
    slots: int = 0
    computed: int = 0  # distinct pictures that went through the model
    late_cues: int = 0
    failed: dict[str, str] = field(default_factory=dict)
    seconds: Clock = field(default_factory=Clock)
    ran_on: set[str] = field(default_factory=set)

    def add(self, other: "Outcome") -> None:
        for name in ("extracted", "slots", "computed", "late_cues"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.failed |= other.failed
        self.seconds.add(other.seconds)
        self.ran_on |= other.ran_on


def expected_slots(clip: Clip, settings: FrameSettings) -> int:
    return settings.frames or len(clip.captions)


class Engine:
    """A process's model and decoders, which serve any number of tasks, also at once."""

    def __init__(self, backbone: "Backbone", settings: FrameSettings, device: str, cores: int) -> None:
        from vqa_pipe.pipeline.encoders.embedder import Embedder
        from vqa_pipe.pipeline.encoders.precision import fallback_modes

        chosen = choose_device(device)
        self.settings, self.preprocess, self.started = settings, backbone.preprocess, time.monotonic()
        self.embedder = Embedder(backbone, chosen, fallback_modes(backbone, chosen, settings.precision), cores)
        self.versions = {
            name: version(name) for name in ("vqa-pipe", "torch", "torchvision", "timm", "av", "pillow", "zarr")
        }
        self.cores = cores
        self._pools: list[DecoderPool] = []
        self._idle_pools: list[DecoderPool] = []
        self.closed = False

    def run(self, task: Task, advance: Callable[[int], None] = lambda frames: None) -> Outcome:
        """Store the task's clips. `advance` hears of frames as they are done."""
        try:
            pool = self._idle_pools.pop()
        except IndexError:
            self._pools.append(pool := DecoderPool(self.cores, self.preprocess.crop))
        try:
            return _Run(self, task, advance).run(pool)
        except RuntimeError as error:  # how torch reports a device's faults
            raise Stopped(f"the model failed on {self.embedder.device}: {cause(error)}") from error
        finally:
            self._idle_pools.append(pool)

    @property
    def is_idle(self) -> bool:
        return len(self._idle_pools) == len(self._pools)

    def close(self) -> None:
        self.closed = True
        for pool in self._pools:
            pool.close()
        self.embedder.close()


class _Run:
    """One task on its way: decoders, model and writer all work at the same time."""

    def __init__(self, engine: Engine, task: Task, advance: Callable[[int], None]) -> None:
        self._engine, self._task, self._advance, self._settings = engine, task, advance, engine.settings
        self._batcher, self._outcome = Batcher(engine.embedder), Outcome()
        self._rows: defaultdict[str, dict[bytes, PendingFeatures]] = defaultdict(dict)  # of clips being decoded
        self._waiting: deque[tuple[Clip, Decoded, list[PendingFeatures]]] = deque()  # decoded, and not yet computed
        self._part: dict[str, Computed | FailedEntry] = {}
        self._part_bytes, self._part_started = 0, time.monotonic()
        self._writer = ThreadPoolExecutor(1, "write")
        self._writing: Future[None] | None = None

    def run(self, pool: DecoderPool) -> Outcome:
        settings, task = self._settings, self._task
        # Clips are decoded side by side, and the cores that this leaves over are shared among them.
        threads = min(_MOST_DECODER_THREADS, max(1, self._engine.cores // len(task.clips)))
        jobs = [
            DecodeRequest(task.root, clip, settings.frames, self._engine.preprocess, task.decoder, threads)
            for clip in task.clips
        ]
        try:
            with closing(pool.decode(jobs)) as events:
                for event in self._outcome.seconds.waiting("waiting for decoders", events):
                    if self._engine.closed:
                        raise Stopped("the worker was told to stop")
                    self._take(event)
            self._batcher.drain()
        finally:  # also after Ctrl-C: finished clips are kept
            with self._writer:
                self._collect()
                self._write()
                self._finish_writing()
        embedder = self._engine.embedder
        self._outcome.computed = self._batcher.computed
        self._outcome.seconds["waiting for the model"] = self._batcher.waited_seconds
        self._outcome.ran_on = {f"{embedder.device_name}, {arithmetic}" for arithmetic in embedder.used}
        return self._outcome

    def _take(self, event: Pictures | Finished | None) -> None:
        if isinstance(event, Pictures):
            rows = self._rows[event.job.clip.id]
            for digest, crop in zip(event.digests, event.pixels, strict=True):
                rows[digest] = self._batcher.add(digest, crop)
                self._advance(1)
        elif isinstance(event, Finished):
            clip, rows = event.job.clip, self._rows.pop(event.job.clip.id, {})
            self._advance(expected_slots(clip, self._settings) - len(rows))
            if isinstance(event.result, str):
                self._fail(clip, event.result)
            else:
                self._waiting.append((clip, event.result, [rows[digest] for digest in event.result.digests]))
        if len(self._waiting) > _MOST_WAITING_CLIPS:  # clips of repeated pictures never wait for the model otherwise
            self._batcher.drain()
        elif event is None:
            self._batcher.flush()
        self._collect()
        now = time.monotonic()
        due_after = np.clip((now - self._engine.started) / 2, *_PART_SECONDS)
        if now - self._part_started >= due_after:
            self._write()

    def _collect(self) -> None:
        while self._waiting and all(row.is_ready() for row in reversed(self._waiting[0][2])):
            clip, decoded, rows = self._waiting.popleft()
            with np.errstate(over="ignore"):
                features = np.stack([row.features() for row in rows]).astype(self._settings.dtype)
            if not np.isfinite(features).all():
                self._fail(
                    clip,
                    f"its features are not finite in {self._settings.dtype}: check --weights, or give --precision fp32",
                )
                continue
            midpoints = self._settings.sampling == "midpoints"
            captions = clip.captions[: len(rows)] if midpoints else ()
            plan = plan_fingerprint(clip, midpoints)
            self._part[clip.id] = Computed(
                features,
                decoded.slots,
                captions,
                plan,
                decoded.stamp,
                decoded.content,
                decoded.facts,
                decoded.size,
                clip.track,
            )
            self._part_bytes += features.nbytes
            self._outcome.extracted += 1
            self._outcome.slots += len(rows)
            self._outcome.late_cues += expected_slots(clip, self._settings) - len(rows)
            self._outcome.seconds.add({"decoders' processor time": decoded.cpu_seconds})
            if self._part_bytes >= PART_BYTES:
                self._write()

    def _fail(self, clip: Clip, reason: str) -> None:
        self._outcome.failed[clip.id] = reason
        if self._task.records(clip.id, reason):
            self._part[clip.id] = FailedEntry(reason)

    def _write(self) -> None:
        if not self._part:
            return
        part, self._part, self._part_bytes, self._part_started = self._part, {}, 0, time.monotonic()
        embedder = self._engine.embedder
        made_with = {"device": embedder.device_name, "arithmetic": "; ".join(sorted(embedder.used))}
        made_with |= {"decoder": self._task.decoder} | self._engine.versions
        self._finish_writing()
        self._writing = self._writer.submit(self._task.writer.write, part, made_with, self._task.root)

    def _finish_writing(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            with self._outcome.seconds.timing("waiting for the store"):
                writing.result()
