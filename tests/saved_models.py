"""Small models with seeded weights, saved by transformers as the published ones are."""

import string

import torch
import transformers

LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_clip(folder, seed=0):
    torch.manual_seed(seed)
    letters = [f"{letter}{end}" for letter in string.ascii_lowercase + "?." for end in ("", "</w>")]
    vocabulary = {token: number for number, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    last = len(vocabulary) - 1
    text = LAYERS | {"vocab_size": last + 1, "bos_token_id": last - 1, "eos_token_id": last, "pad_token_id": last}
    vision = LAYERS | {"image_size": 32, "patch_size": 8}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=24)
    transformers.CLIPModel(config).save_pretrained(folder)
    transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32).save_pretrained(folder)
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    return folder


def save_videomae(folder):
    """It is saved with its classifier, as the Kinetics models are."""
    torch.manual_seed(0)
    config = transformers.VideoMAEConfig(image_size=32, patch_size=8, num_frames=4, **LAYERS)
    transformers.VideoMAEForVideoClassification(config).save_pretrained(folder)
    transformers.VideoMAEImageProcessor(size={"shortest_edge": 32}, crop_size=32).save_pretrained(folder)
    return folder


def save_vjepa2(folder):
    torch.manual_seed(0)
    predictor = {"pred_hidden_size": 24, "pred_num_attention_heads": 2, "pred_num_hidden_layers": 1}
    layers = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.VJEPA2Config(crop_size=32, patch_size=8, frames_per_clip=6, **layers, **predictor)
    transformers.VJEPA2Model(config).save_pretrained(folder)
    transformers.VJEPA2VideoProcessor(crop_size=32).save_pretrained(folder)
    return folder
