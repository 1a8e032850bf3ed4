"""`extract`: bring a store up to date with a dataset."""

import dataclasses
import os
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from vqa_pipe.pipeline.core.clock import Clock
from vqa_pipe.pipeline.core.cores import usable_cores
from vqa_pipe.pipeline.core.devices import local_devices, worker_device
from vqa_pipe.pipeline.core.errors import InputError, Stopped
from vqa_pipe.pipeline.core.hashing import fingerprint
from vqa_pipe.pipeline.core.records import FrameSettings
from vqa_pipe.pipeline.datasets import scan
from vqa_pipe.pipeline.datasets.layout import require
from vqa_pipe.pipeline.encoders.weights import check_backbone
from vqa_pipe.pipeline.executors.place import Place
from vqa_pipe.pipeline.extraction.feature_files import FeatureFiles
from vqa_pipe.pipeline.extraction.importer import Importer
from vqa_pipe.pipeline.extraction.options import Options
from vqa_pipe.pipeline.extraction.origin import describe, is_same_dataset
from vqa_pipe.pipeline.extraction.progress import frame_progress
from vqa_pipe.pipeline.extraction.settings import FrameRequest, differs, root_settings
from vqa_pipe.pipeline.extraction.stages import STAGES, stage_fingerprint
from vqa_pipe.pipeline.extraction.survey import Survey, survey
from vqa_pipe.pipeline.extraction.task import Engine, Outcome, Task, expected_slots
from vqa_pipe.pipeline.extraction.text import TextWork, check_no_table_gone, plan_text, stored_corpus
from vqa_pipe.pipeline.extraction.videos import Videos
from vqa_pipe.pipeline.store.files import files_at
from vqa_pipe.pipeline.store.format import UNLISTED, ClipEntry, FailedEntry, StoreMetadata
from vqa_pipe.pipeline.store.reader import Store, read_root
from vqa_pipe.pipeline.store.text import write_text
from vqa_pipe.pipeline.store.writer import PartWriter, prepare_store, record_contents, reopen
from vqa_pipe.pipeline.text.corpus import Corpus

if TYPE_CHECKING:
    from vqa_pipe.pipeline.extraction.runner import ClusterRunner

MOST_REPLACED = 100
_SETTLING_ROUNDS = 50


@dataclass
class Extraction:
    """What a call of `extract` did; with `dry_run`, what it would do."""

    store: str
    ok: bool  # no more clips failed than `max_failures`
    extracted: int
    reused: int
    failed: list[dict[str, str]]  # {clip, reason}
    stages: list[dict[str, Any]]  # {stage, reads, fingerprint, work_left}, as the call found them
    kept: list[dict[str, str]] = field(default_factory=list)  # {clip, reason}: not brought up to date, but still stored
    passed_over: list[dict[str, str]] = field(default_factory=list)  # {file, reason}: under the root, and not read
    tables: list[str] = field(default_factory=list)  # how each file of questions was understood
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
        result = job.rehearse() if job.options.dry_run else job.run()
    result.seconds = {name: round(seconds, 2) for name, seconds in clock.items()}
    return result


