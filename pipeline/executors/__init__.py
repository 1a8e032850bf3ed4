"""Dask decides where tasks run. They are the same tasks that run in one process."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

from vqa_pipe.pipeline.executors.place import Place


@contextmanager
def cluster_executor(
    *,
    scheduler: str | None = None,
    scheduler_file: str | None = None,
    cluster: str | None = None,
    client: object = None,
    devices: list[str] | None = None,
) -> Iterator[Executor | None]:
    """An executor that runs one call at a time on each worker; None if no cluster and at most one device is named."""
    place = Place(scheduler, scheduler_file, cluster, client, devices or [])
    if place.is_here:
        yield None
        return
    from vqa_pipe.pipeline.executors.executor import WorkerExecutor

    with place.connected() as workers, WorkerExecutor(workers) as executor:
        yield executor
