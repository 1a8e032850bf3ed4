"""The whole `extract` command beside the plain loop, start-up included."""

import shutil
import sys

import numpy as np
import torch

from benchmarks.harness import VQA_PIPE, Bench, run
from benchmarks.workloads import workload
from tests.reference import cosines
from vqa_pipe.pipeline import open_store
from vqa_pipe.pipeline.vision import onednn

_OPTIONS = {
    "episodes": ["--dataset=pororoqa", "--word-vectors=none"],
    "films": ["--dataset=folder", "--sampling=midpoints"],
}


def whole_command(bench: Bench, name: str) -> None:
    root, theirs, peaks = workload(bench, name), bench.work / "plain-out", {}
    baseline = "loader" if torch.cuda.is_available() else "plain"

    def plain() -> None:
        shutil.rmtree(theirs, ignore_errors=True)
        run(sys.executable, "-m", "benchmarks.plain_loop", baseline, root, bench.weights, theirs)

    def ours(precision: str) -> None:
        out = bench.work / f"{precision}.zarr"
        shutil.rmtree(out, ignore_errors=True)
        options = [*_OPTIONS.get(name, ["--dataset=folder"]), f"--precision={precision}", f"--weights={bench.weights}"]
        peaks[precision] = run(*VQA_PIPE, "extract", f"--root={root}", f"--out={out}", *options)

    contenders = {
        "DataLoader, eager fp16" if baseline == "loader" else "the plain loop": plain,
        "vqa-pipe": lambda: ours("auto"),
    }
    if torch.cuda.is_available() or onednn.has_bf16():  # elsewhere, the default is fp32
        contenders["vqa-pipe --precision fp32"] = lambda: ours("fp32")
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
