"""Dask's cost and scaling."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
from distributed import Client

from benchmarks.commands import tiny_clips
from benchmarks.harness import COMMAND, Bench, run
from benchmarks.harness import flags as as_flags
from benchmarks.workloads import workload

_LOOPBACK = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]


@contextmanager
def dask_cluster(bench: Bench, workers: int) -> Iterator[tuple[Path, list[psutil.Process]]]:
    """A scheduler and workers of one core each, as their file and their processes."""
    file, cores = bench.work / f"scheduler-{workers}.json", sorted(os.sched_getaffinity(0))
    file.unlink(missing_ok=True)
    commands = [["scheduler", "--port=0"], *[["worker", "--nthreads=1", "--no-nanny", "--memory-limit=0"]] * workers]
    with ExitStack() as stack:
        processes = []
        for number, command in enumerate(commands):
            arguments = [sys.executable, "-m", "dask", *command, *_LOOPBACK, f"--scheduler-file={file}"]
            processes.append(stack.enter_context(psutil.Popen(arguments, stderr=subprocess.DEVNULL)))
            stack.callback(processes[-1].kill)
            if number:
                processes[-1].cpu_affinity([cores[number - 1]])
        with Client(scheduler_file=str(file), set_as_default=False) as client:
            client.wait_for_workers(workers)
        yield file, processes


def scaling(bench: Bench) -> None:
    root, out = workload(bench, "gifs"), bench.work / "scaling.zarr"
    options = [f"--root={root}", f"--out={out}", f"--weights={bench.weights}", "--dataset=folder", "--device=cpu"]

    def timed(*place: str) -> float:
        shutil.rmtree(out, ignore_errors=True)
        started = time.perf_counter()
        run(*COMMAND, "extract", *options, *place)
        return time.perf_counter() - started

    def on_workers(workers: int) -> float:
        with dask_cluster(bench, workers) as (file, _):
            return timed(f"--scheduler-file={file}")

    contenders = {
        "1 worker": lambda: on_workers(1),
        "2 workers": lambda: on_workers(2),
        "no Dask, 2 cores": lambda: timed("--cores=2"),
    }
    bench.race("extract on new Dask workers of one core each: gifs", contenders)


def many_clips(bench: Bench) -> None:
    clips, out = bench.count(72_000), bench.work / "many.zarr"
    flags = [*as_flags(**tiny_clips(bench, clips), out=out), "--dataset=tgif-qa"]
    print()
    for limit in (clips // 10, clips):
        shutil.rmtree(out, ignore_errors=True)
        with dask_cluster(bench, 2) as (file, (scheduler, worker, _)):
            memory: list[int] = []
            before, started = sum(scheduler.cpu_times()[:2]), time.perf_counter()
            command = [*COMMAND, "extract", *flags, f"--limit={limit}", f"--scheduler-file={file}"]
            peak = run(*command, watch=lambda _: memory.append(worker.memory_info().rss))  # noqa: B023
            seconds, busy = time.perf_counter() - started, sum(scheduler.cpu_times()[:2]) - before
            with Client(scheduler_file=str(file), set_as_default=False) as client:
                tasks = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
            files = sum(len(names) for _, _, names in os.walk(out))
            quarters = ", ".join(f"{memory[len(memory) * part // 4 - 1] / 1e6:,.0f}" for part in (2, 3, 4))
            print(
                f"{limit:,} clips on 2 workers: {seconds:.0f} s, {files:,} files; "
                f"the scheduler: {tasks:,} tasks, {busy:.1f} s, {scheduler.memory_info().rss / 1e6:,.0f} MB; "
                f"the command {peak / 1e6:,.0f} MB; a worker {quarters} MB at 1/2, 3/4 and the end",
                flush=True,
            )
