"""Which option an answer means: it may be an index from 0 or from 1, a letter, or the option's text."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple

from vqa_pipe.pipeline.datasets.choices import split_label
from vqa_pipe.pipeline.datasets.manifest import AnswerFormat
from vqa_pipe.pipeline.datasets.tables import Row, as_integer


class Choice(NamedTuple):
    row: Row
    options: tuple[str, ...]
    answer: str
    is_index: bool  # in JSON, a number among options that are strings is never their text


def _index(choice: Choice, first: int) -> int | None:
    number = as_integer(choice.answer)
    return number - first if number is not None and 0 <= number - first < len(choice.options) else None


def _letter(choice: Choice) -> int | None:
    """Any text after the letter must be that option's."""
    index, text = split_label(choice.answer) or (len(choice.options), "")
    return index if index < len(choice.options) and _loosely(text) in ("", _loosely(choice.options[index])) else None


def _text(choice: Choice) -> int | None:
    if choice.is_index:
        return None
    if choice.answer in choice.options:
        return choice.options.index(choice.answer)
    options, answer = list(map(_loosely, choice.options)), _loosely(choice.answer)
    return options.index(answer) if options.count(answer) == 1 else None


def _loosely(text: str) -> str:
    return text.casefold().rstrip(".")


Reader = Callable[[Choice], int | None]  # gives the index from 0, or None if the answer is not in its format
_READERS: dict[str, Reader] = {
    "from-0": lambda choice: _index(choice, 0),
    "from-1": lambda choice: _index(choice, 1),
    "letter": _letter,
    "text": _text,
}
_MEANINGS = {"from-0": "an index from 0", "from-1": "an index from 1", "letter": "a letter", "text": "an option's text"}
_SUMMARIES = {"from-0": "indices from 0", "from-1": "indices from 1", "letter": "letters", "text": "text"}


def option_indices(choices: Sequence[Choice], given: AnswerFormat | None) -> tuple[list[int], str]:
    """Each answer's index from 0, and how they were read. Where two readings fit every row and differ, it stops."""
    readers: dict[str, Reader] = {given: _READERS[given]} if given else _READERS
    fitting, mixed = _fitting(choices, readers), ""
    if not fitting and not given:  # a file may mix formats, and then a row that fits two of them is ambiguous
        readers, mixed = {way: _or_any_other(way) for way in _READERS}, ", mixed with other forms"
        fitting = _fitting(choices, readers)
    if not fitting:
        row, options, answer, _ = next(c for c in choices if readers[given or "from-0"](c) is None)
        usual = f"an index from 0 to {len(options) - 1}, a letter or an option's text"
        raise row.error(f"the answer {answer[:40]!r} is not {f'valid under --answers {given}' if given else usual}")
    (way, indices), *others = fitting.items()
    for other, theirs in others:
        if theirs != indices:
            choice = next(choice for choice, *pair in zip(choices, indices, theirs, strict=True) if pair[0] != pair[1])
            raise choice.row.error(
                f"the answer {choice.answer[:40]} could be {_MEANINGS[way]} or {_MEANINGS[other]}, and no row settles "
                "it: say which with --answers from-0, from-1, letter or text"
            )
    if not given and list(fitting) == ["from-1"]:  # or else they count from 0, and one is mistyped
        row, _, answer, _ = next(choice for choice in choices if readers["from-0"](choice) is None)
        raise row.error(f"the answer {answer} is out of range; if the answers count from 1, give --answers from-1")
    return indices, _SUMMARIES[way] + mixed


def _fitting(choices: Sequence[Choice], readers: dict[str, Reader]) -> dict[str, list[int]]:
    readings: dict[str, list] = {
        way: list(takewhile(lambda index: index is not None, map(read, choices))) for way, read in readers.items()
    }
    return {way: indices for way, indices in readings.items() if len(indices) == len(choices)}


def _or_any_other(way: str) -> Reader:
    readers = [_READERS[name] for name in (way, "text", "letter", "from-1" if way == "from-1" else "from-0")]
    return lambda choice: next((index for read in readers if (index := read(choice)) is not None), None)
