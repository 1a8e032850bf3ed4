"""Files of weights: their hashes, and loading them without running code from them."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vqa_pipe.pipeline.core.errors import InputError, cause

if TYPE_CHECKING:
    from torch import Tensor, nn


def sha256(path: Path) -> str:
    try:
        return _sha256(path, (status := path.stat()).st_size, status.st_ino, status.st_ctime_ns)
    except OSError as error:
        raise InputError(f"{path}: {cause(error)}") from None


@lru_cache(16)
def _sha256(path: Path, *version: object) -> str:
    """Planning and then the engine ask for the same hash, and the file may have gigabytes."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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
