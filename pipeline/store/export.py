"""`export`: a store's features, frames or cues as files that need no vqa-pipe to read."""

import io
import os
import posixpath
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.outputs import check_out, receipted
from vqa_pipe.pipeline.core.records import ClipProblem, clip_problems
from vqa_pipe.pipeline.store.reader import Store, open_store

SUFFIXES = {"npy": "-npy", "hdf5": ".hdf5", "tgif-hdf5": "-tgif.hdf5", "frames": "-frames", "srt": "-srt"}
ROOT_CLIP = "_root"  # stands for the id ".", of a dataset whose root is itself a folder of frames


class Export(TypedDict):
    out: str
    format: str
    clips: int
    failed: list[ClipProblem]  # which were left out


def export(
    store: str | os.PathLike[str],
    *,
    format: str,
    stream: str | None = None,
    root: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> Export:
    """Write every complete clip of one stream. Features keep their number type. The output appears whole or not at all.

    Args:
        format: `npy`, `hdf5` or `tgif-hdf5` for the features, `frames` for the sampled frames as JPEG files with an
            index, or `srt` for the cues.
        stream: By default, `frames` or the only stream.
        root: For `frames`: the dataset's folder, if it has moved.
        out: By default, a name made from the store's, in the current folder.
        overwrite: Replace an earlier export there.
    """
    if format not in SUFFIXES:
        raise InputError(f"there is no format {format!r}: choose from {', '.join(SUFFIXES)}")
    opened = open_store(store)
    opened = opened.select([opened.stream(stream).name])
    opened.check_complete()
    if not opened.clip_ids:
        raise InputError(f"{opened.url} holds no complete clip")
    names = _names(opened, format)
    default = Path(opened.url).stem + (f"-{stream}" if stream else "") + SUFFIXES[format]
    path, left_out = check_out(out or default, folder="hdf5" not in format, overwrite=overwrite), {}
    with receipted(path) as staged:
        if format == "npy":
            _write_npy(staged, opened, names)
        elif "hdf5" in format:
            _write_hdf5(staged, opened, names)
        else:
            from vqa_pipe.pipeline.store.export_media import write_frames, write_subtitles

            write = partial(write_frames, root=root) if format == "frames" else write_subtitles
            left_out = write(staged, opened, names)
        if len(left_out) == len(names):
            raise InputError("no clip can be exported ({}: {})".format(*min(left_out.items())))
    failed = clip_problems(opened.failures | left_out)
    return Export(out=str(path), format=format, clips=len(names) - len(left_out), failed=failed)


def _names(store: Store, format: str) -> dict[str, str]:
    """The clips to write, each with its name in the output."""
    stream = store.stream()
    if format not in ("frames", "srt") and not stream.settings.width:
        raise InputError(f"the stream {stream.name} was made with --backbone none: export --format frames or srt")
    clips = [clip for clip, entry in stream.entries.items() if format != "srt" or any(entry.captions)]
    if not clips:
        raise InputError(f"{store.url} holds no cues: extract it with subtitles, or with --transcribe")
    names = _tgif_keys(store) if format == "tgif-hdf5" else {clip: _file_name(clip) for clip in clips}
    if format == "hdf5" and (outer := set(names.values()) & {posixpath.dirname(name) for name in names.values()}):
        raise InputError(f"clip {min(outer)} has another clip inside it, which HDF5 cannot hold: use --format npy")
    return names


def _write_npy(folder: Path, store: Store, names: dict[str, str]) -> None:
    for clip, name in names.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(data := io.BytesIO(), store.clip(clip).features)  # on a file, it can miss a full disk
        (folder / f"{name}.npy").write_bytes(data.getbuffer())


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


class _ForgivingFile(io.FileIO):
    """Keeps the error of a failed write from HDF5, which would crash while closing the file."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = self.error or error
        return memoryview(data).nbytes

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return 0


def _write_hdf5(path: Path, store: Store, names: dict[str, str]) -> None:
    import h5py

    with _ForgivingFile(path, "w+") as stream, h5py.File(stream, "w") as file:
        for clip, name in names.items():
            file[name] = store.clip(clip).features
            if stream.error:
                break
    if stream.error:
        raise stream.error
