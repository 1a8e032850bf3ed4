"""Clusters that we start. A Dask port runs anyone's code, so each uses TLS with credentials made for the one run."""

import logging
import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from dask.utils import parse_bytes
from distributed import LocalCluster, Security, Status
from msgspec import Meta, Struct

from vqa_pipe.pipeline.core.cores import usable_cores
from vqa_pipe.pipeline.core.errors import InputError, Stopped, cause
from vqa_pipe.pipeline.core.text_files import read_toml

log = logging.getLogger(__name__)

# Dask always serves a few pages over plain HTTP, dashboard or not.
_PAGES = "127.0.0.1:0"
_SCHEDULER = {"dashboard": False, "dashboard_address": _PAGES}
_WORKER_FLAGS = ["--no-dashboard", "--dashboard-address", _PAGES]
_WORKER_FILES = {"--tls-ca-file": "tls_ca_file", "--tls-cert": "tls_worker_cert", "--tls-key": "tls_worker_key"}
_OURS = {"security", "protocol", "processes", "scheduler_options", "n_workers", "cores", "memory", "walltime"}


@contextmanager
def _credentials(parent: str | None = None) -> Iterator[Security]:
    """New credentials. The workers' are files in a folder that only this user can open, and that goes at the end."""
    security = Security.temporary()
    with tempfile.TemporaryDirectory(prefix=".vqa-pipe-", dir=parent) as folder:
        for name in _WORKER_FILES.values():
            path = Path(folder, name).absolute()
            path.touch(0o600)
            path.write_text(getattr(security, name))
            setattr(security, name, str(path))
        yield security


@contextmanager
def device_workers(devices: Sequence[str], cores: int | None) -> Iterator[tuple[LocalCluster, Callable[[], None]]]:
    """One worker for each device, on loopback, and a check that raises `Stopped` once they have all ended.

    They are plain subprocesses, so the user's script is not run again.
    """
    threads = max(1, (cores or usable_cores()) // len(devices))
    with ExitStack() as stack:
        security = stack.enter_context(_credentials())
        cluster = LocalCluster(
            n_workers=0, host="127.0.0.1", security=security, dashboard_address=_PAGES, scheduler_kwargs=_SCHEDULER
        )
        stack.callback(cluster.close, timeout=5)
        command = [sys.executable, "-P", "-m", "distributed.cli.dask_worker", cluster.scheduler_address, *_WORKER_FLAGS]
        command += [f"--nthreads={threads}", "--memory-limit=0", "--host=127.0.0.1", "--death-timeout=60"]
        command += [f"--local-directory={stack.enter_context(tempfile.TemporaryDirectory(prefix='vqa-pipe-'))}"]
        command += [f"{flag}={getattr(security, name)}" for flag, name in _WORKER_FILES.items()]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        logs, workers = stack.enter_context(tempfile.TemporaryFile("a+b")), []
        for device in devices:
            index = int(device.partition(":")[2] or 0)
            gpu = "" if device == "cpu" else visible.split(",")[index] if visible else str(index)
            worker = subprocess.Popen(
                command,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu},
                stdin=subprocess.DEVNULL,
                stdout=logs,
                stderr=logs,
                start_new_session=True,
            )
            stack.callback(_kill_group, worker)
            workers.append(worker)

        def check_alive() -> None:
            if all(worker.poll() is not None for worker in workers):
                logs.seek(0)
                with tempfile.NamedTemporaryFile(prefix="vqa-pipe-workers-", suffix=".log", delete=False) as kept:
                    shutil.copyfileobj(logs, kept)
                raise Stopped(f"all the workers on this machine have ended; their log is {kept.name}")

        yield cluster, check_alive


