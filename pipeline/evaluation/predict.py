"""`predict`: writing out a run's answers."""

import os
from typing import NotRequired, TypedDict

import numpy as np

from vqa_pipe.models.spec import OwnModels
from vqa_pipe.pipeline.core.atomic import replacing
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.outputs import check_out, receipted
from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.datasets.conventions import SUBMISSION_FORMATS
from vqa_pipe.pipeline.evaluation.untrained import predictors_at
from vqa_pipe.pipeline.store.reader import StoreLike
from vqa_pipe.pipeline.training.answers import AnswerSpace


class Prediction(TypedDict):
    prediction: int | str  # an option's index, a count or a word
    text: NotRequired[str]  # of that option
    probabilities: NotRequired[list[float]]  # of each option
    probability: NotRequired[float]  # of that word
    unrounded: NotRequired[float]  # the count


class PredictionFile(TypedDict):
    run: str
    out: str
    split: str
    questions: int
    missing: int  # further questions, whose clips are not in the store


class PredictionFiles(TypedDict):
    runs: list[PredictionFile]


def predict(
    run: str | os.PathLike[str],
    *,
    split: str = "test",
    format: str = "jsonl",
    out: str | os.PathLike[str] | None = None,
    store: StoreLike = None,
    model: OwnModels = None,
    device: str = "auto",
) -> PredictionFile | PredictionFiles:
    """Write an answer for each question of a split, labelled or not. The other keywords are those of `evaluate`.

    Args:
        format: `jsonl`, or a benchmark's own: `movieqa`, `nextqa`, `activitynet-qa` or `tvqa`.
        out: By default, `predictions-<split>` in the run's folder.
    """
    if format not in SUBMISSION_FORMATS:
        raise InputError(f"there is no format {format!r}: choose from {', '.join(SUBMISSION_FORMATS)}")
    extension, kind, encode = SUBMISSION_FORMATS[format]
    predictors, results = predictors_at(run, store, model), list[PredictionFile]()
    if out is not None and len(predictors) > 1:
        raise InputError(
            f"{run} holds {len(predictors)} runs, and --out is one file: name one, such as {predictors[0].folder}"
        )
    if out is None and not predictors[0].runs:
        raise InputError(f"{run} has no folder of its own: name a file with --out")
    path = None if out is None else check_out(out)
    for predictor in predictors:
        opened, task = predictor.task(store)
        if kind not in (None, task.kind):
            raise InputError(f"--format {format} holds answers of the kind `{kind}`, unlike task {task.name}'s")
        questions = task.needed(split, labelled=False)
        answers, predictions = predictor.predictions(opened, task, questions, device)
        lines = [
            {"id": question.id, **prediction(answers, question, decided, row), "answer": question.answer}
            for question, decided, row in zip(
                questions, answers.decide(predictions, questions).tolist(), predictions, strict=True
            )
        ]
        own = predictor.folder / f"predictions-{split}.{extension}"
        with receipted(path) if path else replacing(own) as partial:
            partial.write_bytes(encode(lines))
        results.append(
            PredictionFile(
                run=str(predictor.folder),
                out=str(out or own),
                split=split,
                questions=len(questions),
                missing=task.missing[split],
            )
        )
    return results[0] if len(results) == 1 else PredictionFiles(runs=results)


def prediction(answers: AnswerSpace, question: Question, decided: int, predicted: np.ndarray) -> Prediction:
    if answers.kind == "choice":
        probabilities = predicted[: len(question.options)].tolist()
        return {"prediction": decided, "text": question.options[decided], "probabilities": probabilities}
    if answers.kind == "word":
        return {"prediction": answers.classes[decided], "probability": float(predicted[decided])}
    return {"prediction": decided, "unrounded": float(predicted[0])}
