"""Planning one stream: whether it goes on or is replaced, and which of its clips need work."""

from dataclasses import dataclass

from msgspec.structs import asdict, replace

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.hashing import fingerprint
from vqa_pipe.pipeline.core.records import SPEECH, Clip, Dataset, TextModel
from vqa_pipe.pipeline.datasets.layout import require
from vqa_pipe.pipeline.extraction.imports import ImportSource
from vqa_pipe.pipeline.extraction.parts import Stored
from vqa_pipe.pipeline.extraction.request import Request, stream_title
from vqa_pipe.pipeline.extraction.sentences import text_tower
from vqa_pipe.pipeline.extraction.sources import Source, VideoSource, first_difference
from vqa_pipe.pipeline.extraction.survey import Survey, survey
from vqa_pipe.pipeline.extraction.text import StreamEntries
from vqa_pipe.pipeline.store.format import StreamMetadata, parts_prefix
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.store.stream import Stream

MOST_REPLACED = 100


@dataclass(frozen=True)
class StreamPlan:
    source: Source
    stream: Stream  # what it starts from, which is nothing if it is new or is being replaced
    metadata: StreamMetadata | None  # None in a dry run of a new stream, which fetches no weights
    survey: Survey
    outdated: int = 0  # clips that need computing, in a stream that this command does not compute

    def entries_after(self) -> StreamEntries:
        """What the stream will hold before any clip is computed."""
        entries = self.survey.entries_after(self.stream.entries)
        return StreamEntries(
            self.stream.name, self.source.sampling, isinstance(self.source, ImportSource), entries, self._tower()
        )

    def _tower(self) -> TextModel | None:
        if self.metadata:
            return text_tower(self.metadata)
        has_tower = isinstance(self.source, VideoSource) and self.source.has_model and self.source.encoder.text_tower
        return TextModel("", "") if has_tower else None  # a dry run needs only to know that there is one

    def stored(self, clip: Clip) -> Stored:
        return Stored(self.stream.failures.get(clip.id), clip.id in self.survey.protected)


def plan_stream(
    dataset: Dataset, store: Store, request: Request, name: str, clips: list[Clip], own: list[Clip]
) -> StreamPlan:
    """`clips` are the dataset's, as the stream's source has located them. This command works on `own` of them."""
    if name not in request.computed:
        return _plan_amendments(dataset, store, request, name, own)
    source, options, stored = request.sources[name], request.options, store.stream_metadata.get(name)
    nothing = Stream(store.files, name, None)
    stream = store.stream(name) if stored else nothing
    if stored and _is_to_be_replaced(store, name, source.difference(stream, clips), options.overwrite):
        stream = nothing
    if isinstance(source, VideoSource) and not any(store.stream(other).entries for other in store.streams):
        require(request.root, dataset.videos or request.manifest.layout.videos)
    found, metadata = survey(source, own, stream), stream.metadata

    if (found.todo or not metadata) and not options.dry_run:
        settings = source.settings()  # the published weights or preprocessing may have changed too
        difference = first_difference(metadata.settings, asdict(settings)) if metadata else None
        if _is_to_be_replaced(store, name, difference, options.overwrite, advice=""):
            stream, metadata, found = nothing, None, survey(source, own, nothing)
        # Commands that start at once agree on this name, and parts that were made in any other way never join it.
        first = next((clip.sources for clip in clips if clip.sources and settings.is_unnamed_import), ())
        group = fingerprint(settings.fingerprint, stored and stored.parts, source.files.quick_hash(first))
        metadata = metadata or StreamMetadata(settings=settings, parts=f"{parts_prefix(name)}parts-{group}")
    found.unlist(dataset, stream)

    newly_transcribed = found.protected & {clip.id for clip in found.todo if clip.transcribed_by}
    if (count := len(found.replaced(stream.entries) - newly_transcribed)) > MOST_REPLACED and not options.overwrite:
        raise InputError(
            f"{count:,} clips in {stream_title(store, name)} differ from those under {request.root}: "
            "check --root, or give --overwrite to replace them"
        )
    if options.overwrite and found.failed and not (found.todo or found.reused):
        clip, reason = next(iter(found.failed.items()))
        raise InputError(f"no clip under {request.root} can be extracted, so nothing is overwritten ({clip}: {reason})")
    return StreamPlan(source, stream, metadata and replace(metadata, source=source.path and str(source.path)), found)


def _plan_amendments(dataset: Dataset, store: Store, request: Request, name: str, clips: list[Clip]) -> StreamPlan:
    """A stream that the command does not compute still follows renamed videos and reworded subtitles."""
    source, stream = request.sources[name], store.stream(name)
    if difference := first_difference(stream.settings, {"sampling": source.sampling}):
        raise InputError(f"{stream_title(store, name)} {difference}: give the same, or extract without --stages")
    found = survey(source, clips, stream)
    amendments = Survey(amended=found.amended, moved=found.moved)
    amendments.unlist(dataset, stream)
    return StreamPlan(source, stream, stream.metadata, amendments, len(found.replaced(stream.entries)))


def _is_to_be_replaced(
    store: Store, name: str, difference: str | None, overwrite: bool, advice: str = "give the same, "
) -> bool:
    if difference and not overwrite:
        other = "--out" if name == SPEECH else "--stream or --out"
        raise InputError(
            f"{stream_title(store, name)} {difference}: {advice}name another {other}, or give --overwrite to replace it"
        )
    return bool(difference)
