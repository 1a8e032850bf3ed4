"""Features against the libraries' plain fp32 path with PIL preprocessing."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torchvision.transforms import v2

from benchmarks.backbones import cosines, seeded
from benchmarks.media import make_gif, make_video
from tests.media import reference_frames
from tests.reference import timm_features
from vqa_pipe.pipeline import InputError, extract, open_store
from vqa_pipe.pipeline.core.records import Preprocess
from vqa_pipe.pipeline.encoders import lanes as lanes_module
from vqa_pipe.pipeline.encoders import precision as arithmetic
from vqa_pipe.pipeline.encoders.embedder import Embedder
from vqa_pipe.pipeline.encoders.encoder import Backbone, find_weights, load_backbone
from vqa_pipe.pipeline.encoders.families.resnet152 import URL as RESNET152_URL
from vqa_pipe.pipeline.encoders.lanes import Lanes
from vqa_pipe.pipeline.encoders.networks import Networks
from vqa_pipe.pipeline.encoders.precision import FP32, PrecisionMode, fallback_modes
from vqa_pipe.pipeline.encoders.resnet import onednn
from vqa_pipe.pipeline.encoders.resnet.folding import PortableConv
from vqa_pipe.pipeline.encoders.resnet.winograd import WinogradConv
from vqa_pipe.pipeline.media.crop import crop, quick_crop

RESNET50, RESNET18 = "resnet50.a1_in1k", "resnet18.a1_in1k"
CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PLAIN = Preprocess(8, 8, "bilinear", (0.5,) * 3, (0.5,) * 3, False)


def extracted(root, **options):
    out = root.with_suffix(f".{options.get('precision', 'auto')}.zarr")
    assert extract("folder", root=root, out=out, **options).failed == []
    store = open_store(out)
    clips = [store.clip(clip_id) for clip_id in store.clip_ids]
    pictures = [picture for clip in clips for picture in reference_frames(root / clip.id, clip.frame_indices.tolist())]
    return np.concatenate([clip.features for clip in clips]), pictures


def small_resnet18():
    """Real weights on pictures of 64 pixels."""
    real = load_backbone(RESNET18, find_weights(RESNET18))
    return Backbone(real.network, Preprocess(64, 64, "bilinear", real.preprocess.mean, real.preprocess.std, False))


def check_real_weights(root, device):
    fast, pictures = extracted(root, backbone=RESNET50, frames=3, device=device)
    exact, _ = extracted(root, backbone=RESNET50, frames=3, device=device, precision="fp32")
    expected = timm_features(RESNET50, pictures)
    assert (fast.dtype, exact.dtype) == (np.float16, np.float32)
    assert cosines(fast, expected).min() >= 0.9995
    assert cosines(exact, expected).min() >= 0.9999
    np.testing.assert_allclose(np.linalg.norm(exact, axis=1), np.linalg.norm(expected, axis=1), rtol=0.01)


@pytest.mark.parametrize("device", DEVICES)
def test_real_weights_on_made_video(tmp_path, device):
    make_video(tmp_path / "v/a.mp4", size="320x180", args="-pix_fmt yuv420p")
    make_video(tmp_path / "v/b.gif", size="150x260", seed=1)
    check_real_weights(tmp_path / "v", device)


@pytest.mark.parametrize("device", DEVICES)
def test_real_weights_on_real_footage(tmp_path, shared, device):
    (tmp_path / "v").mkdir()
    for name in (
        "video/bikes.mp4",
        "video/flower.webm",
        "video/non_square_pixels.mp4",
        "video/rotated_90.mov",
        "gif/footage_film.gif",
    ):
        (tmp_path / "v" / name.partition("/")[2]).symlink_to(shared / "media" / name)
    check_real_weights(tmp_path / "v", device)


@pytest.mark.parametrize("device", DEVICES)
def test_resnet152_matches_torchvision_on_seeded_weights(tmp_path, device):
    network = seeded(torchvision.models.resnet152())
    torch.save(network.state_dict(), tmp_path / "w.pth")
    make_video(tmp_path / "v/a.gif", size="300x200")
    features, pictures = extracted(
        tmp_path / "v", weights=tmp_path / "w.pth", frames=2, precision="fp32", device=device
    )
    transform, network.fc = torchvision.models.ResNet152_Weights.IMAGENET1K_V1.transforms(), torch.nn.Identity()
    with torch.inference_mode():
        expected = network(torch.stack([transform(Image.fromarray(picture)) for picture in pictures])).numpy()
    tolerance = 1e-4 * expected.max()
    assert np.abs(expected[0] - expected[1]).max() > 10 * tolerance
    np.testing.assert_allclose(features, expected, atol=tolerance)


def test_the_default_weights_are_torchvisions():
    assert torchvision.models.ResNet152_Weights.IMAGENET1K_V1.url == RESNET152_URL


needs_onednn = pytest.mark.skipif(not onednn.available(), reason="int8 needs an x86 processor")


@needs_onednn
@pytest.mark.parametrize("name", [RESNET50, RESNET18])
def test_int8_on_real_footage(tmp_path, shared, name):
    (tmp_path / "v").mkdir()
    for file in ("video/bikes.mp4", "video/flower.webm", "video/rotated_90.mov", "gif/footage_film.gif"):
        (tmp_path / "v" / file.partition("/")[2]).symlink_to(shared / "media" / file)
    features, pictures = extracted(tmp_path / "v", backbone=name, frames=3, device="cpu", precision="int8")
    expected = timm_features(name, pictures)
    assert 0.99 <= cosines(features, expected).mean() < 0.9999
    np.testing.assert_allclose(np.linalg.norm(features, axis=1), np.linalg.norm(expected, axis=1), rtol=0.1)


@needs_onednn
def test_int8_is_recorded_and_does_not_depend_on_the_other_clips(tmp_path):
    make_video(tmp_path / "both/a.gif", size="320x180", seed=1)
    options = {"backbone": RESNET18, "frames": 3, "device": "cpu", "precision": "int8"}
    for folder in ("both", "alone"):
        make_video(tmp_path / folder / "b.mp4", size="320x180", args="-pix_fmt yuv420p")
    both, pictures = extracted(tmp_path / "both", **options)
    alone, _ = extracted(tmp_path / "alone", **options | {"cores": 1})
    np.testing.assert_array_equal(both[3:], alone)
    assert cosines(both, timm_features(RESNET18, pictures)).mean() >= 0.99
    info = open_store(tmp_path / "both.int8.zarr").info()
    assert info["settings"]["precision"] == "int8"
    assert info["made_with"]["arithmetic"][0].startswith("int8 after")
    with pytest.raises(InputError, match="--precision int8, not auto"):
        extract("folder", root=tmp_path / "both", out=tmp_path / "both.int8.zarr", **options | {"precision": "auto"})


@needs_onednn
def test_int8_that_falls_short_is_dropped_on_every_lane(monkeypatch):
    monkeypatch.setattr(arithmetic, "CHECK_INT8_COSINE", 1.0)
    backbone = small_resnet18()
    crops = list(np.random.default_rng(0).integers(0, 256, (48, 64, 64, 3), np.uint8))
    embedder = Embedder(backbone, [PrecisionMode(torch.int8, 1), PrecisionMode(torch.int8, 4), FP32], Lanes(CPU, 6))
    jobs = [embedder.submit(crops[start : start + 4]) for start in range(0, 48, 4)]
    features = np.concatenate([job.result() for job in jobs])
    embedder.lanes.close()
    np.testing.assert_array_equal(features, embed(backbone, [FP32], crops)[0])
    assert embedder.used == {"fp32"}


def test_a_large_node_gives_the_same_features_in_larger_batches():
    backbone = small_resnet18()
    crops = list(np.random.default_rng(0).integers(0, 256, (20, 64, 64, 3), np.uint8))
    for modes in ([FP32], fallback_modes(backbone, CPU, "int8")):
        (one, small), (many, large) = (embed(backbone, modes, crops, cores=cores) for cores in (1, 64))
        assert small.batch_size < large.batch_size
        assert cosines(many, one).min() > (0.99999 if modes == [FP32] else 0.99)


def test_int8_leaves_other_backbones_as_auto_does(tmp_path, caplog):
    torch.manual_seed(0)
    torch.save(timm.create_model("test_vit.r160_in1k").state_dict(), tmp_path / "w.pth")
    make_gif(tmp_path / "v/a.gif")
    options = {"backbone": "test_vit.r160_in1k", "weights": tmp_path / "w.pth", "frames": 3, "device": "cpu"}
    as_int8, as_auto = (extracted(tmp_path / "v", precision=name, **options)[0] for name in ("int8", "auto"))
    np.testing.assert_array_equal(as_int8, as_auto)
    assert "int8 is for plain ResNets" in caplog.text


def test_two_backbones_share_lanes_and_leave_the_threads_of_torch_alone():
    def threads_of_a_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.get_num_threads).result()

    before, backbone = (torch.get_num_threads(), threads_of_a_new_thread()), small_resnet18()
    crops = list(np.random.default_rng(0).integers(0, 256, (6, 64, 64, 3), np.uint8))
    with closing(Lanes(CPU, 2)) as lanes:
        first, second = (Embedder(each, [FP32], lanes) for each in (backbone, Backbone(torch.nn.Flatten(), PLAIN)))
        wide, flat = first.submit(crops), second.submit([crop[:8, :8] for crop in crops])
        assert (wide.result().shape, flat.result().shape) == ((6, 512), (6, 192))
        assert (torch.get_num_threads(), threads_of_a_new_thread()) == before
        assert lanes.submit(torch.get_num_threads).result() == 1
    np.testing.assert_array_equal(wide.result(), embed(backbone, [FP32], crops)[0])


def test_a_transformer_backbone(tmp_path):
    name = "test_vit.r160_in1k"
    torch.manual_seed(0)
    torch.save(timm.create_model(name).state_dict(), tmp_path / "w.pth")
    make_gif(tmp_path / "v/a.gif")
    features, pictures = extracted(tmp_path / "v", backbone=name, weights=tmp_path / "w.pth", frames=3)
    assert cosines(features, timm_features(name, pictures, tmp_path / "w.pth")).min() >= 0.9995


def test_crop_equals_resize_then_centre_crop():
    for seed in range(200):
        draw = random.Random(seed)
        pixels = np.random.default_rng(seed).integers(
            0, 256, (draw.randint(10, 300), draw.randint(10, 300), 3), np.uint8
        )
        interpolation, image = draw.choice(["bilinear", "bicubic"]), Image.fromarray(pixels)
        expected = v2.CenterCrop(56)(v2.Resize(64, v2.InterpolationMode(interpolation))(image))
        found = crop(image, Preprocess(64, 56, interpolation, (), (), False))
        assert np.array_equal(found, expected), seed
    strip = Image.fromarray(np.repeat(np.array([[0, 200, 0]] * 2, np.uint8), 20_000, axis=1))
    assert np.array_equal(crop(strip, Preprocess(64, 56, "bilinear", (), (), False)), np.full((56, 56, 3), 200))


def test_the_quick_crop_rounds_as_pillow_does():
    means = []
    for seed in range(300):
        draw = random.Random(seed)
        pixels = np.random.default_rng(seed).integers(0, 256, (draw.randint(1, 400), draw.randint(1, 400), 3), np.uint8)
        steps = Preprocess(draw.choice([56, 57, 64]), 56, draw.choice(["bilinear", "bicubic"]), (), (), seed % 5 == 0)
        image = Image.fromarray(pixels).convert(mode := draw.choice(["RGB", "RGBX"]))
        errors = abs(np.array(quick_crop(image, steps), int) - crop(Image.fromarray(pixels), steps))
        assert errors.max() <= 2 and image.mode == mode, seed
        means.append(errors.mean())
    assert np.mean(means) < 0.005


@pytest.mark.parametrize(
    ("fault", "used"), [(None, "fused fp32"), ("slow", "fp32"), ("wrong", "fp32"), ("absent", "fp32")]
)
def test_cudnns_fused_operators_are_kept_only_if_they_are_right_and_faster(fault, used, monkeypatch):
    def with_residual(x, weight, residual, alpha, *rest):
        return (torch.conv2d(x, weight, *rest) + alpha * residual * (fault != "wrong")).relu()

    if fault != "absent":  # a CPU has no such kernels
        monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda *arguments: torch.conv2d(*arguments).relu())
        monkeypatch.setattr(torch, "cudnn_convolution_add_relu", with_residual)
    monkeypatch.setattr(Networks, "seconds", lambda self, mode, inputs: 2 if mode.cudnn == (fault == "slow") else 1)
    backbone, crops = small_resnet18(), list(np.random.default_rng(0).integers(0, 256, (4, 64, 64, 3), np.uint8))
    features, embedder = embed(backbone, [PrecisionMode(torch.float32, cudnn=True), FP32], crops)
    assert embedder.used == {used} and cosines(features, embed(backbone, [FP32], crops)[0]).min() > 0.99999


@pytest.mark.parametrize("side", [6, 7, 13, 14, 20, 28])
def test_each_kind_of_convolution_equals_the_plain_one(side):
    torch.manual_seed(side)
    conv = torch.nn.Conv2d(16, 24, 3, padding=1).requires_grad_(False)
    x, residual = (torch.randn(3, channels, side, side).to(memory_format=torch.channels_last) for channels in (16, 24))
    for kind in [PortableConv, WinogradConv, *([onednn.FusedConv] if onednn.available() else [])]:
        fast = kind(conv, conv.weight.data, conv.bias.data, list(x.shape))
        torch.testing.assert_close(fast(x, relu=False), conv(x), atol=5e-5, rtol=0)
        torch.testing.assert_close(fast(x, residual=residual.clone()), (conv(x) + residual).relu(), atol=5e-5, rtol=0)


def embed(backbone, modes, crops, device=CPU, cores=1):
    with closing(Lanes(device, cores)) as lanes:
        embedder = Embedder(backbone, modes, lanes)
        return embedder.submit(crops).result(), embedder


def test_arithmetic_that_falls_short_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(lanes_module, "_CPU_BATCH", 1)  # bf16 is slow where the processor lacks it
    backbone = small_resnet18()
    crops = reference_frames(make_video(tmp_path / "a.mp4", size="64x64"), [0, 9])
    exact, _ = embed(backbone, [FP32], crops)
    mixed, embedder = embed(backbone, [PrecisionMode(torch.bfloat16, 7), FP32], crops)
    assert embedder.used == {"bf16 after 7 blocks in fp32"}
    assert 0.9995 <= cosines(mixed, exact).min() < 1 - 1e-9
    monkeypatch.setattr("vqa_pipe.pipeline.encoders.embedder.CHECK_COSINE", 1 - 1e-9)
    safer, embedder = embed(backbone, [PrecisionMode(torch.bfloat16), PrecisionMode(torch.bfloat16, 7), FP32], crops)
    assert embedder.used == {"fp32"}
    np.testing.assert_array_equal(safer, exact)


@pytest.mark.skipif(not onednn.has_bf16(), reason="the processor has no bf16")
def test_bf16_is_the_default_where_the_processor_has_it(tmp_path):
    make_video(tmp_path / "v/a.mp4", size="320x180")
    result = extract("folder", root=tmp_path / "v", out=tmp_path / "s", backbone=RESNET18, frames=2, device="cpu")
    assert result.ran_on == ["cpu, bf16 after 4 blocks in fp32"]


def test_overflow_after_the_first_frames_moves_to_fp32():
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2, bias=False)).requires_grad_(False)
    network[1].weight.fill_(1000)
    backbone = Backbone(network, PLAIN, input_cost=2)  # like a video model, it is not tried on the fixed pictures
    embedder = Embedder(backbone, [PrecisionMode(torch.float16), FP32], Lanes(CPU, 1))
    embedder.submit([np.full((8, 8, 3), 130, np.uint8)] * 8).result()
    assert embedder.used == {"fp16"}
    np.testing.assert_allclose(embedder.submit([np.full((8, 8, 3), 255, np.uint8)]).result(), [[192000] * 2])
    embedder.lanes.close()


class NeedsFp32(torch.nn.Module):
    def forward(self, x):
        return x.mean((2, 3)).mm(torch.eye(3)).view(torch.float32)  # three halves cannot be viewed as floats


def test_arithmetic_that_the_network_cannot_run_in_is_dropped():
    backbone, white = Backbone(NeedsFp32(), PLAIN), np.full((8, 8, 3), 255, np.uint8)
    features, embedder = embed(backbone, [PrecisionMode(torch.float16), FP32], [white])
    assert (features.tolist(), embedder.used) == ([[1, 1, 1]], {"fp32"})


class NeedsSmallBatches(torch.nn.Module):
    def forward(self, x):
        if len(x) > 1:
            raise torch.OutOfMemoryError
        return x.mean((2, 3))


def test_the_batch_shrinks_when_memory_runs_out():
    crops = [np.full((8, 8, 3), level, np.uint8) for level in (0, 255, 0, 255)]
    features, embedder = embed(Backbone(NeedsSmallBatches(), PLAIN), [FP32], crops)
    assert embedder.batch_size == 1
    np.testing.assert_allclose(features[:, 0], [-1, 1, -1, 1])


@pytest.mark.gpu
def test_a_gpu_with_little_memory_gives_the_same_features():
    backbone, device = load_backbone(RESNET50, find_weights(RESNET50, None)), torch.device("cuda", 0)
    crops = list(np.random.default_rng(0).integers(0, 256, (128, 224, 224, 3), np.uint8))
    expected, _ = embed(backbone, [FP32], crops, device)
    torch.cuda.set_per_process_memory_fraction(2**29 / torch.cuda.get_device_properties(0).total_memory)
    try:
        features, embedder = embed(backbone, [FP32], crops, device)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert embedder.batch_size < 128
    assert cosines(features, expected).min() > 0.9999


def test_wrong_weights_are_refused_before_anything_is_written(tmp_path, tiny):
    make_gif(tmp_path / "v/a.gif")
    (tmp_path / "page.pth").write_text("<html>")
    for options, message in [
        ({"weights": tiny["weights"]}, "does not hold weights of resnet152"),
        ({"weights": tmp_path / "page.pth"}, "not a state dict"),
        ({"weights": tmp_path / "absent.pth"}, "there is no model at"),
        ({"backbone": "resnet5000"}, "is not known"),
        ({"backbone": "resnet50.no_such_tag"}, "is not known"),
        (tiny | {"device": "cuda:99"}, "--device"),
    ]:
        with pytest.raises(InputError, match=message):
            extract("folder", root=tmp_path / "v", out=tmp_path / "s", **options)
        assert not (tmp_path / "s").exists()


def test_features_that_are_not_finite_are_never_stored(tmp_path, tiny):
    state = torch.load(tiny["weights"])
    state["bn1.bias"] += 1e9
    torch.save(state, tmp_path / "w.pth")
    make_gif(tmp_path / "v/a.gif")
    result = extract("folder", root=tmp_path / "v", out=tmp_path / "s", **tiny | {"weights": tmp_path / "w.pth"})
    assert "not finite" in result.failed[0]["reason"]
    assert open_store(tmp_path / "s").clip_ids == []
