"""A model that needs no training, which commands take by its name in place of a run."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from vqa_pipe.models.spec import OwnModels, Recipe
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.evaluation.predictor import Predictor
from vqa_pipe.pipeline.store.reader import Store, StoreLike, find_store
from vqa_pipe.pipeline.training.answerer import Answerer, check_inputs
from vqa_pipe.pipeline.training.answers import AnswerSpace
from vqa_pipe.pipeline.training.recipe import MODELS, resolve_recipe
from vqa_pipe.pipeline.training.seen import Seen
from vqa_pipe.pipeline.training.tasks import Task, load_task, task_names


def is_untrained(name: str | os.PathLike[str]) -> bool:
    """A run's folder of the same name is reached as `./name`."""
    return isinstance(name, str) and name in MODELS and not MODELS[name].learns


def predictors_at(path: str | os.PathLike[str], store: StoreLike, model: OwnModels) -> list[Predictor]:
    """The runs and ensembles in a folder. For a model's name, one predictor for each task that it can answer."""
    if not is_untrained(path):
        return Predictor.below(path, model)
    opened, name = find_store(store), str(path)
    towers = [stream for stream in opened.streams if opened.stream(stream).settings.text_tower]
    opened = opened.select(towers) if towers else opened
    tasks = [load_task(opened, task) for task in task_names(opened)]
    if not (tasks := [task for task in tasks if task.kind in MODELS[name].answer_kinds]):
        raise InputError(f"{name} answers multiple choice, and {opened.url} has none")
    return [Untrained(Path(name), [], [1.0], None, opened, task) for task in tasks]


@dataclass(frozen=True)
class Untrained(Predictor):
    """It uses all the store's image-text streams. The blind rules beside its score learn from the training split."""

    store: Store | None = None
    own_task: Task | None = None

    @cached_property
    def recipes(self) -> list[Recipe]:
        store, task = self.task(None)
        overrides = {"task": task.name, "streams": [stream.name for stream in store.selected]}
        return [resolve_recipe(store.training, str(self.folder), "default", overrides)]

    @property
    def own_store(self) -> str:
        return self.task(None)[0].url

    def task(self, store: StoreLike) -> tuple[Store, Task]:
        assert self.store and self.own_task
        return self.store, self.own_task

    def seen(self, store: Store, task: Task) -> Seen:
        return Seen.of(store, task)

    def answerers(self) -> Iterator[Answerer]:
        store, task = self.task(None)
        check_inputs(store, self.recipes[0], [question for split in task.questions.values() for question in split])
        yield Answerer.create(store, task, self.recipes[0])

    def each(
        self, store: Store, task: Task, questions: Sequence[Question], device: str
    ) -> Iterator[tuple[AnswerSpace, np.ndarray]]:
        for answerer in self.answerers():
            with (hardware := answerer.adopt(store, device)).running():
                predictions = answerer.predictions(answerer.dataset(store, questions, hardware), hardware)
            yield answerer.answers, predictions
