"""What is left to do: a dataset's clips set against what a store holds."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from vqa_pipe.pipeline.core.errors import cause
from vqa_pipe.pipeline.core.hashing import fingerprint, stamp
from vqa_pipe.pipeline.core.records import Clip, Dataset, Slots
from vqa_pipe.pipeline.extraction.videos import Sources, Videos
from vqa_pipe.pipeline.store.format import ClipEntry, checksum
from vqa_pipe.pipeline.store.reader import Damaged, Store


@dataclass
class Survey:
    todo: list[Clip] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # known without decoding
    kept: dict[str, str] = field(default_factory=dict)  # reused in spite of this problem with their input
    amended: dict[str, ClipEntry] = field(default_factory=dict)  # the same rows, with a new name, stamp or wording
    protected: set[str] = field(default_factory=set)  # to do, though their stored video is unchanged
    moved: set[str] = field(default_factory=set)  # stored clips whose video was found under another name
    unlisted: list[str] = field(default_factory=list)
    reused: int = 0
    gone: int = 0  # reused, though a file that they were made from is no longer there

    def reuse(self, clip_id: str, entry: ClipEntry, listed: Mapping[str, ClipEntry]) -> None:
        self.reused += 1
        if entry != listed.get(clip_id):
            self.amended[clip_id] = entry

    def replaced(self, entries: Mapping[str, ClipEntry]) -> int:
        return len(entries.keys() & {*self.failed, *(clip.id for clip in self.todo)})

    def unlist(self, dataset: Dataset, store: Store) -> None:
        """Of the clips that the dataset no longer has, features are kept only where it has no questions at all."""
        unwanted = store.entries.keys() if dataset.questions else store.entries.keys() & self.moved
        self.unlisted = sorted({*unwanted, *store.failures} - {clip.id for clip in dataset.clips})

    def entries_after(self, entries: Mapping[str, ClipEntry]) -> dict[str, ClipEntry]:
        """The store's entries once the changes that need no decoding are written."""
        dropped = {*self.unlisted, *self.failed}
        return {clip_id: entry for clip_id, entry in {**entries, **self.amended}.items() if clip_id not in dropped}


def plan_fingerprint(clip: Clip, midpoints: bool) -> str:
    """Of all but the video itself that decides which frames a clip gives."""
    cues = [(cue.start_seconds, cue.end_seconds, cue.frame_index) for cue in clip.cues or ()] if midpoints else []
    return fingerprint(clip.sources, cues, clip.frames_fps)


def survey(videos: Videos, clips: Sequence[Clip], store: Store, midpoints: bool) -> Survey:
    found, stored, doubtful = Survey(), store.entries_with_unlisted(), []
    stamps: dict[str, str] = {}

    def updated(clip: Clip, entry: ClipEntry) -> ClipEntry:
        captions = clip.captions[: entry.stop - entry.start] if midpoints else ()
        return replace(entry, stamp=stamps[clip.id], captions=captions, track=clip.track)

    for clip in clips:
        if clip.problem is None:
            try:
                stamps[clip.id] = stamp(videos.paths(clip.sources))
            except OSError as error:
                name = os.path.relpath(error.filename or videos.root, videos.root)
                why = "the file is missing" if isinstance(error, FileNotFoundError) else cause(error)
                clip = replace(clip, problem=f"{name}: {why}", missing=True)
        entry = stored.get(clip.id)
        if entry is None and clip.problem:
            found.failed[clip.id] = clip.problem
        elif entry is None:
            found.todo.append(clip)
        elif (entry.stamp, entry.plan) == (stamps.get(clip.id), plan_fingerprint(clip, midpoints)):
            found.reuse(clip.id, updated(clip, entry), store.entries)
        else:
            doubtful.append(clip)

    touched = [clip for clip in doubtful if stamps.get(clip.id) != stored[clip.id].stamp]
    contents = videos.contents(Clip(clip.id, _sources(stored[clip.id])) for clip in touched)
    for clip in doubtful:
        entry = stored[clip.id]
        content = contents.get(clip.id, entry.content)  # None if the files that it was made from cannot be read
        unchanged = content == entry.content
        if (clip.problem and (unchanged or content is None)) or (unchanged and clip.has_lost(entry.captions)):
            found.reuse(clip.id, entry, store.entries)
            if clip.problem and not clip.missing:
                found.kept[clip.id] = clip.problem
            else:
                found.gone += 1
        elif clip.problem:
            found.failed[clip.id] = clip.problem
        elif unchanged and entry.plan == plan_fingerprint(clip, midpoints):
            found.reuse(clip.id, updated(clip, entry), store.entries)
        else:
            found.todo.append(clip)
            if clip.id in store.entries and (unchanged or (content is None and clip.sources == _sources(entry))):
                found.protected.add(clip.id)

    in_place = stamps.keys() - {clip.id for clip in found.todo}
    strays = {clip_id: entry for clip_id, entry in stored.items() if clip_id not in in_place}
    names = defaultdict(list)
    for clip_id, entry in strays.items():
        names[entry.content].append(clip_id)
    contents, candidates, found.todo = videos.possible_copies(found.todo, strays.values()), found.todo, []
    for clip in candidates:
        former = names.get(contents.get(clip.id) or "", [])
        found.moved.update(former)
        if entry := next(filter(None, (_renamed(store, strays[name], clip, midpoints) for name in former)), None):
            found.reuse(clip.id, updated(clip, entry), store.entries)
        else:
            found.todo.append(clip)
    return found


def _sources(entry: ClipEntry) -> Sources:
    try:
        return msgspec.json.decode(entry.slots, type=Slots).files
    except msgspec.DecodeError:
        return ()


def _renamed(store: Store, entry: ClipEntry, clip: Clip, midpoints: bool) -> ClipEntry | None:
    """The entry of the same video under the clip's name, if it has the frames that the clip needs."""
    if entry.plan != plan_fingerprint(replace(clip, sources=_sources(entry)), midpoints):
        return None
    try:
        features, slots = store.read(entry)
    except Damaged:
        return None
    slots = replace(slots, files=clip.sources)
    return replace(
        entry,
        slots=msgspec.Raw(msgspec.json.encode(slots)),
        checksum=checksum(features, slots),
        plan=plan_fingerprint(clip, midpoints),
    )
