"""Reading the descriptions of a store and of its streams, in every released format."""

import re
from contextlib import suppress
from typing import Any

import msgspec

from vqa_pipe.pipeline.core.errors import InputError, cause
from vqa_pipe.pipeline.core.records import DEFAULT_STREAM, SPEECH, STREAM_NAME
from vqa_pipe.pipeline.store.files import METADATA, Files
from vqa_pipe.pipeline.store.format import (
    FORMAT,
    FORMAT_VERSION,
    STREAMS,
    Node,
    StoreMetadata,
    StreamMetadata,
    stream_folder,
)


def read_metadata(files: Files) -> tuple[StoreMetadata | None, dict[str, StreamMetadata]]:
    """The descriptions of a store and its streams, or None where nothing is yet. Whatever else is there is an error."""
    not_a_store = InputError(f"{files.url} is not a vqa-pipe store, and is left as it is: name another path")
    try:
        if not files.children():
            return None, {}
        attributes = msgspec.json.decode(files.read(METADATA), type=Node[dict[str, Any]]).attributes
        if attributes.get("format") != FORMAT:
            raise not_a_store
        if attributes.get("format_version") == 1:
            return _from_format_1(attributes)
        if attributes.get("format_version") != FORMAT_VERSION:
            raise InputError(f"{files.url} has format version {attributes.get('format_version')}: upgrade vqa-pipe")
        return msgspec.convert(attributes, StoreMetadata), _read_streams(files)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        raise not_a_store from None
    except OSError as error:
        raise InputError(f"{files.url}: {cause(error)}") from None


def stream_order(name: str) -> tuple[bool, str]:
    """Streams are listed alphabetically, but with `frames` first."""
    return name != DEFAULT_STREAM, name


def stream_folders(files: Files) -> list[str]:
    names = (name for name in files.children(STREAMS) if name == SPEECH or re.match(STREAM_NAME, name))
    return sorted(names, key=stream_order)


def _read_streams(files: Files) -> dict[str, StreamMetadata]:
    streams = {}
    for name in stream_folders(files):
        # The root's list of streams tells whether one without a readable description was lost.
        with suppress(FileNotFoundError, NotADirectoryError, msgspec.DecodeError, UnicodeDecodeError):
            data = files.read(f"{stream_folder(name)}/{METADATA}")
            streams[name] = msgspec.json.decode(data, type=Node[StreamMetadata]).attributes
    return streams


def _from_format_1(attributes: dict[str, Any]) -> tuple[StoreMetadata, dict[str, StreamMetadata]]:
    """Format 1 has at most one stream, and describes it in the root."""
    streams = {DEFAULT_STREAM: msgspec.convert(attributes, StreamMetadata)} if attributes.get("settings") else {}
    has_text = msgspec.convert(attributes.get("contents", {}), dict).get("text", False)
    return msgspec.convert(attributes | {"streams": list(streams), "text": has_text}, StoreMetadata), streams
