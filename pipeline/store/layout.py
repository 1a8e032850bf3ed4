"""Changing the descriptions of a store and of its streams, while other commands may be doing the same."""

from collections.abc import Collection

from msgspec.structs import replace

from vqa_pipe.pipeline.core.errors import InputError, Stopped
from vqa_pipe.pipeline.core.records import DEFAULT_STREAM
from vqa_pipe.pipeline.store.files import METADATA, Files
from vqa_pipe.pipeline.store.format import (
    FORMAT_VERSION,
    GROUP_NAME,
    STREAMS,
    TEXT,
    ClipEntry,
    Contents,
    StoreMetadata,
    StreamMetadata,
    group_metadata,
    parts_prefix,
    stream_folder,
)
from vqa_pipe.pipeline.store.metadata import read_metadata, stream_folders
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.store.stream import Stream, list_parts
from vqa_pipe.pipeline.store.writer import PartWriter, writing


def prepare_store(files: Files, wanted: StoreMetadata, replaced: StoreMetadata | None = None) -> StoreMetadata:
    """Make the store, or record its dataset's place and options. Returns its description.

    `replaced` is the description of another dataset that the store holds, all of which is dropped.
    """
    with writing(files):
        if not files.children():
            files.create(METADATA, group_metadata(wanted))
        old = upgrade(files)
        if replaced and old.dataset_id == replaced.dataset_id:
            files.remove(TEXT)
            for name in {*stream_folders(files), DEFAULT_STREAM}:
                drop_stream(files, name)
            new = wanted
        elif old.origin and wanted.origin and old.origin.id != wanted.origin.id:
            if old.origin.root != wanted.origin.root:
                raise InputError(
                    f"another command is filling {files.url} from {old.origin.root}, which is not the dataset under "
                    f"{wanted.origin.root}: name another --out, or wait for it and give --overwrite"
                )
            new = replace(old, options=wanted.options)
        else:
            new = replace(old, origin=wanted.origin, options=wanted.options)
        if new != old:
            files.replace(METADATA, group_metadata(new))
        files.sweep()
        return new


def upgrade(files: Files) -> StoreMetadata:
    """Bring a store to the current format, and return its description. No part and no text is touched.

    The root changes last, so a kill leaves a whole store of one format or the other.
    """
    metadata, streams = _existing(files)
    if metadata.format_version < FORMAT_VERSION:
        for name, stream in streams.items():
            _describe_stream(files, name, stream)
        files.replace(METADATA, group_metadata(metadata := replace(metadata, format_version=FORMAT_VERSION)))
    return metadata


def prepare_stream(files: Files, name: str, wanted: StreamMetadata, seen: StreamMetadata | None) -> None:
    """Make `wanted` the stream's description, and drop the parts that were made under any other.

    `seen` is the description that the command was planned against. Another command may have changed it since.
    """
    with writing(files):
        if seen is None:
            _describe_stream(files, name, wanted, unless_there=True)
        now = _existing(files)[1].get(name)
        if now and now.parts == wanted.parts:
            wanted = replace(now, source=wanted.source)
        elif now and not (seen and now.parts == seen.parts):
            raise Stopped(f"the stream {name} of {files.url} was given other settings by another command")
        if wanted != now:
            _describe_stream(files, name, wanted)
        if METADATA not in files.children(wanted.parts):
            files.replace(f"{wanted.parts}/{METADATA}", group_metadata({}))
        record_streams(files)
        drop_other_groups(files, name)


def drop_other_groups(files: Files, name: str) -> None:
    """Remove the groups of parts that the stream's description does not name."""
    prefix = parts_prefix(name)
    for group in [prefix + child for child in files.children(prefix) if GROUP_NAME.fullmatch(child)]:
        stream = _existing(files)[1].get(name)
        if stream is None or stream.parts != group:
            files.remove(group)


def drop_stream(files: Files, name: str) -> None:
    """The root forgets the stream first, so that a kill leaves no store that seems to lack it."""
    metadata, _ = _existing(files)
    kept = tuple(other for other in metadata.streams if other != name)
    parts = None if name == DEFAULT_STREAM else metadata.parts
    files.replace(METADATA, group_metadata(replace(metadata, streams=kept, parts=parts)))
    files.remove(stream_folder(name))
    drop_other_groups(files, name)


def record_streams(files: Files, has_text: bool = False) -> None:
    """List the streams in the root. Two commands may each overwrite the other's list, so it is checked afterwards."""
    while True:
        old, streams = _existing(files)
        names = tuple(sorted({*old.streams, *streams}))
        parts = streams[DEFAULT_STREAM].parts if DEFAULT_STREAM in streams else old.parts
        if (new := replace(old, streams=names, parts=parts, text=old.text or has_text)) == old:
            return
        with writing(files):
            files.replace(METADATA, group_metadata(new))


def record_contents(store: Store, name: str, forgotten: Collection[str] = ()) -> bool:
    """Record the parts that a stream holds, without the `forgotten` ones.

    Returns False if parts have come since the stream was opened. It must then be opened and recorded again, so that
    whichever writer records last records all.
    """
    stream, old = store.stream(name), store.stream_metadata[name].contents
    parts = tuple(sorted({*stream.parts, *stream.missing_parts}.difference(forgotten)))
    replaced = {clip_id: stream.holders[clip_id] for clip_id in _outdated(stream)}
    # Where that part is missing from this copy, only the earlier record knows of it.
    replaced |= {clip_id: part for clip_id, part in old.replaced.items() if part > stream.holders.get(clip_id, "")}
    replaced = {
        clip_id: part for clip_id, part in replaced.items() if part not in forgotten or part not in stream.parts
    }
    if (contents := Contents(parts, dict(sorted(replaced.items())))) == old:
        return True
    with writing(store.files):
        _describe_stream(store.files, name, replace(PartWriter.after(store, name).stream_now(), contents=contents))
        now, _ = list_parts(store.files.sizes(stream.group))
    return set(now) <= {*stream.parts, *stream.unreadable_parts}


def _outdated(stream: Stream) -> set[str]:
    """The clips with an older entry that would serve something else, if the part with their latest one were lost."""
    outdated = set()
    for part in stream.parts.values():
        for clip_id, entry in part.clips.items():
            current = stream.entries.get(clip_id)
            if (
                entry is not current
                and isinstance(entry, ClipEntry)
                and _served(entry) != (current and _served(current))
            ):
                outdated.add(clip_id)
    return outdated


def _served(entry: ClipEntry) -> tuple[object, ...]:
    return entry.checksum, entry.captions, entry.cue_times


def _existing(files: Files) -> tuple[StoreMetadata, dict[str, StreamMetadata]]:
    metadata, streams = read_metadata(files)
    if metadata is None:
        raise Stopped(f"{files.url} was removed by another command")
    return metadata, streams


def _describe_stream(files: Files, name: str, stream: StreamMetadata, unless_there: bool = False) -> None:
    if METADATA not in files.children(STREAMS):
        files.replace(f"{STREAMS}/{METADATA}", group_metadata({}))
    (files.create if unless_there else files.replace)(f"{stream_folder(name)}/{METADATA}", group_metadata(stream))
