"""Working out what `extract` must do. Planning reads and checks everything, and changes nothing."""

from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from vqa_pipe.pipeline.core.records import Dataset
from vqa_pipe.pipeline.executors.place import Place
from vqa_pipe.pipeline.extraction import origin
from vqa_pipe.pipeline.extraction.embedding import ClipToDo
from vqa_pipe.pipeline.extraction.request import Request
from vqa_pipe.pipeline.extraction.sources import VideoSource
from vqa_pipe.pipeline.extraction.stream_plan import StreamPlan, plan_stream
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
    names = dict.fromkeys([*request.computed, *store.streams])
    streams = {name: plan_stream(dataset, store, request, name, located[name]) for name in names}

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
