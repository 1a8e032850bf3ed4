"""The whole `extract` command beside the plain loop, start-up included."""

import shutil
import sys
from collections.abc import Sequence

import numpy as np
import torch

from benchmarks.backbones import cosines
from benchmarks.harness import COMMAND, Bench, flags, run
from benchmarks.workloads import workload
from vqa_pipe.pipeline import open_store
from vqa_pipe.pipeline.encoders.resnet import onednn

_OPTIONS = {
    "episodes": ["--dataset=pororoqa", "--word-vectors=none"],
    "films": ["--dataset=folder", "--sampling=midpoints"],
}


def whole_command(bench: Bench, name: str, precisions: Sequence[str] = ("auto", "fp32", "int8")) -> None:
    root, theirs, peaks = workload(bench, name), bench.work / "plain-out", {}
    baseline = "loader" if torch.cuda.is_available() else "plain"

    def plain() -> None:
        shutil.rmtree(theirs, ignore_errors=True)
        run(sys.executable, "-m", "benchmarks.plain_loop", baseline, root, bench.weights, theirs)

    def ours(precision: str) -> None:
        out = bench.work / f"{precision}.zarr"
        shutil.rmtree(out, ignore_errors=True)
        options = [*_OPTIONS.get(name, ["--dataset=folder"]), f"--precision={precision}", f"--weights={bench.weights}"]
        peaks[precision] = run(*COMMAND, "extract", f"--root={root}", f"--out={out}", *options)

    contenders = {
        "DataLoader, eager fp16" if baseline == "loader" else "the plain loop": plain,
        "vqa-pipe": lambda: ours("auto"),
    }
    if "fp32" in precisions and (torch.cuda.is_available() or onednn.has_bf16()):  # elsewhere, the default is fp32
        contenders["vqa-pipe --precision fp32"] = lambda: ours("fp32")
    if "int8" in precisions and not torch.cuda.is_available():
        contenders["vqa-pipe --precision int8"] = lambda: ours("int8")
    _ = bench.weights
    seconds = bench.race(f"extract: {name}", contenders)["vqa-pipe"]
    store = open_store(bench.work / "auto.zarr")
    features = np.concatenate([store.clip(clip).features for clip in store.clip_ids])
    expected = np.concatenate([np.load(theirs / f"{clip}.npy") for clip in store.clip_ids])
    print(
        f"  {len(store.clip_ids)} clips, {len(features):,} frames ({len(np.unique(features, axis=0)):,} distinct) "
        f"at {len(features) / seconds:,.1f} frames/s; peak memory {peaks['auto'] / 1e9:.2f} GB; "
        f"worst cosine to the baseline {cosines(features, expected).min():.6f}"
    )


def streams(bench: Bench) -> None:
    """Decoding bounds the films, so sharing it shows most there."""
    root, out, manifest = workload(bench, "films"), bench.work / "streams.zarr", bench.work / "streams.toml"
    tables = {"frames": 'sampling = "midpoints"', "steps": "frames = 36"}
    manifest.write_text(
        'reader = "folder"\n'
        + "".join(f'[streams.{name}]\n{keys}\nweights = "{bench.weights}"\n' for name, keys in tables.items())
    )

    def extract_in(*commands: dict[str, str]) -> None:
        shutil.rmtree(out, ignore_errors=True)
        for options in commands:
            run(*COMMAND, "extract", *flags(dataset=manifest, root=root, out=out, **options))

    contenders = {"one after the other": lambda: extract_in(*({"stream": name} for name in tables))}
    bench.race("two streams: films", contenders | {"in one pass": lambda: extract_in({})})
