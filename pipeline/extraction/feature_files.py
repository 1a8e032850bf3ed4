"""Feature files that other programs wrote, as arrays by name."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from vqa_pipe.pipeline.core.errors import ClipError, InputError, cause
from vqa_pipe.pipeline.core.hashing import stamp
from vqa_pipe.pipeline.datasets.videos import walk
from vqa_pipe.pipeline.extraction.inputs import FileNames, InputFiles
from vqa_pipe.pipeline.store.export import ROOT_CLIP

SHAPES = "[frames, width], [frames, N, N, width] or [frames, width, N, N]"
_VIDEO_FEATURES = "_resnet"  # that tool's ending for features, which lie beside files of rates and times
_NOT_FEATURES = ("_fps", "_timestamps_ms")


def array_hash(rows: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(rows.tobytes())


class FeatureFiles(InputFiles):
    """A folder of `.npy` files, or an HDF5 file with a dataset for each clip. With no path, it holds nothing.

    `sources` gives, for the name of each clip that it has, the name of its array: `a.npy` or `file.h5:a`.
    """

    def __init__(self, path: Path | None) -> None:
        super().__init__(str(path or ""))
        self.path, self._file, self.sources = path, None, dict[str, str]()
        if path is None:
            return
        if path.is_dir():
            files = [posixpath.join(folder, name) for folder, names in walk(path, ".") for name in names]
            stems = [posixpath.normpath(file)[:-4] for file in files if file.endswith(".npy")]
            self.sources = {
                stem.removesuffix(_VIDEO_FEATURES): f"{stem}.npy" for stem in stems if not stem.endswith(_NOT_FEATURES)
            }
        else:
            self.sources = {name: f"{path.name}:{name}" for name in self._open_hdf5(path)}
        if ROOT_CLIP in self.sources:
            self.sources["."] = self.sources.pop(ROOT_CLIP)
        if not self.sources:
            raise InputError(f"--features {path} holds no arrays of features")

    def _open_hdf5(self, path: Path) -> list[str]:
        import h5py

        try:
            self._file = file = h5py.File(path, "r")
        except OSError as error:
            raise InputError(f"--features {path} is not a folder or a whole HDF5 file ({cause(error)[:80]})") from None
        names: list[str] = []
        file.visititems(lambda name, node: names.append(name) if isinstance(node, h5py.Dataset) else None)
        return names

    def stamp(self, names: FileNames) -> str:
        return stamp([self.root if self._file else f"{self.root}/{names[0]}"])

    def quick_hash(self, names: FileNames) -> str:
        content = self._hash(names) if names else None
        return f"features:{content}" if content else ""

    def _hash(self, names: FileNames) -> str | None:
        with suppress(ClipError), self.array(names[0]) as array:
            return array_hash(np.asarray(array[()]))
        return None

    @contextmanager
    def array(self, source: str) -> Iterator[Any]:
        """An array of one of the `SHAPES`, read only as far as it is indexed."""
        try:
            if self.path is None:
                raise ValueError("the file is missing")
            if self._file is None:
                array = np.load(self.path / source, mmap_mode="r", allow_pickle=False)
            elif (array := self._file[source.removeprefix(f"{self.path.name}:")]).external or array.is_virtual:
                raise ValueError("its data lies in another file")
            is_grid = array.ndim == 4 and array.shape[2] in (array.shape[1], array.shape[3])
            if not (array.ndim == 2 or is_grid) or 0 in array.shape or array.dtype.kind != "f":
                raise ValueError(f"expected floating-point {SHAPES}, not {array.dtype} {list(array.shape)}")
            yield array
        except (OSError, ValueError, EOFError, AttributeError, KeyError) as error:
            raise ClipError(f"{source}: {cause(error)}") from None

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
