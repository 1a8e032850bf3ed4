"""`evaluate`: scoring runs and files of predictions on a split."""

import os
from collections.abc import Sequence
from typing import TypedDict

from vqa_pipe.models.spec import OwnModels
from vqa_pipe.pipeline.datasets.manifest import AnswerFormat
from vqa_pipe.pipeline.evaluation.scores import Evaluation
from vqa_pipe.pipeline.evaluation.subjects import score_all
from vqa_pipe.pipeline.store.reader import StoreLike


class Evaluations(TypedDict):
    runs: list[Evaluation]


def evaluate(
    run: str | os.PathLike[str],
    *,
    split: str | None = None,
    store: StoreLike = None,
    by: str | Sequence[str] = (),
    model: OwnModels = None,
    answers: AnswerFormat | None = None,
    device: str = "auto",
) -> Evaluation | Evaluations:
    """Score a run's best checkpoint, an ensemble or a file of predictions, beside rules that see no video.

    Args:
        run: A run's folder, a file with an `id` and a `prediction` for each question, or `similarity`. Where that
            gives several results, as for several runs or tasks, the result's `runs` lists them.
        split: `train`, `val` or `test`. By default `test`, or for a file, the last that it has predictions for.
            Validation stands in for a test split that has no labels.
        store: By default, the one that the run was trained on, or else the only one in `stores/`.
        by: Fields of the questions, by whose values the score is broken down.
        model: For runs of your own models, those again: `file.py:Class`, `package.module:Class` or the classes.
        answers: Whether a file's predictions count `from-0` or `from-1`, or are a `letter` or an option's `text`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
    """
    results = []
    for scored in score_all([run], split, store, device, model, answers)[0]:
        if fields := [by] if isinstance(by, str) else by:
            scored.result["by"] = {field: scored.each.by_field(field) for field in fields}
        results.append(scored.result)
    return results[0] if len(results) == 1 else Evaluations(runs=results)
