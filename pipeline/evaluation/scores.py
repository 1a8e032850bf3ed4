"""Scores on a split, with their intervals and the blind baselines."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, NotRequired, TypedDict, cast

import numpy as np

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.datasets.conventions import reported_types
from vqa_pipe.pipeline.datasets.tables import column_name
from vqa_pipe.pipeline.evaluation.intervals import interval
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.training.answers import AnswerSpace, Metric
from vqa_pipe.pipeline.training.tasks import Task

if TYPE_CHECKING:
    from vqa_pipe.pipeline.evaluation.predictor import Predictor


class Score(TypedDict):
    """`score` is also given under its metric's name."""

    questions: int
    missing: int  # further questions, whose clips are not in the store
    metric: Metric
    score: float
    accuracy: NotRequired[float]
    mse: NotRequired[float]
    interval: list[float] | None
    ties: int
    overlap: int  # questions that the dataset's own splits put on training videos
    baselines: dict[str, float]
    strongest_baseline: str
    clears_baseline: bool


class PaperScore(TypedDict):
    score: float
    note: str


class Unreadable(TypedDict):
    id: str
    prediction: str


class Evaluation(Score):
    run: str  # or the file of predictions
    task: str
    split: str
    model: str  # empty for a file
    variant: str
    streams: list[str]
    members: int
    excluded: int  # questions that the run trained or validated on
    unanswered: list[str]  # the ids that a file has no prediction for; they count as wrong
    unreadable: list[Unreadable]  # predictions that name no single answer; they count as wrong too
    mse_zero_as_one: NotRequired[float]
    by_type: dict[str, Score]
    by: NotRequired[dict[str, dict[str, Score]]]  # for each field that was asked for, by its value
    paper: PaperScore | None
    note: str | None


@dataclass(frozen=True)
class PerQuestion:
    """How a run or a file did on each question that counts."""

    answers: AnswerSpace
    questions: list[Question]
    lost: list[Question]  # the split's other questions, whose clips are not in the store
    given: list[int | str | None]  # an option's index, a count or a word
    scores: np.ndarray  # the chance of being right, or the squared error
    is_tied: np.ndarray
    is_overlapping: np.ndarray
    baselines: dict[str, np.ndarray]

    def evaluation(self, **described: Any) -> Evaluation:
        """`described` has the other fields, of which those that only a run or only a file has may be left out."""
        first = self.questions[0]
        result: dict[str, Any] = {
            "task": first.task,
            "model": "",
            "variant": "",
            "streams": [],
            "members": 0,
        }
        result |= self.summary(list(range(len(self.questions))), len(self.lost))
        result |= {
            "excluded": 0,
            "unanswered": [],
            "unreadable": [],
            "by_type": self.grouped(reported_types),
            "paper": None,
        }
        if self.answers.kind == "count":
            errors = [
                score if given is None else (max(1, int(given)) - max(1, int(question.answer or 0))) ** 2
                for question, given, score in zip(self.questions, self.given, self.scores, strict=True)
            ]
            result["mse_zero_as_one"] = float(np.mean(errors))
        return cast(Evaluation, result | described)

    def grouped(self, groups_of: Callable[[Question], Iterable[str]]) -> dict[str, Score]:
        rows, lost = defaultdict(list), Counter(name for question in self.lost for name in groups_of(question))
        for row, question in enumerate(self.questions):
            for name in groups_of(question):
                rows[name].append(row)
        return {name: self.summary(rows[name], lost[name]) for name in sorted(rows)}

    def by_field(self, field: str) -> dict[str, Score]:
        """A question counts under each value of a field that is a list, and under `(none)` if it has no value."""
        name, known = column_name(field), {name for question in self.questions for name in _fields(question)}
        if name not in known:
            raise InputError(f"--by {field}: the questions have no such field; choose from {', '.join(sorted(known))}")

        def values(question: Question) -> set[str]:
            value = _fields(question).get(name)
            listed = value if isinstance(value, list | tuple) else [value]
            return {str(each) for each in listed if each not in (None, "")} or {"(none)"}

        return self.grouped(values)

    def summary(self, rows: list[int], missing: int) -> Score:
        metric, cost, value = self.answers.metric, self.answers.cost, float(self.scores[rows].mean())
        ends = interval(self.scores[rows], [self.questions[row] for row in rows], metric)
        rules = {name: float(scores[rows].mean()) for name, scores in self.baselines.items()}
        strongest = min(rules, key=lambda name: cost(rules[name]))
        summary = Score(
            questions=len(rows),
            missing=missing,
            metric=metric,
            score=value,
            interval=ends,
            ties=int(self.is_tied[rows].sum()),
            overlap=int(self.is_overlapping[rows].sum()),
            baselines=rules,
            strongest_baseline=strongest,
            clears_baseline=bool(ends and max(map(cost, ends)) < cost(rules[strongest])),
        )
        summary[metric] = value
        return summary


def _fields(question: Question) -> dict[str, Any]:
    answer = question.options[int(question.answer or 0)] if question.options else question.answer
    own = {"video": question.clips, "question": question.text, "answer": answer, "type": question.type}
    return own | {"task": question.task, "start": question.start, "end": question.end} | question.fields


class Scored(NamedTuple):
    """An evaluation with what it was made from."""

    result: Evaluation
    store: Store
    each: PerQuestion
    predictor: "Predictor | None"  # None for a file


def lost_questions(store: Store, task: Task, split: str) -> list[Question]:
    present = {question.id for question in store.questions()}
    return [q for q in store.questions(True) if (q.task, q.split) == (task.name, split) and q.id not in present]
