"""From a command's options to runs: what to train, checked before any of it starts, and where each run goes."""

import logging
import os
from collections.abc import Sequence
from concurrent.futures import Executor, as_completed
from contextlib import nullcontext
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from vqa_pipe.pipeline.core.devices import local_devices, worker_device
from vqa_pipe.pipeline.core.errors import InputError, Stopped
from vqa_pipe.pipeline.executors import cluster_executor
from vqa_pipe.pipeline.store.reader import Store, open_store
from vqa_pipe.pipeline.training.answerer import check_inputs
from vqa_pipe.pipeline.training.hardware import Hardware
from vqa_pipe.pipeline.training.loop import Trainer
from vqa_pipe.pipeline.training.recipe import RECIPES, Recipe, resolve_recipe
from vqa_pipe.pipeline.training.runs import Run, RunSettings
from vqa_pipe.pipeline.training.seen import Seen
from vqa_pipe.pipeline.training.tasks import Task, data_fingerprint, load_task, task_names

log = logging.getLogger(__name__)
_HANDOVER_SECONDS = 120  # a worker that has retired, or whose command was killed, stops within one batch
StoreLike = Store | str | os.PathLike[str] | None


@dataclass(frozen=True)
class TrainingJob:
    """One run. Call it in any process that sees the store and the folder; a second call does what is left."""

    folder: Path
    settings: RunSettings
    device: str = "auto"
    cache_gb: float | None = None
    overwrite: bool = False
    wait_seconds: float = 0  # for another process to let go of the folder

    def __call__(self, store: Store | None = None) -> dict[str, Any]:
        run, recipe = Run(self.folder), self.settings.recipe
        reused = not self.overwrite and run.finished() and run.best.exists()
        if reused:
            log.info("%s is finished already; --overwrite trains it again", self.folder)
        else:
            store = store or open_store(self.settings.store)
            task = load_task(store, recipe.task)
            if data_fingerprint(store, task) != self.settings.data_fingerprint:
                raise Stopped(f"{store.url} changed while runs were waiting to start: run the command again")
            hardware = Hardware.choose(self.device, recipe.precision, self.cache_gb)
            with (
                run.claimed(self.settings, Seen.of(store, task), self.overwrite, self.wait_seconds),
                hardware.running("lower --cache-gb, --batch-size or --story-length"),
            ):
                _announce(self.folder, task, recipe, hardware)
                Trainer(store, task, recipe, hardware).fit(run)
        history = run.history()
        best = [line for line in history if line["best"]][-1]
        return {
            "run": str(self.folder),
            **{name: getattr(recipe, name) for name in ("model", "task", "variant", "seed", "epochs")},
            "best_epoch": best["epoch"],
            **{name: value for name, value in best.items() if name.startswith("val_")},
            "reused": reused,
        }


def _announce(folder: Path, task: Task, recipe: Recipe, hardware: Hardware) -> None:
    log.info(
        "%s: %s %s on %s, %s in %s; %d training and %d validation questions%s, %d more with a missing clip",
        *(folder, recipe.model.upper(), recipe.variant, task.name, hardware.device, hardware.precision),
        *(len(task.labelled("train")), len(task.labelled("val"))),
        " (a tenth of the training clips, held out)" if task.held_out else "",
        task.missing["train"] + task.missing["val"],
    )


def find_store(store: StoreLike) -> Store:
    """The store given, or the only one in stores/."""
    if store is not None:
        return store if isinstance(store, Store) else open_store(store)
    found = sorted(Path("stores").glob("*.zarr"))
    if not found:
        raise InputError("there is no store in stores/: make one with `vqa-pipe extract`, or name one with --store")
    if len(found) > 1:
        raise InputError(f"name a store with --store: there are {', '.join(map(str, found))}")
    return open_store(found[0])


