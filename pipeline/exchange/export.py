"""`export`: a store's features as files that NumPy or h5py alone can read."""

import os
import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from vqa_pipe.pipeline.errors import InputError, Stopped, cause
from vqa_pipe.pipeline.store.reader import Store, open_store

SUFFIXES = {"npy": "-npy", "hdf5": ".hdf5", "tgif-hdf5": "-tgif.hdf5"}
ROOT_CLIP = "_root"  # stands for the id ".", of a dataset whose root is itself a folder of frames


def export(
    store: str | os.PathLike[str], *, format: str, out: str | os.PathLike[str] | None = None, overwrite: bool = False
) -> dict[str, Any]:
    """Write every complete clip, in the store's own number type. The output appears whole or not at all."""
    if format not in SUFFIXES:
        raise InputError(f"there is no format {format!r}: choose from {', '.join(SUFFIXES)}")
    opened = open_store(store)
    if not opened.clip_ids:
        raise InputError(f"{opened.url} holds no complete clip")
    names = _tgif_keys(opened) if format == "tgif-hdf5" else {clip: _file_name(clip) for clip in opened.clip_ids}
    if format == "hdf5" and (outer := set(names.values()) & {posixpath.dirname(name) for name in names.values()}):
        raise InputError(f"clip {min(outer)} has another clip inside it, which HDF5 cannot hold: use --format npy")
    path = Path(out or Path(opened.url).stem + SUFFIXES[format]).absolute()
    _check_free(path, format, overwrite)
    with _staged(path) as staged:
        if format == "npy":
            for clip, name in names.items():
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                np.save(staged / f"{name}.npy", opened.clip(clip).features)
        else:
            import h5py

            with h5py.File(staged, "w") as file:
                for clip, name in names.items():
                    file[name] = opened.clip(clip).features
    failed = [{"clip": clip, "reason": reason} for clip, reason in opened.failures.items()]
    return {"out": str(path), "format": format, "clips": len(names), "failed": failed}


def _file_name(clip: str) -> str:
    if clip.startswith("/") or ".." in clip.split("/"):
        raise InputError(f"the clip id {clip!r} would lead outside --out")
    return ROOT_CLIP if clip == "." else clip


def _tgif_keys(store: Store) -> dict[str, str]:
    """TGIF-QA's reference code finds a GIF by the `key` column of its tables."""
    keys = {q.clips[0]: q.video_key for q in store.questions() if q.video_key and q.video_key.isdecimal()}
    if unkeyed := [clip for clip in store.clip_ids if clip not in keys]:
        raise InputError(f"--format tgif-hdf5 needs TGIF-QA's `key` for every clip, and {unkeyed[0]} has none")
    if len(set(keys.values())) < len(keys):
        raise InputError("--format tgif-hdf5 needs a `key` of its own for every GIF, and the tables repeat one")
    return {clip: keys[clip] for clip in store.clip_ids}


def _check_free(path: Path, format: str, overwrite: bool) -> None:
    if not os.path.lexists(path) or (format == "npy" and path.is_dir() and not os.listdir(path)):
        return
    if format == "npy":
        ours = path.is_dir() and all(file.suffix == ".npy" or file.is_dir() for file in path.rglob("*"))
    else:
        ours = path.is_file()
    if not ours:
        raise InputError(f"{path} holds something other than an export, and is left as it is: name another --out")
    if not overwrite:
        raise InputError(f"{path} exists: name another --out, or give --overwrite")


@contextmanager
def _staged(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as folder:
            yield Path(folder, "new")
            if path.is_dir():
                path.rename(Path(folder, "old"))
            Path(folder, "new").replace(path)
    except (OSError, RuntimeError) as error:  # h5py raises the latter for a full disk
        raise Stopped(f"cannot write {path}: {cause(error)}") from None
