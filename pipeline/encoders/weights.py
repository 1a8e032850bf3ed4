"""Finding a backbone's weights. There is no substitute for them: what cannot be had is an error."""

import hashlib
import os
from pathlib import Path
from typing import Any

from vqa_pipe.pipeline.core.errors import InputError, cause
from vqa_pipe.pipeline.core.hub import hub_file
from vqa_pipe.pipeline.core.records import Preprocess

RESNET152 = "resnet152"
RESNET152_URL = "https://download.pytorch.org/models/resnet152-394f9c45.pth"  # torchvision's IMAGENET1K_V1
RESNET152_PREPROCESS = Preprocess(256, 224, "bilinear", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
RESNET152_WIDTH = 2048


def timm_config(backbone: str) -> Any:
    import timm

    try:
        config = timm.get_pretrained_cfg(backbone)
    except RuntimeError:  # a known model with an unknown tag
        config = None
    if config is None or ":" in backbone:
        raise InputError(f"--backbone {backbone} is not {RESNET152} or a timm model's name, such as resnet50.a1_in1k")
    channels, height, width = config.input_size
    if channels != 3 or height != width or config.crop_mode not in ("center", "squash") or config.crop_pct > 1:
        raise InputError(f"--backbone {backbone} needs preprocessing other than a resize and a square crop")
    return config


def check_backbone(backbone: str) -> None:
    if backbone != RESNET152:
        timm_config(backbone)


def find_weights(backbone: str, weights: str | os.PathLike[str] | None) -> Path:
    """The user's file, or the published weights, downloaded if they are not in the library's cache."""
    if weights is not None:
        if not os.path.isfile(weights):
            raise InputError(f"--weights {weights} is not a file")
        return Path(weights).absolute()
    repository = None if backbone == RESNET152 else timm_config(backbone).hf_hub_id
    try:
        return _resnet152_weights() if backbone == RESNET152 else Path(hub_file(repository or "", "model.safetensors"))
    except Exception as error:
        raise InputError(
            f"cannot get the weights of {backbone} ({type(error).__name__}): "
            "give them as --weights FILE, or choose another --backbone"
        ) from None


def _resnet152_weights() -> Path:
    import torch.hub

    path = Path(torch.hub.get_dir(), "checkpoints", RESNET152_URL.rpartition("/")[2])
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(RESNET152_URL, str(path), hash_prefix=path.stem.rpartition("-")[2])
    return path


def sha256(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path}: {cause(error)}") from None
