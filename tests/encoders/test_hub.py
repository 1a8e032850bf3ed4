"""Image models of transformers, against the library's own processor and model."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from benchmarks.backbones import cosines
from benchmarks.media import make_gif, make_video
from tests.media import reference_frames
from tests.reference import run, snapshot
from tests.saved_models import save_clip
from vqa_pipe.pipeline import InputError, ask, download, extract, info, inspect, open_store, train, verify
from vqa_pipe.pipeline.core.hub import model_folder
from vqa_pipe.pipeline.encoders.embedder import Embedder
from vqa_pipe.pipeline.encoders.encoder import find_encoder, load_backbone
from vqa_pipe.pipeline.encoders.lanes import Lanes
from vqa_pipe.pipeline.encoders.precision import PrecisionMode
from vqa_pipe.pipeline.media.crop import crop

DINO, SIGLIP, VIT = "facebook/dinov2-small", "google/siglip-base-patch16-224", "google/vit-base-patch16-224"
FOOTAGE = ("bikes.mp4", "flower.webm", "friday.mp4", "stream_of_water.webm")


@torch.inference_mode()
def library_output(name, pictures):
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(
        [Image.fromarray(picture) for picture in pictures], return_tensors="pt"
    )
    if name == VIT:  # its features are what its classifier reads
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        output = model.vit(**pixels)
        return output.last_hidden_state[:, 0].numpy(), output.last_hidden_state
    model = transformers.AutoModel.from_pretrained(name)
    output = getattr(model, "get_image_features", model)(**pixels)
    return output.pooler_output.flatten(1).numpy(), output.last_hidden_state


def stored_and_pictures(store, root):
    clips = [store.clip(clip_id) for clip_id in store.clip_ids]
    pictures = [each for clip in clips for each in reference_frames(root / clip.id, clip.frame_indices.tolist())]
    return np.concatenate([clip.features for clip in clips]), pictures


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("videos")
    make_video(root / "wide.mp4", size="500x282")
    make_gif(root / "tall.gif", size=(230, 311))
    return root


@pytest.mark.parametrize("name", [DINO, SIGLIP, VIT, "microsoft/resnet-50"])
def test_real_weights_give_the_librarys_features(name, root, tmp_path):
    extract("folder", root=root, out=tmp_path, backbone=name, frames=2)
    store = open_store(tmp_path)
    features, pictures = stored_and_pictures(store, root)
    expected, _ = library_output(name, pictures)
    assert cosines(features, expected).min() >= 0.9995
    np.testing.assert_allclose(np.linalg.norm(features.astype(float), axis=1), np.linalg.norm(expected, axis=1), 0.02)
    settings = store.stream().settings
    assert settings.revision == Path(transformers.utils.cached_file(name, "config.json")).parent.name
    assert settings.projected == (name == SIGLIP)


@pytest.mark.parametrize("name", [DINO, SIGLIP, VIT])
def test_real_footage(name, shared, tmp_path):
    (root := tmp_path / "v").mkdir()
    for file in FOOTAGE:
        shutil.copy(shared / "media/video" / file, root)
    extract("folder", root=root, out=tmp_path / "s", backbone=name, frames=6)
    features, pictures = stored_and_pictures(open_store(tmp_path / "s"), root)
    assert cosines(features, library_output(name, pictures)[0]).min() >= 0.9995


def test_crops_are_the_processors_own():
    generator = np.random.default_rng(0)
    for name in (DINO, SIGLIP, VIT):
        steps, processor = find_encoder(name).preprocess, transformers.AutoImageProcessor.from_pretrained(name)
        for size in [(720, 1280), (224, 224), (256, 256), (9, 300), (2160, 3840), *generator.integers(4, 900, (12, 2))]:
            picture = Image.fromarray(generator.integers(0, 256, (*size, 3), np.uint8))
            (expected,) = processor(picture, do_rescale=False, do_normalize=False, return_tensors="pt").pixel_values
            assert np.mean(np.asarray(crop(picture, steps)) != expected.permute(1, 2, 0).numpy()) < 1e-4, (name, size)


def test_easy_first_frames_do_not_let_dinov2_run_in_bf16():
    """In bf16 some real frames fall to cosine 0.999. The check on the job's own frames is made easy here."""
    backbone, plain = load_backbone(DINO, model_folder(DINO)), [np.full((224, 224, 3), 255, np.uint8)] * 2
    with closing(Lanes(torch.device("cpu"), 1)) as lanes:
        embedder = Embedder(backbone, [PrecisionMode(torch.bfloat16)], lanes, cosine=0.99)
        embedder.submit(plain).result()
    assert embedder.used == {"fp32"}


