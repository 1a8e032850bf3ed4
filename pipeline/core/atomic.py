"""Local files that appear whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from vqa_pipe.pipeline.core.errors import Stopped, cause

_STAGING = ".vqa-pipe-partial-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file or folder to write, which then takes the place of `path`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A folder, since safetensors makes temporary files of its own.
        with tempfile.TemporaryDirectory(prefix=_STAGING, dir=path.parent, ignore_cleanup_errors=True) as staging:
            partial, old = Path(staging, "new"), Path(staging, "old")
            old.touch()
            usual_mode = old.stat().st_mode
            old.unlink()
            yield partial
            if partial.is_file():
                partial.chmod(usual_mode)  # safetensors makes files that only their owner can read
                with open(partial, "rb+") as file:
                    os.fsync(file.fileno())
            elif path.is_dir():
                path.rename(old)
            partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise Stopped(f"cannot write {path}: {cause(error)}. The same command goes on from here") from None


def sweep(folder: Path) -> None:
    """Remove what killed writers left half written. No other writer may be at work in the folder."""
    for staging in folder.glob(f"{_STAGING}*"):
        shutil.rmtree(staging, ignore_errors=True)


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)
