"""Text files to strings."""

import logging
import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from vqa_pipe.pipeline.core.errors import InputError, cause

log = logging.getLogger(__name__)

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
COMMON_ENCODINGS = (
    *_UNICODE,
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "koi8-r", "iso8859-2", "cp874"),
    *("cp932", "euc-jp", "gb18030", "big5", "cp949"),
)


_CONTROLS = re.compile(r"\x1b\[[0-9;]*m|[\0-\x08\x0e-\x1b\x7f-\x84\x86-\x9f]")
_NEVER_WRITTEN = re.compile("[\x80-\x9f]")  # Windows quotation marks, misread as ISO 8859
_files_read: ContextVar[set[Path] | None] = ContextVar("files_read", default=None)


def one_line(text: str) -> str:
    """With single spaces, and without the control characters and colour codes that exports leave."""
    return " ".join((text if text.isprintable() else _CONTROLS.sub("", text)).split())


@contextmanager
def recording_reads() -> Iterator[set[Path]]:
    """The files that are read meanwhile, so that all others can be named as passed over."""
    token = _files_read.set(paths := set[Path]())
    try:
        yield paths
    finally:
        _files_read.reset(token)


def note_read(path: Path) -> None:
    if (paths := _files_read.get()) is not None:
        paths.add(path)


def _likely_encodings(sample: bytes, candidates: Sequence[str]) -> list[tuple[str, float]]:
    import chardet

    guesses = chardet.detect_all(
        sample,
        ignore_threshold=True,
        max_bytes=len(sample) + 1,
        include_encodings=candidates,
        no_match_encoding=None,
        empty_input_encoding=None,
    )
    return [(guess["encoding"] or "utf-8", guess["confidence"]) for guess in guesses]


def read_text_file(
    path: Path, encodings: Sequence[str] = COMMON_ENCODINGS, encoding: str | None = None, mend: str = "save it as UTF-8"
) -> str:
    """The text with LF line ends: as Unicode if it is that, else in `encoding` or the likeliest of `encodings`."""
    note_read(path)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {cause(error)}") from None
    candidates = _UNICODE if encoding else encodings
    # Only non-ASCII lines show the encoding, so only they are sampled. UTF-16, known by its zero bytes, is kept whole.
    sample = data if b"\0" in data else b"\n".join(line for line in data.splitlines() if not line.isascii())
    ranked = _likely_encodings(sample, candidates) if sample else [("utf-8", 0.0)]
    readings: dict[str, tuple[str, float]] = {}  # each distinct text, with its likeliest encoding
    for name, confidence in [*ranked, *([(encoding, 0.0)] if encoding else [])]:
        with suppress(UnicodeError):
            readings.setdefault(data.decode(name), (name, confidence))
    if not readings:
        raise InputError(f"{path} is not {encoding or 'plain'} text: {mend}")
    text, *rivals = [text for text in readings if len(readings) > 1 and not _NEVER_WRITTEN.search(text)] or readings
    name, confidence = readings[text]
    if not encoding and not name.lower().startswith(("ascii", "utf")):
        if rivals and readings[rivals[0]][1] > min(0.7 * confidence, confidence - 0.004):
            raise InputError(f"{path} could be {name} or {readings[rivals[0]][0]}, which give other letters: {mend}")
        log.info("%s is not UTF-8; it is read as %s", path, name)
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text_file(path).replace("\u00a0", " "))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
