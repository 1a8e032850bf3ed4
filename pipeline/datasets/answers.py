"""Which option an `answer` means: it may be an index from 0, an index from 1, or the option's text."""

from collections import Counter

from vqa_pipe.pipeline.datasets.manifest import Answers
from vqa_pipe.pipeline.datasets.tables import Row, as_integer

_UNLIKELY = 0.02
_MEND = "say which with --answers from-0, from-1 or text"


def option_indices(rows: list[tuple[Row, tuple[str, ...]]], given: Answers | None, notes: Counter[str]) -> list[int]:
    """Each row's index from 0. Where two readings fit and differ, the user is asked."""
    readings = {way: [_read(row, options, way) for row, options in rows] for way in ("from-0", "from-1", "text")}
    from_0, from_1, text = readings.values()
    if given:
        indices = readings[given]
    elif None not in text and (None in from_0 or from_0 == text):
        indices = text
    else:
        all_indices = None not in from_0 and None in text
        indices = [by_text if by_index is None else by_index for by_index, by_text in zip(from_0, text, strict=True)]
        for (row, _), index, by_text in zip(rows, indices, text, strict=True):
            if not all_indices and by_text not in (None, index):
                raise row.error(f"`answer` {row.text('answer')} could be an index or an option's text: {_MEND}")
        numbered = [number for number, index in enumerate(from_0) if index is not None or text[number] is None]
        if numbered and all(from_1[number] is not None for number in numbered):
            _doubt_base([rows[number] for number in numbered], notes)
    for (row, options), index in zip(rows, indices, strict=True):
        if index is None:
            raise row.error(
                f"`answer` is {row.text('answer')[:40]!r}, which is not "
                + (
                    f"valid under --answers {given}"
                    if given
                    else f"an index from 0 to {len(options) - 1} or an option's text"
                )
            )
    return [index for index in indices if index is not None]


def _read(row: Row, options: tuple[str, ...], way: str) -> int | None:
    answer = row.text("answer")
    if way == "text":
        if isinstance(row.cells["answer"], int) and answer in row.cells.values():
            return None  # in JSON, a number among options that are strings is an index
        folded = [option.casefold() for option in options]
        if answer in options:
            return options.index(answer)
        return folded.index(answer.casefold()) if folded.count(answer.casefold()) == 1 else None
    number = as_integer(answer)
    index = -1 if number is None else number - (way == "from-1")
    return index if 0 <= index < len(options) else None


def _doubt_base(rows: list[tuple[Row, tuple[str, ...]]], notes: Counter[str]) -> None:
    """No answer is 0. In a few rows that is chance; otherwise they may count from 1."""
    chance = 1.0
    for row, options in rows:
        if as_integer(row.text("answer")) == len(options):
            raise row.error(
                f"`answer` {len(options)} is out of range; if the answers count from 1, give --answers from-1"
            )
        chance *= 1 - 1 / len(options)
    if chance < _UNLIKELY or ("a1" in rows[0][0].cells and "a0" not in rows[0][0].cells):
        raise rows[0][0].error(f"no `answer` in the file is 0, so they could count from 0 or from 1: {_MEND}")
    notes["answers read as counting from 0, though none is 0 (if not, give --answers from-1)"] += len(rows)
