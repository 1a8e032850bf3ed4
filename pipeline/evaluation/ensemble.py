"""Mixing weights for several runs, by Bayesian optimisation on validation."""

import logging
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
import optuna

from vqa_pipe.models.spec import OwnModels
from vqa_pipe.pipeline.core.atomic import write_bytes
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.outputs import check_out
from vqa_pipe.pipeline.evaluation.predictor import EnsembleFile, Member, Predictor
from vqa_pipe.pipeline.store.reader import StoreLike
from vqa_pipe.pipeline.training.answers import AnswerSpace
from vqa_pipe.pipeline.training.files import read_json, write_json
from vqa_pipe.pipeline.training.jobs import ValidationScore, validation_score
from vqa_pipe.pipeline.training.runs import ENSEMBLE, SEEN, Run, find_runs, holds_only_hidden_files
from vqa_pipe.pipeline.training.seen import Seen

log = logging.getLogger(__name__)


class WeightedRun(ValidationScore):
    run: str
    weight: float


class Ensemble(ValidationScore):
    run: str  # its folder
    questions: int
    missing: int
    excluded: int
    overlap: int
    equal_weights: float  # the validation score with those
    members: list[WeightedRun]


def mixing_weights(
    answers: AnswerSpace, predictions: np.ndarray, targets: np.ndarray, trials: int, seed: int
) -> np.ndarray:
    """The best weights found for `predictions` [runs, questions, k]. They never do worse than equal ones or one run."""
    names = [f"run {number}" for number in range(len(predictions))]

    def cost(weights: np.ndarray) -> float:
        metric, loss = answers.metric_and_loss(np.tensordot(weights / weights.sum(), predictions, 1), targets)
        return answers.cost(metric) + loss / (1 + loss) / (2 * len(targets))  # the loss only breaks ties

    def weights_of(values: dict[str, float]) -> np.ndarray:
        weights = np.array([values[name] for name in names])
        return weights if weights.any() else np.ones(len(names))

    starts = [np.ones(len(names)), min(np.eye(len(names)), key=cost)]
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            study = optuna.create_study(sampler=optuna.samplers.GPSampler(seed=seed))
            for start in starts:
                study.enqueue_trial(dict(zip(names, start.tolist(), strict=True)))
            study.optimize(
                lambda trial: cost(weights_of({name: trial.suggest_float(name, 0, 1) for name in names})),
                n_trials=len(starts) + trials,
            )
    finally:
        optuna.logging.set_verbosity(verbosity)
    best = weights_of(study.best_params)
    return best / best.sum()


def ensemble(
    runs: Sequence[str | os.PathLike[str]],
    *,
    out: str | os.PathLike[str] | None = None,
    trials: int = 60,
    seed: int = 0,
    overwrite: bool = False,
    store: StoreLike = None,
    model: OwnModels = None,
    device: str = "auto",
) -> Ensemble:
    """Mix runs into one that `evaluate` and `predict` take like any other, with weights chosen on validation.

    Args:
        runs: Folders of runs, or folders that hold some. They may differ in model and streams, but not in questions.
        out: By default, `ensemble/` beside the runs.
        trials: How many sets of weights to try.
        seed: For the search.
        overwrite: Replace the ensemble there.
        store: By default, the one that the first run was trained on.
        model: For runs of your own models, those again.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
    """
    folders = dict.fromkeys(folder.resolve() for path in runs for folder in find_runs(path))
    members = [Run(folder) for folder in folders if Run(folder).exists()]
    if len(members) < 2:
        raise InputError("an ensemble takes two runs or more: make them with `vqa-pipe train --seeds N`")
    for run in members:
        if not run.finished():
            raise InputError(f"{run.folder} is not finished: run its `vqa-pipe train` command again")
        if not _have_the_same_questions(members[0], run):
            raise InputError(f"{members[0].folder} and {run.folder} differ in task or data: mix the runs of one task")
    folder = Path(out or Path(os.path.commonpath([run.folder for run in members]), "ensemble"))
    check_out(folder, lambda path: _is_ensemble(path) or holds_only_hidden_files(path), folder=True)
    if _is_ensemble(folder) and not overwrite:
        raise InputError(f"{folder} holds an ensemble: name another --out, or add --overwrite")

    predictor = Predictor(members[0].folder, members, [1.0] * len(members), model)
    opened, task = predictor.task(store)
    seen, scorable = predictor.scorable(opened, task, "val")
    questions = scorable.questions
    spaces, parts = zip(*predictor.each(opened, task, questions, device), strict=True)
    answers, predictions = spaces[0], np.stack(parts)
    targets = answers.targets(questions)
    log.info("mixing %d runs on %d validation questions, in %d trials", len(members), len(questions), trials)
    weights = mixing_weights(answers, predictions, targets, trials, seed)

    places = [os.path.relpath(run.folder, folder.resolve()) for run in members]
    listed = list(map(Member, places, weights.tolist(), [run.checksum() for run in members]))
    write_json(folder / ENSEMBLE, EnsembleFile(members=listed))
    write_bytes(folder / SEEN, msgspec.json.encode(seen.and_validated_on(opened, questions)))

    def scored(mixed: np.ndarray) -> ValidationScore:
        return validation_score(answers.metric, answers.metric_and_loss(mixed, targets)[0])

    return {
        "run": str(folder),
        "questions": len(questions),
        "missing": task.missing["val"],
        "excluded": scorable.excluded,
        "overlap": sum(scorable.overlapping),
        **scored(np.average(predictions, 0, weights)),
        "equal_weights": scored(predictions.mean(0))["val_score"],
        "members": [
            {"run": str(run.folder), "weight": float(weight), **scored(own)}
            for run, weight, own in zip(members, weights, predictions, strict=True)
        ],
    }


def _have_the_same_questions(first: Run, second: Run) -> bool:
    one, other = first.settings(), second.settings()
    if one.recipe.task != other.recipe.task or one.data_fingerprint == other.data_fingerprint:
        return one.recipe.task == other.recipe.task
    records = [read_json(run.folder / SEEN, Seen) for run in (first, second) if (run.folder / SEEN).exists()]
    return len(records) == 2 and len({(seen.dataset_id, *seen.train, None, *seen.val) for seen in records}) == 1


def _is_ensemble(folder: Path) -> bool:
    with suppress(InputError):
        return bool(read_json(folder / ENSEMBLE, EnsembleFile))
    return False
