"""Real DINOv2 weights: another architecture and feature width, through extraction and training."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from benchmarks.backbones import cosines
from benchmarks.media import make_gif
from tests.media import reference_frames
from tests.reference import timm_features
from vqa_pipe.pipeline import evaluate, extract, open_store, train

NAME = "vit_small_patch14_dinov2.lvd142m"
RENAMED = {
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.cls_token": "cls_token",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "attention.attention": "attn",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "layernorm": "norm",
}


def in_timm_names(published):
    state = {}
    for key, value in published.items():
        for old, new in RENAMED.items():
            key = key.replace(old, new)
        state[key] = value
    for key in [key for key in state if ".query." in key]:
        parts = [state.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        state[key.replace("query", "qkv")] = torch.cat(parts)
    del state["embeddings.mask_token"]
    return state


def test_dinov2_from_video_to_scores(tmp_path):
    weights = tmp_path / "dinov2.pth"
    torch.save(in_timm_names(load_file(hf_hub_download("facebook/dinov2-small", "model.safetensors"))), weights)
    rows = ["video,question,answer,split"]
    for number in range(12):
        make_gif(tmp_path / f"v/{number}.gif", 1, seed=number % 2)
        rows.append(f"{number}.gif,Which?,{'ab'[number % 2]},{('train', 'val', 'test')[number % 3]}")
    (tmp_path / "v/questions.csv").write_text("\n".join(rows))
    extract("folder", root=tmp_path / "v", out=tmp_path / "s", backbone=NAME, weights=weights, frames=4)
    features = open_store(tmp_path / "s").clip("1.gif").features
    assert features.shape == (4, 384)
    expected = timm_features(NAME, reference_frames(tmp_path / "v/1.gif", [0]), weights)
    assert cosines(features[:1], expected)[0] >= 0.9995
    train(tmp_path / "s", out=tmp_path / "run", epochs=20, width=32, learning_rate=0.02)
    assert evaluate(tmp_path / "run")["accuracy"] == 1
