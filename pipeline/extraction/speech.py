"""`extract --transcribe`: which clips need a transcript, and the dataset with its transcripts as cues."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.hub import model_folder, revision_of
from vqa_pipe.pipeline.core.records import Clip, Cue, Dataset, FrameSettings
from vqa_pipe.pipeline.encoders.pretrained import read_config, title
from vqa_pipe.pipeline.encoders.weights import sha256
from vqa_pipe.pipeline.extraction.sources import VideoSource
from vqa_pipe.pipeline.extraction.survey import Survey
from vqa_pipe.pipeline.media.names import ANIMATION_SUFFIXES, VIDEO_SUFFIXES, suffix
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.store.stream import Stream

# Until a clip is transcribed, this stands for its cues, so that the plan counts all the work that they will bring.
_PENDING = (Cue(0, 0, "..."),)


@dataclass
class SpeechSource(VideoSource):
    """The `Source` of the stream `SPEECH`. Its backbone is the speech model."""

    language: str | None = None

    @cached_property
    def weights(self) -> Path:
        return model_folder(str(self.path or self.pinned))

    def check(self) -> None:
        folder = model_folder(str(self.path or self.pinned), weights=False)
        if (kind := read_config(folder).model_type) != "whisper":
            raise InputError(f"--transcribe {title(folder)} is not a Whisper model (its type is {kind})")

    def difference(self, stream: Stream, clips: list[Clip]) -> str | None:
        difference = super().difference(stream, clips)
        return difference and difference.replace("--backbone", "--transcribe").replace("--weights", "a model")

    def settings(self) -> FrameSettings:
        self.check()
        return FrameSettings(
            **self._chosen(),
            revision=revision_of(self.weights),
            weights_sha256=sha256(self.weights),
            weights_file=self.path.name if self.path else None,
            preprocess=None,
            width=0,
        )

    def plan_fingerprint(self, clip: Clip) -> str:
        return self.language or ""


def needing_transcripts(clips: list[Clip], store: Store, overwrite: bool) -> list[Clip]:
    """Those without subtitles that can have sound. Subtitles whose file has gone give way only under --overwrite."""
    entries = (item for name in ([] if overwrite else store.streams) for item in store.stream(name).entries.items())
    subtitled = {clip_id for clip_id, entry in entries if any(entry.captions) and not entry.transcribed_by}
    return [
        clip
        for clip in clips
        if not (clip.has_subtitles or clip.subtitle_problem or clip.id in subtitled)
        and len(clip.sources) == 1
        and suffix(clip.sources[0]) in VIDEO_SUFFIXES - {".gif", *ANIMATION_SUFFIXES}
    ]


def with_transcripts(dataset: Dataset, clips: list[Clip], stream: Stream, survey: Survey, model: str) -> Dataset:
    """`clips` are those that need a transcript, and `survey` has what is not yet written to their stream."""
    entries, pending = survey.entries_after(stream.entries), {clip.id for clip in survey.todo}
    failures, changed = stream.failures | survey.failed, {}
    for clip in clips:
        if clip.id in pending or clip.id in entries:
            cues = _PENDING if clip.id in pending else stream.read(entries[clip.id])[1].transcript
            changed[clip.id] = replace(clip, cues=cues, transcribed_by=model)
        elif clip.id in failures:
            changed[clip.id] = replace(clip, subtitle_problem=failures[clip.id])
    silent = Counter({"clips in which no speech was found": sum(clip.cues == () for clip in changed.values())})
    return replace(dataset, clips=[changed.get(clip.id, clip) for clip in dataset.clips], notes=dataset.notes + silent)
