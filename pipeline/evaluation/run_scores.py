"""Scoring a run, an ensemble or a model that needs no training."""

import os
from collections.abc import Iterator

import numpy as np

from vqa_pipe.models.spec import OwnModels
from vqa_pipe.pipeline.evaluation.baselines import baselines
from vqa_pipe.pipeline.evaluation.predictor import Predictor
from vqa_pipe.pipeline.evaluation.published import published
from vqa_pipe.pipeline.evaluation.scores import PerQuestion, Scored, lost_questions
from vqa_pipe.pipeline.evaluation.untrained import predictors_at
from vqa_pipe.pipeline.store.reader import StoreLike
from vqa_pipe.pipeline.training.answers import best_answers


def score(predictor: Predictor, split: str, store: StoreLike, device: str) -> Scored:
    opened, task = predictor.task(store)
    scored = "val" if split == "test" and not task.labelled("test") else split
    seen, scorable = predictor.scorable(opened, task, scored)
    questions, recipe = scorable.questions, predictor.recipes[0]
    answers, predictions = predictor.predictions(opened, task, questions, device)
    decided = answers.decide(predictions, questions).tolist()
    each = PerQuestion(
        answers,
        questions,
        lost_questions(opened, task, scored),
        [answers.classes[number] for number in decided] if answers.kind == "word" else decided,
        answers.per_question_scores(predictions, answers.targets(questions)),
        best_answers(predictions).sum(1) > 1,
        np.array(scorable.overlapping),
        baselines(answers, seen.train, questions),
    )
    papers = [published(opened, member) for member in predictor.recipes]
    result = each.evaluation(
        run=str(predictor.folder),
        split=scored,
        model=recipe.title,
        variant=recipe.variant,
        streams=[stream.name for stream in opened.selected],
        members=len(predictor.recipes),
        excluded=scorable.excluded,
        paper=papers[0] if split == "test" and papers.count(papers[0]) == len(papers) else None,
        note=None if scored == split else "test has no labelled questions here, so this is validation",
    )
    return Scored(result, opened, each, predictor)


def score_runs(
    path: str | os.PathLike[str],
    split: str,
    store: StoreLike,
    device: str,
    model: OwnModels,
    opened: dict[str, StoreLike],
) -> Iterator[Scored]:
    """The result of each run at the path. `opened` collects the runs' stores, so that each is opened once."""
    for predictor in predictors_at(path, store, model):
        scored = score(predictor, split, opened.get(predictor.own_store, store), device)
        opened[predictor.own_store] = scored.store
        yield scored
