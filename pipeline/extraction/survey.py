"""What is left to do in one stream: a dataset's clips set against what the stream holds."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from vqa_pipe.pipeline.core.errors import cause
from vqa_pipe.pipeline.core.records import Clip, Dataset
from vqa_pipe.pipeline.extraction.dialogue import with_dialogue
from vqa_pipe.pipeline.extraction.sources import Source
from vqa_pipe.pipeline.store.format import UNLISTED, ClipEntry, FailedEntry, checksum
from vqa_pipe.pipeline.store.stream import Damaged, Stream, slots_of


@dataclass
class Survey:
    todo: list[Clip] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # known without decoding
    reused: set[str] = field(default_factory=set)
    kept: dict[str, str] = field(default_factory=dict)  # reused in spite of this problem with their input
    gone: set[str] = field(default_factory=set)  # reused, though a file that they were made from is no longer there
    amended: dict[str, ClipEntry] = field(default_factory=dict)  # the same rows, with a new name, stamp or dialogue
    protected: set[str] = field(default_factory=set)  # to do, though their stored video is unchanged
    moved: set[str] = field(default_factory=set)  # stored clips whose video was found under another name
    unlisted: list[str] = field(default_factory=list)

    def replaced(self, entries: Mapping[str, ClipEntry]) -> set[str]:
        """The stored clips that would be computed again or would fail."""
        return entries.keys() & {*self.failed, *(clip.id for clip in self.todo)}

    def unlist(self, dataset: Dataset, stream: Stream) -> None:
        """Of the clips that the dataset no longer has, features are kept only where it has no questions at all."""
        unwanted = stream.entries.keys() if dataset.questions else stream.entries.keys() & self.moved
        self.unlisted = sorted({*unwanted, *stream.failures} - {clip.id for clip in dataset.clips})

    def changes(self, stream: Stream) -> dict[str, ClipEntry | FailedEntry]:
        """The entries to write that need no decoding."""
        failed = {clip: FailedEntry(why) for clip, why in self.failed.items() if stream.failures.get(clip) != why}
        return {**failed, **self.amended, **dict.fromkeys(self.unlisted, UNLISTED)}

    def entries_after(self, entries: Mapping[str, ClipEntry]) -> dict[str, ClipEntry]:
        """The stream's entries once `changes` are written."""
        dropped = {*self.unlisted, *self.failed}
        return {clip_id: entry for clip_id, entry in {**entries, **self.amended}.items() if clip_id not in dropped}


def survey(source: Source, clips: Sequence[Clip], stream: Stream) -> Survey:
    surveyor = _Surveyor(source, stream)
    surveyor.compare_contents(surveyor.compare_stamps(clips))
    surveyor.find_moved()
    return surveyor.found


class _Surveyor:
    """Each step settles the clips that it can, so that as few files as possible are read."""

    def __init__(self, source: Source, stream: Stream) -> None:
        self.found, self._source, self._stream = Survey(), source, stream
        self._stored, self._stamps = stream.entries_with_unlisted(), dict[str, str]()

    def compare_stamps(self, clips: Sequence[Clip]) -> list[Clip]:
        """Returns the stored clips whose files or cue times seem to have changed."""
        files, doubtful = self._source.files, []
        for clip in clips:
            if clip.problem is None:
                try:
                    self._stamps[clip.id] = files.stamp(clip.sources)
                except OSError as error:
                    name = os.path.relpath(error.filename or files.root, files.root)
                    why = "the file is missing" if isinstance(error, FileNotFoundError) else cause(error)
                    clip = replace(clip, problem=f"{name}: {why}", missing=True)
            entry = self._stored.get(clip.id)
            if entry is None and clip.problem:
                self.found.failed[clip.id] = clip.problem
            elif entry is None:
                self.found.todo.append(clip)
            elif entry.stamp == self._stamps.get(clip.id) and self._source.fits(entry, clip):
                self._update(clip, entry)
            else:
                doubtful.append(clip)
        return doubtful

    def compare_contents(self, clips: list[Clip]) -> None:
        stored, found = self._stored, self.found
        touched = [clip for clip in clips if self._stamps.get(clip.id) != stored[clip.id].stamp]
        contents = self._source.files.contents(Clip(clip.id, slots_of(stored[clip.id]).files) for clip in touched)
        for clip in clips:
            entry = stored[clip.id]
            content = contents.get(clip.id, entry.content)  # None if the files that it was made from cannot be read
            unchanged = content == entry.content
            if clip.problem and (unchanged or content is None):
                self._keep(clip.id, entry, None if clip.missing else clip.problem)
            elif clip.problem:
                found.failed[clip.id] = clip.problem
            elif unchanged and self._source.fits(entry, clip):
                self._update(clip, entry)
            elif unchanged and any(entry.captions) and not clip.has_subtitles:
                self._keep(clip.id, entry, None)
            else:
                found.todo.append(clip)
                is_unreadable = content is None and clip.sources == slots_of(entry).files
                if clip.id in self._stream.entries and (unchanged or is_unreadable):
                    found.protected.add(clip.id)

    def find_moved(self) -> None:
        """Of the clips to do, reuse those whose files the stream has under another name."""
        in_place = self._stamps.keys() - {clip.id for clip in self.found.todo}
        strays = {clip_id: entry for clip_id, entry in self._stored.items() if clip_id not in in_place}
        names = defaultdict(list)
        for clip_id, entry in strays.items():
            names[entry.content].append(clip_id)
        candidates, self.found.todo = self.found.todo, []
        contents = self._source.files.possible_copies(candidates, strays.values())
        for clip in candidates:
            former = names.get(contents.get(clip.id) or "", [])
            self.found.moved.update(name for name in former if name != clip.id)
            if renamed := next(filter(None, (self._renamed(strays[name], clip) for name in former)), None):
                self._update(clip, renamed)
            else:
                self.found.todo.append(clip)

    def _renamed(self, entry: ClipEntry, clip: Clip) -> ClipEntry | None:
        """The entry of the same files under the clip's name, if it has the rows that the clip needs."""
        if not self._source.fits(entry, replace(clip, sources=slots_of(entry).files)):
            return None
        try:
            features, slots = self._stream.read(entry)
        except Damaged:
            return None
        slots = replace(slots, files=clip.sources)
        return replace(
            entry,
            slots=msgspec.Raw(msgspec.json.encode(slots)),
            checksum=checksum(features, slots),
            plan=self._source.plan_fingerprint(clip),
            captions=(),  # the dialogue belongs to the old name
        )

    def _update(self, clip: Clip, entry: ClipEntry) -> None:
        """Reuse the rows, with the clip's dialogue as it is now. Subtitles that have gone or gone bad replace none."""
        if entry.stamp != self._stamps[clip.id]:
            entry = replace(entry, stamp=self._stamps[clip.id])
        updated = with_dialogue(entry, clip, self._source.sampling)
        if any(entry.captions) and (updated.subtitle_problem or not clip.has_subtitles):
            self._keep(clip.id, replace(entry, track=clip.track), None if clip.missing else updated.subtitle_problem)
        else:
            self._reuse(clip.id, updated)

    def _keep(self, clip_id: str, entry: ClipEntry, problem: str | None) -> None:
        """Reuse an entry as it is, because its input has a problem or, with none, because a file has gone."""
        self._reuse(clip_id, entry)
        if problem:
            self.found.kept[clip_id] = problem
        else:
            self.found.gone.add(clip_id)

    def _reuse(self, clip_id: str, entry: ClipEntry) -> None:
        self.found.reused.add(clip_id)
        if entry != self._stream.entries.get(clip_id):
            self.found.amended[clip_id] = entry
