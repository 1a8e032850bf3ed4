"""Dask's cost and scaling."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import psutil
from distributed import Client

from benchmarks.commands import tiny_clips
from benchmarks.harness import COMMAND, Bench, run
from benchmarks.harness import flags as as_flags
from benchmarks.workloads import workload

_LOOPBACK = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]


@contextmanager
def dask_cluster(bench: Bench, workers: int, threads: int = 1) -> Iterator[tuple[Path, list[psutil.Process]]]:
    """A scheduler and workers with cores of their own, as their file and their processes."""
    file, cores = bench.work / f"scheduler-{workers}.json", sorted(os.sched_getaffinity(0))
    file.unlink(missing_ok=True)
    commands = [
        ["scheduler", "--port=0"],
        *[["worker", f"--nthreads={threads}", "--no-nanny", "--memory-limit=0"]] * workers,
    ]
    with ExitStack() as stack:
        processes = []
        for number, command in enumerate(commands):
            arguments = [sys.executable, "-m", "dask", *command, *_LOOPBACK, f"--scheduler-file={file}"]
            processes.append(stack.enter_context(psutil.Popen(arguments, stderr=subprocess.DEVNULL)))
            stack.callback(processes[-1].kill)
            if number:
                processes[-1].cpu_affinity(cores[(number - 1) * threads : number * threads])
        with Client(scheduler_file=str(file), set_as_default=False) as client:
            client.wait_for_workers(workers)
        yield file, processes


def _timed(bench: Bench, root: Path, workers: int = 0, threads: int = 1) -> float:
    """An extraction on new workers, or without Dask on two cores."""
    shutil.rmtree(out := bench.work / "scaling.zarr", ignore_errors=True)
    options = as_flags(dataset="folder", root=root, out=out, weights=bench.weights, device="cpu")
    with dask_cluster(bench, workers, threads) if workers else nullcontext() as cluster:
        started = time.perf_counter()
        run(*COMMAND, "extract", *options, f"--scheduler-file={cluster[0]}" if cluster else "--cores=2")
        return time.perf_counter() - started


def scaling(bench: Bench) -> None:
    timed = partial(_timed, bench, workload(bench, "gifs"))
    bench.race(
        "extract on Dask workers of one core each: gifs",
        {"1 worker": partial(timed, 1), "2 workers": partial(timed, 2)},
    )


def dask_cost(bench: Bench) -> None:
    timed = partial(_timed, bench, workload(bench, "wide-gifs"))
    bench.race("extract on two cores: wide-gifs", {"no Dask": timed, "one Dask worker": partial(timed, 1, 2)})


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
