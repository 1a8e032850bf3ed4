"""Feature files that other programs wrote, as arrays by name."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from vqa_pipe.pipeline.core.errors import ClipError, InputError, cause
from vqa_pipe.pipeline.core.hashing import stamp
from vqa_pipe.pipeline.datasets.videos import walk
from vqa_pipe.pipeline.store.export import ROOT_CLIP

_VIDEO_FEATURES = "_resnet"  # that tool's ending for features, which lie beside files of rates and times
_NOT_FEATURES = ("_fps", "_timestamps_ms")


class FeatureFiles:
    """A folder of `.npy` files, or an HDF5 file with a dataset for each clip."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, None
        if path.is_dir():
            files = [posixpath.join(folder, name) for folder, names in walk(path, ".") for name in names]
            stems = [posixpath.normpath(file)[:-4] for file in files if file.endswith(".npy")]
            self._places = {
                stem.removesuffix(_VIDEO_FEATURES): stem for stem in stems if not stem.endswith(_NOT_FEATURES)
            }
        else:
            self._places = {name: name for name in self._open_hdf5()}
        if ROOT_CLIP in self._places:
            self._places["."] = self._places.pop(ROOT_CLIP)
        if not self._places:
            raise InputError(f"--features {path} holds no arrays of features")

    def _open_hdf5(self) -> list[str]:
        import h5py

        try:
            self._file = file = h5py.File(self.path, "r")
        except OSError as error:
            raise InputError(
                f"--features {self.path} is not a folder or a whole HDF5 file ({cause(error)[:80]})"
            ) from None
        names: list[str] = []
        file.visititems(lambda name, node: names.append(name) if isinstance(node, h5py.Dataset) else None)
        return names

    @property
    def names(self) -> list[str]:
        return list(self._places)

    def find(self, names: Sequence[str | None]) -> str | None:
        return next((name for name in names if name in self._places), None)

    def source(self, name: str) -> str:
        return f"{self._places[name]}.npy" if self._file is None else f"{self.path.name}:{self._places[name]}"

    def stamp(self, name: str) -> str:
        try:
            return stamp([str(self.path / self.source(name) if self._file is None else self.path)])
        except OSError:
            return ""  # reading it names the cause

    @contextmanager
    def array(self, name: str) -> Iterator[Any]:
        """[rows, width], read only as far as it is indexed."""
        try:
            if self._file is None:
                array = np.load(self.path / self.source(name), mmap_mode="r", allow_pickle=False)
            elif (array := self._file[self._places[name]]).external or array.is_virtual:
                raise ValueError("its data lies in another file")
            if array.ndim != 2 or 0 in array.shape or array.dtype.kind != "f":
                raise ValueError(f"expected floating-point [frames, width], not {array.dtype} {list(array.shape)}")
            yield array
        except (OSError, ValueError, EOFError, AttributeError) as error:
            raise ClipError(f"{self.source(name)}: {cause(error)}") from None

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
