"""A backbone with its weights and its published preprocessing."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Preprocess
from vqa_pipe.pipeline.encoders.resnet import plain as resnet152
from vqa_pipe.pipeline.encoders.weights import RESNET152, RESNET152_PREPROCESS, RESNET152_WIDTH, timm_config


@dataclass(frozen=True)
class Backbone:
    network: nn.Module  # normalised [batch, 3, crop, crop] -> pooled [batch, width]
    preprocess: Preprocess
    width: int


def load_backbone(name: str, weights: Path) -> Backbone:
    state = _read_state(weights)
    backbone, classifiers = _resnet152() if name == RESNET152 else _timm_model(name)
    if name != RESNET152 and state.keys() - backbone.network.state_dict().keys():
        state = _in_timm_names(backbone.network, state)
    state = {key: value for key, value in state.items() if not key.startswith(classifiers)}
    try:
        backbone.network.load_state_dict(state, assign=True)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:100]
        raise InputError(
            f"{weights} does not hold weights of {name} ({detail}...): check --weights and --backbone"
        ) from None
    backbone.network.float().eval().requires_grad_(False)
    return backbone


def _read_state(path: Path) -> dict[str, torch.Tensor]:
    """A state dict, as `torch.save` or safetensors wrote it. Loading runs no code from the file."""
    try:
        with open(path, "rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        state: Any = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
        state = state.get("state_dict", state)
        return {key.removeprefix("module."): value.detach() for key, value in state.items()}
    except Exception:
        raise InputError(f"{path} is not a state dict saved by torch.save or safetensors, or is cut short") from None


def _resnet152() -> tuple[Backbone, tuple[str, ...]]:
    return Backbone(resnet152.ResNet(), RESNET152_PREPROCESS, RESNET152_WIDTH), ("fc.",)


def _timm_model(name: str) -> tuple[Backbone, tuple[str, ...]]:
    import timm

    config = timm_config(name)
    height = config.input_size[1]
    preprocess = Preprocess(
        int(height / config.crop_pct),
        height,
        config.interpolation,
        tuple(map(float, config.mean)),
        tuple(map(float, config.std)),
        config.crop_mode == "squash",
    )
    network: Any = timm.create_model(name, num_classes=0)
    classifiers = [config.classifier] if isinstance(config.classifier, str) else config.classifier or []
    return Backbone(network, preprocess, network.head_hidden_size), tuple(f"{prefix}." for prefix in classifiers)


def _in_timm_names(network: nn.Module, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Many of timm's model files can rename the weights that their authors published."""
    rename = getattr(sys.modules[type(network).__module__], "checkpoint_filter_fn", None)
    try:
        return rename(dict(state), network) if rename else state
    except Exception:
        return state  # loading it then says what does not fit
