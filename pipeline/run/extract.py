"""`extract`: bring a store up to date with a dataset."""

import dataclasses
import os
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from vqa_pipe.pipeline.cluster.place import Place, local_devices
from vqa_pipe.pipeline.datasets import scan
from vqa_pipe.pipeline.datasets.layout import require
from vqa_pipe.pipeline.errors import InputError, Stopped
from vqa_pipe.pipeline.exchange.importer import Importer
from vqa_pipe.pipeline.exchange.sources import FeatureFiles
from vqa_pipe.pipeline.records import FrameSettings
from vqa_pipe.pipeline.run.clock import Clock
from vqa_pipe.pipeline.run.local import usable_cores
from vqa_pipe.pipeline.run.options import Options
from vqa_pipe.pipeline.run.progress import frame_progress
from vqa_pipe.pipeline.run.settings import FrameRequest, differs, root_settings
from vqa_pipe.pipeline.run.stages import STAGES, stage_fingerprint
from vqa_pipe.pipeline.run.survey import Survey, survey
from vqa_pipe.pipeline.run.task import Engine, Outcome, Task, expected_slots
from vqa_pipe.pipeline.run.text import TextWork, plan_text
from vqa_pipe.pipeline.store.files import files_at
from vqa_pipe.pipeline.store.format import Failed, Root
from vqa_pipe.pipeline.store.reader import Store, open_store, read_root
from vqa_pipe.pipeline.store.text import write_text
from vqa_pipe.pipeline.store.writer import PartWriter, prepare_store

if TYPE_CHECKING:
    from vqa_pipe.pipeline.cluster.runner import ClusterRunner

MOST_REPLACED = 100
_TEXT_ROUNDS = 10


@dataclass
class Extraction:
    """What a call of `extract` did; with `dry_run`, what it would do."""

    store: str
    ok: bool  # no more clips failed than `max_failures`
    extracted: int
    reused: int
    failed: list[dict[str, str]]  # {clip, reason}
    stages: list[dict[str, Any]]  # {stage, reads, fingerprint, work_left}, as the call found them
    dry_run: bool = False
    frames: int = 0
    frames_computed: int = 0  # repeated pictures are computed once
    ran_on: list[str] = field(default_factory=list)
    text: dict[str, Any] | None = None
    notes: dict[str, int] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)


def extract(dataset: str | os.PathLike[str], **options: Any) -> Extraction:
    """Run the stages whose output is missing or stale. The keywords are the options of `vqa-pipe extract`.

    Raises `InputError` before anything is changed, and `Stopped` if the work ends midway.
    Clips that fail raise nothing: they are listed in the result.
    """
    clock = Clock()
    with clock.timing("total"):
        job = _Job(Options.checked({"dataset": dataset, **options}), clock)
        result = job.result(Outcome()) if job.options.dry_run else job.run()
    result.seconds = {name: round(seconds, 2) for name, seconds in clock.items()}
    return result