def _kill_group(leader: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()


class BatchConfig(Struct, forbid_unknown_fields=True):
    """The file given as --cluster."""

    kind: Literal["slurm", "pbs", "sge", "lsf"]
    jobs: Annotated[int, Meta(ge=1)]
    cores: Annotated[int, Meta(ge=1)]
    memory: str
    walltime: Annotated[str, Meta(pattern=r"^[0-9]+:[0-5][0-9]:[0-5][0-9]$")]
    host: str | None = None  # this machine's address as the nodes reach it
    parallel_environment: Annotated[str, Meta(pattern=r"^[\w.*-]+$")] = "smp"  # SGE's name for cores on one node
    options: dict[str, Any] = {}  # for dask-jobqueue's class of that kind

    def arguments(self) -> dict[str, Any]:
        hours, minutes, seconds = map(int, self.walltime.split(":"))
        total = 3600 * hours + 60 * minutes + seconds
        # Retire with time to spare for starting up and writing a last part, and not all at the same moment.
        spare = min(total / 4, 600)
        lifetime = [f"--lifetime={total - spare:.0f}s", f"--lifetime-stagger={spare / 4:.0f}s"]
        return (
            self.options
            | (self._sge_requests() if self.kind == "sge" else {})
            | {
                "cores": self.cores,
                "memory": self.memory,
                "walltime": f"{hours:02}:{minutes:02}" if self.kind == "lsf" else self.walltime,
                "processes": 1,  # several would share the job's GPU
                "scheduler_options": _SCHEDULER | ({"host": self.host} if self.host else {}),
                "worker_extra_args": [*lifetime, *_WORKER_FLAGS, *self.options.get("worker_extra_args", [])],
            }
        )

    def _sge_requests(self) -> dict[str, Any]:
        """dask-jobqueue asks SGE for neither cores nor memory. SGE counts memory for each core."""
        directives = list(self.options.get("job_extra_directives", []))
        if self.cores > 1 and not any("-pe" in directive.split() for directive in directives):
            directives.append(f"-pe {self.parallel_environment} {self.cores}")
        if not any(name in f"{self.options.get('resource_spec')} {directives}" for name in ("mem=", "mem_free=")):
            directives.append(f"-l mem_free={-(-parse_bytes(self.memory) // self.cores // 2**20)}M")
        return {"job_extra_directives": directives}


def read_batch_config(path: Path) -> BatchConfig:
    try:
        config = msgspec.convert(read_toml(path), BatchConfig, strict=False)
        parse_bytes(config.memory)
    except (msgspec.ValidationError, ValueError) as error:
        raise InputError(f"{path}: {str(error).replace('$.', '')}") from None
    if taken := _OURS & config.options.keys():
        raise InputError(f"{path}: [options] cannot set `{min(taken)}`")
    return config


@contextmanager
def batch_jobs(path: Path) -> Iterator[Any]:
    """Keeps `jobs` workers in the queue or running, and cancels them all at the end."""
    import dask_jobqueue

    config = read_batch_config(path)
    kind = getattr(dask_jobqueue, f"{config.kind.upper()}Cluster")
    if shutil.which(submit := kind.job_cls.submit_command.split()[0]) is None:
        raise InputError(f"{path}: `{submit}` is not on PATH; run this where {config.kind.upper()} jobs are submitted")
    arguments = {"log_directory": "vqa-pipe-logs"} | config.arguments()
    shared = os.path.expanduser(os.path.expandvars(arguments.get("shared_temp_directory", ".")))  # the jobs can read it
    answers: queue.Queue[str | None] = queue.Queue()

    class CheckedJob(kind.job_cls):  # type: ignore[name-defined]
        async def start(self) -> None:
            """Dask submits in the background, where a refusal would be lost and the run would wait for ever."""
            try:
                await super().start()
                answers.put(None)
            except RuntimeError as error:
                self.status = Status.running  # with no job id, so there is nothing to cancel
                answers.put(" ".join(str(error).rpartition("stderr:")[2].split()))

    with ExitStack() as stack:
        try:
            security = stack.enter_context(_credentials(shared))
            cluster = stack.enter_context(kind(**arguments, job_cls=CheckedJob, security=security))
        except (ValueError, TypeError, RuntimeError, OSError) as error:
            raise InputError(f"{path}: {cause(error)}") from None
        cluster.scale(jobs=config.jobs)
        refusals = [answer for _ in range(config.jobs) if (answer := answers.get()) is not None]
        if len(refusals) == config.jobs:
            raise InputError(f"{path}: the jobs were refused: {refusals[0]}")
        refused = f", {len(refusals)} refused ({refusals[0]})" if refusals else ""
        log.info(
            "%d jobs submitted%s; their logs go to %s",
            config.jobs - len(refusals),
            refused,
            arguments["log_directory"],
        )
        cluster.adapt(minimum_jobs=config.jobs, maximum_jobs=config.jobs)
        yield cluster
