"""The plain records that pass between stages."""

import math
from collections import Counter
from typing import Any, Literal, TypedDict

from msgspec import Struct, field
from msgspec.structs import replace

from vqa_pipe.pipeline.core import limits
from vqa_pipe.pipeline.core.hashing import fingerprint

Sampling = Literal["midpoints", "uniform", "rate"]
Split = Literal["train", "val", "test"]
Precision = Literal["auto", "fp32", "int8"]
Decoder = Literal["pyav", "decord"]
DEFAULT_STREAM = "frames"
SPEECH = "_speech"  # the stream that holds transcripts; it has no rows, and no user's stream can have its name
NO_BACKBONE = "none"
STREAM_NAME = r"^[a-z0-9][a-z0-9_-]{0,39}\Z"  # it names a folder, also where letter case makes no difference
# How the `backbone` of imported features begins, with --features-name and without it.
NAMED_IMPORT, UNNAMED_IMPORT = "imported as ", "imported from "


class ClipProblem(TypedDict):
    clip: str
    reason: str


def clip_problems(reasons: dict[str, str]) -> list[ClipProblem]:
    return [{"clip": clip, "reason": reason} for clip, reason in reasons.items()]


class Cue(Struct, frozen=True, gc=False):
    """A caption and when it is shown, in the clip's own time."""

    start_seconds: float
    end_seconds: float
    text: str
    frame_index: int | None = None  # the midpoint's frame, where the dataset's own table gives it

    @property
    def midpoint_seconds(self) -> float:
        return (self.start_seconds + self.end_seconds) / 2


class Track(Struct, frozen=True, gc=False):
    """What was found of subtitles inside a video, kept so that the video need not be read for them again."""

    stamp: str  # of the video's size and time
    language: str | None  # as it was asked for
    cues: tuple[Cue, ...] | None  # None if it has no track


class Clip(Struct, frozen=True, gc=False):
    """A clip as the dataset describes it, before any video is opened."""

    id: str
    sources: tuple[str, ...]  # files or folders of frames under the root, in playing order
    cues: tuple[Cue, ...] | None = None  # by start time; None where no subtitles were found
    scene_captions: tuple[str, ...] | None = None  # in place of cues: one caption for each source
    frame_count: int | None = None  # the number of frames that the cues' frame indices assume
    frames_fps: float | None = None  # the rate of a folder of frames
    problem: str | None = None  # why it cannot be extracted
    subtitle_problem: str | None = None  # why its subtitles cannot be used; only midpoint sampling needs them
    missing: bool = False  # the problem is that a file is not there
    track: Track | None = None
    transcribed_by: str | None = None  # the model that made its cues from speech

    @property
    def captions(self) -> tuple[str, ...]:
        """The caption of each slot under midpoint sampling, if the video outlasts its cues."""
        return self.scene_captions or tuple(cue.text for cue in self.cues or ()) or ("",)

    @property
    def has_subtitles(self) -> bool:
        return self.cues is not None or self.scene_captions is not None

    def requiring_subtitles(self) -> "Clip":
        """The clip as midpoint sampling sees it, for which a problem with the subtitles is a problem with the clip."""
        return replace(self, problem=self.problem or self.subtitle_problem) if self.subtitle_problem else self


class Question(Struct, frozen=True, gc=False, kw_only=True, omit_defaults=True):
    id: str
    clips: tuple[str, ...]  # the story is these clips, joined in order
    text: str
    options: tuple[str, ...] = ()
    answer: int | str | None = None  # an option's index from 0, a count, or a word; None if unlabelled
    split: Split
    task: str
    type: str | None = None
    origin: str = ""  # the annotation file that it came from
    video_key: str | None = None  # the dataset's own number for the clip
    start: float | None = None  # the span that it asks about, in seconds
    end: float | None = None
    fields: dict[str, Any] = {}  # the table's other fields, by their names in lower case

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def span(self) -> tuple[float, float] | None:
        if self.start is None and self.end is None:
            return None
        return self.start or 0, math.inf if self.end is None else self.end


class Dataset(Struct):
    """What a reader found on disk."""

    clips: list[Clip] = []
    questions: list[Question] = []
    notes: Counter[str] = field(default_factory=Counter)  # what was left out or assumed, and how often
    split_by_us: set[str] = set()  # the ids of the questions whose split the tables do not give
    test_is_fixed: bool = False  # those are only divided into train and val, and never join the test questions
    videos: str | None = None  # the folder of its videos, if that is not the manifest's
    tables: list[str] = []  # how each file of questions was understood
    passed_over: dict[str, str] = {}  # the reason for each file under the root that was not read


