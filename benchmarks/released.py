"""This checkout beside the last release, which is taken from the repository's history."""

import io
import os
import shutil
import subprocess
import tarfile
from functools import partial
from pathlib import Path

from benchmarks.harness import COMMAND, Bench, flags
from benchmarks.workloads import cached, workload

RELEASE = "fb1cc8e"
# These let it run with PyAV 19, and on builds of Python that have no `memfd_create`. It still writes the same.
_PATCHES = {
    "container.py": (', metadata_errors="replace"', ""),
    "pool.py": ('sys.platform == "linux"', 'hasattr(os, "memfd_create")'),
}


def released_environment(folder: Path) -> dict[str, str]:
    """The environment in which `COMMAND` is the released version. It raises `CalledProcessError` outside a clone."""
    archive = subprocess.run(
        ["git", "archive", RELEASE], cwd=Path(__file__).parents[1], capture_output=True, check=True
    )

    def unpack(site: Path) -> None:
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(site / "vqa_pipe", filter="data")
        (site / "vqa_pipe/__init__.py").touch()  # so that it comes before an editable install
        for name, (old, new) in _PATCHES.items():
            path = site / "vqa_pipe/pipeline/video" / name
            path.write_text(path.read_text().replace(old, new))

    return os.environ | {"PYTHONPATH": str(cached(folder / f"release-{RELEASE}", unpack))}


def released(bench: Bench) -> None:
    """Whole commands, on the demo's kind of data for training."""
    from vqa_pipe.pipeline.workflows.demo import datasets

    sides = {f"release {RELEASE}": released_environment(bench.work), "this checkout": dict(os.environ)}
    for environment in sides.values():  # an installed package has its bytecode
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
    out, store = bench.work / "beside-release", bench.work / "beside-release.zarr"

    def call(environment: dict[str, str], command: str, **options: object) -> None:
        shutil.rmtree(str(options["out"]), ignore_errors=True)
        subprocess.run([*COMMAND, command, *flags(**options)], env=environment, check=True, capture_output=True)

    def race(title: str, command: str, **options: object) -> None:
        bench.race(title, {name: partial(call, side, command, out=out, **options) for name, side in sides.items()})

    for name in ("gifs", "short", "clips"):
        race(f"extract: {name}", "extract", dataset="folder", root=workload(bench, name), weights=bench.weights)
    counts = {"train": bench.count(60), "val": bench.count(10)}
    root = cached(bench.work / f"stories-x{bench.scale:g}", lambda top: datasets.render(top, datasets.story, counts))
    options = {"dataset": "folder", "root": root, "sampling": "midpoints", "weights": bench.weights}
    call(sides[f"release {RELEASE}"], "extract", out=store, **options)  # both versions read format 1
    for model, epochs in (("mdam", 2), ("sta", 8)):
        race(f"train: {model}, {epochs} epochs", "train", store=store, model=model, epochs=epochs)
