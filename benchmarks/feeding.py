"""Everything but the model, which is what bounds a fast GPU."""

import os
import resource
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
import torch

from benchmarks.harness import Bench
from benchmarks.plain_loop import STEPS, Clips, loader
from benchmarks.workloads import cached, workload
from vqa_pipe.pipeline import extract
from vqa_pipe.pipeline.core.cores import usable_cores
from vqa_pipe.pipeline.core.records import Slots, VideoStats
from vqa_pipe.pipeline.encoders import lanes, networks
from vqa_pipe.pipeline.encoders.encoder import load_backbone
from vqa_pipe.pipeline.extraction import embedding, engine
from vqa_pipe.pipeline.media.requests import Decoded, DecodeRequest
from vqa_pipe.pipeline.media.worker import FileState


@contextmanager
def _free_model(bench: Bench) -> Iterator[None]:
    """Batches are stacked as for a GPU, at its batch size. What the GPU would do, normalising included, is left out."""
    rows = torch.rand(lanes._GPU_BATCH, 2048)
    backbone = load_backbone("resnet152", bench.weights)
    with (
        mock.patch.object(engine, "load_backbone", lambda *_: backbone),
        mock.patch.object(lanes, "_CPU_BATCH", lanes._GPU_BATCH),
        mock.patch.object(networks.Networks, "_normalised", lambda self, pixels: pixels),
        mock.patch.object(networks.Networks, "_build", lambda self, mode: lambda pixels: rows),
    ):
        yield


def _processor_seconds() -> float:
    """Of this process, and of its children that have ended."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _extract(bench: Bench, root) -> None:
    shutil.rmtree(out := bench.work / "feeding.zarr", ignore_errors=True)
    assert extract("folder", root=root, out=out, weights=bench.weights, device="cpu", progress=False).ok


def feeding(bench: Bench, names: Sequence[str] = ("wide-gifs", "clips", "jpegs")) -> None:
    """The processor time of all processes, with the starting of the decoders or of the DataLoader's workers."""

    def timed(work) -> float:
        started = _processor_seconds()
        work()
        return _processor_seconds() - started

    def load(root) -> None:
        for _ in loader(root, usable_cores()):
            pass

    with _free_model(bench):
        _extract(bench, workload(bench, "short"))  # which imports what is needed
        for name in names:
            root = workload(bench, name)
            contenders = {
                "DataLoader": lambda root=root: timed(lambda: load(root)),
                "vqa-pipe": lambda root=root: timed(lambda: _extract(bench, root)),
            }
            bench.race(f"processor time, all but the model: {name}", contenders, STEPS * len(Clips(root)), "frames")


@dataclass(frozen=True)
class FreeRequest(DecodeRequest):
    """It sends blank crops under new labels, and reads nothing."""

    def run(self, sender):
        crop, digests = np.zeros((224, 224, 3), np.uint8), [os.urandom(16) for _ in range(STEPS)]
        for digest in digests:
            sender.send(("frames", digest), crop)
        slots = Slots(self.clip.sources, (0,) * STEPS, tuple(range(STEPS)), tuple(map(float, range(STEPS))))
        stats = VideoStats(frames=STEPS, seconds=STEPS, distinct=STEPS, black=0)
        return {"frames": Decoded(slots, digests, stats, FileState("", self.clip.id, 1))}


def main_process(bench: Bench) -> None:
    """From scanning the folder to the finished store. Copying and writing are not in the main thread."""
    clips = bench.count(3000)
    root = cached(
        bench.work / f"unread-gifs-{clips}", lambda to: [(to / f"{n}.gif").write_text(str(n)) for n in range(clips)]
    )

    def ours(clock) -> float:
        started = clock()
        _extract(bench, root)
        return clock() - started

    clocks = {"elapsed": time.perf_counter, "all its threads": time.process_time, "its main thread": time.thread_time}
    contenders = {name: partial(ours, clock) for name, clock in clocks.items()}
    decoders_find_us = mock.patch.dict(
        os.environ, PYTHONPATH=os.pathsep.join([os.getcwd(), os.getenv("PYTHONPATH", "")])
    )
    with _free_model(bench), mock.patch.object(embedding, "DecodeRequest", FreeRequest), decoders_find_us:
        _extract(bench, root)  # which imports what is needed
        bench.race("the main process, with free decoders and a free model", contenders, STEPS * clips, "frames")
