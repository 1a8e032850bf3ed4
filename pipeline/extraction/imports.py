"""`extract --features`: rows from feature files, in place of decoding and an encoder."""

import posixpath
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import asdict, replace

from vqa_pipe.pipeline.core.errors import ClipError, InputError, cause
from vqa_pipe.pipeline.core.records import NAMED_IMPORT, UNNAMED_IMPORT, Clip, Dataset, FrameSettings, Sampling, Slots
from vqa_pipe.pipeline.extraction.feature_files import SHAPES, FeatureFiles, array_hash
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
    grid: int | None = None  # as the command gave it; the arrays themselves decide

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
        settings = self.stored or self._settings_of_arrays()
        if self.grid not in (None, settings.grid or 0):
            raise InputError(
                f"the imported rows are {list(settings.row_shape)}, and are stored as they are: leave out --grid"
            )
        return replace(settings, sampling=self.sampling, frames=self.steps)

    def _settings_of_arrays(self) -> FrameSettings:
        """The shape and the number type are those of a sample of the arrays."""
        sources, found = list(self.files.sources.values()), []
        for source in sources[:: max(1, len(sources) // _SAMPLED_ARRAYS)]:
            with suppress(ClipError), self.files.array(source) as array:
                found.append((_width_last(np.asarray(array[:1])).shape[1:], array.dtype.itemsize))
        if not found or not self.path:
            raise InputError(f"--features {self.path} holds no floating-point arrays of {SHAPES}")
        shapes, sizes = zip(*found, strict=True)
        shape: tuple[int, ...] = Counter(shapes).most_common(1)[0][0]
        return FrameSettings(
            sampling=self.sampling,
            frames=self.steps,
            backbone=NAMED_IMPORT + self.name if self.name else UNNAMED_IMPORT + self.path.name,
            grid=shape[0] if len(shape) > 1 else None,
            weights_sha256="",
            weights_file=None,
            preprocess=None,
            precision="auto" if max(sizes) == 2 else "fp32",
            width=shape[-1],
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
            if (settings.frames or len(array)) > (most := settings.rule.most_slots):
                raise ClipError(f"{source} gives more than the limit of {most:,} rows: give fewer --frames")
            rows = np.asarray(array[()])
        if settings.row_per_caption and (captions := _caption_count(clip, len(rows))) != len(rows):
            raise ClipError(f"{source} has {len(rows)} rows for {captions} captions; or give --sampling uniform")
        indices = uniform_indices(len(rows), settings.frames or len(rows))
        with np.errstate(over="ignore"):
            features = _width_last(rows[indices]).astype(settings.dtype)
        if features.shape[1:] != settings.row_shape:
            own, usual = ("x".join(map(str, shape)) for shape in (features.shape[1:], settings.row_shape))
            raise ClipError(f"{source} is {own} wide, where the other clips are {usual}")
        if not np.isfinite(features).all():
            raise ClipError(f"{source} has values that are not finite")
        if not features.reshape(len(features), -1).any(axis=1).all():
            raise ClipError(f"{source} has rows of zeros, which other tools write for frames that they could not read")
        slots = Slots((source,), (0,) * len(indices), tuple(indices), (None,) * len(indices))
        return NewRows.of(features, slots, "", stamp, array_hash(rows))


def _width_last(rows: np.ndarray) -> np.ndarray:
    """PyTorch's models give a grid as [rows, width, N, N]."""
    return np.moveaxis(rows, 1, -1) if rows.ndim == 4 and rows.shape[1] != rows.shape[2] else rows


def _caption_count(clip: Clip, rows: int) -> int:
    """Blank lines past the array's last row are not counted."""
    return len(clip.captions if any(clip.captions[rows:]) else clip.captions[:rows])


def _stem(clip_id: str) -> str:
    return posixpath.splitext(posixpath.basename(clip_id))[0]
