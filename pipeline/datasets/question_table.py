"""The questions of one file or sheet."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import msgspec

from vqa_pipe.pipeline.core.records import Dataset, Question, Split
from vqa_pipe.pipeline.datasets.answers import Choice, option_indices
from vqa_pipe.pipeline.datasets.choices import check_none_unread, question_and_options
from vqa_pipe.pipeline.datasets.columns import NO_OPTIONS, Columns
from vqa_pipe.pipeline.datasets.manifest import ColumnRole, Manifest
from vqa_pipe.pipeline.datasets.question_files import SPLIT_NAMES, Table
from vqa_pipe.pipeline.datasets.tables import Row
from vqa_pipe.pipeline.datasets.video_names import VideoFinder

_LIKE_AN_ANSWER = re.compile(r"answer|correct|label|solution|truth|target|^ans$|^a$|^gt")


class QuestionTable:
    """`ids` and `answers` are as written, and empty where a row has none. Another file may fill in the answers."""

    def __init__(self, table: Table, manifest: Manifest, finder: VideoFinder, is_alone: bool) -> None:
        self.rows, self._manifest, path = table.rows, manifest, table.path
        names = dict.fromkeys(chain.from_iterable(row.cells for row in self.rows))
        self.columns = Columns.of(names, manifest.columns, self.rows[0])
        self.videos = [finder.find(row, self.columns.roles["video"]) for row in self.rows]
        self.ids, self.answers = self._cells("id"), self._cells("answer")
        self._texts, self._options = zip(*(question_and_options(row, self.columns) for row in self.rows), strict=True)
        if manifest.columns.get("options") != NO_OPTIONS:
            open_rows = [row for row, options in zip(self.rows, self._options, strict=True) if not options]
            check_none_unread(self.rows, open_rows, self.columns)

        self._title, self._origin = table.title, path.name if manifest.question_files else "questions"
        named = {SPLIT_NAMES[word] for word in re.findall("[a-z]+", table.name.lower()) if word in SPLIT_NAMES}
        self._split = named.pop() if len(named) == 1 and (manifest.question_files or not is_alone) else None
        self._type = None if is_alone or self._split else table.name  # as in MVBench, which has a file for each type
        if not any(self.answers):
            self._check_meant_to_be_unlabelled()
            self._split = self._split or "test"

    def _cells(self, role: ColumnRole) -> list[str]:
        name = self.columns.roles.get(role)
        return [row.text(name, required=False) for row in self.rows] if name else [""] * len(self.rows)

    def _check_meant_to_be_unlabelled(self) -> None:
        unread = next(filter(_LIKE_AN_ANSWER.search, self.columns.others), None)
        may_be_a_test = all(self._options) or self._split == "test" or "split" in self.columns.roles
        if "answer" not in self.columns.roles and (unread or not may_be_a_test):
            raise self.rows[0].error(f"no field is `answer`: name it with --columns answer={unread or 'NAME'}")

    def add_to(self, dataset: Dataset, ids: Iterator[str]) -> None:
        """Takes an id for each question. Open answers are left as text."""
        rows = zip(self.rows, self._options, self.answers, strict=True)
        choices = [
            Choice(row, options, answer, self._is_index(row)) for row, options, answer in rows if options and answer
        ]
        indices, answer_form = option_indices(choices, self._manifest.answers) if choices else ([], "")
        dataset.tables.append(self._summary(answer_form))
        chosen, others = iter(indices), self.columns.others
        has_spans = not self.columns.roles.keys().isdisjoint(("start", "end"))
        cells = self._cells("split"), self._cells("task"), self._cells("type")
        for row, video, text, options, answer, split, task, kind in zip(
            self.rows, self.videos, self._texts, self._options, self.answers, *cells, strict=True
        ):
            question_id, given = next(ids), self._given_split(row, split, answer)
            if not given:
                dataset.split_by_us.add(question_id)
            start, end = self._span(row) if has_spans else (None, None)
            dataset.questions.append(
                Question(
                    id=question_id,
                    clips=(video,),
                    text=text,
                    options=options,
                    answer=next(chosen) if options and answer else answer or None,
                    split=given or self._manifest.split.of(video),
                    task=task or ("choice" if options else ""),
                    type=kind or self._type,
                    origin=self._origin,
                    start=start,
                    end=end,
                    fields=_fields(row, others) if others else {},
                )
            )

    def _is_index(self, row: Row) -> bool:
        roles = self.columns.roles
        if type(answer := row.cells.get(roles.get("answer", ""))) is not int:
            return False
        listed = row.cells.get(roles.get("options", ""))
        return str(answer) in (listed if isinstance(listed, list) else map(row.cells.get, self.columns.options))

    def _given_split(self, row: Row, written: str, answer: str) -> Split | None:
        split = SPLIT_NAMES.get(written.lower()) if written else self._split
        if written and not split:
            raise row.error(f"`{self.columns.roles['split']}` is {written!r}, but must be train, val or test")
        if not answer and split != "test":
            name = self.columns.roles.get("answer", "answer")
            raise row.error(f"`{name}` is missing or empty, which only a test question's may be")
        return split

    def _span(self, row: Row) -> tuple[float | None, float | None]:
        start, end = row.seconds(self.columns.roles.get("start", "")), row.seconds(self.columns.roles.get("end", ""))
        if start is not None and end is not None and end < start:
            raise row.error(f"the question ends at {end:g} s, before it starts at {start:g} s")
        return start, end

    def _summary(self, answer_form: str) -> str:
        roles, columns, choices = self.columns.roles, self.columns.options, sum(map(bool, self._options))
        counts = {"multiple-choice": choices, "open": len(self.rows) - choices}
        facts = [" and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count) + " questions"]
        if choices and "options" in roles:
            facts.append(f"options from `{roles['options']}`")
        elif choices:
            facts.append(
                f"options from `{columns[0]}` to `{columns[-1]}`" if columns else "options from their last lines"
            )
        if answer_form or not any(self.answers):
            facts.append(f"answers as {answer_form}" if answer_form else "no answers")
        facts += [f"{role} from `{name}`" for role, name in roles.items() if role not in (name, "options")]
        if self._split and "split" not in roles:
            facts.append(f"all in {self._split}")
        return f"{self._title}: {'; '.join(facts)}"


def _fields(row: Row, names: list[str]) -> dict[str, Any]:
    """As JSON holds them, which is how they come back from the store."""
    cells = ((name, row.cells.get(name)) for name in names)
    fields = {name: value.strip() if type(value) is str else value for name, value in cells if value not in (None, "")}
    try:
        return msgspec.json.decode(msgspec.json.encode(fields))
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise row.error(f"a field cannot be stored: {error}") from None
