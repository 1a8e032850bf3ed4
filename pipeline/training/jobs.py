"""One run as a task that any process can do."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict, cast

import torch

from vqa_pipe.models.spec import OwnModel, Recipe
from vqa_pipe.pipeline.core.context import task_context
from vqa_pipe.pipeline.core.cores import usable_cores
from vqa_pipe.pipeline.core.errors import Stopped
from vqa_pipe.pipeline.store.reader import Store, open_store
from vqa_pipe.pipeline.training.answers import Metric
from vqa_pipe.pipeline.training.hardware import Hardware
from vqa_pipe.pipeline.training.inputs import data_fingerprint
from vqa_pipe.pipeline.training.loop import Trainer
from vqa_pipe.pipeline.training.own_models import own_class
from vqa_pipe.pipeline.training.runs import Epoch, Run, RunSettings
from vqa_pipe.pipeline.training.seen import Seen
from vqa_pipe.pipeline.training.tasks import Task, load_task

log = logging.getLogger(__name__)


class ValidationScore(TypedDict):
    """`val_score` is also given under its metric's name."""

    metric: Metric
    val_score: float
    val_accuracy: NotRequired[float]
    val_mse: NotRequired[float]


def validation_score(metric: Metric, score: float) -> ValidationScore:
    return cast(ValidationScore, {"metric": metric, "val_score": score, f"val_{metric}": score})


def score_of_epoch(line: Epoch) -> ValidationScore:
    metric: Metric = "mse" if "val_mse" in line else "accuracy"
    return validation_score(metric, float(line[f"val_{metric}"]))


class TrainedRun(ValidationScore):
    run: str
    model: str
    task: str
    variant: str
    streams: list[str]
    seed: int
    epochs: int  # that were run; fewer than the recipe's if it stopped early
    best_epoch: int
    val_loss: float
    reused: bool  # it was finished already
    overlap: int  # validation questions that the dataset's own splits put on training videos


@dataclass(frozen=True)
class TrainingJob:
    """Call it in any process that sees the store and the folder. A second call does what is left."""

    folder: Path
    settings: RunSettings
    overlap: int
    device: str = "auto"
    cores: int | None = None
    cache_gb: float | None = None
    overwrite: bool = False
    own_model: OwnModel | None = None
    wait_seconds: float = 0  # for another process to let go of the folder

    def __call__(self, store: Store | None = None) -> TrainedRun:
        run, recipe = Run(self.folder), self.settings.recipe
        reused = not self.overwrite and run.finished() and run.best.exists()
        if reused:
            log.info("%s is finished already; --overwrite trains it again", self.folder)
        else:
            self._train(run, (store or open_store(self.settings.store)).select(recipe.streams))
        best = run.best_epoch()
        assert best is not None
        return {
            "run": str(self.folder),
            "model": recipe.title,
            "task": recipe.task,
            "variant": recipe.variant,
            "streams": list(recipe.streams),
            "seed": recipe.seed,
            "epochs": len(run.history()),
            "best_epoch": int(best["epoch"]),
            **score_of_epoch(best),
            "val_loss": float(best["val_loss"]),
            "reused": reused,
            "overlap": self.overlap,
        }

    def _train(self, run: Run, store: Store) -> None:
        recipe = self.settings.recipe
        task = load_task(store, recipe.task)
        if data_fingerprint(store, task, recipe) != self.settings.data_fingerprint:
            raise Stopped(f"{store.url} changed while runs were waiting to start: run the command again")
        hardware = Hardware.choose(self.device, recipe.precision, self.cache_gb)
        with ExitStack() as stack:
            # Dask starts its workers with one thread for torch, and torch itself ignores a container's quota.
            cores = self.cores or task_context().cores or min(torch.get_num_threads(), usable_cores())
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(cores)
            stack.enter_context(run.claimed(self.settings, Seen.of(store, task), self.overwrite, self.wait_seconds))
            stack.enter_context(hardware.running("lower --cache-gb, --batch-size or --story-length"))
            _announce(self.folder, task, recipe, hardware)
            Trainer(store, task, recipe, hardware, own_class(self.own_model) if self.own_model else None).fit(run)


def _announce(folder: Path, task: Task, recipe: Recipe, hardware: Hardware) -> None:
    log.info(
        "%s: %s %s on %s, %s in %s; %d training and %d validation questions%s, %d more with a missing clip",
        *(folder, recipe.title.upper(), recipe.variant, task.name, hardware.device, hardware.precision),
        *(len(task.labelled("train")), len(task.labelled("val"))),
        " (a tenth of the training clips, held out)" if task.held_out else "",
        task.missing["train"] + task.missing["val"],
    )
