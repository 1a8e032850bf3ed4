"""`compact` and `remove`. Both copy what is still wanted into new parts, and only then delete the old ones."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import TypedDict

from msgspec.structs import replace

from vqa_pipe.pipeline.core.errors import InputError, Stopped
from vqa_pipe.pipeline.core.records import DEFAULT_STREAM
from vqa_pipe.pipeline.store.files import METADATA
from vqa_pipe.pipeline.store.format import GROUP_NAME, PART_BYTES, UNLISTED, ClipEntry, FailedEntry, group_metadata
from vqa_pipe.pipeline.store.layout import drop_other_groups, drop_stream, record_contents, upgrade
from vqa_pipe.pipeline.store.metadata import stream_folders
from vqa_pipe.pipeline.store.reader import Store, open_store
from vqa_pipe.pipeline.store.stream import Stream, slots_of
from vqa_pipe.pipeline.store.writer import Change, NewRows, PartWriter, writing


class Compaction(TypedDict):
    store: str
    parts_before: int
    parts_after: int
    bytes_before: int
    bytes_after: int


class Removal(TypedDict):
    store: str
    stream: str | None
    clips: list[str]
    questions: int
    still_in_dataset: list[str]  # clips that the next `extract` would add again, since their videos are still there
    copies: list[str]  # other clips with the very same video, which are kept


def compact(store: str | os.PathLike[str]) -> Compaction:
    """Join small parts, and drop the rows that nothing lists. After a kill, the same call finishes the work."""
    opened = _open_whole(store)
    parts, size = _size(opened)
    with writing(opened.files):
        upgrade(opened.files)
        for name in opened.stream_metadata:
            _rewrite(opened, name, _wasteful_parts(opened.stream(name)))
        _drop_leftovers(opened)
    parts_after, size_after = _size(open_store(store))
    return Compaction(
        store=opened.url, parts_before=parts, parts_after=parts_after, bytes_before=size, bytes_after=size_after
    )


def remove(store: str | os.PathLike[str], clips: str | Sequence[str] = (), *, stream: str | None = None) -> Removal:
    """Erase clips from every stream, with their subtitles and questions; or drop the stream that `stream` names.

    After a kill, the same call finishes the work.
    """
    clips = [clips] if isinstance(clips, str) else list(dict.fromkeys(clips))
    if bool(clips) == (stream is not None):
        raise InputError("name the clips to erase from every stream, or else give --stream to drop a whole stream")
    if stream is None:
        return _remove_clips(_open_whole(store), clips)
    opened = open_store(store)
    has_parts = stream == DEFAULT_STREAM and any(map(GROUP_NAME.fullmatch, opened.files.children()))
    if stream not in (*opened.streams, *opened.missing_streams, *stream_folders(opened.files)) and not has_parts:
        raise InputError(f"{opened.url} has no stream {stream!r}: it has {', '.join(opened.streams) or 'none'}")
    with writing(opened.files):
        upgrade(opened.files)
        drop_stream(opened.files, stream)
    return Removal(store=opened.url, stream=stream, clips=[], questions=0, still_in_dataset=[], copies=[])


def _remove_clips(store: Store, clips: list[str]) -> Removal:
    from vqa_pipe.pipeline.store.text import drop_other_text, write_text

    streams, files = [store.stream(name) for name in store.stream_metadata], store.files
    text = store.stored_text if store.text_metadata or store.metadata.text else None
    if not streams:  # with no stream to hold a mark, a killed command may have left the earlier text behind
        drop_other_text(store)
    known = {clip for stream in streams for clip in stream.holders}
    known.update(text.corpus.clips if text else (), *(question.clips for question in (text.questions if text else ())))
    if unknown := [clip for clip in clips if clip not in known]:
        raise InputError(f"{store.url} has no clip {unknown[0]}, so nothing was removed")
    traces = [(stream, clip, entry) for stream in streams for _, clip, entry in _traces(stream, clips)]
    copies = {clip for stream, clip, entry in traces if entry is stream.entries.get(clip)}.difference(clips)
    listed = {clip for stream in streams for clip in (*stream.entries, *stream.failures)}
    erased = {*clips, *(clip for _, clip, _ in traces if clip not in listed)}  # with their videos' former names
    kept_text = text and text.without(erased)
    with writing(files):
        metadata = upgrade(files)
        # These marks hide the clips at once. They are deleted last, so that a killed command can be given again.
        marks = {
            stream.name: PartWriter.after(store, stream.name).write(dict.fromkeys(sorted(erased), UNLISTED))
            for stream in streams
        }
        if text and kept_text:
            write_text(files, kept_text, text.metadata)
        if metadata.origin:
            sample = {clip: mark for clip, mark in metadata.origin.sample.items() if clip not in erased}
            files.replace(METADATA, group_metadata(replace(metadata, origin=replace(metadata.origin, sample=sample))))
        for stream in streams:
            _rewrite(store, stream.name, _parts_with(stream, erased), erased)
        _drop_leftovers(store)
        for name, part in marks.items():
            _delete(store, name, [part])
    sources = {clip: slots_of(s.entries[clip]).files for s in streams for clip in clips if clip in s.entries}
    return Removal(
        store=store.url,
        stream=None,
        clips=clips,
        questions=len(text.questions) - len(kept_text.questions) if text and kept_text else 0,
        still_in_dataset=[
            clip for clip, names in sources.items() if any(os.path.exists(f"{store.dataset_root}/{n}") for n in names)
        ],
        copies=sorted(copies),
    )


def _open_whole(path: str | os.PathLike[str]) -> Store:
    store = open_store(path)
    store.select([*store.stream_metadata, *store.missing_streams] or [DEFAULT_STREAM]).check_complete()
    return store


def _size(store: Store) -> tuple[int, int]:
    return sum(len(store.stream(name).parts) for name in store.stream_metadata), sum(store.files.sizes("").values())


def _traces(stream: Stream, clips: Collection[str]) -> list[tuple[str, str, ClipEntry]]:
    """Every entry of any video that these clips have had, under any name. Each comes with its part and its name."""
    entries = [
        (name, clip, entry)
        for name, part in stream.parts.items()
        for clip, entry in part.clips.items()
        if isinstance(entry, ClipEntry)
    ]
    contents = {entry.content for _, clip, entry in entries if clip in clips}
    return [(name, clip, entry) for name, clip, entry in entries if entry.content in contents]


def _parts_with(stream: Stream, clips: set[str]) -> set[str]:
    """The parts that name these clips or hold their rows, other than as the current entry of a copy."""
    found = {name for name, part in stream.parts.items() if not clips.isdisjoint(part.clips)}
    for name, clip, entry in _traces(stream, clips):
        if clip in clips or entry is not stream.entries.get(clip):
            found |= {name, entry.part}
    return found & stream.parts.keys()


def _wasteful_parts(stream: Stream) -> set[str]:
    """The parts with outdated entries or rows, and the small ones that can be joined."""
    wasteful, small = set(), defaultdict(set)
    for name, part in stream.parts.items():
        latest = [clip for clip in part.clips if stream.holders[clip] == name]
        current = [stream.entries[clip] for clip in latest if clip in stream.entries]
        rows = sum(entry.rows for entry in current if entry.part == name)
        if len(current) + sum(clip in stream.failures for clip in latest) < len(part.clips) or rows < part.rows:
            wasteful.add(name)
        if rows and (name in wasteful or part.shard_bytes < PART_BYTES // 2):
            small[frozenset(part.made_with.items())].add(name)
    doomed = wasteful.union(*(names for names in small.values() if len(names) > 1))
    # A part without rows can join any other.
    empty = {name for name, part in stream.parts.items() if not part.rows}
    return doomed | empty if doomed or len(empty) > 1 else doomed


def _rewrite(before: Store, name: str, doomed: set[str], erased: Collection[str] = ()) -> None:
    """Copy what the doomed parts still serve into new parts, and delete them. `before` was opened before any change."""
    stream = before.stream(name)
    if not doomed:
        return
    writer = PartWriter.after(_open_whole(before.url), name)
    still_named = {clip for part, held in stream.parts.items() if part not in doomed for clip in held.clips}
    notes: dict[str, Change] = {}  # entries that bring no rows
    moving = defaultdict(list)  # by how their rows were made, which each part records
    for clip in (clip for clip in stream.holders if clip not in erased):
        entry = stream.entries.get(clip)
        if entry and entry.part in doomed:
            moving[frozenset(stream.parts[entry.part].made_with.items())].append(clip)
        elif stream.holders[clip] in doomed and (entry or clip in stream.failures or clip in still_named):
            notes[clip] = entry or (FailedEntry(stream.failures[clip]) if clip in stream.failures else UNLISTED)
    written = []
    for made_with, clips in moving.items():
        changes, size = dict[str, Change](), 0
        for clip in clips:
            changes[clip] = rows = NewRows(stream.read(stream.entries[clip])[0], stream.entries[clip])
            size += rows.features.nbytes
            if size >= PART_BYTES or clip == clips[-1]:
                written.append(writer.write(notes | changes, dict(sorted(made_with)), before.dataset_root))
                notes, changes, size = {}, {}, 0
    if notes:
        written.append(writer.write(notes))
    now = open_store(before.url).stream(name)
    strangers = [part for part in now.parts.keys() - stream.parts.keys() if part not in written]
    if any(now.parts[part].clips.keys() - set(erased) for part in strangers):
        for part in written:
            before.files.remove(f"{stream.group}/{part}")
        raise Stopped(f"another command is writing to {before.url}: wait for it to end, and give this one again")
    _delete(before, name, doomed)


def _delete(store: Store, name: str, parts: Collection[str]) -> None:
    """The oldest goes first, so that at no moment is an outdated entry the latest."""
    now = open_store(store.url)
    record_contents(now, name, forgotten=parts)
    for part in sorted(parts):
        store.files.remove(f"{now.stream(name).group}/{part}")
    record_contents(open_store(store.url), name)


def _drop_leftovers(store: Store) -> None:
    """Remove whatever killed commands left behind."""
    from vqa_pipe.pipeline.store.text import drop_other_text

    for name in {*stream_folders(store.files), DEFAULT_STREAM}:
        drop_other_groups(store.files, name)
    for stream in map(store.stream, store.stream_metadata):
        for part in (*stream.unreadable_parts, *stream.unfinished_parts):
            store.files.remove(f"{stream.group}/{part}")
    drop_other_text(open_store(store.url))
    store.files.sweep(older_than_seconds=0)
