"""--grid, and imports of such arrays."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image

from benchmarks.backbones import cosines, seeded
from benchmarks.media import make_gif
from tests.media import reference_frames
from tests.reference import read_with_zarr
from vqa_pipe.pipeline import InputError, QuestionDataset, compact, export, extract, open_store, verify
from vqa_pipe.pipeline.core import limits


@pytest.fixture
def root(tmp_path):
    for seed in range(2):
        make_gif(tmp_path / f"v/{seed}.gif", 3, seed, size=(90, 60))
    (tmp_path / "v/questions.csv").write_text("video,question,answer,split\n0.gif,What?,noise,train\n")
    return tmp_path / "v"


@pytest.mark.parametrize(
    "name", ["resnet152", "resnet18.a1_in1k", "test_vit.r160_in1k", "swin_tiny_patch4_window7_224"]
)
@torch.inference_mode()
def test_a_grid_is_the_last_map_pooled(name, root, tmp_path):
    if name == "resnet152":
        model, transform = (
            seeded(torchvision.models.resnet152()),
            torchvision.models.ResNet152_Weights.IMAGENET1K_V1.transforms(),
        )
    else:
        model = timm.create_model(name, pretrained=name.startswith("resnet18")).eval()
        transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    torch.save(model.state_dict(), tmp_path / "w.pth")
    extract("folder", root=root, out=tmp_path / "s", backbone=name, weights=tmp_path / "w.pth", frames=3, grid=3)
    pixels = torch.stack([transform(Image.fromarray(each)) for each in reference_frames(root / "1.gif", [0, 1, 2])])
    if name == "resnet152":
        maps = torch.nn.Sequential(*list(model.children())[:-2])(pixels)
    else:
        (maps,) = model.forward_intermediates(pixels, indices=1, norm=True, intermediates_only=True)
    expected = torch.nn.functional.adaptive_avg_pool2d(maps, 3).permute(0, 2, 3, 1).numpy()
    features = open_store(tmp_path / "s").clip("1.gif").features
    assert features.shape == expected.shape
    assert cosines(features.reshape(3, -1), expected.reshape(3, -1)).min() >= 0.9995


def test_a_grid_goes_through_every_reader(root, tmp_path, tiny):
    out = tmp_path / "s"
    extract("folder", root=root, out=out, fps=10, grid=2, limit=1, **tiny)
    assert extract(out=out).extracted == 1
    before = open_store(out).clip("0.gif").features
    assert compact(out)["parts_after"] == 1 and verify(out).ok
    assert np.array_equal(read_with_zarr(out, "0.gif").reshape(before.shape), before)
    np.testing.assert_allclose(QuestionDataset(open_store(out))[0].story.frames, before.mean((1, 2), float), atol=1e-2)
    with pytest.raises(InputError, match="--grid 2, not 0"):
        extract(out=out, grid=0)

    export(out, format="npy", out=tmp_path / "npy")
    extract(out=out, stream="back", features=tmp_path / "npy")
    assert np.array_equal(open_store(out).clip("0.gif", "back").features, before)
    assert extract(out=out, stream="back", grid=2).reused == 2
    with pytest.raises(InputError, match="leave out --grid"):
        extract(out=out, stream="back", grid=3)


def test_arrays_with_their_width_first_are_turned(root, tmp_path):
    arrays = np.random.default_rng(0).random((4, 16, 3, 3), np.float32)
    (tmp_path / "npy").mkdir()
    np.save(tmp_path / "npy/0.gif.npy", arrays)
    np.save(tmp_path / "npy/1.gif.npy", arrays[:, :, :2, :2])
    result = extract("folder", root=root, out=tmp_path / "s", features=tmp_path / "npy")
    assert np.array_equal(open_store(tmp_path / "s").clip("0.gif").features, arrays.transpose(0, 2, 3, 1))
    assert "2x2x16 wide, where the other clips are 3x3x16" in result.failed[0]["reason"]


def test_a_clip_too_large_for_memory_is_refused(root, tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(limits, "VALUES_PER_CLIP", 10_000)
    result = extract("folder", root=root, out=tmp_path / "s", frames=36, grid=7, **tiny)
    assert "it has 36 slots, and at this --grid the limit is" in result.failed[0]["reason"]
