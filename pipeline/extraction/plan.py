"""Working out what `extract` must do. Planning reads and checks everything, and changes nothing."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from vqa_pipe.pipeline.core.records import SPEECH, Dataset
from vqa_pipe.pipeline.executors.place import Place
from vqa_pipe.pipeline.extraction import origin
from vqa_pipe.pipeline.extraction.embedding import ClipToDo
from vqa_pipe.pipeline.extraction.request import Request
from vqa_pipe.pipeline.extraction.sources import VideoSource
from vqa_pipe.pipeline.extraction.speech import needing_transcripts, with_transcripts
from vqa_pipe.pipeline.extraction.stream_plan import StreamPlan, plan_stream
from vqa_pipe.pipeline.extraction.survey import Survey
from vqa_pipe.pipeline.extraction.text import (
    TextPlan,
    check_no_table_gone,
    plan_text,
    stored_corpus,
)
from vqa_pipe.pipeline.store.format import StoreMetadata
from vqa_pipe.pipeline.store.reader import Store


@dataclass(frozen=True)
class Plan:
    request: Request
    dataset: Dataset
    store: Store  # as it was found; one that holds nothing if there is none, or if it holds another dataset
    metadata: StoreMetadata
    streams: dict[str, StreamPlan]
    text: TextPlan | None
    replaced: StoreMetadata | None = None  # the description of that other dataset
    speech: "Plan | None" = None  # that of the transcripts, if they need work; the rest is then planned again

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
        sources = (self.streams[name].source for name in {n for each in self.clips_to_embed for n in each.streams})
        has_model = any(isinstance(source, VideoSource) and source.has_model for source in sources)
        device = options.device if has_model else "cpu"
        return named.for_tasks(device, len(self.clips_to_embed)) if self.clips_to_embed else Place()


def plan(dataset: Dataset, store: Store, request: Request, replaced: StoreMetadata | None = None) -> Plan:
    """What would bring the store up to date. It raises `InputError` if that needs an --overwrite that is not given."""
    if not request.speech:
        return _plan_streams(dataset, store, request, replaced)
    listening = dataclasses.replace(request, sources={SPEECH: request.speech}, computed=[SPEECH])
    clips = needing_transcripts(dataset.clips, store, request.options.overwrite)
    own = {clip.id for clip in request.options.own_share(dataset.clips)}
    speech = plan_stream(dataset, store, listening, SPEECH, clips, [clip for clip in clips if clip.id in own])
    heard = with_transcripts(dataset, clips, speech.stream, speech.survey, request.speech.backbone)
    rest = _plan_streams(heard, store, request, replaced)
    is_current = speech.metadata == store.stream_metadata.get(SPEECH) and not speech.stream.missing_parts
    if is_current and not speech.survey.todo and not speech.survey.changes(speech.stream):
        return rest
    first = Plan(listening, dataset, store, rest.metadata, {SPEECH: speech}, None, replaced)
    return dataclasses.replace(rest, speech=first)


def plan_after_speech(before: Plan, store: Store) -> Plan:
    """The rest of the work, once `before.speech` has been carried out and has left this store."""
    assert before.speech is not None
    dataset, request, stream = before.speech.dataset, before.request, store.stream(SPEECH)
    clips = needing_transcripts(dataset.clips, store, request.options.overwrite)
    return _plan_streams(with_transcripts(dataset, clips, stream, Survey(), stream.settings.backbone), store, request)


def _plan_streams(dataset: Dataset, store: Store, request: Request, replaced: StoreMetadata | None = None) -> Plan:
    corpus = stored_corpus(store)
    if corpus and not request.options.overwrite:
        check_no_table_gone(store.url, corpus.questions, dataset)
    located = {name: source.locate(dataset) for name, source in request.sources.items()}
    names = dict.fromkeys([*request.computed, *store.streams])
    streams = {
        name: plan_stream(dataset, store, request, name, located[name], request.options.own_share(located[name]))
        for name in names
    }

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
        held = [each.entries_after() for each in streams.values()]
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
