"""`extract --features`: rows from feature files, in place of decoding and a backbone."""

import posixpath
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from msgspec.structs import replace

from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.errors import ClipError, InputError
from vqa_pipe.pipeline.exchange.sources import FeatureFiles
from vqa_pipe.pipeline.records import Clip, Dataset, FrameSettings, Slots
from vqa_pipe.pipeline.run.settings import new_root
from vqa_pipe.pipeline.run.survey import Survey
from vqa_pipe.pipeline.run.task import PART_BYTES, Outcome, Task
from vqa_pipe.pipeline.store.format import Done, Failed, Root
from vqa_pipe.pipeline.store.writer import Computed
from vqa_pipe.pipeline.video.sampling import Timeline, choose_frames

_SAMPLED_CLIPS = 50


class Importer:
    """Stands where a `FrameRequest`, the survey and the engine do when frames are computed."""

    def __init__(self, files: FeatureFiles, manifest: Manifest, steps: int | None) -> None:
        self._files, self._manifest, self._steps = files, manifest, steps
        self._names: dict[str, str | None] = {}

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
            "backbone": f"imported from {self._files.path.name}",
            "weights_sha256": "",
            "preprocess": None,
            "precision": "auto" if max(sizes) == 2 else "fp32",
            "width": Counter(widths).most_common(1)[0][0],
        }

    def known(self) -> dict[str, Any]:
        return self._settings

    def root(self) -> Root:
        return new_root(self._settings, None)

    def survey(self, dataset: Dataset, clips: Sequence[Clip], entries: Mapping[str, Done]) -> Survey:
        keys = {question.clips[0]: question.video_key for question in dataset.questions}
        stems = Counter(_stem(clip.id) for clip in dataset.clips)
        found, settings = Survey(), self.root().settings
        assert settings is not None
        for clip in clips:
            names = [clip.id, keys.get(clip.id), f"v_{clip.id}", _stem(clip.id) if stems[_stem(clip.id)] == 1 else None]
            name = self._names[clip.id] = self._files.find(names)
            entry = entries.get(clip.id)
            captions = clip.captions if settings.sampling == "midpoints" else ()
            if entry and (name is None or (clip.missing and clip.sources)):
                found.reused += 1
                found.gone += 1
            elif name is None:
                found.failed[clip.id] = f"{self._files.path.name} has no features for it"
            elif clip.problem and settings.sampling == "midpoints":
                found.failed[clip.id] = clip.problem
            elif entry and (entry.stamp, entry.captions) == (self._files.stamp(name), captions):
                found.reused += 1
            elif entry and isinstance(now := self._read(clip, settings), Computed) and now.content == entry.content:
                found.amended[clip.id] = replace(entry, stamp=now.stamp, captions=captions)
                found.reused += 1
            else:
                found.todo.append(clip)
        if clips and not any(self._names.values()):
            example = f"it names a clip {self._files.names[0]!r}, and the dataset {clips[0].id!r}"
            raise InputError(f"--features {self._files.path} has none of this dataset's clips: {example}")
        return found

    def _read(self, clip: Clip, settings: FrameSettings) -> Computed | Failed:
        name = self._names[clip.id]
        assert name is not None
        try:
            stamp = self._files.stamp(name)
            with self._files.array(name) as array:
                rows = np.asarray(array[()])
        except ClipError as error:
            return Failed(str(error))
        source, indices = self._files.source(name), list(range(len(rows)))
        captions = () if settings.frames else clip.captions
        if settings.frames:
            timeline = Timeline(np.full(len(rows), np.nan), np.nan)
            indices = [index for _, index in choose_frames(clip, [timeline], settings.frames)]
        elif len(rows) != len(captions):
            return Failed(f"{source} has {len(rows)} rows for {len(captions)} captions; or give --sampling uniform")
        with np.errstate(over="ignore"):
            features = rows[indices].astype(settings.dtype)
        if features.shape[1] != settings.width:
            return Failed(f"{source} is {features.shape[1]} wide, where the other clips are {settings.width}")
        if not np.isfinite(features).all():
            return Failed(f"{source} has values that are not finite")
        if not features.any(axis=1).all():
            return Failed(f"{source} has rows of zeros, which other tools write for frames that they could not read")
        slots = Slots((source,), (0,) * len(indices), tuple(indices), (None,) * len(indices))
        return Computed(features, slots, captions, "", stamp, xxhash.xxh3_64_hexdigest(rows.tobytes()))

    def run(self, task: Task, advance: Callable[[int], None]) -> Outcome:
        settings, outcome, size = task.writer.root.settings, Outcome(), 0
        part: dict[str, Computed | Failed] = {}
        assert settings is not None
        for clip in task.clips:
            if isinstance(read := self._read(clip, settings), Failed):
                outcome.failed[clip.id] = read.reason
                part |= {} if task.known_failures.get(clip.id) == read.reason else {clip.id: read}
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


def _stem(clip_id: str) -> str:
    return posixpath.splitext(posixpath.basename(clip_id))[0]
