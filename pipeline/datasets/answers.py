"""Which option an `answer` means: it may be an index from 0, an index from 1, or the option's text."""

from vqa_pipe.pipeline.datasets.manifest import Answers
from vqa_pipe.pipeline.datasets.tables import Row, as_integer

_MEND = "say which with --answers from-0, from-1 or text"
_MEANINGS = {"from-0": "an index from 0", "from-1": "an index from 1", "text": "an option's text"}
Choices = list[tuple[Row, tuple[str, ...]]]  # each row with its options
Reading = list[int | None]  # each row's index from 0, or None where the answer cannot be read in this way


def option_indices(rows: Choices, given: Answers | None) -> list[int]:
    """Each row's index from 0. Where two readings fit every row and differ, the user is asked."""
    readings = {way: [_read(row, options, way) for row, options in rows] for way in _MEANINGS}
    indices = readings[given] if given else _only_reading(rows, readings)
    for (row, options), index in zip(rows, indices, strict=True):
        if index is None:
            usual = f"an index from 0 to {len(options) - 1} or an option's text"
            expected = f"valid under --answers {given}" if given else usual
            raise row.error(f"`answer` is {row.text('answer')[:40]!r}, which is not {expected}")
    return [index for index in indices if index is not None]


def _only_reading(rows: Choices, readings: dict[str, Reading]) -> Reading:
    fitting = {way: reading for way, reading in readings.items() if None not in reading}
    if not fitting:  # a file may mix indices and text; then every row that can be read in two ways is in doubt
        order = {"from-0": ("from-0", "text"), "from-1": ("from-1", "text"), "text": ("text", "from-0")}
        readings = {way: _either(readings[first], readings[second]) for way, (first, second) in order.items()}
        fitting = {way: reading for way, reading in readings.items() if None not in reading}
    for number, (row, options) in enumerate(rows):
        meanings = {reading[number]: _MEANINGS[way] for way, reading in reversed(fitting.items())}
        if len(meanings) > 1:
            ways = " or ".join(sorted(meanings.values()))
            raise row.error(f"`answer` {row.text('answer')[:40]} could be {ways}, and no row settles it: {_MEND}")
        if list(fitting) == ["from-1"] and readings["from-0"][number] is None:
            raise row.error(
                f"`answer` {len(options)} is out of range; if the answers count from 1, give --answers from-1"
            )
    return next(iter(fitting.values()), readings["from-0"])


def _either(first: Reading, second: Reading) -> Reading:
    return [other if index is None else index for index, other in zip(first, second, strict=True)]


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
