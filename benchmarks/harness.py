"""Timing contenders side by side: interleaved, repeated, and reported as medians."""

import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import psutil

COMMAND = [sys.executable, "-m", "vqa_pipe.cli"]


@dataclass
class Bench:
    work: Path  # workloads are kept here between runs
    footage: list[Path]
    repeats: int
    scale: float
    seed: int
    data: Path = Path("data")

    def dataset(self, name: str) -> Path:
        if not (self.data / name).is_dir():
            raise SystemExit(f"this case needs the dataset {name} in a folder of that name under --data")
        return self.data.absolute() / name

    def count(self, usual: int) -> int:
        return max(1, round(usual * self.scale))

    @cached_property
    def weights(self) -> Path:
        """ResNet-152 with seeded random weights, which time the same as the published ones and need no network."""
        return self.seeded_weights("resnet152")

    def seeded_weights(self, name: str) -> Path:
        path = self.work / f"{name}.pth"
        if not path.exists():
            import torch
            import torchvision

            from benchmarks.backbones import seeded

            create = torchvision.models.get_model if name == "resnet152" else import_module("timm").create_model
            torch.save(seeded(create(name)).state_dict(), path)
        return path

    def median_seconds(self, work: Callable[[], object], before: Callable[[], object] = lambda: None) -> float:
        return statistics.median(_timed(work, before) for _ in range(self.repeats))

    def race(
        self, title: str, contenders: dict[str, Callable[[], object]], items: int = 0, unit: str = ""
    ) -> dict[str, float]:
        """Print each contender's median time, and how many times faster it is than the first.

        A contender that returns a float has timed itself.
        """
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for turn in range(self.repeats):  # the order is reversed each time, so that no place in it is favoured
            for name, contender in list(contenders.items())[:: -1 if turn % 2 else 1]:
                times[name].append(_timed(contender))
        medians = {name: statistics.median(values) for name, values in times.items()}
        print(f"\n{title}")
        for name, median in medians.items():
            rate = f"{items / median:>10,.1f} {unit}/s" if items else ""
            spread = f"({min(times[name]):.2f} to {max(times[name]):.2f})"
            print(
                f"  {name:<34}{median:>8.2f} s {spread:<20}{next(iter(medians.values())) / median:>6.2f}x{rate}",
                flush=True,
            )
        return medians


def _timed(work: Callable[[], object], before: Callable[[], object] = lambda: None) -> float:
    before()
    started = time.perf_counter()
    own = work()
    return own if isinstance(own, float) else time.perf_counter() - started


def run(*command: object, watch: Callable[[psutil.Process], None] | None = None) -> int:
    """Run a command to its end. Returns the peak of the memory resident in all its processes together, in bytes."""
    process, peak = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL), 0
    while True:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            if watch:
                watch(process)
        with suppress(psutil.TimeoutExpired):
            if status := process.wait(0.25):
                raise SystemExit(f"{' '.join(map(str, command))} ended with status {status}")
            return peak


def hardware() -> str:
    import torch

    from vqa_pipe.pipeline.encoders.resnet import onednn

    name = platform.processor()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    features = f"{torch.backends.cpu.get_cpu_capability()}, {'bf16' if onednn.has_bf16() else 'no bf16'}"
    return f"{name}, {len(os.sched_getaffinity(0))} cores ({features}), {gpu}; torch {version('torch')}"


def flags(**options):
    return [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]
