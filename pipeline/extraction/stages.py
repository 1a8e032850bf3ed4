"""Carrying out a plan, stage by stage. `--dry-run` prints the same list of stages that `execute` runs."""

from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial

from vqa_pipe.pipeline.core.clock import Clock
from vqa_pipe.pipeline.core.errors import ClipError, Stopped, cause
from vqa_pipe.pipeline.core.records import SPEECH, Clip, FrameSettings
from vqa_pipe.pipeline.executors.executor import Executor, Work
from vqa_pipe.pipeline.extraction.embedding import ClipToDo, EmbedClips
from vqa_pipe.pipeline.extraction.engine import Engine, EngineSetup, SharedFiles
from vqa_pipe.pipeline.extraction.imports import ImportSource
from vqa_pipe.pipeline.extraction.parts import Outcome, PartBuffer
from vqa_pipe.pipeline.extraction.plan import Plan
from vqa_pipe.pipeline.extraction.progress import FrameProgress
from vqa_pipe.pipeline.extraction.sentences import text_tower
from vqa_pipe.pipeline.extraction.sources import VideoSource
from vqa_pipe.pipeline.extraction.text import StreamEntries, plan_text, stored_corpus
from vqa_pipe.pipeline.extraction.transcription import TranscribeClips
from vqa_pipe.pipeline.store.files import METADATA, probe
from vqa_pipe.pipeline.store.layout import prepare_store, prepare_stream, record_contents, record_streams
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.store.stream import Stream
from vqa_pipe.pipeline.store.writer import PartWriter

_SETTLING_ROUNDS = 50
_BYTES_PER_FRAME = 2**20  # in a clip's cost, a megabyte of video counts as one more frame
_FRAMES_AT_A_RATE = 36  # a guess for a clip under --fps, whose length is not known before it is opened


@dataclass(frozen=True)
class Stage:
    name: str
    does: str
    work_left: int
    unit: str
    run: Callable[["Execution"], object]


def stages_of(plan: Plan) -> list[Stage]:
    """The first four can still find bad input, so they come before any that changes the store."""
    text, clips = plan.text, plan.clips_to_embed
    done = (text.corpus is not None, text.has_vectors, text.is_stored) if text else (True,) * 3
    to_tokenise, to_look_up, to_write = (text.sentences if text and not is_done else 0 for is_done in done)
    to_encode = sum(len(each.missing) for each in text.encoders.values()) if text else 0
    changes = sum(len(each.survey.changes(each.stream)) for each in plan.streams.values())
    imported = sum(len(each.survey.todo) for each in plan.streams.values() if isinstance(each.source, ImportSource))
    streams = {name for each in clips for name in each.streams}
    return [
        Stage("tokenise", "split sentences into words, and flag them", to_tokenise, "sentences", Execution.tokenise),
        Stage("vectors", "look up word vectors", to_look_up, "sentences", Execution.look_up_vectors),
        Stage("encode", "turn new sentences into vectors", to_encode, "sentences", Execution.encode_sentences),
        Stage("load", "load each stream's encoder", len(streams), "streams", Execution.load),
        Stage("amend", "record renamed, reworded, failed and dropped clips", changes, "changes", Execution.amend),
        Stage("write text", "store the words and vectors", to_write, "sentences", Execution.write_text),
        Stage("import", "copy rows from feature files", imported, "clips", Execution.import_rows),
        Stage("embed", "sample, decode, embed and write, in one pass", len(clips), "clips", Execution.embed),
    ]


def execute(plan: Plan, stages: list[Stage], clock: Clock) -> tuple[Outcome, Store]:
    """Run the stages that have work left. Returns what they did, and the store as it is afterwards."""
    with clock.timing("load") if plan.clips_to_embed else nullcontext():
        executor = plan.place.executor()
    with closing(executor):
        execution, todo = Execution(plan, executor), [stage for stage in stages if stage.work_left]
        for stage in todo:
            with clock.timing(stage.name):
                stage.run(execution)
    with clock.timing("finish"):
        return execution.outcome, execution.finish(has_changed=bool(todo))


def _frames(clip: Clip, settings: FrameSettings) -> int:
    return len(clip.captions) if settings.row_per_caption else settings.frames or _FRAMES_AT_A_RATE


