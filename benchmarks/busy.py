"""Training on a machine that other programs are using."""

import shutil
import subprocess
import sys
from contextlib import ExitStack

from benchmarks.harness import COMMAND, Bench, flags, run
from benchmarks.stand_ins import stand_in_store
from benchmarks.workloads import cached
from vqa_pipe.pipeline.core.cores import usable_cores


def busy(bench: Bench) -> None:
    """With three busy processes for each core, a fair share of the machine would take four times as long."""

    def make(folder):
        stand_in_store("tgif-qa", None, folder / "store", width=512, frames=12, keep=lambda each: each[:3000])

    store, out = cached(bench.work / "busy", make) / "store", bench.work / "busy-run"

    def train(others: int) -> None:
        shutil.rmtree(out, ignore_errors=True)
        with ExitStack() as stack:
            for _ in range(others * usable_cores()):
                stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
            run(*COMMAND, "train", *flags(store=store, task="action", width=128, batch_size=32, epochs=5, out=out))

    bench.race("the train command", {"beside 3 busy processes a core": lambda: train(3), "alone": lambda: train(0)})
