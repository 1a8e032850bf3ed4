"""`train`: one run for each task and seed."""

import os
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, TypedDict

from vqa_pipe.models.spec import OwnModel
from vqa_pipe.pipeline.executors.place import Place
from vqa_pipe.pipeline.store.reader import StoreLike
from vqa_pipe.pipeline.training.jobs import TrainedRun, TrainingJob
from vqa_pipe.pipeline.training.planner import Planner, folder_name
from vqa_pipe.pipeline.training.tasks import task_names


class Training(TypedDict):
    runs: list[TrainedRun]


def train(
    store: StoreLike = None,
    *,
    streams: str | Sequence[str] | None = None,
    model: OwnModel | None = None,
    task: str | None = None,
    variant: str = "full",
    recipe: str = "default",
    seed: int = 0,
    seeds: int | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    device: str = "auto",
    cores: int | None = None,
    cache_gb: float | None = None,
    scheduler: str | None = None,
    scheduler_file: str | None = None,
    cluster: str | None = None,
    client: Any = None,
    executor: Executor | None = None,
    **settings: Any,
) -> Training:
    """Train a model on each task of a store. The same call goes on with a run that was cut short.

    Args:
        store: A store, or its folder or URL; by default the only one in `stores/`.
        streams: The streams whose rows are joined, as a list or with commas; by default `frames` or the only one.
        model: `mdam`, `sta`, `transformer`, `similarity`, or your own: `file.py:Class`,
            `package.module:Class` or the class. By default, that of the dataset's paper.
        task: By default, each task that has training questions.
        variant: `full`, `blind`, or one of the model's own.
        recipe: `default` or `paper`.
        seed: The first run's seed.
        seeds: Train this many runs, each in a folder `seed-N`.
        out: The run's folder; by default one in `runs/`.
        overwrite: Replace finished runs, and runs with other settings.
        device: `auto`, `cpu`, `cuda`, `cuda:N`, or a list with commas.
        cores: By default, all that the job has.
        cache_gb: How much of the features to keep on the device.
        scheduler: The address of a running Dask cluster, whose workers each take one run at a time.
        scheduler_file: The file that a Dask scheduler wrote.
        cluster: A TOML file that says how to start workers as batch jobs.
        client: A `distributed.Client`.
        executor: A pool of processes to spread the runs over. Threads would share their random numbers.
        **settings: Values of the model's recipe, such as `epochs`, `batch_size` and `learning_rate`.
            `vqa-pipe train --help` lists them.
    """
    planner = Planner(store, streams, model, task, recipe, settings)
    unusual = [word for word in (variant, recipe) if word not in ("full", "default")]
    # A default folder is the same whether a task is trained alone or with the store's others.
    by_task = len(task_names(planner.store) if out is None else planner.tasks) > 1
    jobs = []
    for each in planner.tasks:
        top = Path(out or planner.default_folder(each, *unusual, *["seeds"] * bool(seeds)))
        folder = top / folder_name(each.name) if by_task else top
        for number in range(seed, seed + (seeds or 1)):
            own = folder / f"seed-{number}" if seeds else folder
            jobs.append(planner.job(own, each, {"variant": variant, "seed": number}, overwrite, cache_gb))
    runs = planner.run(
        jobs, TrainingJob.__call__, device, Place(scheduler, scheduler_file, cluster, client, cores=cores), executor
    )
    return {"runs": [{**run, "run": str(job.folder)} for run, job in zip(runs, jobs, strict=True)]}
