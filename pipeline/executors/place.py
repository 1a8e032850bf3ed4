"""Where work runs: here, on this machine's several devices, on a running cluster, or in batch jobs."""

import json
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vqa_pipe.pipeline.core.cores import check_cores
from vqa_pipe.pipeline.core.devices import local_devices
from vqa_pipe.pipeline.core.errors import InputError, cause
from vqa_pipe.pipeline.executors.executor import Executor, LocalExecutor

if TYPE_CHECKING:
    from vqa_pipe.pipeline.executors.workers import Workers

_CONNECT_SECONDS = 15


@dataclass(frozen=True)
class Place:
    scheduler: str | None = None
    scheduler_file: str | None = None
    cluster: str | None = None
    client: Any = None
    devices: Sequence[str] = ()  # of this machine, each of which gets a worker if there are several
    cores: int | None = None
    task_device: str = "auto"  # the --device that a task is given

    def __post_init__(self) -> None:
        if sum(map(bool, (self.scheduler, self.scheduler_file, self.cluster, self.client))) > 1:
            raise InputError("give only one of --scheduler, --scheduler-file, --cluster and a client")
        check_cores(self.cores)

    @property
    def is_named(self) -> bool:
        return bool(self.scheduler or self.scheduler_file or self.cluster or self.client)

    @property
    def is_here(self) -> bool:
        return not self.is_named and len(self.devices) < 2

    @property
    def task_cores(self) -> int | None:
        """This machine's own workers share its cores, and each then uses as many as it has threads."""
        return self.cores if self.is_named or self.is_here else None

    def for_tasks(self, device: str, tasks: int) -> "Place":
        """The place with the devices that --device names, of which no more are used than there are tasks."""
        if self.is_named and "," not in device:
            return replace(self, task_device=device)
        devices = local_devices(device)[: None if self.is_named else tasks]
        # Each of several workers sees only its own GPU.
        task_device = devices[0] if len(devices) == 1 else "auto" if "cpu" in devices else "cuda"
        return replace(self, devices=devices, task_device=task_device)

    def executor(self) -> Executor:
        """It must be closed."""
        if self.is_here:
            return LocalExecutor()
        from vqa_pipe.pipeline.executors.dask import DaskExecutor

        return DaskExecutor(self)

    @contextmanager
    def connected(self) -> Iterator["Workers"]:
        """Whatever is started here is stopped afterwards; what the user started is left running."""
        from distributed import Client

        from vqa_pipe.pipeline.executors.launch import batch_jobs, device_workers
        from vqa_pipe.pipeline.executors.workers import Workers

        if self.client:
            if not isinstance(self.client, Client) or self.client.status != "running":
                raise InputError("`client` must be a running dask.distributed.Client")
            yield Workers(self.client)
            return
        with ExitStack() as stack:
            # Dask logs tracebacks for what we survive, such as a lost worker; our own messages say what matters.
            for name in ("distributed", "distributed.client", "tornado.application", "dask_jobqueue"):
                stack.callback(logging.getLogger(name).setLevel, logging.getLogger(name).level)
                logging.getLogger(name).setLevel(logging.CRITICAL + 1)
            target: Any = self.scheduler or (self.scheduler_file and _address_in(self.scheduler_file))
            check_alive = None
            if self.cluster:
                target = stack.enter_context(batch_jobs(Path(self.cluster)))
            elif not target:
                target, check_alive = stack.enter_context(device_workers(self.devices, self.cores))
            try:
                client = Client(target, timeout=_CONNECT_SECONDS, set_as_default=False)
            except (OSError, ValueError, TypeError, RuntimeError) as error:
                raise InputError(f"cannot reach the Dask scheduler {target}: {cause(error)}") from None
            stack.callback(client.close, timeout=2)
            yield Workers(client, check_alive)


def _address_in(path: str) -> str:
    """Read here because Dask would wait for ever for a file whose name is mistyped."""
    deadline = time.monotonic() + _CONNECT_SECONDS
    while True:
        try:
            with open(os.path.expanduser(path)) as file:
                return json.load(file)["address"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            if time.monotonic() > deadline:
                raise InputError(f"--scheduler-file {path} names no scheduler ({cause(error)})") from None
            time.sleep(0.2)  # a job script may have started the scheduler a moment ago
