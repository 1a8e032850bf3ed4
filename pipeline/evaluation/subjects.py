"""Scoring whatever a command names: runs, ensembles, `similarity`, or a file of predictions."""

import os
from collections.abc import Sequence
from pathlib import Path

from vqa_pipe.models.spec import OwnModels
from vqa_pipe.pipeline.datasets.manifest import AnswerFormat
from vqa_pipe.pipeline.evaluation.file_scores import score_file
from vqa_pipe.pipeline.evaluation.scores import Scored
from vqa_pipe.pipeline.store.reader import StoreLike, find_store

PathLike = str | os.PathLike[str]


def score_all(
    paths: Sequence[PathLike],
    split: str | None,
    store: StoreLike,
    device: str,
    model: OwnModels = None,
    answers: AnswerFormat | None = None,
) -> list[list[Scored]]:
    """The results for each path. Without `store` or `split`, files are scored on those of the first run."""
    results: dict[int, list[Scored]] = {}
    stores: dict[str, StoreLike] = {}
    for number, path in enumerate(paths):
        if not os.path.isfile(path):
            from vqa_pipe.pipeline.evaluation.run_scores import score_runs  # files need no torch

            results[number] = list(score_runs(path, split or "test", store, device, model, stores))
    first = next((scored for each in results.values() for scored in each), None)
    for number, path in enumerate(paths):
        if number not in results:
            store = first.store if first else find_store(store)
            results[number] = list(score_file(Path(path), split or (first and first.result["split"]), store, answers))
    return [results[number] for number in range(len(paths))]
