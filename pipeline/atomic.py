"""Local files that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from vqa_pipe.pipeline.errors import Stopped, cause


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`."""
    staging = path.parent / f".{path.name}.partial"  # a folder, since safetensors makes temporary files of its own
    partial = staging / path.name
    try:
        staging.mkdir(parents=True, exist_ok=True)
        partial.touch()
        usual_mode = partial.stat().st_mode
        yield partial
        partial.chmod(usual_mode)  # safetensors would keep it from the rest of the lab
        with open(partial, "rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise Stopped(f"cannot write {path}: {cause(error)}. The same command goes on from here") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)
