"""A user's own files of questions, and the benchmarks' that are like them."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from vqa_pipe.pipeline.datasets.answers import Choice, option_indices
from vqa_pipe.pipeline.datasets.choices import check_none_unread, question_and_options
from vqa_pipe.pipeline.datasets.columns import NO_OPTIONS, Columns, names_for
from vqa_pipe.pipeline.datasets.layout import Listing, require
from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.datasets.question_files import KEY, SUFFIXES, Table, read_tables
from vqa_pipe.pipeline.datasets.tables import MissingColumns, Row, UniqueIds, as_integer, column_name
from vqa_pipe.pipeline.datasets.video_names import VideoFinder
from vqa_pipe.pipeline.errors import InputError
from vqa_pipe.pipeline.records import Dataset, Question, Split

_NAMES = [f"questions{suffix}" for suffix in SUFFIXES]
_SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_LIKE_AN_ANSWER = re.compile(r"answer|correct|label|solution|truth|target|^ans$|^a$|^gt")
_TIME = re.compile(r"(?:(?:([0-9]{1,4}):)?([0-9]{1,4}):)?([0-9]{1,9}(?:[.,][0-9]*)?(?:[eE][-+]?0?[0-9])?) ?s?")


def find_questions(root: Path, manifest: Manifest) -> list[Path]:
    if manifest.question_files:
        given = [Path(name).expanduser() for name in manifest.question_files]
        paths = list(
            dict.fromkeys(path if path.exists() or not (root / path).exists() else root / path for path in given)
        )
        if absent := [path for path in paths if not path.is_file()]:
            raise InputError(f"--questions {absent[0]} is not a file, here or under {root}")
        return paths
    if manifest.layout.questions:
        return [require(root, manifest.layout.questions)]
    found = list(filter(None, map(Listing(root).get, _NAMES)))
    found = [name for name in found if not name.lower().endswith((".xlsx", ".parquet"))] or found  # made from those
    if len(found) > 1:
        raise InputError(f"{root} has both {found[0]} and {found[1]}: keep one, or name one with --questions")
    if not found:
        for name in _NAMES:
            if any(path.parent.name != "__MACOSX" for path in root.glob(f"*/{name}")):
                require(root, name)
    return [root / name for name in found]


def read_questions(paths: list[Path], top: Path, videos: list[str], manifest: Manifest) -> Dataset:
    """A dataset that has no clips yet."""
    names = names_for("video", manifest.columns), names_for("question", manifest.columns)
    try:
        tables = [table for path in paths for table in read_tables(path, *names, manifest.encodings) if table.rows]
    except MissingColumns as error:
        raise InputError(f"{error}: name yours with --columns, such as --columns video=NAME") from None
    if empty := set(paths) - {table.rows[0].path for table in tables}:
        raise InputError(f"{min(empty)} holds no questions: add some, or remove the file")
    answer_files = [table for table in tables if len(tables) > 1 and _is_answers_by_id(table)]
    tables = [table for table in tables if table not in answer_files]
    finder, dataset = VideoFinder(top, videos, manifest.stored), Dataset()
    parts = [_Part(table, manifest, finder, is_alone=len(tables) == 1) for table in tables]
    for table in answer_files:
        _add_answers(table.rows[0], parts)
    ids = iter(_ids(parts))
    for part in parts:
        dataset.questions += part.questions(ids, dataset)
    dataset.questions = _with_counts(dataset.questions)
    return dataset


class _Part:
    """The questions of one file or sheet."""

    def __init__(self, table: Table, manifest: Manifest, finder: VideoFinder, is_alone: bool) -> None:
        self.rows, self._manifest, first = table.rows, manifest, table.rows[0]
        self.columns = Columns.of(
            dict.fromkeys(chain.from_iterable(row.cells for row in self.rows)), manifest.columns, first
        )
        self.videos = [finder.find(row, self.columns.roles["video"]) for row in self.rows]
        self.ids, self.answers = self.cells("id"), self.cells("answer")
        self._title = first.path.name if table.name == first.path.stem else f"{first.path.name}, {table.name}"
        self._origin = first.path.name if manifest.question_files else "questions"
        named = {_SPLITS[word] for word in re.findall("[a-z]+", table.name.lower()) if word in _SPLITS}
        self._split = named.pop() if len(named) == 1 and (manifest.question_files or not is_alone) else None
        self._type = None if is_alone or self._split else table.name  # as in MVBench, which has a file for each type
        if not any(self.answers):
            self._split = self._split or "test"

    def cells(self, role: Any) -> list[str]:
        name = self.columns.roles.get(role)
        return [row.text(name, required=False) for row in self.rows] if name else [""] * len(self.rows)

    def questions(self, ids: Iterable[str], dataset: Dataset) -> list[Question]:
        """Also adds to the dataset what it records of them. Open answers are still text."""
        manifest, roles, others = self._manifest, self.columns.roles, self.columns.others
        texts, options = zip(*(question_and_options(row, self.columns) for row in self.rows), strict=True)
        if manifest.columns.get("options") != NO_OPTIONS:
            check_none_unread(
                self.rows, [row for row, some in zip(self.rows, options, strict=True) if not some], self.columns
            )
        answers, questions = self._answers(options, dataset), []
        cells = zip(
            self.rows, self.videos, texts, options, answers, *map(self.cells, ("split", "task", "type")), strict=True
        )
        for (row, video, text, own, answer, split, task, kind), question_id in zip(cells, ids, strict=False):
            if split and split.lower() not in _SPLITS:
                raise row.error(f"`{roles['split']}` is {split!r}, but must be train, val or test")
            given = _SPLITS[split.lower()] if split else self._split
            if answer is None and given != "test":
                raise row.error(
                    f"`{roles.get('answer', 'answer')}` is missing or empty, which only a test question's may be"
                )
            if not given:
                dataset.split_by_us.add(question_id)
            start, end = _span(row, roles) if "start" in roles or "end" in roles else (None, None)
            questions.append(
                Question(
                    id=question_id,
                    clips=(video,),
                    text=text,
                    options=own,
                    answer=answer,
                    split=given or manifest.split.of(video),
                    task=task or ("choice" if own else ""),
                    type=kind or self._type,
                    origin=self._origin,
                    start=start,
                    end=end,
                    fields=_fields(row, others) if others else {},
                )
            )
        return questions

    def _answers(self, options: tuple[tuple[str, ...], ...], dataset: Dataset) -> list[int | str | None]:
        name, choices = self.columns.roles.get("answer", ""), []
        if not any(self.answers):
            unread = next(filter(_LIKE_AN_ANSWER.search, self.columns.others), None)
            if not name and (
                unread or not (all(options) or "test" in self._title.lower() or "split" in self.columns.roles)
            ):
                raise self.rows[0].error(f"no field is `answer`: name it with --columns answer={unread or 'NAME'}")
        for row, own, answer in zip(self.rows, options, self.answers, strict=True):
            if own and answer:
                is_index = type(row.cells.get(name)) is int and answer in own and self._has_text(row, answer)
                choices.append(Choice(row, own, answer, is_index))
        indices, form = option_indices(choices, self._manifest.answers) if choices else ([], "")
        dataset.tables.append(self._summary(sum(map(bool, options)), form))
        found = iter(indices)
        return [
            next(found) if own and answer else answer or None for own, answer in zip(options, self.answers, strict=True)
        ]

    def _has_text(self, row: Row, answer: str) -> bool:
        listed = row.cells.get(self.columns.roles.get("options", ""))
        return answer in (listed if isinstance(listed, list) else row.cells.values())

    def _summary(self, with_options: int, form: str) -> str:
        counts = {"multiple-choice": with_options, "open": len(self.rows) - with_options}
        facts = [" and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count) + " questions"]
        roles, columns = self.columns.roles, self.columns.options
        if with_options:
            source = f"`{columns[0]}` to `{columns[-1]}`" if columns else "the lines that end each question"
            facts.append(f"options from {f'`{listed}`' if (listed := roles.get('options')) else source}")
        facts += [f"answers as {form}"] if form else [] if any(self.answers) else ["no answers"]
        facts += [f"{role} from `{name}`" for role, name in roles.items() if name != role != "options"]
        facts += [f"all in {self._split}"] if self._split and "split" not in roles else []
        return f"{self._title}: {'; '.join(facts)}"


def _is_answers_by_id(table: Table) -> bool:
    """Such as EgoSchema's subset_answers.json: one object, from each question's id to its answer."""
    cells = table.rows[0].cells
    is_flat = all(isinstance(value, int | str) for value in cells.values())
    return (
        len(table.rows) == 1 and is_flat and cells.keys().isdisjoint(names_for("video", {}) + names_for("question", {}))
    )


def _add_answers(answers: Row, parts: list[_Part]) -> None:
    places = {column_name(name): (part, number) for part in parts for number, name in enumerate(part.ids)}
    for name in answers.cells:
        if name not in places:
            raise answers.error(f"it answers {name[:60]}, and no question has that id")
        part, number = places[name]
        part.answers[number] = answers.text(name)


def _ids(parts: list[_Part]) -> list[str]:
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


def _span(row: Row, roles: dict[Any, str]) -> tuple[float | None, float | None]:
    start, end = (_seconds(row, roles.get(role, "")) for role in ("start", "end"))
    if start is not None and end is not None and end < start:
        raise row.error(f"the question ends at {end:g} s, before it starts at {start:g} s")
    return start, end


def _seconds(row: Row, name: str) -> float | None:
    text = row.text(name, required=False)
    if text.lower() in ("", "nan", "n/a", "na", "none", "null"):
        return None
    if not (match := _TIME.fullmatch(text)):
        raise row.error(f"`{name}` is {text[:40]!r}, but must be seconds or h:mm:ss")
    return 3600 * int(match[1] or 0) + 60 * int(match[2] or 0) + float(match[3].replace(",", "."))


def _fields(row: Row, names: list[str]) -> dict[str, Any]:
    """As JSON holds them, which is how they come back from the store."""
    cells = ((name, row.cells.get(name)) for name in names)
    fields = {name: value.strip() if type(value) is str else value for name, value in cells if value not in (None, "")}
    try:
        return msgspec.json.decode(msgspec.json.encode(fields))
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise row.error(f"a field cannot be stored: {error}") from None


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
