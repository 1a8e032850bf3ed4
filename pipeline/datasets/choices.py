"""A question's options, in whichever way they are written."""

import ast
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from string import ascii_lowercase

from vqa_pipe.pipeline.datasets.columns import Columns
from vqa_pipe.pipeline.datasets.tables import Row, as_integer, column_name

_LABEL = re.compile(
    r"(?:\(?([a-z])|(?:option|choice|caption|sentence) ([a-z1-9]))(?:[).:]\s*|$)(.*)",
    re.ASCII | re.DOTALL | re.IGNORECASE,
)
_LETTER_ANSWER = re.compile(r"\(?[A-E](?:\)|\.(?: .*)?)?")
_OPTIONS_IN_TEXT = re.compile(r"\bA[.):] .*\bB[.):] ")
_TEXT_KEYS = ("choice", "text", "option", "answer", "content", "value")
_LIKE_AN_OPTION = re.compile(
    r"(?:option|choice|candidate|distractor|alternative|wrong_answer)s?(?:_?[0-9]+|_?[a-j])?|a_?[0-9]+"
)
_MENTIONS_OPTIONS = re.compile(r"(?:^|_)(?:options|choices|candidates|distractors)(?:_|$)")
_JUDGED_ROWS = 200


def question_and_options(row: Row, columns: Columns) -> tuple[str, tuple[str, ...]]:
    question = columns.roles["question"]
    if columns.options:
        options = [row.text(name, required=False) for name in columns.options]
    else:
        options = _listed(row, columns.roles["options"]) if "options" in columns.roles else []
    # One release of LongVideoBench fills its columns up with N/A.
    while options and (not options[-1] or (options[-1] == "N/A" and "correct_choice" in row.cells)):
        options.pop()
    text, written = row.text(question), row.cells[question]
    if not options and type(written) is str and "\n" in written:
        lines = [line for line in map(str.strip, written.split("\n")) if line]
        first = max((n for n, line in enumerate(lines) if n and _without_label(line, 0)), default=len(lines))
        if len(lines) - first > 1 and all(map(_without_label, lines[first:], range(len(lines)))):
            options = [row.as_text(question, line) for line in lines[first:]]
            text = re.sub(r"(?i) (?:options|choices):$", "", row.as_text(question, " ".join(lines[:first])))
    if "" in options or len(options) == 1:
        raise row.error("a question with options needs two or more, with no empty one between them")
    if options and _without_label(options[0], 0):
        bare = list(map(_without_label, options, range(len(options))))
        options = bare if all(bare) else options
    return text, tuple(options)


def split_label(text: str) -> tuple[int, str] | None:
    """The place from 0 that `B`, `(b)`, `B. green` or `Option 2: green` names, and the text after the label."""
    if not (match := _LABEL.fullmatch(text)):
        return None
    label = (match[1] or match[2]).lower()
    return int(label) - 1 if label.isdigit() else ascii_lowercase.index(label), match[3]


def _without_label(option: str, place: int) -> str:
    """Empty if the option does not start with the label of this place."""
    is_abbreviation = option[1:2] == "." and option[3:4] == "." and option[2:3].isalpha()  # as in A.M.
    return found[1] if (found := split_label(option)) and found[0] == place and not is_abbreviation else ""


def _listed(row: Row, name: str) -> list[str]:
    values = _unpacked(row.cells.get(name))
    if isinstance(values, dict):
        keyed = {str(key).strip("(). ").lower(): value for key, value in values.items()}
        orders = ascii_lowercase, *([str(n) for n in range(first, first + len(keyed))] for first in (0, 1))
        order = next((order for order in orders if set(order[: len(values)]) == keyed.keys()), None)
        if order is None:
            raise row.error(f"the keys of `{name}` must be A, B, C, ... or numbers with no gap")
        values = [keyed[key] for key in order[: len(keyed)]]
    if not isinstance(values, list | tuple):
        if row.as_text(name, values):
            raise row.error(f'`{name}` must be a list, such as ["red", "green"]')
        return []
    return [row.as_text(name, _text_of(value) if isinstance(value, dict) else value) for value in values]


def _text_of(option: dict[str, object]) -> object:
    fields = {column_name(str(key)): value for key, value in option.items()}
    return next((fields[key] for key in _TEXT_KEYS if key in fields), option)


def _unpacked(cell: object) -> object:
    """A list in a table's cell is written as Python or JSON would."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) and len(cell) < 10**6:
        for read in (json.loads, ast.literal_eval):
            with (
                suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
                warnings.catch_warnings(action="ignore"),
            ):
                return read(cell.strip())
    return cell


def check_none_unread(rows: Sequence[Row], open_rows: Sequence[Row], columns: Columns) -> None:
    """Stop if other fields could be options, since a choice would silently become a word or a count.

    `open_rows` are those in which no options were found.
    """
    mend = "name them with --columns options=NAME, or give --columns options=none"
    for name in columns.others:
        like = _LIKE_AN_OPTION.fullmatch(name) or (open_rows and _MENTIONS_OPTIONS.search(name))
        if like and (row := next((row for row in rows if row.cells.get(name) not in (None, "", [])), None)):
            raise row.error(f"`{name}` could hold options, but is not read as such: {mend}")
    answer_column = columns.roles.get("answer", "")
    judged = [(row, row.text(answer_column, required=False)) for row in open_rows[:_JUDGED_ROWS]]
    families = defaultdict(list)
    for name in columns.others:
        families[re.sub(r"(?:_?[0-9]+|_[a-j])$", "", name)].append(name)
    for names in families.values():
        if judged and all(_could_be_options(_values(row, names), answer) for row, answer in judged):
            raise judged[0][0].error(f"`{names[0]}` could hold options, but is not read as such: {mend}")
    lettered = [row for row in open_rows if _LETTER_ANSWER.fullmatch(str(row.cells.get(answer_column)).strip())]
    for row in lettered:
        if len(lettered) == len(open_rows) > 1 or _OPTIONS_IN_TEXT.search(row.text(columns.roles["question"])):
            raise row.error(
                f"the answer is a letter, but no options were found: end the question with a line for each, {mend}"
            )


def _values(row: Row, names: list[str]) -> list[object]:
    cell = _unpacked(row.cells.get(names[0])) if len(names) == 1 else [row.cells.get(name) for name in names]
    values = cell.values() if isinstance(cell, dict) and all(len(str(key)) <= 3 for key in cell) else cell
    return [] if isinstance(values, str | dict) or not hasattr(values, "__iter__") else [v for v in values if v]


def _could_be_options(values: list[object], answer: str) -> bool:
    """Whether the answer is one of the values, or a place among them."""
    texts = [_text_of(value) if isinstance(value, dict) else value for value in values]
    if len(texts) < 2 or any(isinstance(text, list | dict) for text in texts):
        return False
    words = all(isinstance(text, str) and not re.fullmatch(r"[-+.\d]+", text) for text in texts)
    number = as_integer(answer)
    is_place = not answer or bool(split_label(answer)) or (number is not None and 0 <= number <= len(texts))
    return answer.casefold() in {str(text).casefold() for text in texts} or (words and is_place)
