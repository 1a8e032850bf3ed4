"""Every command and its Python call, on a small store and on one of TGIF-QA's size."""

import dataclasses
import itertools
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.backbones import TINY
from benchmarks.harness import COMMAND, Bench, flags, run
from benchmarks.made_up import made_up_questions
from benchmarks.media import make_gif
from benchmarks.workloads import cached
from vqa_pipe import pipeline


def tiny_clips(bench: Bench, clips: int) -> dict[str, Any]:
    """`extract`'s options for tiny clips and a tiny backbone, with which all the time is the pipeline's own."""

    def make(root: Path) -> None:
        kinds = [make_gif(root / f"gifs/g{seed}.gif", 1, seed).read_bytes() for seed in range(4)]
        for number in range(clips):
            (root / f"gifs/g{number}.gif").write_bytes(kinds[number % 4] + b"%d" % number)  # copies would share a split
        (root / "dataset").mkdir()
        questions = made_up_questions(clips * 165 // 72, clips, 0)
        for task, options in (("action", "a1\ta2\ta3\ta4\ta5\t"), ("count", "")):
            rows = ["\t".join((*q.clips, q.text, *q.options, str(q.answer), q.id)) for q in questions if q.task == task]
            (root / f"dataset/Train_{task}_question.csv").write_text(
                f"gif_name\tquestion\t{options}answer\tvid_id\n" + "\n".join(rows)
            )

    root = cached(bench.work / f"distinct-clips-{clips}", make)
    return {"root": root, "backbone": TINY, "weights": bench.seeded_weights(TINY), "word_vectors": "none"}


def commands(bench: Bench) -> None:
    print(f"\n--help {bench.median_seconds(lambda: run(*COMMAND, '--help')):.2f} s")
    for clips in (100, bench.count(72_000)):
        print(f"\n{f'{clips:,} clips':<30}{'command':>10}{'Python call':>14}")
        _time_all(bench, clips)


def _time_all(bench: Bench, clips: int) -> None:
    """The Python calls leave out importing, after the first. The long `extract` and `train` run once."""
    source, work = tiny_clips(bench, clips), bench.work / "commands"
    store, trained = work / "store.zarr", work / "run"
    shutil.rmtree(work, ignore_errors=True)

    def time_both(
        title: str, call: Callable[..., object], *arguments: object, anew: bool = False, **options: Any
    ) -> None:
        timer = dataclasses.replace(bench, repeats=1) if anew and clips > 1000 else bench
        clear = partial(shutil.rmtree, options["out"], ignore_errors=True) if anew else lambda: None
        command = [*COMMAND, title.split(",")[0].split()[0], *arguments, *flags(**options)]
        sides = (lambda: run(*command), lambda: call(*arguments, **options))
        first, second = (timer.median_seconds(side, clear) for side in sides)
        print(f"  {title:<28}{first:>8.2f} s{second:>12.2f} s", flush=True)

    time_both("extract", pipeline.extract, anew=True, dataset="tgif-qa", out=store, **source)
    time_both("extract, with nothing to do", pipeline.extract, dataset="tgif-qa", out=store, **source)
    time_both("info", pipeline.info, store)
    time_both("verify", pipeline.verify, store)
    time_both("inspect", pipeline.inspect, store, out=work / "page.html")
    time_both("inspect CLIP", pipeline.inspect, store, "g1", out=work / "page.html")
    for format in ("npy", "hdf5"):
        time_both(f"export {format}", pipeline.export, store, format=format, out=work / format, overwrite=True)
    time_both("train, one epoch", pipeline.train, anew=True, store=store, task="count", epochs=1, width=32, out=trained)
    time_both("evaluate", pipeline.evaluate, trained)
    time_both("predict", pipeline.predict, trained, split="val")
    time_both("report", pipeline.write_report, trained, out=work / "page.html")
    time_both("ask", pipeline.ask, trained, source["root"] / "gifs/g0.gif", "How often?", weights=source["weights"])
    time_both("info RUN", pipeline.info, trained)
    time_both("compact, with nothing to do", pipeline.compact, store)
    clip_ids = (f"g{number}" for number in itertools.count(1))
    sides = (lambda: run(*COMMAND, "remove", store, next(clip_ids)), lambda: pipeline.remove(store, next(clip_ids)))
    print(f"  {'remove CLIP':<28}{bench.median_seconds(sides[0]):>8.2f} s{bench.median_seconds(sides[1]):>12.2f} s")
