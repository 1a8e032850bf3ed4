"""The demo's steps. Each is an ordinary call, so a second demo in the same folder reuses the first's work."""

import logging
import os
import shutil
import signal
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import TypedDict

from vqa_pipe.pipeline.core.cores import usable_cores
from vqa_pipe.pipeline.core.devices import choose_device
from vqa_pipe.pipeline.core.errors import InputError, Stopped, cause
from vqa_pipe.pipeline.encoders.encoder import find_weights
from vqa_pipe.pipeline.evaluation.predictor import Predictor
from vqa_pipe.pipeline.evaluation.run_scores import score
from vqa_pipe.pipeline.evaluation.scores import Evaluation
from vqa_pipe.pipeline.extraction.extract import extract
from vqa_pipe.pipeline.extraction.result import Extraction
from vqa_pipe.pipeline.report.inspect import inspect
from vqa_pipe.pipeline.report.lines import columns, extraction_lines
from vqa_pipe.pipeline.report.runs import write_report
from vqa_pipe.pipeline.report.score_lines import figure
from vqa_pipe.pipeline.store.reader import open_store
from vqa_pipe.pipeline.training.train import train
from vqa_pipe.pipeline.workflows.demo.datasets import FRAMES, Maker, render, short_clip, story

log = logging.getLogger(__name__)
BACKBONE = "resnet18.a1_in1k"
_MOST_TRAINERS = 4
_BLIND_EPOCHS = 2  # it has nothing to learn


@dataclass(frozen=True)
class DemoDataset:
    name: str
    make: Maker
    clips: dict[str, int]
    manifest: str  # with a recipe sized for the demo, which `train` and `ablate` then use on its store too
    variants: tuple[str, ...]


STORIES = DemoDataset(
    "stories",
    story,
    {"train": 400, "val": 50, "test": 100},
    """\
reader = "folder"
sampling = "midpoints"

[training.mdam.default]
width = 64
frame_width = 64
word_width = 64
heads = 4
attention_layers = 1
dropout = 0
batch_size = 32
epochs = 9
hinge_share = 0.12
learning_rate = 0.001
precision = "fp32"
""",
    ("full", "frame-only", "caption-only", "blind"),
)
CLIPS = DemoDataset(
    "clips",
    short_clip,
    {"train": 1000, "val": 100, "test": 100},
    f"""\
reader = "folder"
sampling = "uniform"
frames = {FRAMES}

[training.sta.default]
width = 64
word_width = 64
dropout = 0
batch_size = 48
epochs = 10
learning_rate = 0.02
precision = "fp32"
""",
    ("full", "blind"),
)


class Demo(TypedDict):
    out: str
    pages: list[str]
    backbone: str
    stores: list[Extraction]
    runs: list[Evaluation]
    seconds: float


def demo(out: str | os.PathLike[str] = "demo", device: str = "auto") -> Demo:
    """Render two small datasets into the folder `out`, extract them, train both models and write their pages."""
    top, started = Path(out), time.monotonic()
    on_cpu = choose_device(device).type == "cpu"
    for part in (STORIES, CLIPS):
        if os.path.lexists(top / part.name) and not _manifest(top / part.name, part).exists():
            raise InputError(f"{top / part.name} is not the demo's, and is left as it is: name another --out")
    log.info("The demo uses the real %s (47 MB, downloaded once); extract's own default is ResNet-152.", BACKBONE)
    find_weights(BACKBONE)
    with _trainers(on_cpu) as pool:
        stores, jobs = [], []
        for part in (STORIES, CLIPS):
            stores.append(prepare(top, part, device))
            log.info("Training %d variants on %s", len(part.variants), part.name)
            jobs += [pool.submit(learn, top, part.name, variant, device) for variant in part.variants]
        runs = [result for job in jobs for result in job.result()]
    stories = top / f"{STORIES.name}.zarr"
    pages = [
        inspect(stories, root=top / STORIES.name, out=top / "store.html"),
        inspect(stories, open_store(stories).clip_ids[0], root=top / STORIES.name, out=top / "clip.html"),
        write_report([run["run"] for run in runs], out=top / "report.html", device=device),
    ]
    return {
        "out": str(top),
        "pages": [page["out"] for page in pages],
        "backbone": BACKBONE,
        "stores": stores,
        "runs": runs,
        "seconds": round(time.monotonic() - started, 1),
    }


def _manifest(root: Path, part: DemoDataset) -> Path:
    return root / f"demo-{part.name}.toml"


def prepare(top: Path, part: DemoDataset, device: str) -> Extraction:
    root, unfinished = top / part.name, top / f".{part.name}.partial"
    if not root.exists():
        log.info("Rendering %d videos into %s", sum(part.clips.values()), root)
        shutil.rmtree(unfinished, ignore_errors=True)
        try:
            unfinished.mkdir(parents=True)
        except OSError as error:
            raise InputError(f"cannot write to {top}: {cause(error)}; name another --out") from None
        render(unfinished, part.make, part.clips)
        _manifest(unfinished, part).write_text(part.manifest)
        unfinished.rename(root)
    result = extract(_manifest(root, part), root=root, out=top / f"{part.name}.zarr", backbone=BACKBONE, device=device)
    for line in extraction_lines(result):
        log.info("%s", line)
    if not result.ok:
        raise Stopped(f"some of the demo's videos failed: delete {root}, and run the demo again")
    return result


@contextmanager
def _trainers(on_cpu: bool) -> Iterator[Executor]:
    """Such small models gain nothing from several cores, so each gets a process with one."""
    count = min(usable_cores(), _MOST_TRAINERS) if on_cpu else 1
    with ProcessPoolExecutor(count, get_context("spawn"), signal.signal, (signal.SIGINT, signal.SIG_DFL)) as pool:
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def learn(top: Path, name: str, variant: str, device: str) -> list[Evaluation]:
    store, out = top / f"{name}.zarr", top / "runs" / f"{name}-{variant}"
    blind = {"epochs": _BLIND_EPOCHS} if variant == "blind" else {}
    runs = train(store, variant=variant, out=out, device=device, cores=1, **blind)["runs"]  # type: ignore[arg-type]
    return [score(Predictor.open(Path(run["run"])), "test", store, device).result for run in runs]


def demo_lines(result: Demo) -> Iterator[str]:
    rows = [("run", "model", "on held-out clips", "best blind rule", "by what the question needs")]
    for run in sorted(result["runs"], key=lambda run: (run["model"], run["task"])):
        metric = run["metric"]
        by_type = ", ".join(f"{name} {figure(part['score'], metric)}" for name, part in run["by_type"].items())
        scores = f"{metric} {figure(run['score'], metric)}", figure(run["baselines"][run["strongest_baseline"]], metric)
        rows.append((run["run"], f"{run['model'].upper()} {run['variant']}", *scores, by_type))
    yield from columns(rows)
    yield f"Done in {result['seconds']:.0f} s, with features from {result['backbone']}."
    yield f"Open in a browser: {', '.join(result['pages'])}"
    yield f"Next: vqa-pipe evaluate {result['runs'][0]['run']}"
