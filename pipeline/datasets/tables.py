"""Annotation files as rows that know their place, so that every complaint can name it."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from vqa_pipe.pipeline import limits
from vqa_pipe.pipeline.errors import InputError
from vqa_pipe.pipeline.text.encoding import one_line, read_text_file

_SEPARATORS = "\t,;|"
_TITLE_ROWS = 50
_INTEGER = re.compile(r"([-+]?\d{1,18})(?:[.,]0+)?(?:[eE]\+00)?")
_SURROGATE = re.compile("[\ud800-\udfff]")


def as_integer(text: str) -> int | None:
    """`3`, or `3.0` as a spreadsheet saves it."""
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
        text = self._as_text(name, self.cells.get(name))
        if required and not text:
            raise self.error(f"`{name}` is missing or empty")
        return text

    def texts(self, name: str) -> tuple[str, ...]:
        values = self.cells.get(name) or []
        if not isinstance(values, list):
            raise self.error(f"`{name}` must be a list")
        return tuple(self._as_text(name, value) for value in values)

    def name(self, name: str) -> str:
        """A cell that names a file, in which runs of spaces matter."""
        self.text(name)
        return str(self.cells[name]).strip()

    def integer(self, name: str, below: int | None = None) -> int:
        text = self.text(name)
        value = as_integer(text)
        if value is None or value < 0 or (below is not None and value >= below):
            expected = "of 0 or more" if below is None else f"from 0 to {below - 1}"
            raise self.error(f"`{name}` is {text[:40]!r}, but must be a whole number {expected}")
        return value

    def _as_text(self, name: str, value: object) -> str:
        if type(value) is not str:
            if isinstance(value, list | dict):
                raise self.error(f"`{name}` must be text or a number")
            if isinstance(value, float) and value.is_integer():
                return str(int(value))  # a data frame with gaps saves 3 as 3.0
            return "" if value is None or value != value else json.dumps(value)
        if len(value) > limits.SENTENCE_CHARACTERS:
            raise self.error(f"`{name}` is longer than the limit of {limits.SENTENCE_CHARACTERS:,} characters")
        if not value.isascii() and _SURROGATE.search(value):
            raise self.error(f"`{name}` holds half of a Unicode character")
        return one_line(value)


def _column(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def read_table(path: Path, required: Sequence[str], encodings: Sequence[str]) -> Iterator[Row]:
    """A table with any usual separator. Its header is the first row that has the `required` columns."""
    text = read_text_file(path, encodings)
    separator, header, header_line = _find_header(path, text, required)
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{path}, line {header_line}: there are two columns named `{repeated[0]}`")
    lines = islice(io.StringIO(text), header_line, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    # An unnamed first column is a data frame's index; an unnamed last one comes from a separator at the line's end.
    width = max(index for index, name in enumerate(header) if name) + 1
    key, line = header.index(required[0]), header_line + 1
    try:
        for cells in reader:
            row, line = (
                Row(path, "line", line, dict(zip(header, cells, strict=False))),
                header_line + reader.line_num + 1,
            )
            if len(cells) > width and "".join(cells[width:]).strip():
                raise row.error(
                    f"more cells than the header's {width}: put quotes around text that holds {separator!r}"
                )
            is_header = len(cells) > key and cells[key].strip().lower() == required[0]
            if "".join(cells).strip() and not (is_header and set(required) <= set(map(_column, cells))):
                yield row
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: a quotation mark is not closed or not doubled ({error})") from None


def _find_header(path: Path, text: str, required: Sequence[str]) -> tuple[str, list[str], int]:
    nearest: set[str] = set()
    for number, line in enumerate(islice(io.StringIO(text), _TITLE_ROWS), 1):
        for separator in _SEPARATORS:
            header = [
                _column(cell) for cell in next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
            ]
            if set(required) <= set(header):
                return separator, header, number
            nearest = max(nearest, set(required) & set(header), key=len)
    missing = ", ".join(name for name in required if name not in nearest)
    raise InputError(f"{path}: no header row has the columns {', '.join(required)} (not found: {missing})")


def read_json(path: Path, encodings: Sequence[str]) -> Iterator[Row]:
    """The objects of a JSON list, of JSON Lines, or of the one list inside an object."""
    text, position, line, counted = read_text_file(path, encodings), 0, 1, 0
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
        if isinstance(value, dict) and len(value) == 1 and isinstance(only := next(iter(value.values())), list):
            value = only
        rows = (
            [Row(path, "record", number, item) for number, item in enumerate(value, 1)]
            if isinstance(value, list)
            else [Row(path, "line", line, value)]
        )
        for row in rows:
            if not isinstance(row.cells, dict):
                raise row.error("expected a JSON object")
            yield row


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    cells = {key.strip().lower(): value for key, value in pairs}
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
