"""The training loop, for every model.

A run is a function of its seed: each epoch seeds its own order and dropout. So the last checkpoint needs no random
state, and once it is written, the best checkpoint and the metrics can be made again from it.
"""

import logging
import math
import time
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from msgspec import field
from torch import Tensor

from vqa_pipe.models.spec import Phase, Recipe
from vqa_pipe.pipeline.core.errors import InputError, Stopped
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.training.answerer import Answerer, CheckpointMetadata
from vqa_pipe.pipeline.training.batches import load, shuffled_batches
from vqa_pipe.pipeline.training.files import Versioned, read_tensors, reading, write_tensors
from vqa_pipe.pipeline.training.hardware import Hardware
from vqa_pipe.pipeline.training.learner import Learner
from vqa_pipe.pipeline.training.runs import Epoch, Run, is_complete
from vqa_pipe.pipeline.training.tasks import Task

log = logging.getLogger(__name__)
_WARM_UP = 0.05  # of a phase
_CHECK_STEPS = 20  # reading the loss makes the host wait for a GPU
_REPORT_SECONDS = 60


class ResumeState(Versioned, frozen=True, kw_only=True):
    """What the last checkpoint says beside its tensors."""

    metadata: CheckpointMetadata = field(name="card")
    history: list[Epoch]
    scaler: dict[str, Any]


def rate_factor(schedule: str, done: float) -> float:
    """The share of a phase's rate to use when `done` of the phase is behind."""
    return 1.0 if schedule == "constant" else min(done / _WARM_UP, (1 + math.cos(math.pi * done)) / 2)