class _Job:
    """Making one reads and checks everything, and changes nothing; `run` then does the work."""

    def __init__(self, options: Options, clock: Clock) -> None:
        self.options, self.clock, self.manifest = options, clock, options.manifest()
        self.with_frames, self.with_text = "frames" in options.groups, "text" in options.groups
        self.folder = options.root_folder(self.manifest)
        self.videos = Videos(os.path.abspath(self.folder))
        self.files = files_at(options.out or f"stores/{self.manifest.name}.zarr")
        weights = Path(options.weights).expanduser() if options.weights else None
        self.request = FrameRequest(self.manifest, options.backbone, weights, options.precision)
        with clock.timing("scan"):
            self.seen = read_root(self.files)
            self._scan(self.seen)
            if self.seen and self._is_another_dataset(self.seen):
                self._scan(None)
            elif self.with_frames and self._has_other_frames():
                self._drop_frames()
            self._plan()

    def _scan(self, root: StoreMetadata | None) -> None:
        """Read the dataset, and the store that has this description. With none, the store starts anew."""
        options, manifest = self.options, self.request.manifest
        self.anew, self.store = root is None, Store(self.files, root or StoreMetadata(dataset=manifest.name))
        if root and root.settings and not self.with_frames and root.dataset == manifest.name:
            differs(self.files.url, root, {"sampling": options.sampling} if options.sampling else {}, overwrite=False)
            manifest = replace(manifest, sampling=root.settings.sampling)
        files = FeatureFiles(Path(options.features).expanduser().absolute()) if options.features else None
        stored = {clip: entry.track for clip, entry in self.store.entries_with_unlisted().items()}
        self.manifest = replace(manifest, stored=stored, imported=files and tuple(files.names))
        self.dataset = scan(self.folder, self.manifest)
        self.importer = files and Importer(files, self.manifest, self.dataset, options.frames, options.features_name)
        self.source, self.hashes = self.importer or self.request, self.importer or self.videos

    def _is_another_dataset(self, root: StoreMetadata) -> bool:
        """That is an error without --overwrite."""
        if differs(self.files.url, root, {"dataset": self.manifest.name}, self.options.overwrite):
            return True
        if is_same_dataset(self.store, self.dataset, self.videos.root, self.hashes):
            return False
        if self.options.overwrite:
            return True
        raise InputError(
            f"{self.files.url} holds the dataset under {self.store.dataset_root or 'another root'}, and most of its "
            f"clips are not under {self.videos.root}: name another --out, or give --overwrite to replace what it holds"
        )

    def _has_other_frames(self) -> bool:
        """Whether the stored features were made in another way, which is an error without --overwrite."""
        root, overwrite = self.store.root, self.options.overwrite
        if self.importer and not self.importer.continues(self.store):
            if overwrite:
                return True
            raise InputError(
                f"{self.files.url} was imported from other files than {self.options.features}, and features of two "
                "models must not mix: name another --out, or give --overwrite to replace them. "
                "Imports from one model can share a store if each is given the same --features-name"
            )
        wanted = self.source.known()
        if differs(self.files.url, root, wanted, overwrite):
            return True
        if not (root.settings and root.settings.weights_file):
            return False
        try:
            wanted["weights_sha256"] = self.request.weights_sha256
        except InputError:
            raise InputError(
                f"{self.files.url} was made with --weights {root.settings.weights_file}: give it again"
            ) from None
        return differs(self.files.url, root, wanted, overwrite)

    def _drop_frames(self) -> None:
        """Plan as if the store held nothing but its text."""
        self.store = Store(self.files, StoreMetadata(dataset=self.manifest.name, origin=self.store.root.origin))

    def _plan(self) -> None:
        entries, clips = self.store.entries, self.options.own_share(self.dataset.clips)
        corpus = None if self.anew else stored_corpus(self.store)
        if corpus and not self.options.overwrite:
            check_no_table_gone(self.files.url, corpus.questions, self.dataset)
        if not self.with_frames:
            clips = [clip for clip in clips if clip.id in entries]
        elif not entries and not self.importer:
            require(self.folder, self.dataset.videos or self.manifest.layout.videos)
        if self.importer:
            self.work = self.importer.survey(clips, self.store)
        else:
            self.work = survey(self.videos, clips, self.store, self.manifest.sampling == "midpoints")
        if self.with_frames:
            self.work.unlist(self.dataset, self.store)
        else:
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
        self.text = self._plan_text(self.store, self.work.entries_after(entries), corpus) if self.with_text else None

    def _plan_text(self, store: Store, entries: dict[str, ClipEntry], corpus: Corpus | None) -> TextWork:
        contents = self.hashes.identities(self.dataset.clips, entries) if self.dataset.split_by_us else {}
        return plan_text(self.manifest, self.dataset, store, entries, contents, corpus)

    def rehearse(self) -> Extraction:
        """What `run` would do. The options that only the model reads are checked without loading it."""
        if self.work.todo and not self.importer:
            check_backbone(self.options.backbone)
            if self.options.device != "auto" and not self._place().is_named:
                local_devices(self.options.device)
        return self.result(Outcome())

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
            store = prepare_store(self.files, root, self.options.overwrite, self.store, self.seen, self.anew)
            writer = PartWriter.after(store)
            failed = {
                clip: FailedEntry(why) for clip, why in self.work.failed.items() if store.failures.get(clip) != why
            }
            changes: dict[str, ClipEntry | FailedEntry] = {**failed, **self.work.amended}
            changes |= dict.fromkeys(self.work.unlisted, UNLISTED)
            if changes:
                writer.write(changes)
            if text and self.text:
                with self.clock.timing("text"):
                    write_text(self.files, text, self.text.old)
            outcome = Outcome()
            if runner:
                known = {clip.id: store.failures[clip.id] for clip in self.work.todo if clip.id in store.failures}
                protected = frozenset(self.work.protected)
                task = Task(writer, self.videos.root, self.work.todo, self.options.decoder, known, protected)
                total = sum(expected_slots(clip, store.settings) for clip in task.clips)
                with self.clock.timing("frames"), frame_progress(total, self.options.progress) as advance:
                    outcome = runner.run(task, advance)
                self.clock.add(outcome.seconds)
        if text or runner or changes or not record_contents(store, self.with_frames):
            with self.clock.timing("text"):
                store = self._settle(store.root)
        return self.result(outcome, store)

    def _place(self) -> Place:
        options = self.options
        return Place(options.scheduler, options.scheduler_file, options.cluster, options.client, [], options.cores)

    def _runner(self, settings: FrameSettings) -> "Engine | ClusterRunner":
        options, todo, place = self.options, self.work.todo, self._place()
        if not place.is_named:
            place = dataclasses.replace(place, devices=local_devices(options.device)[: len(todo)])
        if place.is_here:
            return Engine(self.request.take_backbone(), settings, place.devices[0], options.cores or usable_cores())
        from vqa_pipe.pipeline.extraction.remote import Setup
        from vqa_pipe.pipeline.extraction.runner import ClusterRunner

        device, cores = (options.device, options.cores) if place.is_named else (worker_device(place.devices), None)
        source = os.path.abspath(self.folder / todo[0].sources[0])
        return ClusterRunner(place, Setup(settings, self.request.weights, device, cores, source, self.files))

    def _root(self) -> StoreMetadata:
        root = self.store.root
        if self.with_frames and (self.work.todo or not root.settings):
            wanted = self.source.root()
            if root.settings and differs(self.files.url, root, root_settings(wanted), self.options.overwrite):
                self._drop_frames()  # the published weights or preprocessing have changed
                self._plan()
            root = self.store.root if self.store.root.settings else wanted
        origin = describe(self.dataset, self.videos.root, self.hashes, self.seen.dataset_id if self.seen else None)
        if self.seen and root.parts and root.parts == self.seen.parts and not self.store.root.parts:
            # Other files with the same settings: their parts must not join the old ones.
            root = replace(root, parts=f"parts-{fingerprint(root.parts, origin.id)}")
        return replace(root, origin=replace(origin, id=self.store.root.dataset_id or origin.id))

    def _settle(self, root: StoreMetadata) -> Store:
        """Bring the text and the record of contents into line with the clips, which other writers may be adding to.

        Decoding may leave out late cues, and shows which videos are copies.
        """
        for _ in range(_SETTLING_ROUNDS):
            store = Store(self.files, reopen(self.files, root))
            work = self._plan_text(store, store.entries, stored_corpus(store)) if self.with_text else None
            if work and not work.is_current:
                write_text(self.files, work.compute(), work.old)
            elif record_contents(store, self.with_frames):
                return store
        raise Stopped(f"another command keeps writing different text to {self.files.url}: run one at a time")

    def result(self, outcome: Outcome, store: Store | None = None) -> Extraction:
        kept = self.work.kept | {clip: why for clip, why in outcome.failed.items() if clip in self.work.protected}
        failed = {clip: why for clip, why in (self.work.failed | outcome.failed).items() if clip not in kept}
        notes = self.dataset.notes + Counter(
            {
                "cues that start after their video ends, left out": outcome.late_cues,
                "stored clips kept, though their files have gone": self.work.gone,
                "stored clips that were moved or renamed": len(self.work.moved),
                "stored clips that have left the dataset, and are no longer listed": len(
                    (self.store.entries.keys() & self.work.unlisted) - self.work.moved
                ),
            }
        )
        if self.options.frames_fps and not any(clip.frames_fps for clip in self.dataset.clips):
            notes["clips that are not folders of frames, for which --frames-fps does nothing"] = len(self.dataset.clips)
        if store and self.text and self.with_frames:
            waiting = sum(any(clip not in store.entries for clip in q.clips) for q in self.text.questions)
            notes += Counter({"questions whose clips are not in the store": waiting})
        return Extraction(
            store=self.files.url,
            ok=len(failed) <= self.options.max_failures,
            extracted=outcome.extracted,
            reused=self.work.reused,
            failed=[{"clip": clip.id, "reason": failed[clip.id]} for clip in self.dataset.clips if clip.id in failed],
            kept=[{"clip": clip, "reason": reason} for clip, reason in kept.items()],
            passed_over=[{"file": file, "reason": reason} for file, reason in self.dataset.passed_over.items()],
            tables=self.dataset.tables,
            stages=self._stages(store or self.store),
            dry_run=self.options.dry_run,
            frames=outcome.slots,
            frames_computed=outcome.computed,
            ran_on=sorted(outcome.ran_on),
            text=store.text_metadata.summary if store and store.text_metadata else None,
            notes=dict(notes),
        )

    def _stages(self, store: Store) -> list[dict[str, Any]]:
        settings = root_settings(store.root) | (self.source.known() if self.with_frames else {})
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
