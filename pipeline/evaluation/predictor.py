"""A trained run, or an ensemble of them, as something that answers a store's questions."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from msgspec import Struct

from vqa_pipe.models.spec import OwnModels, Recipe
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.store.reader import Store, StoreLike, find_store, open_store
from vqa_pipe.pipeline.training.answerer import Answerer, check_inputs
from vqa_pipe.pipeline.training.answers import AnswerSpace
from vqa_pipe.pipeline.training.files import Versioned, read_json
from vqa_pipe.pipeline.training.inputs import data_fingerprint
from vqa_pipe.pipeline.training.recipe import inputs_of
from vqa_pipe.pipeline.training.runs import ENSEMBLE, SEEN, Run, find_runs
from vqa_pipe.pipeline.training.seen import Scorable, Seen
from vqa_pipe.pipeline.training.tasks import Task, load_task

log = logging.getLogger(__name__)


class Member(Struct, frozen=True):
    run: str  # relative to the ensemble's folder
    weight: float
    checksum: str  # of its best checkpoint


class EnsembleFile(Versioned, frozen=True, kw_only=True):
    members: list[Member]


@dataclass(frozen=True)
class Predictor:
    folder: Path
    runs: list[Run]
    weights: list[float]
    model: OwnModels = None  # the user's own models, as the command has named them

    @classmethod
    def open(cls, folder: Path, model: OwnModels = None) -> "Predictor":
        if Run(folder).exists():
            return cls(folder, [Run(folder)], [1.0], model)
        members = read_json(folder / ENSEMBLE, EnsembleFile).members
        runs = [Run(folder / member.run) for member in members]
        for run, member in zip(runs, members, strict=True):
            if run.checksum() != member.checksum:
                raise InputError(f"{run.folder} has changed since {folder} was made: run `vqa-pipe ensemble` again")
        return cls(folder, runs, [member.weight for member in members], model)

    @classmethod
    def below(cls, path: str | os.PathLike[str], model: OwnModels = None) -> list["Predictor"]:
        return [cls.open(folder, model) for folder in find_runs(path)]

    @cached_property
    def recipes(self) -> list[Recipe]:
        return [run.settings().recipe for run in self.runs]

    @property
    def own_store(self) -> str:
        return self.runs[0].settings().store

    def task(self, store: StoreLike) -> tuple[Store, Task]:
        """The store given, or the one that it was trained on, with its runs' streams selected; and its task there."""
        settings = self.runs[0].settings()
        try:
            opened = open_store(settings.store) if store is None else find_store(store)
        except InputError as error:
            raise error if store else InputError(f"{error}. If the store has moved, name it with --store") from None
        opened = opened.select(list(dict.fromkeys(name for recipe in self.recipes for name in recipe.streams)))
        return opened, load_task(opened, settings.recipe.task)

    def seen(self, store: Store, task: Task) -> Seen | None:
        """What it trained and validated on. None if a run has no record of that, and the store's data has changed."""
        for folder in (self.folder, *(run.folder for run in self.runs)):
            if (folder / SEEN).exists():
                return read_json(folder / SEEN, Seen)
        now = data_fingerprint(store.select(self.recipes[0].streams), task, self.recipes[0])
        unchanged = self.runs[0].settings().data_fingerprint == now
        return Seen.of(store, task) if unchanged else None

    def scorable(self, store: Store, task: Task, split: str) -> tuple[Seen, Scorable]:
        """The questions of a split that a score may count, with the record that decides it."""
        task.needed(split, labelled=True)
        if (seen := self.seen(store, task)) is None:
            raise InputError(
                f"{self.folder} has no record of the questions that it saw, and the data in {store.url} has changed, "
                "so a score could count them: give the store that it was trained on as --store, or train it again"
            )
        if not (scorable := seen.scorable(store, task, split)).questions:
            raise InputError(
                f"{self.folder} was trained or validated on all the {split} questions in {store.url}, or on their "
                "videos: train it again on the splits as they are now"
            )
        return seen, scorable

    def _check_imported_features(self, run: Run, store: Store, task: Task) -> None:
        """Features that were imported without a name can be told from another model's only by their values."""
        recipe = run.settings().recipe
        for stream in map(store.stream, recipe.streams if "frames" in inputs_of(recipe) else ()):
            if not stream.settings.is_unnamed_import:
                continue
            seen = Predictor.open(run.folder).seen(store, task)
            if not (seen and seen.has_same_features(stream)):
                raise InputError(
                    f"{store.url} was not imported from the files that {run.folder} was trained on, so its features "
                    "may be another model's: if they are not, import both with one --features-name, and train again"
                )

    def answerers(self) -> Iterator[Answerer]:
        """Each run's best model, loaded when its turn comes."""
        for run in self.runs:
            answerer = Answerer.load(run.checkpoint(), self.model)
            if not run.finished():
                log.warning("%s is not finished; its best checkpoint so far is used", run.folder)
            yield answerer

    def each(
        self, store: Store, task: Task, questions: Sequence[Question], device: str
    ) -> Iterator[tuple[AnswerSpace, np.ndarray]]:
        """Each run's predictions, with one model in memory at a time."""
        for run, answerer in zip(self.runs, self.answerers(), strict=True):
            kind = answerer.answers.kind
            if (task.kind or ("word" if kind == "choice" else kind)) != kind:
                raise InputError(f"{store.url}: task {task.name} has another kind of answer than {run.folder} gives")
            self._check_imported_features(run, store, task)
            hardware = answerer.adopt(store, device)
            check_inputs(store.select(answerer.recipe.streams), answerer.recipe, questions)
            with hardware.running():
                predictions = answerer.predictions(answerer.dataset(store, questions, hardware), hardware)
            yield answerer.answers, finite(predictions, run)

    def predictions(
        self, store: Store, task: Task, questions: Sequence[Question], device: str
    ) -> tuple[AnswerSpace, np.ndarray]:
        answers, predictions = zip(*self.each(store, task, questions, device), strict=True)
        return answers[0], np.average(predictions, 0, self.weights)


def finite(predictions: np.ndarray, run: Run) -> np.ndarray:
    if not np.isfinite(predictions).all():
        raise InputError(f"{run.best} gives scores that are not finite: train it again with --precision fp32")
    return predictions
