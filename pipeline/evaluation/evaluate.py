"""Scoring a run on a split, and writing out its answers."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from vqa_pipe.pipeline.core.atomic import replacing
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.outputs import check_out, receipted
from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.datasets import TYPE_GROUPS
from vqa_pipe.pipeline.evaluation.baselines import baselines
from vqa_pipe.pipeline.evaluation.intervals import interval
from vqa_pipe.pipeline.evaluation.predictor import Predictor
from vqa_pipe.pipeline.evaluation.published import published
from vqa_pipe.pipeline.training.answers import AnswerKind, AnswerSpace, best_answers
from vqa_pipe.pipeline.training.train import StoreLike


class Format(NamedTuple):
    extension: str
    kind: AnswerKind | None  # the one kind of answer that it holds
    encode: Callable[[list[dict[str, Any]]], bytes]  # from each question's `prediction`


_json = msgspec.json.Encoder()
FORMATS = {
    "jsonl": Format("jsonl", None, _json.encode_lines),
    "movieqa": Format("txt", "choice", lambda rows: "".join(f"{r['id']} {r['prediction']}\n" for r in rows).encode()),
    "nextqa": Format(
        "json",
        "choice",
        lambda rows: _json.encode({r["id"]: {"prediction": r["prediction"], "answer": r["answer"]} for r in rows}),
    ),
    "tvqa": Format("json", "choice", lambda rows: _json.encode({r["id"]: r["prediction"] for r in rows})),
    "activitynet-qa": Format(
        "json", "word", lambda rows: _json.encode([{"question_id": r["id"], "answer": r["prediction"]} for r in rows])
    ),
}


def evaluate(
    run: str | os.PathLike[str], *, split: str = "test", store: StoreLike = None, device: str = "auto"
) -> dict[str, Any]:
    """Score a run's best checkpoint, or an ensemble. For a folder of several, `runs` lists their results."""
    return _one_or_many([score(predictor, split, store, device) for predictor in Predictor.below(run)])


def score(predictor: Predictor, split: str, store: StoreLike, device: str) -> dict[str, Any]:
    opened, task = predictor.task(store)
    scored = "val" if split == "test" and not task.labelled("test") else split
    seen, scorable = predictor.scorable(opened, task, scored)
    questions, recipe = scorable.questions, predictor.runs[0].settings().recipe
    answers, predictions = predictor.predictions(opened, task, questions, device)
    targets, blind = answers.targets(questions), baselines(answers, seen.train, questions)
    per_question_scores, tied = answers.per_question_scores(predictions, targets), best_answers(predictions).sum(1) > 1

    def figure(rows: list[int]) -> dict[str, Any]:
        reach = interval(per_question_scores[rows], [questions[row] for row in rows], answers.metric)
        rules = {name: float(scores[rows].mean()) for name, scores in blind.items()}
        strongest = min(rules, key=lambda name: answers.cost(rules[name]))
        return {
            "questions": len(rows),
            answers.metric: float(per_question_scores[rows].mean()),
            "interval": reach,
            "ties": int(tied[rows].sum()),
            "overlap": sum(scorable.overlapping[row] for row in rows),
            "baselines": rules,
            "strongest_baseline": strongest,
            "clears_baseline": bool(reach and max(map(answers.cost, reach)) < answers.cost(rules[strongest])),
        }

    result: dict[str, Any] = {"run": str(predictor.folder), "task": task.name, "split": scored}
    result |= {"model": recipe.model, "variant": recipe.variant, "members": len(predictor.runs)}
    result |= figure(list(range(len(questions)))) | {"missing": task.missing[scored], "excluded": scorable.excluded}
    if answers.kind == "count":
        result["mse_zero_as_one"] = float(answers.per_question_scores(predictions.clip(1), targets.clip(1)).mean())
    present = {question.id for question in opened.questions()}
    lost = [q for q in opened.questions(True) if (q.task, q.split) == (task.name, scored) and q.id not in present]
    result["by_type"] = {
        name: figure([row for row, question in enumerate(questions) if name in _types(question)])
        | {"missing": sum(name in _types(question) for question in lost)}
        for name in sorted({name for question in questions for name in _types(question)})
    }
    papers = [published(opened, run.settings().recipe) for run in predictor.runs]
    result["paper"] = papers[0] if split == "test" and papers.count(papers[0]) == len(papers) else None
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
    extension, kind, encode = FORMATS[format]
    predictors, results = Predictor.below(run), []
    if out is not None and len(predictors) > 1:
        raise InputError(
            f"{run} holds {len(predictors)} runs, and --out is one file: name one, such as {predictors[0].folder}"
        )
    path = None if out is None else check_out(out)
    for predictor in predictors:
        opened, task = predictor.task(store)
        if kind not in (None, task.kind):
            raise InputError(f"--format {format} holds answers of the kind `{kind}`, unlike task {task.name}'s")
        predictor.check_imported_features(opened, predictor.seen(opened, task))
        questions = task.needed(split, labelled=False)
        answers, predictions = predictor.predictions(opened, task, questions, device)
        rows = zip(questions, answers.decide(predictions, questions).tolist(), predictions, strict=True)
        own = predictor.folder / f"predictions-{split}.{extension}"
        with receipted(path) if path else replacing(own) as partial:
            partial.write_bytes(encode([prediction(answers, *row) for row in rows]))
        counts = {"questions": len(questions), "missing": task.missing[split]}
        results.append({"run": str(predictor.folder), "out": str(out or own), "split": split} | counts)
    return _one_or_many(results)


def prediction(answers: AnswerSpace, question: Question, decided: int, predictions: np.ndarray) -> dict[str, Any]:
    line: dict[str, Any] = {"id": question.id, "prediction": decided, "answer": question.answer}
    if answers.kind == "choice":
        return line | {
            "text": question.options[decided],
            "probabilities": predictions[: len(question.options)].tolist(),
        }
    if answers.kind == "word":
        return line | {"prediction": answers.classes[decided], "probability": float(predictions[decided])}
    return line | {"unrounded": float(predictions[0])}


def _types(question: Question) -> set[str]:
    """The types that it counts under. Some benchmarks also report groups of theirs."""
    group = TYPE_GROUPS.get(question.task, {}).get(question.type or "")
    return set(filter(None, (question.type, group)))


def _one_or_many(results: list[dict[str, Any]]) -> dict[str, Any]:
    return results[0] if len(results) == 1 else {"runs": results}
