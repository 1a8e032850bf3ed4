"""Whole commands on the best device that there is, with nothing but what `make gpu-check` installs."""

import numpy as np
import pytest
import torch
import torchvision

from benchmarks.backbones import cosines, seeded
from benchmarks.plain_loop import sample
from tests.training.worlds import world_store
from vqa_pipe.pipeline import evaluate, extract, open_store, train
from vqa_pipe.pipeline.media.synthetic import write_clip

pytestmark = [pytest.mark.any_device, pytest.mark.slow]


@torch.inference_mode()
def test_resnet152_gives_the_plain_loops_features(tmp_path):
    network = seeded(torchvision.models.resnet152())
    torch.save(network.state_dict(), tmp_path / "w.pth")
    network.fc, names = torch.nn.Identity(), ("a.gif", "b.mp4")
    for name in names:
        write_clip(tmp_path / "v" / name, "testsrc2=size=320x180:rate=12,hue=h=n*30", 36, 12)
    expected = network(torch.stack([frame for name in names for frame in sample(tmp_path / "v" / name, False)[4::9]]))
    for precision, least in (("auto", 0.9995), ("fp32", 0.999999)):
        options = {"weights": tmp_path / "w.pth", "precision": precision, "frames": 4}
        store = open_store(extract("folder", root=tmp_path / "v", out=tmp_path / precision, **options).store)
        found = np.concatenate([store.clip(name).features for name in names])
        assert cosines(found, expected.numpy()).min() >= least
        # Random weights give much the same features for any picture, so their small differences are compared too.
        assert cosines(found - found.mean(0), (expected - expected.mean(0)).numpy()).min() > 0.98


def test_the_transformer_learns_and_scores_alike_on_the_cpu(tmp_path):
    store = world_store(tmp_path / "s", clips=150)
    train(store, model="transformer", task="choice", epochs=10, out=tmp_path / "run")
    assert evaluate(tmp_path / "run")["score"] == evaluate(tmp_path / "run", device="cpu")["score"] > 0.9