class Trainer(Learner):
    def __init__(
        self, store: Store, task: Task, recipe: Recipe, hardware: Hardware, network: type | None = None
    ) -> None:
        self.answerer = Answerer.create(store, task, recipe, network)
        super().__init__(self.answerer.model, recipe, hardware)
        self.answers = self.answerer.answers
        self.training = task.labelled("train")
        self.dataset = self.answerer.dataset(store, self.training + task.labelled("val"), hardware)
        self.targets = self.answers.targets(self.dataset.questions)
        self.phases = self.answerer.spec.phases(recipe, self.answers.kind)
        self.history: list[Epoch] = []

    def fit(self, run: Run) -> None:
        """Train to the end, from where the run stands."""
        if run.last.exists():
            self._restore(run)
            self._publish(run)
            if not run.best.exists():
                raise InputError(f"{run.best} has gone: put it back, or train anew with --overwrite")
            log.info("%s: going on after epoch %d", run.folder, len(self.history))
        done = 0
        for phase in (phases := [phase for phase in self.phases if phase.epochs]):
            is_last = phase is phases[-1]
            phase = phase._replace(epochs=range(done + 1, done + 1 + len(phase.epochs)))  # an earlier one may end early
            for done in phase.epochs:
                if done > len(self.history):
                    self._go_on(run, phase, done, is_last)
                if "stopped" in self.history[done - 1]:
                    break

    def _go_on(self, run: Run, phase: Phase, epoch: int, is_last_phase: bool) -> None:
        if epoch == phase.epochs.start > 1:
            self.model.load_state_dict(Answerer.load(run.best, self.answerer.network).model.state_dict())
            self.optimizer = self._new_optimizer()
        self.history.append(line := self.epoch(phase, epoch))
        if epoch == phase.epochs[-1]:
            line |= {"stopped": "run"} if is_last_phase and epoch < self.recipe.epochs else {}
        elif 0 < self.recipe.patience <= epoch - max(self._last_progress(), phase.epochs.start - 1):
            line["stopped"] = "run" if is_last_phase else "phase"
        self._save(run)
        self._publish(run)
        self._report(line)

    def _last_progress(self) -> int:
        """The last epoch with the best score so far, or with the lowest validation loss."""
        lowest = min(self.history, key=lambda line: float(line["val_loss"]))
        return max(int(line["epoch"]) for line in self.history if line["best"] or line is lowest)

    def epoch(self, phase: Phase, epoch: int) -> Epoch:
        """One pass over the training questions, and then validation."""
        started = time.perf_counter()
        loss, waited = self._learn(phase, epoch) if self.answerer.spec.learns else (0.0, 0.0)
        predictions = self.answerer.predictions(self.dataset, self.hardware, first=len(self.training))
        self._check_finite(np.abs(predictions).max(), epoch)
        score, val_loss = self.answers.metric_and_loss(predictions, self.targets[len(self.training) :])
        name = f"val_{self.answers.metric}"
        earlier = [(self.answers.cost(float(line[name])), float(line["val_loss"])) for line in self.history]
        return {
            "epoch": epoch,
            "loss": phase.loss,
            "train_loss": loss,
            name: score,
            "val_loss": val_loss,
            "best": all((self.answers.cost(score), val_loss) < other for other in earlier),
            "seconds": round(time.perf_counter() - started, 3),
            "loading_seconds": round(waited, 3),
            "device": self.hardware.device.type,
            "precision": self.hardware.precision,
        }

    def _learn(self, phase: Phase, epoch: int) -> tuple[float, float]:
        """The mean loss, and the seconds spent waiting for batches."""
        rng = np.random.default_rng([self.recipe.seed, epoch])
        torch.manual_seed(int(rng.integers(2**63)))
        batches = shuffled_batches(self.training, self.recipe.batch_size, self.recipe.group_size, rng)
        self.model.train()
        total, waited = torch.zeros((), device=self.hardware.device), 0.0
        reported = idle_since = time.perf_counter()
        for step, (batch, indices) in enumerate(load(self.dataset, batches), 1):
            waited += time.perf_counter() - idle_since
            done = (epoch - phase.epochs.start + (step - 0.5) / len(batches)) / len(phase.epochs)
            self.optimizer.param_groups[0]["lr"] = phase.learning_rate * rate_factor(self.recipe.schedule, done)
            total += self.step(batch, self.targets[indices], phase.loss) * len(indices)
            if step % _CHECK_STEPS == 0 or step == len(batches):
                self._check_finite(float(total), epoch)
            idle_since = time.perf_counter()
            if idle_since - reported > _REPORT_SECONDS:
                reported = idle_since
                log.info("  epoch %d: step %d of %d", epoch, step, len(batches))
        return float(total) / len(self.training), waited

    def _check_finite(self, value: float, epoch: int) -> None:
        if not math.isfinite(value):
            mend = "a lower --learning-rate" + ("" if self.hardware.precision == "fp32" else " or --precision fp32")
            raise Stopped(f"the loss is not finite in epoch {epoch}; earlier epochs are kept. Train anew with {mend}")

    def _save(self, run: Run) -> None:
        tensors = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        if not is_complete(self.history, self.recipe):  # twice the model's size, and of no use once the run is over
            for index, state in self.optimizer.state_dict()["state"].items():
                tensors |= {f"{index}/{name}": tensor for name, tensor in state.items()}
        progress = ResumeState(metadata=self.answerer.metadata, history=self.history, scaler=self.scaler.state_dict())
        write_tensors(run.last, progress, tensors)

    def _restore(self, run: Run) -> None:
        progress, tensors = read_tensors(run.last, ResumeState)
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            group, _, name = key.partition("/")
            groups[group][name] = tensor.clone()
        with reading(run.last):
            self.model.load_state_dict(groups.pop("model"))
            state = {int(index): values for index, values in groups.items()}
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        if progress.scaler:
            self.scaler.load_state_dict(progress.scaler)
        self.history = progress.history

    def _publish(self, run: Run) -> None:
        if self.history[-1]["best"]:
            self.answerer.save(run.best)
        run.write_history(self.history)

    def _report(self, line: Epoch) -> None:
        metric = self.answers.metric
        log.info(
            "epoch %d/%d  %s %.4f  val %s %.4f%s  %.1f s",
            *(line["epoch"], self.recipe.epochs, line["loss"], line["train_loss"]),
            *(metric, line[f"val_{metric}"], " (best)" if line["best"] else "", line["seconds"]),
        )
        if "stopped" in line:
            log.info("the %s ends early; --patience is %d", line["stopped"], self.recipe.patience)
