"""A user's own `questions.csv` or `questions.jsonl`."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from vqa_pipe.pipeline.datasets.answers import option_indices
from vqa_pipe.pipeline.datasets.layout import Listing, folded, inside_root, require
from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.datasets.tables import Row, UniqueIds, as_integer, read_json, read_table
from vqa_pipe.pipeline.errors import InputError
from vqa_pipe.pipeline.records import Dataset, Question, Split

_NAMES = ("questions.csv", "questions.tsv", "questions.jsonl", "questions.json")
_SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_OPTION = re.compile(r"a([0-9]{1,3})")
_MISNAMED_OPTION = re.compile(r"(?:a_|answer_?|option_?|choice_?)[0-9]+|(?:option|choice)_?[a-j]|choices")


def find_questions(root: Path, manifest: Manifest) -> Path | None:
    if manifest.layout.questions:
        return require(root, manifest.layout.questions)
    found = list(filter(None, map(Listing(root).get, _NAMES)))
    if len(found) > 1:
        raise InputError(f"{root} has both {found[0]} and {found[1]}: keep one")
    if not found:
        for name in _NAMES:
            if any(path.parent.name != "__MACOSX" for path in root.glob(f"*/{name}")):
                require(root, name)
    return root / found[0] if found else None


def read_questions(path: Path, top: Path, videos: list[str], manifest: Manifest) -> Dataset:
    """A dataset that has no clips yet."""
    if path.suffix.lower() in (".json", ".jsonl"):
        rows = list(read_json(path, manifest.encodings))
    else:
        rows = list(read_table(path, ("video", "question", "answer"), manifest.encodings))
    if not rows:
        raise InputError(f"{path} holds no questions: add some, or remove the file")
    finder, unique, asked = _VideoFinder(top, videos, manifest.stored), UniqueIds(), Counter[str]()
    questions, split_by_us = [], set()
    for row in rows:
        video, options = finder.find(row), _options(row)
        asked[video] += 1
        split = row.text("split", required=False).lower()
        if split and split not in _SPLITS:
            raise row.error(f"`split` is {split!r}, but must be train, val or test")
        questions.append(
            Question(
                id=unique(row, row.text("id", required=False) or f"{video}#{asked[video]}"),
                clips=(video,),
                text=row.text("question"),
                options=options,
                answer=row.text("answer", required=_SPLITS.get(split) != "test") or None,
                split=_SPLITS.get(split) or manifest.split.of(video),
                task=row.text("task", required=False) or ("choice" if options else ""),
                type=row.text("type", required=False) or None,
                origin="questions",
            )
        )
        if not split:
            split_by_us.add(questions[-1].id)
    return Dataset(questions=_typed_answers(rows, questions, manifest), split_by_us=split_by_us)


class _VideoFinder:
    """The clip that a row names: exactly, or else in another letter case or without its extension.

    A stored clip whose video has gone is found in the same way, if no video fits.
    """

    def __init__(self, top: Path, videos: list[str], stored: Sequence[str]) -> None:
        self._top, self._videos = os.path.abspath(top) + "/", set(videos)
        self._loosely = _by_loose_name(set(stored) - self._videos) | _by_loose_name(videos)

    def find(self, row: Row) -> str:
        name = inside_root(row, row.name("video").removeprefix(self._top))
        matches = [name] if name in self._videos else self._loosely.get(folded(name), [name])
        if len(matches) > 1 and name not in matches:
            raise row.error(f"`video` {name} could be {' or '.join(sorted(matches)[:2])}: give its whole name")
        return name if name in matches else matches[0]


def _by_loose_name(videos: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for video in videos:
        for name in {folded(video), folded(posixpath.splitext(video)[0])}:
            found[name].append(video)
    return found


def _options(row: Row) -> tuple[str, ...]:
    columns = dict(sorted((int(match[1]), name) for name in row.cells if (match := _OPTION.fullmatch(name))))
    if not columns and (misnamed := next(filter(_MISNAMED_OPTION.fullmatch, row.cells), None)):
        raise row.error(f"`{misnamed}` looks like an option: name the options a0, a1, and so on")
    if columns and (min(columns) > 1 or max(columns) - min(columns) >= len(columns)):
        raise row.error(f"the options are {', '.join(columns.values())}, but must be numbered a0, a1, ... with no gap")
    options = [row.text(name, required=False) for name in columns.values()] or list(row.texts("options"))
    while options and not options[-1]:
        options.pop()
    if "" in options or len(options) == 1:
        raise row.error("a question with options needs two or more, with no empty one between them")
    return tuple(options)


def _typed_answers(rows: list[Row], questions: list[Question], manifest: Manifest) -> list[Question]:
    """Answers as option indices, as counts where all of a task's open answers are whole numbers, or else as words."""
    choices = [(row, q.options) for row, q in zip(rows, questions, strict=True) if q.options and q.answer is not None]
    indices = iter(option_indices(choices, manifest.answers))
    worded = {q.task for q in questions if not q.options and q.answer is not None and _count(str(q.answer)) is None}
    typed = []
    for question in questions:
        answer, task = question.answer, question.task or ("word" if "" in worded else "count")
        if answer is not None and question.options:
            answer = next(indices)
        elif answer is not None and question.task not in worded:
            answer = _count(str(answer))
        typed.append(replace(question, answer=answer, task=task))
    return typed


def _count(text: str) -> int | None:
    """`7` and `7.0` are counts; `007` and `1,000` are words."""
    return as_integer(text) if re.fullmatch(r"(0|[1-9][0-9]{0,8})([.,]00?)?", text) else None
