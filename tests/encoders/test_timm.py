"""timm's models that are not plain classifiers. Their published weights are large, so these have seeded ones."""

import pytest
import timm
import torch
from PIL import Image

from benchmarks.backbones import cosines, seeded
from benchmarks.media import make_gif
from tests.media import reference_frames
from vqa_pipe.pipeline import InputError, extract, open_store
from vqa_pipe.pipeline.encoders.encoder import find_encoder, find_weights

SMALL_CLIP = "vit_xsmall_patch16_clip_224.tinyclip_yfcc15m"


def saved(name, path):
    """The whole published network, with its last layer."""
    torch.manual_seed(0)
    network = seeded(timm.create_model(name))
    torch.save(network.state_dict(), path)
    return network


@pytest.mark.parametrize(
    ("name", "trained_as", "width"),
    [
        (SMALL_CLIP, SMALL_CLIP, 512),
        ("resnet50_clip.openai", "resnet50_clip.openai", 1024),
        ("vit_base_patch32_clip_224.openai", "vit_base_patch32_clip_quickgelu_224.openai", 512),
    ],
)
def test_an_image_text_model_gives_its_shared_space(tmp_path, name, trained_as, width):
    network = saved(trained_as, tmp_path / "w.pth")
    make_gif(tmp_path / "v/a.gif")
    options = {"backbone": name, "weights": tmp_path / "w.pth", "frames": 2, "precision": "fp32"}
    extract("folder", root=tmp_path / "v", out=tmp_path / "s", **options)
    clip = open_store(tmp_path / "s").clip("a.gif")
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=network))
    pictures = reference_frames(tmp_path / "v/a.gif", clip.frame_indices.tolist())
    with torch.inference_mode():
        expected = network(torch.stack([transform(Image.fromarray(picture)) for picture in pictures])).numpy()
    assert clip.features.shape == (2, width)
    assert cosines(clip.features, expected).min() > 0.999999


def test_no_classifier_is_taken_for_a_projection():
    configs = {name: timm.get_pretrained_cfg(name) for name in timm.list_models(pretrained=True)}
    for name, config in configs.items():
        if "clip" in name or "_pe_" in name:
            is_classifier = timm.data.infer_imagenet_subset(config.to_dict()) is not None
            assert find_encoder(name).projected == (config.num_classes > 0 and not is_classifier), name
    assert not find_encoder("resnet50.a1_in1k").projected


def test_weights_that_are_not_on_the_hub_are_asked_for_by_their_address():
    with pytest.raises(InputError, match=r"download https://\S+\.pth and give it as --weights"):
        find_weights("legacy_seresnet18.in1k")


def test_a_model_that_gives_tokens_is_refused_before_its_weights_are_fetched(tmp_path):
    make_gif(tmp_path / "v/a.gif")
    with pytest.raises(InputError, match="gives a sequence of tokens"):
        extract("folder", root=tmp_path / "v", out=tmp_path / "s", backbone="qwen3_vit_88m_enc.qwen3_5_0_8b")
    assert not (tmp_path / "s").exists()
