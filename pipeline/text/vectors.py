"""Word vectors for a vocabulary: from GloVe's published files, a user's file, or a spaCy model."""

import codecs
import gzip
import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import entry_points, version
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np

from vqa_pipe.pipeline.core.errors import InputError, cause
from vqa_pipe.pipeline.core.hashing import stamp
from vqa_pipe.pipeline.core.hub import cached_file, hub_file

NONE = "none"
_REPOSITORY = "stanfordnlp/glove"
_GLOVE = {  # name -> archive, member
    "glove.6B": ("glove.6B.zip", "glove.6B.300d.txt"),
    "glove.840B": ("glove.840B.300d.zip", "glove.840B.300d.txt"),
    "glove.840B.300d": ("glove.840B.300d.zip", "glove.840B.300d.txt"),
    **{f"glove.6B.{width}d": ("glove.6B.zip", f"glove.6B.{width}d.txt") for width in (50, 100, 200, 300)},
}
_BUFFER_BYTES = 2**20
_FIRST_FIELD = re.compile(rb"[^ \t]*")


def is_a_name(source: str) -> bool:
    """Whether it names published vectors or none, whatever files there may be of that name."""
    return source == NONE or source in _GLOVE


def source_of(identity: str) -> str:
    return identity.rpartition(" (")[0] or identity


def identify(source: str) -> str:
    """A text that changes when the vectors do, found without reading or fetching them."""
    if is_a_name(source):
        return source
    if os.path.exists(source):
        return f"{os.path.abspath(source)} ({stamp([source])})"
    if entry_points(group="spacy_models", name=source):
        return f"{source} ({version(source)})"
    raise InputError(
        f"--word-vectors {source} is not a file, an installed spaCy model, or one of: glove.6B, glove.840B, {NONE}"
    )


def at_hand(identity: str) -> str | None:
    """The source that `identify` described, if it is on this machine."""
    source = source_of(identity)
    if source in _GLOVE:
        return source if cached_file(_REPOSITORY, _GLOVE[source][0]) else None
    return (
        source if source == NONE or os.path.exists(source) or entry_points(group="spacy_models", name=source) else None
    )


def fetch(source: str) -> str | None:
    """The local file of published vectors, downloaded if need be; None for any other source."""
    if source not in _GLOVE:
        return None
    try:
        return hub_file(_REPOSITORY, _GLOVE[source][0])
    except Exception as error:
        raise InputError(
            f"cannot get {_GLOVE[source][0]} from {_REPOSITORY} on the Hugging Face Hub ({type(error).__name__}): "
            f"give --word-vectors FILE, or --word-vectors {NONE} to learn the vectors in training"
        ) from None


def look_up(source: str, vocabulary: Sequence[str]) -> np.ndarray | None:
    """float32 [vocabulary, width]: each word's vector as written, else in lower case, else NaN."""
    if source == NONE or not vocabulary:
        return None
    wanted = {form for word in vocabulary for form in (word, word.lower())}
    if archive := fetch(source):
        table, width = _read_file(archive, _GLOVE[source][1], wanted)
    elif os.path.isfile(source):
        table, width = _read_file(source, None, wanted)
    else:
        table, width = _read_spacy(source, wanted)
    absent = np.full(width, np.nan, np.float32)
    return np.stack([table.get(word, table.get(word.lower(), absent)) for word in vocabulary])


def _read_spacy(name: str, wanted: set[str]) -> tuple[dict[str, np.ndarray], int]:
    import spacy

    try:
        vocab = spacy.load(name).vocab
    except (OSError, ValueError) as error:
        raise InputError(f"--word-vectors {name} is not a spaCy model: {cause(error)}") from None
    if not vocab.vectors_length:
        raise InputError(f"the spaCy model {name} has no word vectors: take one that ends in _md or _lg")
    table = {word: np.asarray(vocab.get_vector(word), np.float32) for word in wanted if vocab.has_vector(word)}
    return table, vocab.vectors_length


@contextmanager
def _open(path: str, member: str | None) -> Iterator[IO[bytes]]:
    suffix = Path(path).suffix.lower()
    if member or suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name[-1] != "/" and not name.startswith("__MACOSX")]
            names = [name for name in names if name.endswith(member or "300d.txt")] or names
            if len(names) != 1:
                raise InputError(f"{path} holds {len(names)} files: unpack it, and give one as --word-vectors")
            yield io.BufferedReader(archive.open(names[0]), _BUFFER_BYTES)  # type: ignore[type-var]
    else:
        with gzip.open(path) if suffix == ".gz" else open(path, "rb", buffering=_BUFFER_BYTES) as stream:
            yield stream  # type: ignore[misc]


def _read_file(path: str, member: str | None, wanted: set[str]) -> tuple[dict[str, np.ndarray], int]:
    """Stream a text file of words and numbers, parsing only the lines of wanted words, and the first and last."""
    remaining = {word.encode() for word in wanted}
    table = {}
    try:
        with _open(path, member) as stream:
            start, first, width = _first_vector(path, stream)
            separator = first[_FIRST_FIELD.match(first).end() :][:1]  # type: ignore[union-attr]
            for number, line in enumerate(chain([first], stream), start):
                if line[: line.find(separator)] in remaining:
                    word, vector = _parse(path, number, line, width)
                    if word in remaining:  # not so for a token with a space in it, such as ". . ."
                        remaining.remove(word)
                        table[word.decode()] = vector
            if line.strip():
                _parse(path, number, line, width)  # a download cut short ends inside a line
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: {cause(error)}; download the word vectors again") from None
    return table, width


def _is_number(field: bytes) -> bool:
    return re.fullmatch(rb"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", field) is not None


def _first_vector(path: str, stream: IO[bytes]) -> tuple[int, bytes, int]:
    """The first line that is a word and numbers, its number, and the width. A word2vec header is passed over."""
    for number in range(1, 21):
        line = stream.readline(_BUFFER_BYTES).removeprefix(codecs.BOM_UTF8).lstrip(b" \t")
        fields = line.split()
        if len(fields) > 2 and all(map(_is_number, fields[1:])):
            return number, line, len(fields) - 1
        if len(re.findall(rb"\d[.,]\d", line)) > 1:
            break  # meant as a vector, so it must not be passed over as a title
    raise InputError(
        f"{path}, line {number}: expected UTF-8 text with LF or CRLF line ends, "
        "and on each line a word and its numbers, separated by spaces"
    )


def _parse(path: str, number: int, line: bytes, width: int) -> tuple[bytes, np.ndarray]:
    word, *fields = line.rsplit(None, width)
    try:
        vector = np.array(fields, np.float32)
    except ValueError:
        vector = np.empty(0, np.float32)
    too_long = any(b"." in field and _is_number(field) for field in word.split()[1:])
    if len(vector) != width or too_long or not np.isfinite(vector).all():
        raise InputError(
            f"{path}, line {number}: expected a word and {width} numbers; the file is damaged or cut short"
        )
    return word, vector
