"""Working out what `extract` must do. Planning reads and checks everything, and changes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import asdict, replace

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.hashing import fingerprint
from vqa_pipe.pipeline.core.records import Clip, Dataset, Sampling
from vqa_pipe.pipeline.datasets.layout import require
from vqa_pipe.pipeline.datasets.splits import with_copies_together
from vqa_pipe.pipeline.executors.place import Place
from vqa_pipe.pipeline.extraction import origin
from vqa_pipe.pipeline.extraction.embedding import ClipToDo
from vqa_pipe.pipeline.extraction.imports import ImportSource
from vqa_pipe.pipeline.extraction.parts import Stored
from vqa_pipe.pipeline.extraction.request import Request, stream_title
from vqa_pipe.pipeline.extraction.sources import Source, VideoSource, first_difference
from vqa_pipe.pipeline.extraction.survey import Survey, survey
from vqa_pipe.pipeline.extraction.text import (
    TextPlan,
    check_no_table_gone,
    stored_corpus,
    vectors_identity,
    wanted_captions,
)
from vqa_pipe.pipeline.store.format import ClipEntry, StoreMetadata, StreamMetadata, parts_prefix
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.store.stream import Stream
from vqa_pipe.pipeline.text.corpus import Corpus

MOST_REPLACED = 100


@dataclass(frozen=True)
class StreamPlan:
    source: Source
    stream: Stream  # what it starts from, which is nothing if it is new or is being replaced
    metadata: StreamMetadata | None  # None in a dry run of a new stream, which fetches no weights
    survey: Survey
    outdated: int = 0  # clips that need computing, in a stream that this command does not compute

    def stored(self, clip: Clip) -> Stored:
        return Stored(self.stream.failures.get(clip.id), clip.id in self.survey.protected)


@dataclass(frozen=True)
class Plan:
    request: Request
    dataset: Dataset
    store: Store  # as it was found; one that holds nothing if there is none, or if it holds another dataset
    metadata: StoreMetadata
    streams: dict[str, StreamPlan]
    text: TextPlan | None
    replaced: StoreMetadata | None = None  # the description of that other dataset

    @cached_property
    def clips_to_embed(self) -> list[ClipToDo]:
        """Each clip once, with all the streams that need it, so that its video is decoded once."""
        todo: dict[str, ClipToDo] = {}
        for name, each in self.streams.items():
            for clip in each.survey.todo if isinstance(each.source, VideoSource) else ():
                todo.setdefault(clip.id, ClipToDo(clip, {})).streams[name] = each.stored(clip)
        return list(todo.values())

    @cached_property
    def place(self) -> Place:
        """Where the clips are embedded. With none, no device is tried and no cluster is started."""
        options = self.request.options
        named = Place(options.scheduler, options.scheduler_file, options.cluster, options.client, cores=options.cores)
        return named.for_tasks(options.device, len(self.clips_to_embed)) if self.clips_to_embed else Place()


def plan(dataset: Dataset, store: Store, request: Request, replaced: StoreMetadata | None = None) -> Plan:
    """What would bring the store up to date. It raises `InputError` if that needs an --overwrite that is not given."""
    corpus = stored_corpus(store)
    if corpus and not request.options.overwrite:
        check_no_table_gone(store.url, corpus.questions, dataset)
    located = {name: source.locate(dataset) for name, source in request.sources.items()}
    streams = {name: _plan_computed(dataset, store, request, name, located[name]) for name in request.computed}
    for name in (name for name in store.streams if name not in streams):
        streams[name] = _plan_other(dataset, store, request, name, located[name])

    first = next(iter(request.computed or request.sources))
    old_id = replaced.dataset_id if replaced else None
    found = origin.describe(
        request.videos.root, located[first], dataset.questions, request.sources[first].files, old_id
    )
    metadata = StoreMetadata(
        dataset=request.manifest.name,
        origin=replace(found, id=store.metadata.dataset_id or found.id),
        options=request.dataset_options,
    )
    text = None
    if "text" in request.options.groups:
        held = [
            StreamEntries(
                name,
                each.source.sampling,
                isinstance(each.source, ImportSource),
                each.survey.entries_after(each.stream.entries),
            )
            for name, each in streams.items()
        ]
        text = plan_text(dataset, store, request, held, corpus)
    return Plan(request, dataset, store, metadata, streams, text, replaced)


def mirrors(store: Store, dataset: Dataset, request: Request) -> bool:
    """Whether the store was made from this dataset, which may have moved."""
    if store.dataset_root == origin.recorded_root(request.videos.root):
        return True
    streams = [store.stream(name) for name in store.streams] or store.selected
    best = max(
        streams, key=lambda stream: (bool(stream.entries) and not stream.settings.is_import, len(stream.entries))
    )
    source = request.sources.get(best.name) or next(iter(request.sources.values()))
    if best.entries and not best.settings.is_import:
        return origin.has_its_clips(store, best, dataset.clips, request.videos)
    return origin.has_its_clips(store, best, source.locate(dataset), source.files)


def _plan_computed(dataset: Dataset, store: Store, request: Request, name: str, clips: list[Clip]) -> StreamPlan:
    source, options, stored = request.sources[name], request.options, store.stream_metadata.get(name)
    nothing = Stream(store.files, name, None)
    stream = store.stream(name) if stored else nothing
    if stored and _is_to_be_replaced(store, name, source.difference(stream, clips), options.overwrite):
        stream = nothing
    if not stream.entries and isinstance(source, VideoSource) and _holds_no_clip(store):
        require(request.root, dataset.videos or request.manifest.layout.videos)
    found, metadata = survey(source, options.own_share(clips), stream), stream.metadata

    if (found.todo or not metadata) and not options.dry_run:
        settings = source.settings()  # the published weights or preprocessing may have changed too
        if metadata and _is_to_be_replaced(
            store, name, first_difference(metadata.settings, asdict(settings)), options.overwrite
        ):
            stream, metadata, found = nothing, None, survey(source, options.own_share(clips), nothing)
        # Commands that start at once agree on this name, and parts that were made in any other way never join it.
        first = next((clip.sources for clip in clips if clip.sources and settings.is_unnamed_import), ())
        group = fingerprint(settings.fingerprint, stored and stored.parts, source.files.quick_hash(first))
        metadata = metadata or StreamMetadata(settings=settings, parts=f"{parts_prefix(name)}parts-{group}")
    found.unlist(dataset, stream)

    if (count := len(found.replaced(stream.entries))) > MOST_REPLACED and not options.overwrite:
        raise InputError(
            f"{count:,} clips in {stream_title(store, name)} differ from those under {request.root}: "
            "check --root, or give --overwrite to replace them"
        )
    if options.overwrite and found.failed and not (found.todo or found.reused):
        clip, reason = next(iter(found.failed.items()))
        raise InputError(f"no clip under {request.root} can be extracted, so nothing is overwritten ({clip}: {reason})")
    return StreamPlan(source, stream, metadata and replace(metadata, source=source.path and str(source.path)), found)


def _holds_no_clip(store: Store) -> bool:
    return not any(store.stream(name).entries for name in store.streams)


def _plan_other(dataset: Dataset, store: Store, request: Request, name: str, clips: list[Clip]) -> StreamPlan:
    """A stream that the command does not compute still follows renamed videos and reworded subtitles."""
    source, stream, options = request.sources[name], store.stream(name), request.options
    if difference := "frames" not in options.groups and first_difference(
        stream.settings, {"sampling": source.sampling}
    ):
        raise InputError(f"{stream_title(store, name)} {difference}: give the same, or extract without --stages")
    found = survey(source, options.own_share(clips), stream)
    amendments = Survey(amended=found.amended, moved=found.moved)
    amendments.unlist(dataset, stream)
    return StreamPlan(source, stream, stream.metadata, amendments, len(found.replaced(stream.entries)))


def _is_to_be_replaced(store: Store, name: str, difference: str | None, overwrite: bool) -> bool:
    if difference and not overwrite:
        raise InputError(
            f"{stream_title(store, name)} {difference}: give the same, name another --stream or --out, "
            "or give --overwrite to replace it"
        )
    return bool(difference)


class StreamEntries(NamedTuple):
    name: str
    sampling: Sampling
    is_import: bool
    entries: Mapping[str, ClipEntry]


def plan_text(
    dataset: Dataset, store: Store, request: Request, streams: list[StreamEntries], corpus: Corpus | None
) -> TextPlan:
    """`corpus` is the store's. Any command that sees the same streams plans the same text."""
    streams = sorted(streams, key=lambda stream: (stream.sampling != "midpoints", stream.is_import, stream.name))
    samplings = [stream.sampling for stream in streams] or [source.sampling for source in request.sources.values()]
    captions = wanted_captions(dataset, [stream.entries for stream in streams], "midpoints" in samplings)
    contents: dict[str, str] = {}
    if dataset.split_by_us:
        # Hashes of videos and of imported arrays cannot be compared, so arrays count only where there are no videos.
        videos = [stream for stream in streams if not stream.is_import]
        entries = {clip: entry for stream in videos or streams[:1] for clip, entry in stream.entries.items()}
        contents = request.videos.identities(dataset.clips if videos or not streams else [], entries)
    identity = vectors_identity(request.manifest.word_vectors, store.text_metadata)
    text = TextPlan(request.manifest, with_copies_together(dataset, contents), captions, store.text_metadata, identity)
    text.take_stored(store.files, corpus)
    return text
