"""python -m benchmarks [CASE ...]: each case beside its baselines, in one run.

The cases in `HUB_CASES` download real models, and run only when they are named. The others need no network.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import busy, cluster, commands, extraction, feeding, hub_models, parts, released, training
from benchmarks.harness import Bench, hardware

_WHOLE_COMMAND = ("gifs", "tgif", "episodes", "films", "clips", "short")
CASES = {
    **{name: partial(extraction.whole_command, name=name) for name in _WHOLE_COMMAND},
    **{case.__name__: case for case in (parts.backbone, parts.fetching, parts.text, parts.glove, parts.batches)},
    "feeding": feeding.feeding,
    "main-process": feeding.main_process,
    "training": training.case,
    "busy": busy.busy,
    "streams": extraction.streams,
    "released": released.released,
    "commands": commands.commands,
    "scaling": cluster.scaling,
    "dask-cost": cluster.dask_cost,
    "many-clips": cluster.many_clips,
}
HUB_CASES = {name: getattr(hub_models, name) for name in ("dinov2", "siglip", "talk", "grid", "sentences")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of: {', '.join(CASES)} (the default), {', '.join(HUB_CASES)}")
    parser.add_argument(
        "--footage", nargs="+", type=Path, default=[], help="videos to cut from (default: a test pattern)"
    )
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "vqa-pipe-benchmarks"))
    parser.add_argument("--data", type=Path, default=Path("data"), help="the folder that holds grid/ and tgif-qa/")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies each workload's size")
    parser.add_argument("--seed", type=int, default=0, help="another seed makes another set of workloads")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - {*CASES, *HUB_CASES}:
        parser.error(f"there is no case {min(unknown)}")
    arguments.work.mkdir(parents=True, exist_ok=True)
    bench = Bench(
        arguments.work.absolute(), arguments.footage, arguments.repeats, arguments.scale, arguments.seed, arguments.data
    )
    print(f"{hardware()}; medians of {bench.repeats}", flush=True)
    for name in arguments.cases or CASES:
        (CASES | HUB_CASES)[name](bench)


if __name__ == "__main__":
    main()
