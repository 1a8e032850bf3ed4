"""Video models with seeded weights, against each library's own preprocessing and forward pass."""

import random

import numpy as np
import pytest
import torch
import torchvision
import transformers
from PIL import Image

from benchmarks.backbones import cosines
from benchmarks.harness import COMMAND, flags
from benchmarks.harness import run as peak_memory
from benchmarks.media import make_gif, make_video
from tests.media import reference_frames
from tests.saved_models import save_videomae, save_vjepa2
from vqa_pipe.pipeline import InputError, ask, extract, open_store, train
from vqa_pipe.pipeline.core.records import Clip, SamplingRule
from vqa_pipe.pipeline.encoders.encoder import find_encoder
from vqa_pipe.pipeline.media.crop import crop
from vqa_pipe.pipeline.media.fetch import fetch_frames

FRAMES = 40


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return make_video(tmp_path_factory.mktemp("video") / "a.mp4", seconds=4, size="322x182")


def window(centre, length, stride, frames=FRAMES):
    return np.clip(centre + (np.arange(length) - length // 2) * stride, 0, frames - 1).tolist()


def stored_clip(name, model, video, folder, **options):
    """The video's middle window, extracted in fp32 with this model's weights."""
    torch.save(model.state_dict(), weights := folder / "w.pth")
    options |= {"backbone": name, "weights": weights, "frames": 1, "precision": "fp32"}
    return open_store(extract("folder", root=video.parent, out=folder / "s", **options).store).clip("a.mp4")


def windows(video, clip, length, stride):
    return [np.stack(reference_frames(video, window(centre, length, stride))) for centre in clip.frame_indices]


@pytest.mark.parametrize(
    ("name", "head", "length", "stride"),
    [
        ("r2plus1d_18", "fc", 16, 2),
        ("s3d", "classifier", 128, 2),
        ("mvit_v2_s", "head", 16, 4),
        ("swin3d_t", "head", 32, 2),
    ],
)
@torch.inference_mode()
def test_torchvisions_models(name, head, length, stride, video, tmp_path):
    torch.manual_seed(0)
    model = torchvision.models.get_model(name).eval()
    for layer in model.modules():  # or S3D's output would not depend on its input
        if isinstance(layer, torch.nn.Conv3d) and name == "s3d":
            torch.nn.init.kaiming_normal_(layer.weight)
    clip = stored_clip(name, model, video, tmp_path)
    setattr(model, head, torch.nn.Identity())
    transform = torchvision.models.get_model_weights(name).KINETICS400_V1.transforms()
    pixels = transform(torch.from_numpy(windows(video, clip, length, stride)[0]).permute(0, 3, 1, 2))
    expected = model(pixels[None]).numpy()
    # Seeded weights give similar features for any input, so this is far stricter than the promise for real ones.
    assert cosines(clip.features, expected).min() >= 0.999999
    np.testing.assert_allclose(clip.features, expected, atol=0.002 * abs(expected).max())


@pytest.mark.parametrize("name", ["r2plus1d_18", "s3d", "mvit_v2_s", "swin3d_t"])
def test_crops_are_torchvisions(name):
    steps, transform = (
        find_encoder(name).preprocess,
        torchvision.models.get_model_weights(name).KINETICS400_V1.transforms(),
    )
    generator = np.random.default_rng(0)
    for height, width in generator.integers(60, 700, (8, 2)):
        picture = generator.integers(0, 256, (height, width, 3), np.uint8)
        expected = transform(torch.from_numpy(picture).permute(2, 0, 1)[None])[:, 0].permute(1, 2, 0).numpy()
        error = abs(np.asarray(crop(Image.fromarray(picture), steps)) - 255 * (expected * steps.std + steps.mean))
        assert error.max() < 1.01 and error.mean() < 0.05


@pytest.mark.parametrize("name", ["r2plus1d_18", "mvit_v2_s", "swin3d_t"])
@torch.inference_mode()
def test_a_grid_is_the_last_map_averaged_over_time(name, video, tmp_path):
    model, seen = torchvision.models.get_model(name).eval(), []
    clip, encoder = stored_clip(name, model, video, tmp_path, grid=7), find_encoder(name)
    pixels = torch.from_numpy(windows(video, clip, encoder.window, encoder.window_stride)[0]).permute(0, 3, 1, 2)
    (model.norm if name == "mvit_v2_s" else model.avgpool).register_forward_hook(lambda _, x, y: seen.append((x[0], y)))
    model(torchvision.models.get_model_weights(name).KINETICS400_V1.transforms()(pixels)[None])
    expected = (
        seen[0][1][0, 1:].reshape(8, 7, 7, -1).mean(0)
        if name == "mvit_v2_s"
        else seen[0][0][0].mean(1).permute(1, 2, 0)
    )
    assert cosines(clip.features.reshape(49, -1), expected.reshape(49, -1).numpy()).min() >= 0.9999


@pytest.mark.parametrize(("save", "length"), [(save_videomae, 4), (save_vjepa2, 6)])
@pytest.mark.parametrize("stride", [None, 1])
@torch.inference_mode()
def test_the_hubs_models(save, length, stride, video, tmp_path):
    folder = save(tmp_path / "model")
    extract(
        "folder",
        root=video.parent,
        out=tmp_path / "s",
        backbone=str(folder),
        frames=5,
        window_stride=stride,
        precision="fp32",
    )
    clip = open_store(tmp_path / "s").clip("a.mp4")
    kind = transformers.AutoImageProcessor if save is save_videomae else transformers.AutoVideoProcessor
    inputs = kind.from_pretrained(folder)(
        [list(each) for each in windows(video, clip, length, stride or 4)], return_tensors="pt"
    )
    expected = transformers.AutoModel.from_pretrained(folder)(**inputs).last_hidden_state.mean(1).numpy()
    assert cosines(clip.features, expected).min() >= 0.99999
    assert cosines(clip.features[1:], expected[:-1]).max() < 0.999


def test_windows_follow_the_rule_under_any_sampling(video):
    draw, pictures = random.Random(0), reference_frames(video, list(range(FRAMES)))
    for _ in range(10):
        rules = [
            SamplingRule(draw.randint(1, 50), None, draw.randint(1, 17), draw.randint(1, 9)),
            SamplingRule(None, 2.5),
        ]
        sampled, _ = fetch_frames(
            str(video.parent),
            Clip("a", (video.name,)),
            rules,
            lambda image, numbers: [np.asarray(image.convert("RGB"))[::20, ::20].astype(int)] * len(numbers),
            lambda _, forms: forms,
            threads=2,
        )
        for rule, (slots, values) in zip(rules, sampled, strict=True):
            for centre, forms in zip(slots.frame_indices, values, strict=True):
                expected = [pictures[index][::20, ::20] for index in window(centre, rule.window, rule.window_stride)]
                assert abs(np.stack(forms) - expected).mean((1, 2, 3)).max() < 1


def test_the_stride_is_remembered_and_reaches_ask(tmp_path, tiny):
    model, root, out = save_videomae(tmp_path / "model"), tmp_path / "v", tmp_path / "s"
    for number in range(6):
        make_gif(root / f"{number}.gif", 9, seed=number % 2)
    rows = [f"{n}.gif,Which?,{'ab'[n % 2]},{('train', 'val', 'test')[n % 3]}" for n in range(6)]
    (root / "questions.csv").write_text("\n".join(["video,question,answer,split", *rows]))
    extract(
        "folder", root=root, out=out, stream="motion", backbone=str(model), frames=2, window_stride=3, grid=2, limit=2
    )
    assert extract(out=out).extracted == 4
    with pytest.raises(InputError, match="--window-stride 3, not 4"):
        extract(out=out, stream="motion", window_stride=4)
    with pytest.raises(InputError, match="--window-stride is for video models"):
        extract(out=out, stream="stills", window_stride=4, **tiny)
    train(out, out=tmp_path / "run", epochs=30, width=16, learning_rate=0.02)
    assert [ask(tmp_path / "run", root / f"{n}.gif", "Which?", weights=model)["prediction"] for n in (0, 1)] == [
        "a",
        "b",
    ]


def test_memory_does_not_grow_with_the_video(tmp_path):
    """The longer video's windows come to 900 MB."""
    torch.manual_seed(0)
    config = transformers.VideoMAEConfig(patch_size=56, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    transformers.VideoMAEModel(config).save_pretrained(tmp_path / "model")
    transformers.VideoMAEImageProcessor().save_pretrained(tmp_path / "model")
    peaks = []
    for seconds in (60, 380):
        root = make_video(tmp_path / f"{seconds}/a.mp4", seconds, args="-preset ultrafast").parent
        options = flags(
            dataset="folder", root=root, out=root / "s", backbone=tmp_path / "model", fps=1, window_stride=1
        )
        peaks.append(peak_memory(*COMMAND, "extract", *options))
    assert peaks[1] - peaks[0] < 300e6  # peaks vary by up to 200 MB, and keeping the windows would add 760
