"""`extract --features`: rows from feature files, in place of decoding and an encoder."""

import posixpath
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import asdict, replace

from vqa_pipe.pipeline.core import limits
from vqa_pipe.pipeline.core.errors import ClipError, InputError, cause
from vqa_pipe.pipeline.core.records import NAMED_IMPORT, UNNAMED_IMPORT, Clip, Dataset, FrameSettings, Sampling, Slots
from vqa_pipe.pipeline.extraction.feature_files import FeatureFiles, array_hash
from vqa_pipe.pipeline.extraction.origin import conflict
from vqa_pipe.pipeline.extraction.sources import first_difference
from vqa_pipe.pipeline.media.sampling import uniform_indices
from vqa_pipe.pipeline.store.format import ClipEntry
from vqa_pipe.pipeline.store.stream import Stream
from vqa_pipe.pipeline.store.writer import NewRows

_SAMPLED_ARRAYS = 50


@dataclass
class ImportSource:
    """A `Source`. `stored` has the stream's settings if its files are those that the store remembers."""

    files: FeatureFiles
    sampling: Sampling
    steps: int | None
    name: str | None  # of the model that made the features
    path: Path | None
    stored: FrameSettings | None = None
    begun_with: dict[str, str] | None = None  # the store's `Origin.sample`

    def locate(self, dataset: Dataset) -> list[Clip]:
        keys = {question.clips[0]: question.video_key for question in dataset.questions}
        stems, sources, clips = Counter(_stem(clip.id) for clip in dataset.clips), self.files.sources, []
        for clip in dataset.clips:
            names = clip.id, keys.get(clip.id), f"v_{clip.id}", _stem(clip.id) if stems[_stem(clip.id)] == 1 else None
            if source := next((sources[name] for name in names if name in sources), None):
                problem = clip.requiring_subtitles().problem if self.sampling == "midpoints" else None
                clips.append(replace(clip, sources=(source,), problem=problem))
            else:
                problem = f"{self.path.name if self.path else 'the import'} has no features for it"
                clips.append(replace(clip, sources=(), problem=problem, missing=True))
        if not self.stored and not any(clip.sources for clip in clips):
            example = f"it names a clip {next(iter(sources))!r}, and the dataset {dataset.clips[0].id!r}"
            raise InputError(f"--features {self.path} has none of this dataset's clips: {example}")
        return clips

    def difference(self, stream: Stream, clips: list[Clip]) -> str | None:
        wanted = asdict(self.settings())
        if not self.name and stream.settings.is_import:
            if not self._continues(stream, clips):
                self.stored = None  # under --overwrite, the new arrays give the settings
                return (
                    f"was imported from other files than {self.path}, and features of two models must not mix "
                    "(imports from one model can share a stream if each is given the same --features-name)"
                )
            self.stored = replace(self.settings(), backbone=stream.settings.backbone)
            del wanted["backbone"]
        return first_difference(stream.settings, wanted)

    def _continues(self, stream: Stream, clips: list[Clip]) -> bool:
        """Whether these are the files that the stream was made from. Others may have joined them since."""
        stored, present = stream.entries_with_unlisted(), {clip.id: clip for clip in clips if clip.sources}
        if not stored:  # an import has just begun
            pairs = ((mark, present[clip]) for clip, mark in (self.begun_with or {}).items() if clip in present)
            return not any(conflict(mark, self.files.quick_hash(clip.sources)) for mark, clip in pairs)
        shared = [present[clip] for clip in stored.keys() & present.keys()]
        touched = self.files.contents(clip for clip in shared if self._stamp(clip) != stored[clip.id].stamp)
        if any(content not in (None, stored[clip].content) for clip, content in touched.items()):
            return False
        if shared or not self.files.sources:
            return True
        everything = self.files.contents(Clip(source, (source,)) for source in self.files.sources.values())
        return not {entry.content for entry in stored.values()}.isdisjoint(everything.values())

    def _stamp(self, clip: Clip) -> str | None:
        with suppress(OSError):
            return self.files.stamp(clip.sources)
        return None

    def settings(self) -> FrameSettings:
        """The width and the number type are those of a sample of the arrays."""
        if self.stored:
            return replace(self.stored, sampling=self.sampling, frames=self.steps)
        sources, shapes = list(self.files.sources.values()), []
        for source in sources[:: max(1, len(sources) // _SAMPLED_ARRAYS)]:
            with suppress(ClipError), self.files.array(source) as array:
                shapes.append((array.shape[1], array.dtype.itemsize))
        if not shapes or not self.path:
            raise InputError(f"--features {self.path} holds no floating-point arrays of [frames, width]")
        widths, sizes = zip(*shapes, strict=True)
        return FrameSettings(
            sampling=self.sampling,
            frames=self.steps,
            backbone=NAMED_IMPORT + self.name if self.name else UNNAMED_IMPORT + self.path.name,
            weights_sha256="",
            weights_file=None,
            preprocess=None,
            precision="auto" if max(sizes) == 2 else "fp32",
            width=Counter(widths).most_common(1)[0][0],
        )

    def plan_fingerprint(self, clip: Clip) -> str:
        return ""

    def fits(self, entry: ClipEntry, clip: Clip) -> bool:
        return self.sampling != "midpoints" or _caption_count(clip, entry.rows) == entry.rows

    def read(self, clip: Clip, settings: FrameSettings) -> NewRows:
        """The clip's rows as the stream stores them. It raises `ClipError` if they cannot be trusted."""
        (source,) = clip.sources
        try:
            stamp = self.files.stamp(clip.sources)
        except OSError as error:
            raise ClipError(f"{source}: {cause(error)}") from None
        with self.files.array(source) as array:
            if not settings.frames and len(array) > limits.SLOTS_PER_CLIP:
                raise ClipError(f"{source} has more than the limit of {limits.SLOTS_PER_CLIP:,} rows: give --frames")
            rows = np.asarray(array[()])
        if settings.row_per_caption and (captions := _caption_count(clip, len(rows))) != len(rows):
            raise ClipError(f"{source} has {len(rows)} rows for {captions} captions; or give --sampling uniform")
        indices = uniform_indices(len(rows), settings.frames or len(rows))
        with np.errstate(over="ignore"):
            features = rows[indices].astype(settings.dtype)
        if features.shape[1] != settings.width:
            raise ClipError(f"{source} is {features.shape[1]} wide, where the other clips are {settings.width}")
        if not np.isfinite(features).all():
            raise ClipError(f"{source} has values that are not finite")
        if not features.any(axis=1).all():
            raise ClipError(f"{source} has rows of zeros, which other tools write for frames that they could not read")
        slots = Slots((source,), (0,) * len(indices), tuple(indices), (None,) * len(indices))
        return NewRows.of(features, slots, "", stamp, array_hash(rows))


def _caption_count(clip: Clip, rows: int) -> int:
    """Blank lines past the array's last row are not counted."""
    return len(clip.captions if any(clip.captions[rows:]) else clip.captions[:rows])


def _stem(clip_id: str) -> str:
    return posixpath.splitext(posixpath.basename(clip_id))[0]
