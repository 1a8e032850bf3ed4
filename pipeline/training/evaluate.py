"""Scoring a run on a split, and writing out its answers."""

import os
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from vqa_pipe.pipeline.errors import InputError
from vqa_pipe.pipeline.records import Question
from vqa_pipe.pipeline.training.answers import Answers
from vqa_pipe.pipeline.training.files import write_bytes
from vqa_pipe.pipeline.training.predictor import Predictor
from vqa_pipe.pipeline.training.published import published
from vqa_pipe.pipeline.training.scores import baselines, interval
from vqa_pipe.pipeline.training.tasks import SPLITS, Task
from vqa_pipe.pipeline.training.train import StoreLike

FORMATS = {"jsonl": "jsonl", "movieqa": "txt"}  # with their files' extensions


def evaluate(
    run: str | os.PathLike[str], *, split: str = "test", store: StoreLike = None, device: str = "auto"
) -> dict[str, Any]:
    """Score a run's best checkpoint, or an ensemble. For a folder of several, `runs` lists their results."""
    return _one_or_many([score(predictor, split, store, device) for predictor in Predictor.below(run)])


def score(predictor: Predictor, split: str, store: StoreLike, device: str) -> dict[str, Any]:
    opened, task = predictor.task(store)
    scored = "val" if split == "test" and not task.labelled("test") else split
    questions = _needed(task, scored, labelled=True)
    answers, beliefs = predictor.beliefs(opened, task, questions, device)
    decided, targets = answers.decide(beliefs), answers.targets(questions)
    marks, recipe = answers.marks(decided, targets), predictor.runs[0].settings().recipe

    def figure(rows: list[int]) -> dict[str, Any]:
        reach = interval(marks[rows], [questions[row] for row in rows], answers.metric)
        return {"questions": len(rows), answers.metric: float(marks[rows].mean()), "interval": reach}

    result: dict[str, Any] = {"run": str(predictor.folder), "task": task.name, "split": scored}
    result |= {"model": recipe.model, "variant": recipe.variant, "members": len(predictor.runs)}
    result |= figure(list(range(len(questions)))) | {"missing": task.missing[scored]}
    if answers.kind == "count":
        result["mse_zero_as_one"] = float(answers.marks(decided.clip(1), targets.clip(1)).mean())
    present = {question.id for question in opened.questions()}
    lost = [q for q in opened.questions(True) if (q.task, q.split) == (task.name, scored) and q.id not in present]
    result["by_type"] = {
        name: figure([row for row, question in enumerate(questions) if question.type == name])
        | {"missing": sum(question.type == name for question in lost)}
        for name in sorted({question.type for question in questions if question.type is not None})
    }
    result["baselines"] = baselines(answers, task.labelled("train"), questions)
    result["paper"] = published(opened, recipe) if split == "test" else None
    result["note"] = None if scored == split else "test has no labelled questions here, so this is validation"
    return result


def predict(
    run: str | os.PathLike[str],
    *,
    split: str = "test",
    format: str = "jsonl",
    out: str | os.PathLike[str] | None = None,
    store: StoreLike = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Write an answer for each question of a split, labelled or not, to `out` or into the run's folder."""
    if format not in FORMATS:
        raise InputError(f"there is no format {format!r}: choose from {', '.join(FORMATS)}")
    predictors, results = Predictor.below(run), []
    if out is not None and len(predictors) > 1:
        raise InputError(
            f"{run} holds {len(predictors)} runs, and --out is one file: name one, such as {predictors[0].folder}"
        )
    if out is not None and os.path.exists(out) and not os.path.isfile(out):
        raise InputError(f"--out {out} is a folder or a device: name a file")
    for predictor in predictors:
        opened, task = predictor.task(store)
        if format == "movieqa" and task.kind != "choice":
            raise InputError(f"--format movieqa is for multiple choice, which task {task.name} is not")
        questions = _needed(task, split, labelled=False)
        answers, beliefs = predictor.beliefs(opened, task, questions, device)
        rows = zip(questions, answers.decide(beliefs).tolist(), beliefs, strict=True)
        if format == "movieqa":
            data = "".join(f"{question.id} {decided}\n" for question, decided, _ in rows).encode()
        else:
            data = msgspec.json.Encoder().encode_lines(_line(answers, *row) for row in rows)
        path = Path(out or predictor.folder / f"predictions-{split}.{FORMATS[format]}")
        write_bytes(path.resolve(), data)
        counts = {"questions": len(questions), "missing": task.missing[split]}
        results.append({"run": str(predictor.folder), "out": str(path), "split": split} | counts)
    return _one_or_many(results)


def _line(answers: Answers, question: Question, decided: int, beliefs: np.ndarray) -> dict[str, Any]:
    line: dict[str, Any] = {"id": question.id, "prediction": decided, "answer": question.answer}
    if answers.kind == "choice":
        return line | {"text": question.options[decided], "probabilities": beliefs[: len(question.options)].tolist()}
    if answers.kind == "word":
        return line | {"prediction": answers.classes[decided], "probability": float(beliefs[decided])}
    return line | {"unrounded": float(beliefs[0])}


def _needed(task: Task, split: str, labelled: bool) -> list[Question]:
    if split not in SPLITS:
        raise InputError(f"there is no split {split!r}: choose from {', '.join(SPLITS)}")
    questions = task.labelled(split) if labelled else task.questions[split]
    if not questions:
        missing = f" ({task.missing[split]} lack their clips)" if task.missing[split] else ""
        raise InputError(
            f"task {task.name} has no {'labelled ' * labelled}{split} questions{missing}: try another --split"
        )
    return questions


def _one_or_many(results: list[dict[str, Any]]) -> dict[str, Any]:
    return results[0] if len(results) == 1 else {"runs": results}
