"""Features by the libraries' own plain path, and ways to run and compare whole extractions."""

import json
import subprocess

import numpy as np
import timm
import torch
import zarr
from PIL import Image

from benchmarks.backbones import cosines
from benchmarks.harness import COMMAND, flags
from vqa_pipe.pipeline import open_store


@torch.inference_mode()
def timm_features(name, pictures, weights=None):
    network = timm.create_model(name, pretrained=weights is None, checkpoint_path=weights).eval()
    network.reset_classifier(0)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=network))
    return network(torch.stack([transform(Image.fromarray(picture)) for picture in pictures])).numpy()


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
    assert (store.dataset, store.stream().settings) == (expected.dataset, expected.stream().settings)
    assert (store.questions(), store.text().fingerprint) == (expected.questions(), expected.text().fingerprint)
    for clip_id in store.clip_ids:
        clip, other = store.clip(clip_id), expected.clip(clip_id)
        assert (clip.sources, clip.captions, clip.cues) == (other.sources, other.captions, other.cues)
        assert (clip.frame_indices.tolist(), clip.times.tolist()) == (
            other.frame_indices.tolist(),
            other.times.tolist(),
        )
        assert cosines(clip.features, other.features).min() > 0.9995
        np.testing.assert_allclose(clip.features, other.features, atol=0.03 * float(other.features.max()))


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
