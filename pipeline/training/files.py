"""A run's files, which say which format they are in."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec
from safetensors import SafetensorError, safe_open

from vqa_pipe.pipeline.core.atomic import replacing, write_bytes
from vqa_pipe.pipeline.core.errors import InputError, cause

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 2
T = TypeVar("T")


class Versioned(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION


def write_json(path: Path, value: Versioned) -> None:
    write_bytes(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def write_tensors(path: Path, description: Versioned, tensors: Mapping[str, "Tensor"]) -> None:
    from safetensors.torch import save_file

    on_host, storages = {}, set()
    for name, tensor in tensors.items():  # safetensors refuses tensors that share memory, as tied weights do
        tensor = tensor.detach().cpu().contiguous()
        on_host[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor
        storages.add(on_host[name].untyped_storage().data_ptr())
    with replacing(path) as partial:
        save_file(on_host, partial, {"vqa-pipe": msgspec.json.encode(description).decode()})


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {cause(error)}") from None
    except (msgspec.DecodeError, SafetensorError, KeyError, UnicodeError, RuntimeError) as error:
        raise InputError(f"{path} is damaged, or is not vqa-pipe's: {cause(error)}") from None


def _decode(path: Path, data: bytes | str, kind: type[T]) -> T:
    version = msgspec.json.decode(data, type=Versioned).format_version
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}: upgrade vqa-pipe")
    return msgspec.json.decode(data, type=kind)


def read_json(path: Path, kind: type[T]) -> T:
    with reading(path):
        return _decode(path, path.read_bytes(), kind)


def read_description(path: Path, kind: type[T]) -> T:
    """What a checkpoint says of itself, without its tensors."""
    with reading(path), safe_open(path, "pt") as file:
        return _decode(path, (file.metadata() or {})["vqa-pipe"], kind)


def read_tensors(path: Path, kind: type[T]) -> tuple[T, dict[str, "Tensor"]]:
    with reading(path), safe_open(path, "pt") as file:
        description, names = _decode(path, (file.metadata() or {})["vqa-pipe"], kind), file.keys()
        return description, {name: file.get_tensor(name) for name in names}


def is_checkpoint(path: Path) -> bool:
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        return "vqa-pipe" in (file.metadata() or {})
    return False