class Execution:
    """What the stages share while they run."""

    def __init__(self, plan: Plan, executor: Executor) -> None:
        self.plan, self.executor, self.outcome = plan, executor, Outcome()
        self._files, self._options = plan.store.files, plan.request.options

    @cached_property
    def store(self) -> Store:
        """The store with all its streams described. Asking for it is the first thing that changes the store."""
        plan = self.plan
        self._dataset_id = prepare_store(self._files, plan.metadata, plan.replaced).dataset_id
        for name in plan.request.computed:
            if wanted := plan.streams[name].metadata:
                prepare_stream(self._files, name, wanted, plan.store.stream_metadata.get(name))
        store = self._reopen(unchanged=[each.stream for each in plan.streams.values()])
        for stream in map(store.stream, plan.request.computed):
            for part in stream.unreadable_parts:
                self._files.remove(f"{stream.group}/{part}")
        return store

    @cached_property
    def _writers(self) -> dict[str, PartWriter]:
        return {name: PartWriter.after(self.store, name) for name in self.plan.streams}

    def tokenise(self) -> None:
        if self.plan.text:
            self.plan.text.tokenise()

    def look_up_vectors(self) -> None:
        if self.plan.text:
            self.plan.text.look_up_vectors()

    def encode_sentences(self) -> None:
        if self.plan.text:
            self.plan.text.encode_sentences()

    def write_text(self) -> None:
        if self.plan.text:
            self.plan.text.write(self.store.files)

    def load(self) -> None:
        self.executor.wait_for_workers()
        if self.plan.place.is_here:
            self.executor.start(self._setup(None))
        else:
            with probe(self._files) as proof:
                self.executor.start(self._setup(proof))

    def _setup(self, proof: str | None) -> EngineSetup:
        streams = {
            name: (each.metadata.settings, each.source.weights if each.source.has_model else None)
            for name, each in self.plan.streams.items()
            if each.survey.todo and each.metadata and isinstance(each.source, VideoSource)
        }
        video = f"{self.plan.request.videos.root}/{self.plan.streams[next(iter(streams))].survey.todo[0].sources[0]}"
        shared = SharedFiles(video, self._files, proof) if proof else None
        place = self.plan.place
        return EngineSetup(streams, place.task_device, place.task_cores, len(self.plan.clips_to_embed), shared)

    def amend(self) -> None:
        for name, each in self.plan.streams.items():
            if changes := each.survey.changes(each.stream):
                self._writers[name].write(changes)

    def import_rows(self) -> None:
        for name, each in self.plan.streams.items():
            if not isinstance(each.source, ImportSource):
                continue
            writer, progress = self._writers[name], FrameProgress(None, len(each.survey.todo), self._options.progress)
            with progress, closing(PartBuffer(writer, self.outcome)) as parts:
                for clip in each.survey.todo:
                    try:
                        parts.add(clip, rows := each.source.read(clip, writer.settings))
                        progress.advance(len(rows.features), 1)
                    except ClipError as error:
                        parts.fail(clip, str(error), each.stored(clip))

    def embed(self) -> None:
        todo, videos, writers = self.plan.clips_to_embed, self.plan.request.videos, self._writers

        def frames(each: ClipToDo) -> int:
            return sum(_frames(each.clip, writers[name].settings) for name in each.streams)

        task: Callable[..., Callable[[Engine], Outcome]] = partial(
            EmbedClips, videos.root, self._options.decoder, writers
        )
        is_exact = not any(writers[name].settings.fps for name in {name for each in todo for name in each.streams})
        unit, speech = "frames", self.plan.request.speech
        if speech and SPEECH in writers:
            task, is_exact = partial(TranscribeClips, videos.root, speech.language, writers[SPEECH]), False
            unit = "passages"
        total = sum(map(frames, todo)) if is_exact else None
        with FrameProgress(total, len(todo), self._options.progress, unit) as progress:
            work = Work(
                todo,
                task,
                name=lambda each: each.clip.id,
                cost=lambda each: frames(each) + (videos.size(each.clip.sources) or 0) / _BYTES_PER_FRAME,
                late_setup=self._setup(METADATA),
                salvage=self._salvage,
                on_progress=progress.advance,
            )
            for ended in self.executor.run(work):
                result = ended.result
                if isinstance(result, Exception):
                    raise result if isinstance(result, Stopped) else Stopped(f"a worker failed: {cause(result)}")
                self.outcome.add(result)
                progress.task_ended(sum(map(frames, ended.items)) if is_exact else result.slots, len(ended.items))

    def _salvage(self, todo: list[ClipToDo]) -> tuple[Outcome, list[ClipToDo]]:
        """What a lost worker had stored already, and the clips that it had not."""
        store, outcome, unfinished = self._reopen(), Outcome(), []
        for each in todo:
            entries = {name: store.stream(name).entries.get(each.clip.id) for name in each.streams}
            new = {name: entry for name, entry in entries.items() if entry and self._writers[name].is_as_new(entry)}
            if len(new) < len(entries):
                unfinished.append(each)
            else:
                outcome.extracted |= {(name, each.clip.id) for name in new}
                outcome.slots += sum(entry.rows for entry in new.values())
        return outcome, unfinished

    def finish(self, has_changed: bool) -> Store:
        """Bring the text and the record of contents into line with the clips, which other writers may be adding to.

        A lone writer needs this too: decoding leaves out late cues, and shows which videos are copies.
        """
        plan, store = self.plan, self.store
        if not has_changed and (plan.text is None or plan.text.is_stored) and self._record(store):
            return store
        for _ in range(_SETTLING_ROUNDS):
            store = self._reopen()
            held = [
                StreamEntries(
                    name, each.settings.sampling, each.settings.is_import, store.stream(name).entries, text_tower(each)
                )
                for name, each in store.stream_metadata.items()
                if name != SPEECH
            ]
            text = plan.text and plan_text(plan.dataset, store, plan.request, held, stored_corpus(store))
            if text and not text.is_stored:
                text.write(self._files)
            elif self._record(store):
                return store
        raise Stopped(f"another command keeps writing different text to {self._files.url}: run one at a time")

    def _record(self, store: Store) -> bool:
        """The clips of a missing part have been looked for again in each computed stream, so the part is forgotten."""
        record_streams(self._files, has_text=store.text_metadata is not None)
        computed = self.plan.request.computed
        recorded = [
            record_contents(store, name, store.stream(name).missing_parts if name in computed else ())
            for name in self.plan.streams
        ]
        return all(recorded)

    def _reopen(self, unchanged: Sequence[Stream] = ()) -> Store:
        """The store as it is now, unless another command has taken it or one of our streams away."""
        store = Store.at(self._files, unchanged)
        ours = {name: each.metadata.parts for name, each in self.plan.streams.items() if each.metadata}
        there = {name: stream.parts for name, stream in store.stream_metadata.items()} if store else {}
        if store and store.metadata.dataset_id == self._dataset_id and ours.items() <= there.items():
            return store
        raise Stopped(f"{self._files.url} was removed, or given other settings or another dataset, by another command")