class Planner:
    """Makes the jobs of one command, and has them done. The keywords are those that `train` and `ablate` share."""

    def __init__(
        self,
        store: StoreLike,
        *,
        model: str | None = None,
        task: str | None = None,
        recipe: str = "default",
        overwrite: bool = False,
        device: str = "auto",
        cache_gb: float | None = None,
        executor: Executor | None = None,
        **others: Any,
    ) -> None:
        self.store, self.recipe_name = find_store(store), recipe
        self._overwrite, self._device, self._cache_gb, self._executor = overwrite, device, cache_gb, executor
        self._place = {name: others.pop(name, None) for name in ("scheduler", "scheduler_file", "cluster", "client")}
        self.overrides = {name: value for name, value in others.items() if value is not None}
        self.name = PurePosixPath(self.store.url).name.removesuffix(".zarr")
        self._model = model or self.store.training.get("model")
        if self._model is not None and self._model not in tuple(RECIPES):
            raise InputError(f"there is no model {self._model!r}: choose from {', '.join(RECIPES)}")
        tasks = [load_task(self.store, name) for name in ([task] if task else task_names(self.store))]
        problems = {each.name: problem for each in tasks if (problem := self._problem(each))}
        if len(problems) == len(tasks):
            raise InputError(f"{self.store.url}: {problems[tasks[0].name]}")
        for problem in problems.values():
            log.warning("left out: %s", problem)
        self.tasks = [each for each in tasks if each.name not in problems]
        self._fingerprints = {each.name: data_fingerprint(self.store, each) for each in self.tasks}

    def model(self, task: Task) -> str:
        """The one asked for, or the manifest's; otherwise MDAM where it can run, and STA elsewhere."""
        settings = self.store.root.settings
        captions = settings is not None and settings.sampling == "midpoints"
        return str(self._model or ("mdam" if captions and task.kind == "choice" else "sta"))

    def _problem(self, task: Task) -> str | None:
        if not task.labelled("train"):
            missing = f" ({task.missing['train']} lack their clips)" if task.missing["train"] else ""
            return f"task {task.name} has no labelled training questions{missing}"
        if not task.labelled("val"):
            return f"task {task.name} has questions on one training clip alone, and none for validation"
        if self.model(task) == "mdam" and task.kind != "choice":
            return f"task {task.name} has no options for MDAM to choose from; use --model sta"
        return None

    def job(
        self, folder: Path, task: Task, changes: dict[str, Any], kind: type[TrainingJob] = TrainingJob
    ) -> TrainingJob:
        overrides = self.overrides | changes | {"task": task.name}
        recipe = resolve_recipe(self.store.training, self.model(task), self.recipe_name, overrides)
        check_inputs(self.store, recipe)
        settings = RunSettings(
            recipe=recipe,
            dataset=self.store.dataset,
            store=self.store.url,
            store_fingerprint=self.store.fingerprint,
            data_fingerprint=self._fingerprints[task.name],
            versions={package: version(package) for package in ("vqa-pipe", "torch")},
        )
        Run(folder).check(settings, self._overwrite)
        for parent in folder.absolute().parents:
            if Run(parent).exists():
                raise InputError(f"{parent} holds one run, and cannot hold others: name another --out")
        return kind(folder, settings, self._device, self._cache_gb, self._overwrite)

    def run(self, jobs: Sequence[TrainingJob]) -> list[dict[str, Any]]:
        """Here, one after another, unless there are workers: an executor, a cluster, or several devices."""
        own = {job.folder for job in jobs if Run(job.folder).can_go_on(job.settings)}
        if not all(job.folder in own and Run(job.folder).finished() for job in jobs):
            # The same command may have been cut short, and then --overwrite has done its work on these runs.
            jobs = [replace(job, overwrite=False) if job.folder in own else job for job in jobs]
        elsewhere = self._executor or any(self._place.values())
        devices = [self._device] if elsewhere and "," not in self._device else local_devices(self._device)
        workers = cluster_executor(**self._place, devices=devices if len(jobs) > 1 else None)
        with nullcontext(self._executor) if self._executor else workers as executor:
            if executor is None:
                return [replace(job, device=devices[0])(self.store) for job in jobs]
            device = worker_device(devices) if len(devices) > 1 else devices[0]
            futures = {
                executor.submit(
                    replace(job, folder=job.folder.absolute(), wait_seconds=_HANDOVER_SECONDS, device=device)
                ): job
                for job in jobs
            }
            for done, future in enumerate(as_completed(futures), 1):  # one run's failure does not cut the others short
                log.info("%s: %s (%d of %d)", futures[future].folder, future.exception() or "done", done, len(jobs))
            return [future.result() | {"run": str(job.folder)} for future, job in futures.items()]


def train(
    store: StoreLike = None,
    *,
    variant: str = "full",
    seed: int = 0,
    seeds: int | None = None,
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train each task of a store, once or with `seeds` seeds from `seed` on. `runs` lists each run's summary.

    The keywords are the options of `vqa-pipe train`, and `executor` or a Dask `client` to spread the runs over.
    Workers must be processes: threads would share their random numbers.
    """
    planner = Planner(store, **options)
    unusual = [word for word in (variant, planner.recipe_name) if word not in ("full", "default")]
    # A default folder is the same whether a task is trained alone or with the store's others.
    by_task = len(task_names(planner.store) if out is None else planner.tasks) > 1
    jobs = []
    for task in planner.tasks:
        name = "-".join([planner.name, planner.model(task), *unusual, *["seeds"] * bool(seeds)])
        folder = Path(out or Path("runs", name), folder_name(task.name) if by_task else "")
        for number in range(seed, seed + (seeds or 1)):
            own = folder / f"seed-{number}" if seeds else folder
            jobs.append(planner.job(own, task, {"variant": variant, "seed": number}))
    overlaps = {
        task.name: sum(Seen.of(planner.store, task).scorable(planner.store, task, "val").overlapping)
        for task in planner.tasks
    }
    return {"runs": [result | {"overlap": overlaps[result["task"]]} for result in planner.run(jobs)]}


def folder_name(task: str) -> str:
    """A task is named by the user's own table, and must not lead out of the run's folder."""
    return quote(task, safe=" ").replace(".", "%2E")
