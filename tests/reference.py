"""Features by the libraries' own plain path, and ways to run and compare whole extractions."""

import json
import subprocess
import sys

import numpy as np
import timm
import torch
import zarr
from PIL import Image

from vqa_pipe.pipeline import open_store

# A real timm architecture of 0.4 M parameters. With seeded weights it makes whole runs quick.
TINY = "test_resnet.r160_in1k"
COMMAND = [sys.executable, "-m", "vqa_pipe.cli"]


def seeded(network, seed=0):
    """Random weights and batch-norm statistics under which no block is silent and nothing overflows."""
    torch.manual_seed(seed)
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, torch.nn.BatchNorm2d):
            module.weight.data.uniform_(0.8, 1.2).mul_(0.1 if name.endswith("bn3") else 1)
            module.bias.data.normal_(0, 0.05)
            module.running_mean.normal_(0, 0.05)
            module.running_var.uniform_(0.8, 1.2)
    return network.eval()


@torch.inference_mode()
def timm_features(name, pictures, weights=None):
    network = timm.create_model(name, pretrained=weights is None, checkpoint_path=weights).eval()
    network.reset_classifier(0)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=network))
    return network(torch.stack([transform(Image.fromarray(picture)) for picture in pictures])).numpy()


def cosines(first, second):
    first, second = first.astype(float), second.astype(float)
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


def flags(**options):
    return [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]


def run(*arguments, cwd=None, **options):
    """The command's exit status, its JSON, and its messages."""
    command = [*COMMAND, *map(str, arguments), *flags(**options), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=300)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, json.loads(done.stdout), done.stderr


def read_with_zarr(path, clip_id):
    """The recipe in docs/store.md."""
    root = zarr.open_group(path, mode="r")
    parts, index = root[root.attrs["parts"]], {}
    for _, part in sorted(parts.arrays()):
        index |= part.attrs["clips"]
    clip = index[clip_id]
    return parts[clip["part"]][clip["start"] : clip["stop"]]


def assert_same_stores(path, expected_path):
    store, expected = open_store(path), open_store(expected_path)
    assert (store.clip_ids, store.failures) == (expected.clip_ids, expected.failures)
    assert (store.dataset, store.root.settings) == (expected.dataset, expected.root.settings)
    assert (store.questions(), store.text().fingerprint) == (expected.questions(), expected.text().fingerprint)
    for clip_id in store.clip_ids:
        clip, other = store.clip(clip_id), expected.clip(clip_id)
        assert (clip.sources, clip.captions) == (other.sources, other.captions)
        assert (clip.frame_indices.tolist(), clip.times.tolist()) == (
            other.frame_indices.tolist(),
            other.times.tolist(),
        )
        assert cosines(clip.features, other.features).min() > 0.9995
        np.testing.assert_allclose(clip.features, other.features, atol=0.03 * float(other.features.max()))


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
