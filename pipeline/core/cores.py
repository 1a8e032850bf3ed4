"""How much of this machine a job may use."""

import os


def usable_cores() -> int:
    """The cores that this job may use, by its affinity, its control group's quota and its batch system."""
    from dask.system import cpu_count

    granted = [os.environ.get(name, "") for name in ("SLURM_CPUS_PER_TASK", "NSLOTS", "NCPUS", "LSB_DJOB_NUMPROC")]
    return max(1, min([cpu_count(), *(int(count) for count in granted if count.isdecimal())]))
