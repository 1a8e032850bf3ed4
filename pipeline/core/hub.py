"""Files and models from the Hugging Face Hub."""

import os
from pathlib import Path
from typing import Any

from vqa_pipe.pipeline.core.errors import InputError

CONFIG = "config.json"
# No code is ever fetched. The numbered folders hold a sentence encoder's last layers.
_DESCRIPTIONS = ["*.json", "*.txt", "*.model"]
_WEIGHTS = (["model.safetensors", "model-*.safetensors"], ["pytorch_model.bin", "pytorch_model-*.bin"])
_LAST_LAYERS = "[0-9]_*"
_LONGEST_TIMEOUT_SECONDS = 24 * 60 * 60


def limit_timeout() -> None:
    """A huge HF_HUB_ETAG_TIMEOUT means that there is no limit, but the Hub's HTTP client overflows past 24 days."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT_SECONDS)


def cached_file(repository: str, name: str, revision: str | None = None) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repository, name, revision=revision)
    return path if isinstance(path, str) else None


def hub_file(repository: str, name: str) -> str:
    """The path of a file in the Hub's cache. A cached file is used without a request, so that no network is needed."""
    from huggingface_hub import hf_hub_download

    limit_timeout()
    return cached_file(repository, name) or hf_hub_download(repository, name)


def is_model_folder(name: str | os.PathLike[str]) -> bool:
    return os.path.isfile(os.path.join(os.path.expanduser(name), CONFIG))


def is_local(name: str) -> bool:
    """Whether a model's name is a path, and not a name on the Hub."""
    return name.startswith(("/", ".", "~")) or is_model_folder(name)


def model_folder(name: str, *, weights: bool = True) -> Path:
    """The folder of a model in transformers' layout. `name` is such a folder, or `owner/model[@revision]`.

    Without `weights`, only the small files that describe the model are fetched.
    """
    folder = Path(name).expanduser().absolute() if is_local(name) else _snapshot(name, _DESCRIPTIONS)
    if not is_model_folder(folder):
        raise InputError(f"{name} has no {CONFIG}, so it is not a model as transformers saves one")
    for patterns in _WEIGHTS if weights and not is_local(name) else ():
        _snapshot(f"{name.partition('@')[0]}@{folder.name}", [*patterns, *(f"{_LAST_LAYERS}/{p}" for p in patterns)])
        if weight_files(folder):
            break
    if weights and not weight_files(folder):
        raise InputError(f"{name} has no weights: it needs model.safetensors or pytorch_model.bin")
    return folder


def revision_of(folder: Path) -> str | None:
    """The commit of a folder in the Hub's cache."""
    return folder.name if folder.parent.name == "snapshots" else None


def weight_files(folder: Path) -> list[Path]:
    """Those that transformers loads, which prefers safetensors."""
    found = (sorted(file for pattern in patterns for file in folder.glob(pattern)) for patterns in _WEIGHTS)
    return next(filter(None, found), [])


def defining_files(folder: Path) -> list[Path]:
    """The files that decide what the model computes."""
    layers = sorted(folder.glob(f"{_LAST_LAYERS}/"))
    described = [folder / CONFIG, folder / "modules.json", *(layer / CONFIG for layer in layers)]
    return [*filter(Path.is_file, described), *(file for each in (folder, *layers) for file in weight_files(each))]


def _snapshot(name: str, patterns: list[str]) -> Path:
    """A model in the cache stays at its cached commit, for which the Hub's client needs no network."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords | {"delay": 3})

    limit_timeout()
    repository, _, revision = name.partition("@")
    try:
        cached = cached_file(repository, CONFIG, revision or None)
        commit = Path(cached).parent.name if cached else revision or None
        return Path(snapshot_download(repository, revision=commit, allow_patterns=patterns, tqdm_class=LateBar))
    except Exception as error:
        raise InputError(
            f"cannot get {name} from the Hugging Face Hub ({type(error).__name__}): check its name, as in "
            "owner/model, or give the folder of a model that you have downloaded"
        ) from None
