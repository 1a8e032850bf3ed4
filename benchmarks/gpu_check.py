"""The benchmarks of `make gpu-check`. They need no network, spaCy, Dask or ffmpeg program, and shrink on a CPU."""

import subprocess
import tempfile
from pathlib import Path

import torch

from benchmarks import extraction, feeding, training
from benchmarks.harness import COMMAND, Bench, hardware
from vqa_pipe.pipeline.core.cores import usable_cores


def main() -> None:
    on_gpu = torch.cuda.is_available()
    print(hardware(), flush=True)
    with tempfile.TemporaryDirectory() as work:

        def bench(scale: float) -> Bench:
            return Bench(Path(work), [], 1, scale, 0)

        subprocess.run([*COMMAND, "doctor", f"--weights={bench(1).weights}"], check=True)
        extraction.whole_command(bench(2 * usable_cores() if on_gpu else 0.1), "wide-gifs", precisions=["auto"])
        feeding.feeding(bench(usable_cores() / 8), ["wide-gifs", "clips"])
        training.case(bench(1 if on_gpu else 0.3), literal=False, precisions=["auto"])


if __name__ == "__main__":
    main()
