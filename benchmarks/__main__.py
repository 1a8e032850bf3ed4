"""python -m benchmarks [CASE ...]: each case beside its baselines, in one run. It needs no network."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import cluster, commands, extraction, parts, released, training
from benchmarks.harness import Bench, hardware
from benchmarks.workloads import MAKERS

CASES = {
    **{name: partial(extraction.whole_command, name=name) for name in MAKERS},
    **{case.__name__: case for case in (parts.backbone, parts.fetching, parts.text, parts.glove, parts.batches)},
    "feeding": extraction.feeding,
    "training": training.case,
    "streams": extraction.streams,
    "released": released.released,
    "commands": commands.commands,
    "scaling": cluster.scaling,
    "many-clips": cluster.many_clips,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of: {', '.join(CASES)} (default: all)")
    parser.add_argument(
        "--footage", nargs="+", type=Path, default=[], help="videos to cut from (default: a test pattern)"
    )
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "vqa-pipe-benchmarks"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies each workload's size")
    parser.add_argument("--seed", type=int, default=0, help="another seed makes another set of workloads")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}")
    arguments.work.mkdir(parents=True, exist_ok=True)
    bench = Bench(arguments.work.absolute(), arguments.footage, arguments.repeats, arguments.scale, arguments.seed)
    print(f"{hardware()}; medians of {bench.repeats}", flush=True)
    for name in arguments.cases or CASES:
        CASES[name](bench)


if __name__ == "__main__":
    main()
