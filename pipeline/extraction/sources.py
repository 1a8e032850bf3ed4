"""Where a stream's rows come from, and the usual case: videos and an encoder."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from vqa_pipe.pipeline.core.errors import InputError, flag
from vqa_pipe.pipeline.core.hashing import fingerprint
from vqa_pipe.pipeline.core.records import (
    NO_BACKBONE,
    Clip,
    Dataset,
    FrameSettings,
    Precision,
    Preprocess,
    Sampling,
    SamplingRule,
)
from vqa_pipe.pipeline.encoders.encoder import Encoder, find_encoder, find_weights
from vqa_pipe.pipeline.encoders.weights import sha256
from vqa_pipe.pipeline.extraction.inputs import InputFiles, Videos
from vqa_pipe.pipeline.store.format import ClipEntry
from vqa_pipe.pipeline.store.stream import Stream

_OPTION_NAMES = {"weights_sha256": "--weights of SHA-256", "preprocess": "preprocessing", "width": "feature width"}
_LABELS = ("weights_file", "revision")  # they may differ between equal weights
# With no backbone, frames are still decoded and shrunk, which shows damage, stills and black frames.
_THUMBNAIL = Preprocess(32, 32, "box", (), (), squash=True)


class Source(Protocol):
    @property
    def sampling(self) -> Sampling: ...

    @property
    def files(self) -> InputFiles: ...

    @property
    def path(self) -> Path | None:
        """Of the user's weights or features, which the store remembers."""

    def locate(self, dataset: Dataset) -> list[Clip]:
        """The dataset's clips, each with the files and the problem that it has for this stream."""

    def difference(self, stream: Stream, clips: list[Clip]) -> str | None:
        """How the stored stream was made otherwise, as far as that shows without a download or a model."""

    def settings(self) -> FrameSettings:
        """The stream's whole settings. This may fetch the weights."""

    def plan_fingerprint(self, clip: Clip) -> str:
        """A hash of all that decides which rows a clip gives, other than its files' content."""

    def fits(self, entry: ClipEntry, clip: Clip) -> bool:
        """Whether the entry has the rows that the clip needs, if its files are unchanged."""


def first_difference(stored: FrameSettings, wanted: dict[str, Any]) -> str | None:
    for name in (name for name in stored.__struct_fields__ if name in wanted and name not in _LABELS):
        if getattr(stored, name) != wanted[name]:
            if name == "projected":
                return f"was made by an earlier version, without the projection of {stored.backbone}"
            old, new = (
                f"{value[:12]}..." if name == "weights_sha256" else value or 0 if name == "grid" else value
                for value in (getattr(stored, name), wanted[name])
            )
            return f"was made with {_OPTION_NAMES.get(name, flag(name))} {old}, not {new}"
    return None


def video_plan_fingerprint(clip: Clip, sampling: Sampling) -> str:
    cues = clip.cues if clip.cues and sampling == "midpoints" else ()
    return fingerprint(clip.sources, [(c.start_seconds, c.end_seconds, c.frame_index) for c in cues], clip.frames_fps)


@dataclass
class VideoSource:
    """A `Source`. Its costly settings are worked out only on demand, so a run with nothing to do loads no model."""

    files: Videos
    sampling: Sampling
    rule: SamplingRule
    backbone: str
    precision: Precision
    path: Path | None = None
    # If the weights are those that the store remembers, and not named by this command: what to say when they are gone.
    weights_reminder: str | None = None
    revision: str | None = None  # the one that was asked for, or that the stream was made with
    window_stride: int | None = None  # by default, the model's own
    grid: int | None = None

    @property
    def has_model(self) -> bool:
        return self.backbone != NO_BACKBONE

    @property
    def pinned(self) -> str:
        return f"{self.backbone}@{self.revision}" if self.revision else self.backbone

    @cached_property
    def weights(self) -> Path:
        if self.weights_reminder and not (self.path and self.path.exists()):
            raise InputError(self.weights_reminder)
        return find_weights(self.pinned, self.path)

    @cached_property
    def encoder(self) -> Encoder:
        encoder = find_encoder(self.pinned, self.path and self.weights, self.grid)
        if self.window_stride and not encoder.window:
            raise InputError(f"--window-stride is for video models, and {self.backbone} takes one frame at a time")
        return encoder

    def check(self) -> None:
        """Refuse a model of the wrong name or kind, without fetching its weights."""
        _ = self.has_model and self.encoder

    def locate(self, dataset: Dataset) -> list[Clip]:
        return [clip.requiring_subtitles() for clip in dataset.clips] if self.sampling == "midpoints" else dataset.clips

    def difference(self, stream: Stream, clips: list[Clip]) -> str | None:
        if difference := first_difference(stream.settings, self._chosen()):
            return difference
        is_other_revision = self.revision not in (None, stream.settings.revision)
        if not self.weights_reminder and (self.path or stream.settings.weights_file or is_other_revision):
            return first_difference(stream.settings, {"weights_sha256": sha256(self.weights)})
        return None

    def settings(self) -> FrameSettings:
        if not self.has_model:
            return FrameSettings(**self._chosen(), width=0, weights_sha256="", weights_file=None, preprocess=_THUMBNAIL)
        encoder = self.encoder
        chosen: dict[str, Any] = {"window_stride": encoder.window_stride, **self._chosen()}
        return FrameSettings(
            **chosen,
            revision=encoder.revision,
            window=encoder.window,
            projected=encoder.projected,
            text_tower=encoder.text_tower,
            preprocess=encoder.preprocess,
            width=encoder.width,  # this may refuse the model, so it comes before the weights are downloaded
            weights_sha256=sha256(self.weights),
            weights_file=self.path.name if self.path else None,
        )

    def _chosen(self) -> dict[str, Any]:
        sampling = {"sampling": self.sampling, "frames": self.rule.steps, "fps": self.rule.fps}
        stride = {"window_stride": self.window_stride} if self.window_stride else {}
        return sampling | stride | {"backbone": self.backbone, "grid": self.grid, "precision": self.precision}

    def plan_fingerprint(self, clip: Clip) -> str:
        return video_plan_fingerprint(clip, self.sampling)

    def fits(self, entry: ClipEntry, clip: Clip) -> bool:
        return entry.plan == self.plan_fingerprint(clip)
