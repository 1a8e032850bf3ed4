"""A user's file of questions as flat rows, whatever its format and however it is nested."""

import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from vqa_pipe.pipeline.core import limits
from vqa_pipe.pipeline.core.errors import InputError, cause
from vqa_pipe.pipeline.core.records import Split
from vqa_pipe.pipeline.core.text_files import note_read
from vqa_pipe.pipeline.datasets import tables
from vqa_pipe.pipeline.datasets.tables import MissingColumns, Row, check_size, column_name, record

SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".xlsx", ".parquet")
SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# The fields that stand for the keys of the mappings around a question: the outermost, an inner one, and its own.
KEY, GROUP, OWN_KEY = "(key)", "(group)", "(own-key)"
_MOST_NESTING = 4
_WRAPPERS = {
    "questions",
    "data",
    "annotations",
    "items",
    "qa",
    "qas",
    "mc_question",
}  # generic keys, which name no field


class Table(NamedTuple):
    path: Path
    rows: list[Row]
    sheet: str | None = None  # only in a workbook of several

    @property
    def name(self) -> str:
        """It may be that of a split."""
        return self.sheet or self.path.stem

    @property
    def title(self) -> str:
        return f"{self.path.name}, sheet {self.sheet}" if self.sheet else self.path.name


def read_tables(path: Path, videos: Sequence[str], questions: Sequence[str], encodings: Sequence[str]) -> list[Table]:
    """`videos` and `questions` are the names that those two columns may have."""
    note_read(path)
    match path.suffix.lower():
        case ".xlsx":
            return _workbook(path, (videos, questions))
        case ".parquet":
            rows = _parquet(path)
        case ".json" | ".jsonl":
            rows = list(islice(_json(path, frozenset(questions), encodings), limits.TABLE_ROWS + 1))
        case _:
            rows = list(islice(tables.read_table(path, (videos, questions), encodings), limits.TABLE_ROWS + 1))
    check_size(path, 0, len(rows))
    return [Table(path, rows)]


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles, which are not read
            yield
    except InputError:
        raise
    except Exception as error:  # the libraries raise whatever their own code meets
        raise InputError(f"{path} is not a whole {kind} file ({cause(error)})") from None


def _workbook(path: Path, required: tables.Required) -> list[Table]:
    """A table for each sheet. One that lacks the header has no rows."""
    import openpyxl

    found, problems = list[Table](), []
    with _reading(path, "Excel"):
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(member.file_size for member in archive.infolist()))
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # they may be wrong, or span a million empty columns
                values = islice(sheet.values, limits.TABLE_ROWS + tables.TITLE_ROWS + 1)
                rows = enumerate(([_cell_text(cell) for cell in cells] for cells in values), 1)
                try:
                    first_rows = ((number, "", cells) for number, cells in islice(rows, tables.TITLE_ROWS))
                    *_, header = tables.find_header(path, first_rows, required)
                except MissingColumns as error:
                    problems.append(error)
                    found.append(Table(path, [], sheet.title))
                    continue
                below = tables.rows_below(path, f"sheet {sheet.title}, row", header, rows, "give every column a name")
                found.append(Table(path, list(below), sheet.title))
                check_size(path, 0, len(found[-1].rows))
    if problems and len(problems) == len(found):
        raise problems[0]
    is_one = sum(bool(table.rows) for table in found) == 1
    return [Table(path, table.rows) if is_one and table.rows else table for table in found]


def _cell_text(cell: object) -> str:
    return "" if cell is None else str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _parquet(path: Path) -> list[Row]:
    import pyarrow.parquet

    with _reading(path, "Parquet"), open(path, "rb") as stream:
        file = pyarrow.parquet.ParquetFile(stream)
        size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        check_size(path, size, file.metadata.num_rows)
        columns = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        return [record(path, "row", n, cells) for n, cells in enumerate(file.read(columns).to_pylist(), 1)]


def _json(path: Path, question_names: frozenset[str], encodings: Sequence[str]) -> Iterator[Row]:
    """A question is an object with one of these names. It also gets the other fields of the objects around it."""

    def is_question(value: object) -> bool:
        return isinstance(value, dict) and not question_names.isdisjoint(map(column_name, value))

    def holds_questions(value: object, depth: int) -> bool:
        parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return is_question(value) or (depth < _MOST_NESTING and any(holds_questions(p, depth + 1) for p in parts))

    def records(value: Any, around: dict[str, Any], depth: int) -> Iterator[tuple[dict[str, Any], object]]:
        """Other objects in a list of questions are yielded too, so that one without its question is reported."""
        if isinstance(value, list) and depth <= _MOST_NESTING:
            for item in value:
                yield from records(item, around, depth + 1)
        elif is_question(value) or not holds_questions(value, depth):
            yield around, value
        else:
            nested = {key: part for key, part in value.items() if holds_questions(part, depth + 1)}
            # In a mapping of videos or of ids, every value should hold questions.
            is_mapping = not depth and 2 * len(nested) > len(value) and not any(map(_is_known_key, nested))
            own = {} if is_mapping else {column_name(key): part for key, part in value.items() if key not in nested}
            for key, part in (value if is_mapping else nested).items():
                role = OWN_KEY if is_question(part) else GROUP if KEY in around else KEY
                keys = {"split": key} if key.lower() in SPLIT_NAMES else {} if _is_known_key(key) else {role: key}
                yield from records(part, around | own | keys, depth + 1) if part else ()

    number = 0
    for line, value in tables.json_values(path, encodings):
        for around, item in records(value, {}, 0):
            number += 1
            row = record(path, *(("line", line) if item is value else ("record", number)), item)
            row.cells = around | row.cells if around else row.cells
            yield row


def _is_known_key(key: str) -> bool:
    return column_name(key) in _WRAPPERS or key.lower() in SPLIT_NAMES
