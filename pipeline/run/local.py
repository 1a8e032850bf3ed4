"""Running the frame stages in this process."""

import os
from collections.abc import Callable

from vqa_pipe.pipeline.records import FrameSettings
from vqa_pipe.pipeline.run.settings import FrameRequest
from vqa_pipe.pipeline.run.task import Engine, Outcome, Task


def usable_cores() -> int:
    """The cores that this job may use, by its affinity, its control group's quota and its batch system."""
    from dask.system import cpu_count

    granted = [os.environ.get(name, "") for name in ("SLURM_CPUS_PER_TASK", "NSLOTS", "NCPUS", "LSB_DJOB_NUMPROC")]
    return max(1, min([cpu_count(), *(int(count) for count in granted if count.isdecimal())]))


class LocalRunner:
    def __init__(self, request: FrameRequest, settings: FrameSettings, device: str, cores: int | None) -> None:
        self._engine = Engine(request.backbone, settings, device, cores or usable_cores())

    def run(self, task: Task, advance: Callable[[int], None]) -> Outcome:
        return self._engine.run(task, advance)

    def close(self) -> None:
        self._engine.close()
