"""The whole `extract` command beside the plain loop, start-up included, and its pipeline without the model."""

import shutil
import sys
import time
from unittest import mock

import numpy as np
import torch

from benchmarks.backbones import cosines
from benchmarks.harness import COMMAND, Bench, flags, run
from benchmarks.plain_loop import STEPS, Clips
from benchmarks.workloads import workload
from vqa_pipe.pipeline import extract, open_store
from vqa_pipe.pipeline.core.cores import usable_cores
from vqa_pipe.pipeline.encoders.families import resnet152
from vqa_pipe.pipeline.encoders.families.resnet152 import ResNet152
from vqa_pipe.pipeline.encoders.resnet import onednn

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
        peaks[precision] = run(*COMMAND, "extract", f"--root={root}", f"--out={out}", *options)

    contenders = {
        "DataLoader, eager fp16" if baseline == "loader" else "the plain loop": plain,
        "vqa-pipe": lambda: ours("auto"),
    }
    if torch.cuda.is_available() or onednn.has_bf16():  # elsewhere, the default is fp32
        contenders["vqa-pipe --precision fp32"] = lambda: ours("fp32")
    if not torch.cuda.is_available():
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


class _CentrePixel(torch.nn.Module):
    def forward(self, x):
        return x[:, :, 112, 112].repeat(1, 683)[:, :2048]


def feeding(bench: Bench) -> None:
    """Everything but the model, which is what bounds a fast GPU. With none, our side also normalises on the CPU."""
    root, out, cores = workload(bench, "tgif"), bench.work / "feeding.zarr", usable_cores()
    outcomes, weights, encoder = [], bench.weights, ResNet152()
    encoder.network = lambda weights: _CentrePixel()

    def ours() -> None:
        shutil.rmtree(out, ignore_errors=True)
        started = time.thread_time()
        with mock.patch.object(resnet152, "find", lambda name: encoder):
            result = extract("folder", root=root, out=out, weights=weights, progress=False)
        outcomes.append((result.waiting_seconds["decoders' processor time"], time.thread_time() - started))

    def loader() -> int:
        return sum(len(frames) for _, frames in torch.utils.data.DataLoader(Clips(root), None, num_workers=cores))

    frames = STEPS * len(Clips(root))
    bench.race("feeding a model that costs nothing: tgif", {"DataLoader": loader, "vqa-pipe": ours}, frames, "frames")
    decoding, steering = frames / np.median(outcomes, 0)
    print(f"  frames for each second of processor time: a decoder {decoding:,.0f}, the main thread {steering:,.0f}")
