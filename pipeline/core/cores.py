"""How much of this machine a job may use."""

import os

from vqa_pipe.pipeline.core.errors import InputError

_MOST_CORES = 4096


def usable_cores() -> int:
    """The cores that this job may use, by its affinity, its control group's quota and its batch system."""
    from joblib import cpu_count

    granted = [os.environ.get(name, "") for name in ("SLURM_CPUS_PER_TASK", "NSLOTS", "NCPUS", "LSB_DJOB_NUMPROC")]
    return max(1, min([cpu_count(), *(int(count) for count in granted if count.isdecimal())]))


def check_cores(cores: object) -> None:
    if cores is not None and not (isinstance(cores, int) and 1 <= cores <= _MOST_CORES):
        raise InputError(f"--cores {cores} must be a whole number from 1 to {_MOST_CORES:,}")


def share_cores_politely() -> None:
    """Have torch's idle threads go to sleep soon. It takes effect only before torch is imported.

    By default they spin for milliseconds, and beside other programs, take the core from the thread that they await.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
