"""A user's own files of questions, and the benchmarks' that are like them."""

import re
from collections import Counter
from collections.abc import Collection
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Dataset, Question
from vqa_pipe.pipeline.datasets.columns import names_for
from vqa_pipe.pipeline.datasets.layout import Listing, require
from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.datasets.question_files import KEY, SUFFIXES, Table, read_tables
from vqa_pipe.pipeline.datasets.question_table import QuestionTable
from vqa_pipe.pipeline.datasets.tables import MissingColumns, Row, UniqueIds, as_integer, column_name
from vqa_pipe.pipeline.datasets.video_names import VideoFinder

_NAMES = [f"questions{suffix}" for suffix in SUFFIXES]


def find_questions(root: Path, manifest: Manifest) -> list[Path]:
    if manifest.question_files:
        given = (Path(name).expanduser() for name in manifest.question_files)
        paths = list(dict.fromkeys(path if path.exists() else root / path for path in given))
        if absent := [path for path in paths if not path.is_file()]:
            raise InputError(f"--questions {absent[0].name} is not a file, here or under {root}")
        return paths
    if manifest.layout.questions:
        return [require(root, manifest.layout.questions)]
    found = list(filter(None, map(Listing(root).get, _NAMES)))
    # A text file beside a workbook was most likely saved from it, for us to read.
    found = [name for name in found if not name.lower().endswith((".xlsx", ".parquet"))] or found
    if len(found) > 1:
        raise InputError(f"{root} has both {found[0]} and {found[1]}: keep one, or name one with --questions")
    if not found:
        for name in _NAMES:
            if any(path.parent.name != "__MACOSX" for path in root.glob(f"*/{name}")):
                require(root, name)
    return [root / name for name in found]


def read_questions(
    paths: list[Path], top: Path, videos: list[str], manifest: Manifest, stored: Collection[str]
) -> Dataset:
    """A dataset that has no clips yet."""
    names = names_for("video", manifest.columns), names_for("question", manifest.columns)
    try:
        tables = [table for path in paths for table in read_tables(path, *names, manifest.encodings)]
    except MissingColumns as error:
        raise InputError(f"{error}: name yours with --columns, such as --columns video=NAME") from None
    dataset = Dataset(
        tables=[f"{table.title}: no questions under a header; not read" for table in tables if not table.rows]
    )
    tables = [table for table in tables if table.rows]
    if empty := set(paths) - {table.path for table in tables}:
        raise InputError(f"{min(empty)} holds no questions: add some, or remove the file")
    answer_files = [table for table in tables if len(tables) > 1 and _is_answers_by_id(table)]
    tables, finder = [table for table in tables if table not in answer_files], VideoFinder(top, videos, stored)
    parts = [QuestionTable(table, manifest, finder, is_alone=len(tables) == 1) for table in tables]
    for table in answer_files:
        _add_answers(table.rows[0], parts)
    ids = iter(_ids(parts))
    for part in parts:
        part.add_to(dataset, ids)
    dataset.questions = _with_counts(dataset.questions)
    return dataset


def _is_answers_by_id(table: Table) -> bool:
    """Such as EgoSchema's subset_answers.json: one object, from each question's id to its answer."""
    cells = table.rows[0].cells
    is_flat = all(isinstance(value, int | str) for value in cells.values())
    return (
        len(table.rows) == 1 and is_flat and cells.keys().isdisjoint(names_for("video", {}) + names_for("question", {}))
    )


def _add_answers(answers: Row, parts: list[QuestionTable]) -> None:
    places = {column_name(name): (part, number) for part in parts for number, name in enumerate(part.ids)}
    for name in answers.cells:
        if name not in places:
            raise answers.error(f"it answers {name[:60]}, and no question has that id")
        part, number = places[name]
        part.answers[number] = answers.text(name)


def _ids(parts: list[QuestionTable]) -> list[str]:
    """A benchmark may number its questions anew for each video. Then the video's name goes before the number."""
    given = [name for part in parts for name in part.ids if name]
    is_own_table = len(parts) == 1 and parts[0].columns.roles.get("id") == "id" and KEY not in parts[0].rows[0].cells
    restarts = not is_own_table and len(set(given)) < len(given)
    ids, asked = [], Counter[str]()
    for part in parts:
        for row, video, name in zip(part.rows, part.videos, part.ids, strict=True):
            asked[video] += 1
            prefix = f"{row.name(part.columns.roles['video'])}_" if restarts else ""
            ids.append(prefix + name if name else f"{video}#{asked[video]}")
    if len(set(ids)) < len(ids):
        unique = UniqueIds()
        for row, question_id in zip(chain.from_iterable(part.rows for part in parts), ids, strict=True):
            unique(row, question_id)
    return ids


def _with_counts(questions: list[Question]) -> list[Question]:
    """Open answers are counts where all of a task's are whole numbers, and otherwise words."""
    worded = {q.task for q in questions if not q.options and q.answer is not None and _count(str(q.answer)) is None}

    def typed(question: Question) -> Question:
        is_count = question.answer is not None and question.task not in worded
        task = question.task or ("word" if "" in worded else "count")
        return replace(question, answer=_count(str(question.answer)) if is_count else question.answer, task=task)

    return [question if question.options else typed(question) for question in questions]


def _count(text: str) -> int | None:
    """`7` and `7.0` are counts; `007` and `1,000` are words."""
    return as_integer(text) if re.fullmatch(r"(0|[1-9][0-9]{0,8})([.,]00?)?", text) else None