class Preprocess(Struct, frozen=True, omit_defaults=True):
    """A backbone's published way from a picture to its input. Fingerprints cover it, so new fields need defaults."""

    resize: int  # the short side, in pixels
    crop: int
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    squash: bool  # resize both sides, whatever their ratio
    squash_width: int | None = None  # the width to resize to, if it is not the height
    resizer: Literal["pillow", "int16", "aliased"] = "pillow"  # the last two are torch's, in `media.resize`
    round_down: bool = False  # where a crop cannot be centred exactly; otherwise the offset is rounded to even


class SamplingRule(Struct, frozen=True):
    """Which frames to take: at equal steps, at a rate, or with neither, at the captions' midpoints."""

    steps: int | None = None
    fps: float | None = None
    window: int = 1  # each slot takes this many frames around its own
    window_stride: int = 1
    most_slots: int = limits.SLOTS_PER_CLIP


class FrameSettings(Struct, frozen=True, kw_only=True):
    """All that decides a stream's features. Device and decoder do not."""

    sampling: Sampling
    frames: int | None  # steps for each clip under uniform sampling; None if imported arrays keep their lengths
    fps: float | None = None  # under `rate` sampling
    backbone: str
    revision: str | None = None  # the commit of a model on the Hugging Face Hub
    window: int | None = None  # the frames that a video model takes for each row
    window_stride: int | None = None
    grid: int | None = None  # each row is [grid, grid, width]
    weights_sha256: str
    weights_file: str | None  # its name, if the weights were not the published ones
    preprocess: Preprocess | None  # None for imported features
    precision: Precision
    projected: bool = False  # into the space that an image-text model shares with text
    text_tower: bool = False  # the model also puts sentences into that space
    width: int

    @property
    def fingerprint(self) -> str:
        """Equal for features that were made in the same way. Runs record it, so the way to compute it is fixed."""
        values = self.sampling, self.frames, self.backbone, self.weights_sha256, self.preprocess, self.precision
        window, grid = self.window and (self.window, self.window_stride), self.grid and {"grid": self.grid}
        return fingerprint(*values, self.width, *filter(None, (self.fps, self.projected and "projected", window, grid)))

    @property
    def pinned_backbone(self) -> str:
        """The name that gives this very model again, whatever has since been pushed to its repository."""
        return f"{self.backbone}@{self.revision}" if self.revision else self.backbone

    @property
    def rule(self) -> SamplingRule:
        most_slots = min(limits.SLOTS_PER_CLIP, limits.VALUES_PER_CLIP // max(1, self.row_values))
        return SamplingRule(self.frames, self.fps, self.window or 1, self.window_stride or 1, most_slots)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (self.grid, self.grid, self.width) if self.grid else (self.width,)

    @property
    def row_values(self) -> int:
        return math.prod(self.row_shape)

    @property
    def row_per_caption(self) -> bool:
        return self.sampling == "midpoints"

    @property
    def is_import(self) -> bool:
        return self.preprocess is None

    @property
    def is_unnamed_import(self) -> bool:
        """Nothing says which model made such features, so only the files themselves can show that two are alike."""
        return self.backbone.startswith(UNNAMED_IMPORT)

    @property
    def dtype(self) -> str:
        return "float32" if self.precision == "fp32" else "float16"


class TextModel(Struct, frozen=True):
    """A model that turns sentences into vectors."""

    source: str  # a folder, or `owner/model@revision`
    weights_sha256: str
    precision: Precision = "auto"

    @property
    def identity(self) -> tuple[str, Precision]:
        """Equal for models whose vectors may mix."""
        return self.weights_sha256, self.precision


class VideoStats(Struct, frozen=True, gc=False, omit_defaults=True):
    """What decoding showed of a clip, kept so that mistakes can be spotted without the videos."""

    frames: int
    seconds: float | None
    distinct: int  # of its slots' pictures
    black: int  # slots
    source_seconds: tuple[float, ...] = ()  # the length of each file, in a clip of several


class Slots(Struct, frozen=True, omit_defaults=True):
    """Which frame each row of a clip's features is. The clip's checksum covers this record too."""

    files: tuple[str, ...]
    file_indices: tuple[int, ...]
    frame_indices: tuple[int, ...]
    times: tuple[float | None, ...]  # seconds in its file; None for a folder of frames with no rate
    transcript: tuple[Cue, ...] = ()  # in the stream `SPEECH`, in place of rows
