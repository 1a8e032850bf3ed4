"""Files of weights: their hashes, and loading them without running code from them."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vqa_pipe.pipeline.core.errors import InputError, cause
from vqa_pipe.pipeline.core.hub import defining_files

if TYPE_CHECKING:
    from torch import Tensor, nn


def sha256(path: Path) -> str:
    """Of a file, or of the files that define the model in a folder."""
    if path.is_dir():
        return hashlib.sha256("".join(map(sha256, defining_files(path))).encode()).hexdigest()
    try:
        return _sha256(path, (status := path.stat()).st_size, status.st_ino, status.st_ctime_ns)
    except OSError as error:
        raise InputError(f"{path}: {cause(error)}") from None


@lru_cache(256)
def _sha256(path: Path, *version: object) -> str:
    """Planning and then the engine ask for the same hash, and the file may have gigabytes."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached_torchvision_file(url: str) -> Path:
    import torch.hub

    return Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])


def torchvision_weights(url: str) -> Path:
    """The file in torch's cache, downloaded if need be. The address ends in the start of its hash."""
    import torch.hub

    path = cached_torchvision_file(url)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path), hash_prefix=path.stem.rpartition("-")[2])
    return path


def read_weights(path: Path) -> dict[str, "Tensor"]:
    """A state dict, as `torch.save` or safetensors wrote it."""
    import torch
    from safetensors.torch import load_file

    try:
        with open(path, "rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        state: Any = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
        state = state.get("state_dict", state)
        return {key.removeprefix("module."): value.detach() for key, value in state.items()}
    except Exception:
        raise InputError(f"{path} is not a state dict saved by torch.save or safetensors, or is cut short") from None


def load_weights(
    network: "nn.Module", state: dict[str, "Tensor"], classifiers: Iterable[str], complaint: str
) -> "nn.Module":
    """The network with these weights, less those of the classifier layers. `complaint` begins the error's message."""
    prefixes = tuple(f"{layer}." for layer in classifiers)
    try:
        network.load_state_dict({key: state[key] for key in state if not key.startswith(prefixes)}, assign=True)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:100]
        raise InputError(f"{complaint} ({detail}...): check --weights and --backbone") from None
    return network


def seeded(network: "nn.Module", seed: int = 0) -> "nn.Module":
    """Random weights and batch-norm statistics under which no block is silent and nothing overflows."""
    import torch

    torch.manual_seed(seed)
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, torch.nn.BatchNorm2d):
            assert module.running_mean is not None and module.running_var is not None
            module.weight.data.uniform_(0.8, 1.2).mul_(0.1 if name.endswith("bn3") else 1)
            module.bias.data.normal_(0, 0.05)
            module.running_mean.normal_(0, 0.05)
            module.running_var.uniform_(0.8, 1.2)
    return network.eval()
