"""A predictor's score on a split, with its interval and the blind baselines."""

from dataclasses import dataclass
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.datasets.conventions import reported_types
from vqa_pipe.pipeline.evaluation.baselines import baselines
from vqa_pipe.pipeline.evaluation.intervals import interval
from vqa_pipe.pipeline.evaluation.predictor import Predictor
from vqa_pipe.pipeline.evaluation.published import PaperScore, published
from vqa_pipe.pipeline.store.reader import Store, StoreLike
from vqa_pipe.pipeline.training.answers import AnswerSpace, Metric, best_answers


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


class Evaluation(Score):
    run: str
    task: str
    split: str
    model: str
    variant: str
    streams: list[str]
    members: int
    excluded: int  # questions that the run trained or validated on
    mse_zero_as_one: NotRequired[float]
    by_type: dict[str, Score]
    paper: PaperScore | None
    note: str | None


class Scored(NamedTuple):
    """An evaluation with what it was made from."""

    result: Evaluation
    store: Store
    questions: list[Question]
    is_right: np.ndarray  # bool [questions]: whether the answer that `predict` writes is the right one


@dataclass(frozen=True)
class _PerQuestion:
    answers: AnswerSpace
    questions: list[Question]
    scores: np.ndarray
    is_tied: np.ndarray
    is_overlapping: np.ndarray
    baselines: dict[str, np.ndarray]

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


def score(predictor: Predictor, split: str, store: StoreLike, device: str) -> Scored:
    opened, task = predictor.task(store)
    scored = "val" if split == "test" and not task.labelled("test") else split
    seen, scorable = predictor.scorable(opened, task, scored)
    questions, recipe = scorable.questions, predictor.recipes[0]
    answers, predictions = predictor.predictions(opened, task, questions, device)
    targets = answers.targets(questions)
    each = _PerQuestion(
        answers,
        questions,
        answers.per_question_scores(predictions, targets),
        best_answers(predictions).sum(1) > 1,
        np.array(scorable.overlapping),
        baselines(answers, seen.train, questions),
    )
    present = {question.id for question in opened.questions()}
    lost = [q for q in opened.questions(True) if (q.task, q.split) == (task.name, scored) and q.id not in present]
    types, lost_types = list(map(reported_types, questions)), list(map(reported_types, lost))
    papers = [published(opened, member) for member in predictor.recipes]
    result: Evaluation = {
        "run": str(predictor.folder),
        "task": task.name,
        "split": scored,
        "model": recipe.model,
        "variant": recipe.variant,
        "streams": [stream.name for stream in opened.selected],
        "members": len(predictor.runs),
        **each.summary(list(range(len(questions))), task.missing[scored]),
        "excluded": scorable.excluded,
        "by_type": {
            name: each.summary(
                [row for row, own in enumerate(types) if name in own], sum(name in own for own in lost_types)
            )
            for name in sorted(set().union(*types))
        },
        "paper": papers[0] if split == "test" and papers.count(papers[0]) == len(papers) else None,
        "note": None if scored == split else "test has no labelled questions here, so this is validation",
    }
    if answers.kind == "count":
        result["mse_zero_as_one"] = float(answers.per_question_scores(predictions.clip(1), targets.clip(1)).mean())
    return Scored(result, opened, questions, answers.decide(predictions, questions) == targets)
