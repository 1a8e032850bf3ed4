"""Where a stream's rows come from, and the usual case: videos and an encoder."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.hashing import fingerprint
from vqa_pipe.pipeline.core.records import Clip, Dataset, FrameSettings, Precision, Sampling, SamplingRule
from vqa_pipe.pipeline.encoders.encoder import find_encoder, find_weights
from vqa_pipe.pipeline.encoders.weights import sha256
from vqa_pipe.pipeline.extraction.inputs import InputFiles, Videos
from vqa_pipe.pipeline.store.format import ClipEntry
from vqa_pipe.pipeline.store.stream import Stream

_OPTION_NAMES = {"weights_sha256": "--weights of SHA-256", "preprocess": "preprocessing", "width": "feature width"}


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
    for name in (name for name in stored.__struct_fields__ if name in wanted and name != "weights_file"):
        if getattr(stored, name) != wanted[name]:
            if name == "projected":
                return f"was made by an earlier version, without the projection of {stored.backbone}"
            old, new = (
                f"{value[:12]}..." if name == "weights_sha256" else value
                for value in (getattr(stored, name), wanted[name])
            )
            return f"was made with {_OPTION_NAMES.get(name, f'--{name}')} {old}, not {new}"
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

    @cached_property
    def weights(self) -> Path:
        if self.weights_reminder and not (self.path and self.path.is_file()):
            raise InputError(self.weights_reminder)
        return find_weights(self.backbone, self.path)

    def locate(self, dataset: Dataset) -> list[Clip]:
        return [clip.requiring_subtitles() for clip in dataset.clips] if self.sampling == "midpoints" else dataset.clips

    def difference(self, stream: Stream, clips: list[Clip]) -> str | None:
        if difference := first_difference(stream.settings, self._chosen()):
            return difference
        if not self.weights_reminder and (self.path or stream.settings.weights_file):
            return first_difference(stream.settings, {"weights_sha256": sha256(self.weights)})
        return None

    def settings(self) -> FrameSettings:
        encoder = find_encoder(self.backbone)
        return FrameSettings(
            **self._chosen(),
            projected=encoder.projected,
            width=encoder.width,  # this may refuse the model, so it comes before any download
            weights_sha256=sha256(self.weights),
            weights_file=self.path.name if self.path else None,
            preprocess=encoder.preprocess,
        )

    def _chosen(self) -> dict[str, Any]:
        sampling = {"sampling": self.sampling, "frames": self.rule.steps, "fps": self.rule.fps}
        return sampling | {"backbone": self.backbone, "precision": self.precision}

    def plan_fingerprint(self, clip: Clip) -> str:
        return video_plan_fingerprint(clip, self.sampling)

    def fits(self, entry: ClipEntry, clip: Clip) -> bool:
        return entry.plan == self.plan_fingerprint(clip)