class _Job:
    """Making one reads and checks everything, and changes nothing; `run` then does the work."""

    def __init__(self, options: Options, clock: Clock) -> None:
        self.options, self.clock, self.manifest = options, clock, options.manifest()
        self.with_frames, self.with_text = "frames" in options.groups, "text" in options.groups
        self.folder = options.root_folder(self.manifest)
        self.files = files_at(options.out or f"stores/{self.manifest.name}.zarr")
        weights = Path(options.weights).expanduser() if options.weights else None
        self.request = FrameRequest(self.manifest, options.backbone, weights, options.precision)
        self.importer = None
        if options.features:
            files = FeatureFiles(Path(options.features).expanduser().absolute())
            self.manifest = replace(self.manifest, imported=tuple(files.names))
            self.importer = Importer(files, self.manifest, options.frames)
        self.source = self.importer or self.request
        with clock.timing("scan"):
            self.store = self._usable_store()
            if self.store and self.store.root.settings and not self.with_frames:
                self.manifest = replace(self.manifest, sampling=self.store.settings.sampling)
            self.dataset = scan(self.folder, self.manifest)
            self._plan()

    def _usable_store(self) -> Store | None:
        """The store, unless there is none yet or its dataset is to be replaced. Frames to be replaced are left out."""
        root, overwrite = read_root(self.files), self.options.overwrite
        if root is None or differs(self.files.url, root, {"dataset": self.manifest.name}, overwrite):
            return None
        wanted = self.source.known() if self.with_frames else {}
        if not self.with_frames and self.options.sampling:
            differs(self.files.url, root, {"sampling": self.options.sampling}, overwrite=False)
        changed = differs(self.files.url, root, wanted, overwrite)
        if self.with_frames and not changed and root.settings and root.settings.weights_file:
            try:
                wanted["weights_sha256"] = self.request.weights_sha256
            except InputError:
                raise InputError(
                    f"{self.files.url} was made with --weights {root.settings.weights_file}: give it again"
                ) from None
            changed = differs(self.files.url, root, wanted, overwrite)
        return Store(self.files, Root(dataset=root.dataset) if changed else root)

    def _plan(self) -> None:
        entries = self.store.entries if self.store else {}
        clips = self.options.own_share(self.dataset.clips)
        if not self.with_frames:
            clips = [clip for clip in clips if clip.id in entries]
        elif not entries and not self.importer:
            require(self.folder, self.manifest.layout.videos)
        if self.importer:
            self.work = self.importer.survey(self.dataset, clips, entries)
        else:
            self.work = survey(os.path.abspath(self.folder), clips, entries, self.manifest.sampling == "midpoints")
        if not self.with_frames:
            self.work = Survey(amended=self.work.amended)  # a caption's words are text, but lie with its clip
        if (replaced := self.work.replaced(entries)) > MOST_REPLACED and not self.options.overwrite:
            raise InputError(
                f"{replaced:,} clips in {self.files.url} differ from those under {self.folder}: "
                "check --root, or give --overwrite to replace them"
            )
        if self.options.overwrite and self.work.failed and not (self.work.todo or self.work.reused):
            clip, reason = next(iter(self.work.failed.items()))
            raise InputError(
                f"no clip under {self.folder} can be extracted, so nothing is overwritten ({clip}: {reason})"
            )
        self.text = self._plan_text(self.store, entries | self.work.amended) if self.with_text else None

    def _plan_text(self, store: Store | None, entries: dict[str, Any]) -> TextWork:
        return plan_text(self.manifest, self.dataset, store, entries, self.options.overwrite)

    def run(self) -> Extraction:
        with ExitStack() as stack:
            with self.clock.timing("loading the model"):
                root = self._root()
            with self.clock.timing("text"):
                text = self.text.compute() if self.text and not self.text.is_current else None
            runner = None
            if self.work.todo and root.settings:
                with self.clock.timing("loading the model"):
                    runner = stack.enter_context(closing(self.importer or self._runner(root.settings)))

            # Everything that can be checked has been. From here on the store changes.
            store = prepare_store(self.files, root, self.options.overwrite, self.store)
            writer = PartWriter.after(store)
            failed = {clip: Failed(why) for clip, why in self.work.failed.items() if store.failures.get(clip) != why}
            if failed or self.work.amended:
                writer.write({**failed, **self.work.amended})
            if text and self.text:
                with self.clock.timing("text"):
                    write_text(self.files, text, self.text.old)
            outcome = Outcome()
            if runner:
                known = {clip.id: store.failures[clip.id] for clip in self.work.todo if clip.id in store.failures}
                task = Task(writer, os.path.abspath(self.folder), self.work.todo, self.options.decoder, known)
                total = sum(expected_slots(clip, store.settings) for clip in task.clips)
                with self.clock.timing("frames"), frame_progress(total, self.options.progress) as advance:
                    outcome = runner.run(task, advance)
                self.clock.add(outcome.seconds)
        if text or runner or failed:
            with self.clock.timing("text"):
                store = self._settle_text()
        return self.result(outcome, store)

    def _runner(self, settings: FrameSettings) -> "Engine | ClusterRunner":
        options, todo = self.options, self.work.todo
        place = Place(options.scheduler, options.scheduler_file, options.cluster, options.client, [], options.cores)
        if not place.is_named:
            from vqa_pipe.pipeline.vision.embedder import choose_device

            place = dataclasses.replace(
                place, devices=[str(choose_device(name)) for name in local_devices(options.device)][: len(todo)]
            )
        if place.is_here:
            return Engine(self.request.take_backbone(), settings, place.devices[0], options.cores or usable_cores())
        from vqa_pipe.pipeline.cluster.remote import Setup
        from vqa_pipe.pipeline.cluster.runner import ClusterRunner

        device, cores = (options.device, options.cores) if place.is_named else ("auto", None)
        source = os.path.abspath(self.folder / todo[0].sources[0])
        return ClusterRunner(place, Setup(settings, self.request.weights, device, cores, source, self.files))

    def _root(self) -> Root:
        root = self.store.root if self.store else Root(dataset=self.manifest.name)
        if not self.with_frames or (root.settings and not self.work.todo):
            return root
        wanted = self.source.root()
        if root.settings and not differs(self.files.url, root, root_settings(wanted), self.options.overwrite):
            return root
        if root.settings:  # the published weights or preprocessing have changed
            self.store = Store(self.files, Root(dataset=root.dataset))
            self._plan()
        return wanted

    def _settle_text(self) -> Store:
        """Decoding may leave out late cues, and other writers add clips: write the text until it fits the store."""
        for _ in range(_TEXT_ROUNDS):
            store = open_store(self.files.url)
            if not self.with_text or (work := self._plan_text(store, store.entries)).is_current:
                return store
            write_text(self.files, work.compute(), work.old)
        raise Stopped(f"another command keeps writing different text to {self.files.url}: run one at a time")

    def result(self, outcome: Outcome, store: Store | None = None) -> Extraction:
        failed = self.work.failed | outcome.failed
        notes = self.dataset.notes + Counter(
            {
                "cues that start after their video ends, left out": outcome.late_cues,
                "stored clips kept, though their files have gone": self.work.gone,
            }
        )
        if store and self.text:
            kept = len(self.text.questions) - len(self.dataset.questions)
            waiting = sum(any(clip not in store.entries for clip in q.clips) for q in self.text.questions)
            notes += Counter({"stored questions kept, though their files have gone (--overwrite drops them)": kept})
            notes += Counter({"questions whose clips are not in the store": waiting if self.with_frames else 0})
        return Extraction(
            store=self.files.url,
            ok=len(failed) <= self.options.max_failures,
            extracted=outcome.extracted,
            reused=self.work.reused,
            failed=[{"clip": clip.id, "reason": failed[clip.id]} for clip in self.dataset.clips if clip.id in failed],
            stages=self._stages(store or self.store),
            dry_run=self.options.dry_run,
            frames=outcome.slots,
            frames_computed=outcome.computed,
            ran_on=sorted(outcome.ran_on),
            text=store.text_root.summary if store and store.text_root else None,
            notes=dict(notes),
        )

    def _stages(self, store: Store | None) -> list[dict[str, Any]]:
        settings = (root_settings(store.root) if store else {}) | (self.source.known() if self.with_frames else {})
        left = dict.fromkeys(STAGES, len(self.work.todo)) | {"scan": len(self.dataset.clips)}
        if text := self.text:
            settings |= text.settings
            sentences = sum(1 + len(q.options) for q in text.questions) + sum(map(len, text.captions.values()))
            left |= dict.fromkeys(("tokenise", "flag"), 0 if text.corpus else sentences)
            left["vectors"] = 0 if text.has_vectors else sentences
        return [
            {
                "stage": name,
                "reads": list(stage.reads),
                "fingerprint": stage_fingerprint(name, settings),
                "work_left": left[name],
                "unit": "sentences" if stage.group == "text" else "clips",
            }
            for name, stage in STAGES.items()
            if stage.group is None or stage.group in self.options.groups
        ]
