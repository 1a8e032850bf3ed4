"""Files of anyone's predictions, as ids with what was predicted for each."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vqa_pipe.pipeline.core.errors import InputError, cause
from vqa_pipe.pipeline.core.text_files import COMMON_ENCODINGS, read_text_file
from vqa_pipe.pipeline.datasets.tables import (
    MissingColumns,
    Row,
    UniqueIds,
    column_name,
    json_values,
    read_table,
    record,
)

_IDS = ("id", "question_id", "qid", "q_uid", "uid")
_PREDICTIONS = ("prediction", "pred", "predicted", "predicted_answer", "model_answer", "response", "output")


class Predicted(NamedTuple):
    row: Row
    text: str  # empty if the row has no prediction
    is_number: bool  # in JSON, where a number is never an option's text


def read_predictions(path: Path) -> dict[str, Predicted]:
    """By id: JSON Lines, JSON, a table, or a benchmark's submission file."""
    unique, found = UniqueIds(), {}
    try:
        for row in _rows(path):
            key, name = _field(row, _IDS), _field(row, _PREDICTIONS, "answer")
            value = row.cells[name]
            if isinstance(value, list) and len(value) == 1:  # as harnesses list a model's replies
                (value,) = value
            text = value.strip() if isinstance(value, str) else row.as_text(name, value)
            found[unique(row, row.text(key))] = Predicted(row, text, type(value) in (int, float))
    except OSError as error:
        raise InputError(f"{path}: {cause(error)}") from None
    if not found:
        raise InputError(f"{path} holds no predictions")
    return found


def _field(row: Row, names: tuple[str, ...], alone: str = "") -> str:
    """The field `alone` counts only in a row that has nothing else but its id, as it is usually the right answer."""
    present = [name for name in names if name in row.cells]
    if not present and alone in row.cells and len(row.cells.keys() - {""}) == 2:
        return alone
    if not present:
        raise row.error(f"no field is `{names[0]}`, among: {', '.join(row.cells)[:200]}")
    if len(present) > 1 and present[0] != names[0]:
        raise row.error(f"either `{present[0]}` or `{present[1]}` could be the {names[0]}: name it `{names[0]}`")
    return present[0]


def _rows(path: Path) -> Iterator[Row]:
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        for line, value in json_values(path, COMMON_ENCODINGS):
            yield from _json_rows(path, line, value)
        return
    try:
        yield from read_table(path, [_IDS, (*_PREDICTIONS, "answer")], COMMON_ENCODINGS)
    except MissingColumns:
        if path.suffix.lower() != ".txt":
            raise
        for number, text in enumerate(read_text_file(path).splitlines(), 1):  # MovieQA's `<qid> <index>`
            if words := text.split(maxsplit=1):
                yield Row(path, "line", number, {"id": words[0], "prediction": "".join(words[1:])})


def _json_rows(path: Path, line: int, value: Any) -> Iterator[Row]:
    if isinstance(value, dict) and len(lists := [each for each in value.values() if _is_records(each)]) == 1:
        value = lists[0] if set(_IDS).isdisjoint(map(column_name, value)) else value
    if isinstance(value, list):
        yield from (record(path, "record", number, item) for number, item in enumerate(value, 1))
    elif isinstance(value, dict) and {*_IDS, *_PREDICTIONS}.isdisjoint(map(column_name, value)):  # its keys are the ids
        for number, (key, each) in enumerate(value.items(), 1):
            fields = each if isinstance(each, dict) else {"prediction": each}
            yield record(path, "record", number, {**fields, "id": key})
    else:
        yield record(path, "line", line, value)


def _is_records(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
