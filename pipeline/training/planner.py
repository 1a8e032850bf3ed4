"""From a command's options to jobs, all checked before any of them starts, and having them done."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from vqa_pipe.models.spec import ModelSpec, OwnModel
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import DEFAULT_STREAM
from vqa_pipe.pipeline.executors.executor import PoolExecutor, Result, Work
from vqa_pipe.pipeline.executors.place import Place
from vqa_pipe.pipeline.store.reader import Store, StoreLike, find_store
from vqa_pipe.pipeline.training.alignment import samples_at_cues
from vqa_pipe.pipeline.training.answerer import check_inputs
from vqa_pipe.pipeline.training.inputs import data_fingerprint
from vqa_pipe.pipeline.training.jobs import TrainingJob
from vqa_pipe.pipeline.training.own_models import identity, is_own, own_class, portable
from vqa_pipe.pipeline.training.recipe import MODELS, NAMED_MODELS, OWN, inputs_of, model_spec, resolve_recipe
from vqa_pipe.pipeline.training.runs import Run, RunSettings
from vqa_pipe.pipeline.training.tasks import Task, load_task, on_training_videos, task_names

log = logging.getLogger(__name__)
_HANDOVER_SECONDS = 120  # a worker that has retired, or whose command was killed, stops within one batch
_ADDED_SETTINGS = ("patience", "spans", "match_options")  # a run of version 0.1.0 goes on without them


class Planner:
    """What `train` and `ablate` share. `settings` are values of the recipe, of which None means none."""

    def __init__(
        self,
        store: StoreLike,
        streams: str | Sequence[str] | None,
        model: OwnModel | None,
        task: str | None,
        recipe: str,
        settings: Mapping[str, Any],
    ) -> None:
        opened, self.recipe_name = find_store(store), recipe
        names = streams.replace(",", " ").split() if isinstance(streams, str) else list(streams or ())
        if len(set(names)) < len(names):
            raise InputError(f"--streams {','.join(names)} names a stream twice")
        if not names and len(opened.selected) > 1 and opened is not store:
            raise InputError(
                f"{opened.url} has several streams: choose from {', '.join(opened.streams)} with --streams"
            )
        self.store = opened.select(names) if names else opened
        self.streams = tuple(stream.name for stream in self.store.selected)
        self.overrides = {name: value for name, value in settings.items() if value is not None}
        self.name = PurePosixPath(self.store.url).name.removesuffix(".zarr")
        self._own_model = portable(model) if model and is_own(model) else None  # a store cannot have code imported
        model = model or self.store.training.get("model")
        if self._own_model:
            self.overrides |= identity(own_class(self._own_model))
        elif model == OWN:
            raise InputError("give your own model as --model FILE.py:CLASS")
        self._model = model_spec(OWN if self._own_model else str(model)) if model else None
        tasks = [load_task(self.store, name) for name in ([task] if task else task_names(self.store))]
        problems = {each.name: problem for each in tasks if (problem := self._problem(each))}
        if len(problems) == len(tasks):
            raise InputError(f"{self.store.url}: {problems[tasks[0].name]}")
        for problem in problems.values():
            log.warning("left out: %s", problem)
        self.tasks = [each for each in tasks if each.name not in problems]
        self._overlaps = {each.name: sum(on_training_videos(self.store, each, "val")) for each in self.tasks}
        self._fingerprints: dict[tuple[str, tuple[str, ...], bool], str] = {}

    def model(self, task: Task) -> ModelSpec[Any]:
        """The one asked for, or the manifest's, or else the preferred one that suits the task and the first stream."""
        suitable = (
            spec
            for spec in MODELS.values()
            if spec.preference
            and task.kind in spec.answer_kinds
            and ("captions" not in spec.variants["full"] or samples_at_cues(self.store))
        )
        return self._model or max(suitable, key=lambda spec: spec.preference)

    def default_folder(self, task: Task, *endings: str) -> Path:
        streams = ["+".join(self.streams)] if self.streams != (DEFAULT_STREAM,) else []
        return Path(
            "runs",
            "-".join([self.name, self.overrides.get("network", self.model(task).name).lower(), *streams, *endings]),
        )

    def _problem(self, task: Task) -> str | None:
        if not task.labelled("train"):
            missing = f" ({task.missing['train']} lack their clips)" if task.missing["train"] else ""
            return f"task {task.name} has no labelled training questions{missing}"
        if not task.labelled("val"):
            return f"task {task.name} has questions on one training clip alone, and none for validation"
        if task.kind not in (spec := self.model(task)).answer_kinds:
            able = " or ".join(name for name in NAMED_MODELS if task.kind in MODELS[name].answer_kinds)
            return f"task {task.name} asks for a {task.kind}, which {spec.name.upper()} cannot give; use --model {able}"
        return None

    def job(
        self, folder: Path, task: Task, changes: Mapping[str, Any], overwrite: bool, cache_gb: float | None
    ) -> TrainingJob:
        """Unless they are given, a run keeps the values of `_ADDED_SETTINGS` that it began with."""
        overrides = {**self.overrides, **changes, "task": task.name, "streams": self.streams}
        with suppress(InputError):  # there is no run yet, or `check` says what is wrong with it
            begun = Run(folder).settings().recipe
            if not overwrite and begun.model == self.model(task).name:
                overrides = {name: getattr(begun, name) for name in _ADDED_SETTINGS if hasattr(begun, name)} | overrides
        recipe = resolve_recipe(self.store.training, self.model(task).name, self.recipe_name, overrides)
        if (key := (task.name, inputs_of(recipe), recipe.spans)) not in self._fingerprints:
            check_inputs(self.store, recipe, task.labelled("train") + task.labelled("val"))
            self._fingerprints[key] = data_fingerprint(self.store, task, recipe)
        settings = RunSettings(
            recipe=recipe,
            dataset=self.store.dataset,
            store=self.store.url,
            store_fingerprint=self.store.fingerprint,
            data_fingerprint=self._fingerprints[key],
            versions={package: version(package) for package in ("vqa-pipe", "torch")},
        )
        Run(folder).check(settings, overwrite)
        for parent in folder.absolute().parents:
            if Run(parent).exists():
                raise InputError(f"{parent} holds one run, and cannot hold others: name another --out")
        return TrainingJob(
            folder,
            settings,
            self._overlaps[task.name],
            cache_gb=cache_gb,
            overwrite=overwrite,
            own_model=self._own_model,
        )

    def run(
        self,
        jobs: Sequence[TrainingJob],
        call: Callable[[TrainingJob, Store | None], Result],
        device: str,
        place: Place,
        pool: Executor | None,
    ) -> list[Result]:
        """Each job's result from `call`, which must be picklable. On workers, one failure does not stop the others."""
        own = {job.folder for job in jobs if Run(job.folder).can_go_on(job.settings)}
        if not all(job.folder in own and Run(job.folder).finished() for job in jobs):
            # The same command may have been cut short, and then --overwrite has done its work on these runs.
            jobs = [replace(job, overwrite=False) if job.folder in own else job for job in jobs]
        place = replace(place, task_device=device) if pool and "," not in device else place.for_tasks(device, len(jobs))
        is_here = place.is_here and not pool

        def task(numbers: list[int]) -> Callable[[Store | None], Result]:
            job = replace(jobs[numbers[0]], device=place.task_device, cores=place.task_cores)
            return partial(
                call, job if is_here else replace(job, folder=job.folder.absolute(), wait_seconds=_HANDOVER_SECONDS)
            )

        results: dict[int, Result | Exception] = {}
        work = Work(list(range(len(jobs))), task, name=lambda number: str(jobs[number].folder))
        with closing(PoolExecutor(pool) if pool else place.executor()) as executor:
            if is_here:
                executor.start(lambda: nullcontext(self.store))
            for ended in executor.run(work):
                results[ended.items[0]] = ended.result
                if not is_here:
                    how = ended.result if isinstance(ended.result, Exception) else "done"
                    log.info("%s: %s (%d of %d)", work.name(ended.items[0]), how, len(results), len(jobs))
        return [_raised(results[number]) for number in range(len(jobs))]


def _raised(result: Result | Exception) -> Result:
    if isinstance(result, Exception):
        raise result
    return result


def folder_name(task: str) -> str:
    """A task is named by the user's own table, and must not lead out of the run's folder."""
    return quote(task, safe=" ").replace(".", "%2E")
