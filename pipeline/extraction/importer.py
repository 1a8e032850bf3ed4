"""`extract --features`: rows from feature files, in place of decoding and a backbone."""

import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from msgspec.structs import replace

from vqa_pipe.pipeline.core.errors import ClipError, InputError
from vqa_pipe.pipeline.core.records import UNNAMED_IMPORT, Clip, Dataset, FrameSettings, Slots
from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.extraction.feature_files import FeatureFiles
from vqa_pipe.pipeline.extraction.origin import conflict
from vqa_pipe.pipeline.extraction.settings import new_root
from vqa_pipe.pipeline.extraction.survey import Survey
from vqa_pipe.pipeline.extraction.task import PART_BYTES, Outcome, Task
from vqa_pipe.pipeline.media.sampling import Timeline, choose_frames
from vqa_pipe.pipeline.store.format import ClipEntry, FailedEntry, StoreMetadata
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.store.writer import Computed

_SAMPLED_CLIPS = 50


class Importer:
    """Stands where a `FrameRequest`, the survey and the engine do when frames are computed."""

    def __init__(
        self, files: FeatureFiles, manifest: Manifest, dataset: Dataset, steps: int | None, name: str | None
    ) -> None:
        """`name` is that of the model that made the features."""
        self._files, self._manifest, self._steps, self._is_named = files, manifest, steps, bool(name)
        self._backbone = f"imported as {name}" if name else UNNAMED_IMPORT + files.path.name
        self._contents: dict[str | None, str | None] = {None: None}
        keys = {question.clips[0]: question.video_key for question in dataset.questions}
        stems = Counter(_stem(clip.id) for clip in dataset.clips)
        self._names = {
            clip: files.find([clip, keys.get(clip), f"v_{clip}", _stem(clip) if stems[_stem(clip)] == 1 else None])
            for clip in (clip.id for clip in dataset.clips)
        }
        if not any(self._names.values()):
            example = f"it names a clip {files.names[0]!r}, and the dataset {dataset.clips[0].id!r}"
            raise InputError(f"--features {files.path} has none of this dataset's clips: {example}")

    @cached_property
    def _settings(self) -> dict[str, Any]:
        """Width and number type are the files'. So is the number of steps, if none is given and all clips agree."""
        shapes = []
        for name in self._files.names[:: max(1, len(self._files.names) // _SAMPLED_CLIPS)]:
            with suppress(ClipError), self._files.array(name) as array:
                shapes.append((*array.shape, array.dtype.itemsize))
        if not shapes:
            raise InputError(f"--features {self._files.path} holds no floating-point arrays of [frames, width]")
        rows, widths, sizes = zip(*shapes, strict=True)
        steps = self._steps or (rows[0] if len(set(rows)) == 1 < len(rows) else self._manifest.frames)
        return {
            "dataset": self._manifest.name,
            "sampling": self._manifest.sampling,
            "frames": steps if self._manifest.sampling == "uniform" else None,
            "weights_sha256": "",
            "preprocess": None,
            "precision": "auto" if max(sizes) == 2 else "fp32",
            "width": Counter(widths).most_common(1)[0][0],
        }

    def known(self) -> dict[str, Any]:
        return self._settings | {"backbone": self._backbone}

    def root(self) -> StoreMetadata:
        return new_root(self.known(), None)

    def mark(self, clip: Clip) -> str:
        content = self._content(self._names.get(clip.id))
        return f"features:{content}" if content else ""

    def continues(self, store: Store) -> bool:
        """Whether these files may add to an earlier import. If so, they take its name.

        Without a name of their own they must be the files that it was made from, which others may have joined.
        """
        if self._is_named or store.root.settings is None or store.settings.preprocess:
            return True  # comparing the settings decides
        stored = store.entries_with_unlisted()
        shared = [(name, stored[clip]) for clip, name in self._names.items() if name and clip in stored]
        touched = (pair for pair in shared if self._files.stamp(pair[0]) != pair[1].stamp)
        if any(self._content(name) not in (None, entry.content) for name, entry in touched):
            return False
        sample = store.root.origin.sample if store.root.origin and not stored else {}  # an import has just begun
        if any(conflict(mark, self.mark(Clip(clip, ()))) for clip, mark in sample.items()):
            return False
        contents = {entry.content for entry in stored.values()}
        if stored and not shared and contents.isdisjoint(map(self._content, self._files.names)):
            return False
        self._backbone = store.settings.backbone
        return True

    def contents(self, clips: Iterable[Clip]) -> dict[str, str | None]:
        return {clip.id: self._content(self._names[clip.id]) for clip in clips}

    def possible_copies(self, clips: Sequence[Clip], entries: Collection[ClipEntry]) -> dict[str, str | None]:
        return self.contents(clips if entries else ())

    def identities(self, clips: Sequence[Clip], entries: Mapping[str, ClipEntry]) -> dict[str, str]:
        return {clip_id: entry.content for clip_id, entry in entries.items()}

    def _content(self, name: str | None) -> str | None:
        if name is not None and name not in self._contents:
            self._contents[name] = None
            with suppress(ClipError), self._files.array(name) as array:
                self._contents[name] = _hash(np.asarray(array[()]))
        return self._contents[name]

    def survey(self, clips: Sequence[Clip], store: Store) -> Survey:
        found, stored, midpoints = Survey(), store.entries_with_unlisted(), self._manifest.sampling == "midpoints"
        for clip in clips:
            name, entry = self._names[clip.id], stored.get(clip.id)
            problem = (
                (clip.problem if midpoints else None) if name else f"{self._files.path.name} has no features for it"
            )
            stamp = self._files.stamp(name) if name else ""
            if entry and (entry.stamp == stamp or self._content(name) in (None, entry.content)):
                captions = _captions(clip, entry.stop - entry.start) if midpoints else ()
                if name is None or clip.missing or clip.has_lost(entry.captions):
                    found.gone += 1
                elif problem or (midpoints and len(captions) != entry.stop - entry.start):
                    found.kept[clip.id] = problem or _misfit(
                        self._files.source(name), entry.stop - entry.start, captions
                    )
                elif entry.stamp != stamp and self._content(name) is None:
                    found.kept[clip.id] = f"{self._files.source(name)} cannot be read"
                else:
                    entry = replace(entry, stamp=stamp, captions=captions)
                found.reuse(clip.id, entry, store.entries)
            elif problem:
                found.failed[clip.id] = problem
            else:
                found.todo.append(clip)
        strays = {clip_id: entry for clip_id, entry in store.entries.items() if not self._names.get(clip_id)}
        contents = set(self.possible_copies(found.todo, strays.values()).values())
        found.moved = {clip_id for clip_id, entry in strays.items() if entry.content in contents}
        return found

    def _read(self, clip: Clip, settings: FrameSettings) -> Computed | FailedEntry:
        name = self._names[clip.id]
        assert name is not None
        try:
            stamp = self._files.stamp(name)
            with self._files.array(name) as array:
                rows = np.asarray(array[()])
        except ClipError as error:
            return FailedEntry(str(error))
        source, indices = self._files.source(name), list(range(len(rows)))
        captions = () if settings.frames else _captions(clip, len(rows))
        if settings.frames:
            timeline = Timeline(np.full(len(rows), np.nan), np.nan)
            indices = [index for _, index in choose_frames(clip, [timeline], settings.frames)]
        elif len(rows) != len(captions):
            return FailedEntry(_misfit(source, len(rows), captions))
        with np.errstate(over="ignore"):
            features = rows[indices].astype(settings.dtype)
        if features.shape[1] != settings.width:
            return FailedEntry(f"{source} is {features.shape[1]} wide, where the other clips are {settings.width}")
        if not np.isfinite(features).all():
            return FailedEntry(f"{source} has values that are not finite")
        if not features.any(axis=1).all():
            return FailedEntry(
                f"{source} has rows of zeros, which other tools write for frames that they could not read"
            )
        slots = Slots((source,), (0,) * len(indices), tuple(indices), (None,) * len(indices))
        return Computed(features, slots, captions, "", stamp, _hash(rows))

    def run(self, task: Task, advance: Callable[[int], None]) -> Outcome:
        settings, outcome, size = task.writer.root.settings, Outcome(), 0
        part: dict[str, Computed | FailedEntry] = {}
        assert settings is not None
        for clip in task.clips:
            if isinstance(read := self._read(clip, settings), FailedEntry):
                outcome.failed[clip.id] = read.reason
                part |= {clip.id: read} if task.records(clip.id, read.reason) else {}
            else:
                part[clip.id], size = read, size + read.features.nbytes
                outcome.add(Outcome(extracted=1, slots=len(read.features)))
                advance(len(read.features))
            if part and (size >= PART_BYTES or clip is task.clips[-1]):
                task.writer.write(part)
                part, size = {}, 0
        return outcome

    def close(self) -> None:
        self._files.close()


def _hash(rows: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(rows.tobytes())


def _captions(clip: Clip, rows: int) -> tuple[str, ...]:
    """Blank lines past the last scene are no captions."""
    return clip.captions if any(clip.captions[rows:]) else clip.captions[:rows]


def _misfit(source: str, rows: int, captions: Sequence[str]) -> str:
    return f"{source} has {rows} rows for {len(captions)} captions; or give --sampling uniform"


def _stem(clip_id: str) -> str:
    return posixpath.splitext(posixpath.basename(clip_id))[0]