def test_a_grid_pools_the_patch_tokens(root, tmp_path):
    extract("folder", root=root, out=tmp_path, backbone=DINO, frames=1, grid=2, precision="fp32")
    features, pictures = stored_and_pictures(open_store(tmp_path), root)
    quarters = library_output(DINO, pictures)[1][:, 1:].reshape(2, 2, 8, 2, 8, 384).mean((2, 4))
    assert features.shape == (2, 2, 2, 384)
    assert cosines(features.reshape(-1, 384), quarters.reshape(-1, 384).numpy()).min() >= 0.9995


def test_a_folder_gives_clips_projection_and_works_with_every_command(tmp_path):
    model, root, out = save_clip(tmp_path / "my-clip"), tmp_path / "v", tmp_path / "s"
    rows = ["video,question,answer,split"]
    for number in range(6):
        make_gif(root / f"{number}.gif", 1, seed=number % 2, size=(61, 40))
        rows.append(f"{number}.gif,Which?,{'ab'[number % 2]},{('train', 'val', 'test')[number % 3]}")
    (root / "questions.csv").write_text("\n".join(rows))
    extract("folder", root=root, out=out, backbone=str(model), frames=1)
    features, pictures = stored_and_pictures(open_store(out), root)
    assert features.shape == (6, 24)
    assert cosines(features, library_output(model, pictures)[0]).min() >= 0.9995
    assert verify(out).ok and info(out)["settings"]["backbone"] == "my-clip"
    assert inspect(out, "0.gif", out=tmp_path / "page.html")["notes"] == []
    train(out, out=tmp_path / "run", epochs=30, width=16, learning_rate=0.02)

    moved = model.rename(tmp_path / "moved")
    make_gif(root / "new.gif", 1, seed=5)
    with pytest.raises(InputError, match="--weights my-clip: give it again"):
        extract(out=out)
    assert (extract(out=out, weights=moved).extracted, extract(out=out).reused) == (1, 7)
    assert ask(tmp_path / "run", root / "1.gif", "Which?", weights=moved)["prediction"] == "b"
    with pytest.raises(InputError, match="SHA-256"):
        extract(out=out, backbone=str(save_clip(tmp_path / "other/my-clip", seed=1)))


def test_a_downloaded_copy_joins_the_stream_of_the_hubs_model(root, tmp_path):
    copy = download("folder", backbone=DINO, out=tmp_path / "models")["weights"]
    assert download("folder", backbone=DINO, out=tmp_path / "models")["weights"] == copy
    extract("folder", root=root, out=tmp_path / "s", backbone=DINO, frames=1, limit=1)
    result = extract(out=tmp_path / "s", weights=copy)
    assert (result.extracted, result.reused) == (1, 1)


def test_a_stream_stays_at_its_revision_and_needs_no_network(root, tmp_path, monkeypatch):
    """The cache's `main` moves on to a commit with other files."""
    folder = model_folder(DINO)
    cached = tmp_path / "hub" / folder.parents[1].name
    shutil.copytree(folder.parents[1], cached, ignore=shutil.ignore_patterns("blobs"))
    monkeypatch.setenv("HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert run("extract", dataset="folder", root=root, out=tmp_path / "s", backbone=DINO, frames=1, limit=1)[0] == 0
    save_clip(cached / "snapshots" / ("0" * 40))
    (cached / "refs/main").write_text("0" * 40)
    status, result, _ = run("extract", out=tmp_path / "s")
    assert (status, result["extracted"], result["reused"]) == (0, 1, 1)


def _without_a_layer(folder):
    from safetensors.torch import load_file, save_file

    state = load_file(folder / "model.safetensors")
    save_file({key: value for key, value in state.items() if "visual_proj" not in key}, folder / "model.safetensors")


def _with_own_code(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))


def _without_a_crop(folder):
    steps = json.loads((file := folder / "preprocessor_config.json").read_text())
    file.write_text(json.dumps(steps | {"do_center_crop": False}))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_without_a_layer, "lacks weights .* visual_projection"),
        (_with_own_code, "never run"),
        (_without_a_crop, "other than a resize and a square crop"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "cannot be loaded"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: transformers.BertConfig().save_pretrained(folder), "not a model of images or videos"),
    ],
)
def test_a_bad_model_is_refused_and_replaces_nothing(spoil, message, root, tmp_path, tiny):
    extract("folder", root=root, out=tmp_path / "s", frames=1, **tiny)
    before = snapshot(tmp_path / "s")
    spoil(folder := save_clip(tmp_path / "model"))
    with pytest.raises(InputError, match=message) as refusal:
        extract(out=tmp_path / "s", backbone=str(folder), overwrite=True)
    assert "\n" not in str(refusal.value) and not (folder / "ran").exists()
    assert snapshot(tmp_path / "s") == before


def test_a_model_that_is_not_there_gets_one_line(root, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    status, _, messages = run("extract", dataset="folder", root=root, out=tmp_path / "s", backbone="nobody/nothing")
    assert (status, messages.count("\n")) == (2, 1) and "cannot get nobody/nothing" in messages
    assert not (tmp_path / "s").exists()
