"""Annotation files as rows that know their place, so that every complaint can name it."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from vqa_pipe.pipeline.core import limits
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.text_files import one_line, read_text_file

_SEPARATORS = "\t,;|"
TITLE_ROWS = 50
_INTEGER = re.compile(r"([-+]?\d{1,18})(?:[.,]0+)?(?:[eE]\+00)?")
_TIME = re.compile(r"(?:(?:([0-9]{1,4}):)?([0-9]{1,4}):)?([0-9]{1,9}(?:[.,][0-9]*)?(?:[eE][-+]?0?[0-9])?) ?s?")
_THOUSANDS = re.compile(r"[1-9][0-9]?,[0-9]{3}")  # it could also be a decimal comma
_SURROGATE = re.compile("[\ud800-\udfff]")


class MissingColumns(InputError):
    """A table has no header with the columns that are needed."""


def as_integer(text: str) -> int | None:
    """`3`, or `3.0` as a spreadsheet saves it."""
    if len(text) < 18 and text.isdecimal():
        return int(text)
    return int(match[1]) if (match := _INTEGER.fullmatch(text)) else None


@dataclass(slots=True)
class Row:
    path: Path
    unit: str  # "line" or "record"
    number: int
    cells: dict[str, Any]  # by lower-case name

    @property
    def place(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"

    def error(self, message: str) -> InputError:
        return InputError(f"{self.place}: {message}")

    def text(self, name: str, required: bool = True) -> str:
        """A cell on one line. Words such as `null` and `007` stay as they are."""
        text = self.cells.get(name)
        is_plain = type(text) is str and len(text) <= limits.SENTENCE_CHARACTERS and text.isprintable()
        text = " ".join(text.split()) if is_plain else self.as_text(name, text)  # type: ignore[union-attr]
        if required and not text:
            raise self.error(f"`{name}` is missing or empty")
        return text

    def texts(self, name: str) -> tuple[str, ...]:
        values = self.cells.get(name) or []
        if not isinstance(values, list):
            raise self.error(f"`{name}` must be a list")
        return tuple(self.as_text(name, value) for value in values)

    def name(self, name: str) -> str:
        """A cell that names a file, in which runs of spaces matter."""
        text, value = self.text(name), self.cells[name]
        return value.strip() if type(value) is str else text

    def integer(self, name: str, below: int | None = None) -> int:
        text = self.text(name)
        value = as_integer(text)
        if value is None or value < 0 or (below is not None and value >= below):
            expected = "of 0 or more" if below is None else f"from 0 to {below - 1}"
            raise self.error(f"`{name}` is {text[:40]!r}, but must be a whole number {expected}")
        return value

    def seconds(self, name: str) -> float | None:
        text = self.text(name, required=False)
        if text.lower() in ("", "nan", "n/a", "na", "none", "null"):
            return None
        if not (match := _TIME.fullmatch(text)) or _THOUSANDS.fullmatch(text):
            raise self.error(f"`{name}` is {text[:40]!r}, but must be seconds or h:mm:ss, with no thousands separator")
        return 3600 * int(match[1] or 0) + 60 * int(match[2] or 0) + float(match[3].replace(",", "."))

    def as_text(self, name: str, value: object) -> str:
        if type(value) is not str:
            if isinstance(value, list | dict):
                raise self.error(f"`{name}` must be text or a number")
            if isinstance(value, float) and value.is_integer():
                return str(int(value))  # a data frame with gaps saves 3 as 3.0
            if value is None or value != value:
                return ""
            return json.dumps(value) if isinstance(value, int | float) else one_line(str(value))
        if len(value) > limits.SENTENCE_CHARACTERS:
            raise self.error(f"`{name}` is longer than the limit of {limits.SENTENCE_CHARACTERS:,} characters")
        if not value.isascii() and _SURROGATE.search(value):
            raise self.error(f"`{name}` holds half of a Unicode character")
        return one_line(value)


@lru_cache(4096)
def column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


Required = Sequence[str | Sequence[str]]  # columns, each by its name or by all the names that it may have


def missing_columns(header: Iterable[str], required: Required) -> list[str]:
    present, choices = set(header), [[names] if isinstance(names, str) else names for names in required]
    return [names[0] for names in choices if present.isdisjoint(names)]


def check_size(path: Path, size: int, rows: int = 0) -> None:
    if size > limits.TABLE_BYTES or rows > limits.TABLE_ROWS:
        raise InputError(f"{path} is past the limit of {limits.TABLE_BYTES // 2**30} GiB or {limits.TABLE_ROWS:,} rows")


def _read_text(path: Path, encodings: Sequence[str]) -> str:
    check_size(path, path.stat().st_size)
    return read_text_file(path, encodings)


def read_table(path: Path, required: Required, encodings: Sequence[str]) -> Iterator[Row]:
    """A table with any usual separator. Its header is the first row that has the `required` columns."""
    text = _read_text(path, encodings)
    first_rows = (
        (number, separator, next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(islice(io.StringIO(text), TITLE_ROWS), 1)
        for separator in _SEPARATORS
    )
    header_line, separator, header = find_header(path, first_rows, required)
    lines = islice(io.StringIO(text), header_line, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)

    def numbered() -> Iterator[tuple[int, list[str]]]:
        line = header_line + 1
        try:
            for cells in reader:
                yield line, cells
                line = header_line + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{path}, line {line}: a quotation mark is not closed or not doubled ({error})") from None

    return rows_below(path, "line", header, numbered(), f"put quotes around text that holds {separator!r}")


def find_header(
    path: Path, rows: Iterable[tuple[int, str, Sequence[str]]], required: Required
) -> tuple[int, str, list[str]]:
    """The first of these rows (each with its number and a label) that has the `required` columns."""
    nearest = missing_columns((), required)
    for number, label, cells in rows:
        header = list(map(column_name, cells))
        if not (missing := missing_columns(header, required)):
            if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
                raise InputError(f"{path}, line {number}: there are two columns named `{repeated[0]}`")
            return number, label, header
        nearest = min(nearest, missing, key=len)
    raise MissingColumns(
        f"{path}: no header row has the columns {', '.join(missing_columns((), required))} "
        f"(not found: {', '.join(nearest)})"
    )


def rows_below(
    path: Path, unit: str, header: list[str], rows: Iterable[tuple[int, Sequence[str]]], mend: str
) -> Iterator[Row]:
    """The rows that are neither empty nor the header again. `mend` is for one that is too wide."""
    # An unnamed first column is a data frame's index; an unnamed last one comes from a separator at the line's end.
    width = max(index for index, name in enumerate(header) if name) + 1
    last, initial = width - 1, header[width - 1][0]
    for number, cells in rows:
        row = Row(path, unit, number, dict(zip(header, cells, strict=False)))
        if len(cells) > width and "".join(cells[width:]).strip():
            raise row.error(f"more cells than the header's {width}: {mend}")
        is_header = (
            len(cells) > last
            and cells[last].lstrip()[:1].lower() == initial
            and column_name(cells[last][:100]) == header[last]
            and _names(cells) == _names(header)
        )
        if not is_header and "".join(cells).strip():
            yield row


def _names(cells: Sequence[str]) -> set[str]:
    return set(map(column_name, cells)) - {""}


def json_values(path: Path, encodings: Sequence[str]) -> Iterator[tuple[int, Any]]:
    """The one value of a JSON file, or each of JSON Lines, with the line that it starts on."""
    text, position, line, counted = _read_text(path, encodings), 0, 1, 0
    decoder, gap = json.JSONDecoder(object_pairs_hook=_object, strict=False), re.compile(r"[\s,\ufeff]*")
    while (position := gap.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})"
            ) from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, from line {line}: {error}") from None
        yield line, value


def read_json(path: Path, encodings: Sequence[str]) -> Iterator[Row]:
    """The objects of a JSON list, of JSON Lines, or of the one list inside an object."""
    for line, value in json_values(path, encodings):
        if isinstance(value, dict) and len(value) == 1 and isinstance(only := next(iter(value.values())), list):
            value = only
        if isinstance(value, list):
            yield from (record(path, "record", number, item) for number, item in enumerate(value, 1))
        else:
            yield record(path, "line", line, value)


def record(path: Path, unit: str, number: int, value: object) -> Row:
    row = Row(path, unit, number, {})
    if not isinstance(value, dict):
        raise row.error("expected a JSON object")
    row.cells = dict(zip(map(column_name, value), value.values(), strict=True))
    if len(row.cells) < len(value):
        raise row.error(f"an object has the same key twice, among: {', '.join(value)[:200]}")
    return row


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    cells = dict(pairs)
    if len(cells) < len(pairs):
        raise ValueError(f"an object has the same key twice, among: {', '.join(cells)[:200]}")
    return cells


class UniqueIds:
    """Refuses a question id that was seen before, naming both places."""

    def __init__(self) -> None:
        self._places: dict[str, tuple[Path, str, int]] = {}

    def __call__(self, row: Row, question_id: str) -> str:
        if question_id in self._places:
            path, unit, number = self._places[question_id]
            raise row.error(f"the id {question_id} is repeated; it is first in {path.name}, {unit} {number}")
        self._places[question_id] = row.path, row.unit, row.number
        return question_id
