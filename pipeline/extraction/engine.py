"""A process's models and decoders, which serve any number of tasks, also at once."""

import ctypes
import os
import platform
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from vqa_pipe.pipeline.core.context import task_context
from vqa_pipe.pipeline.core.cores import usable_cores
from vqa_pipe.pipeline.core.devices import choose_device
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import FrameSettings
from vqa_pipe.pipeline.encoders.encoder import load_backbone
from vqa_pipe.pipeline.encoders.weights import sha256
from vqa_pipe.pipeline.media.pool import DecoderPool
from vqa_pipe.pipeline.store.files import Files

if TYPE_CHECKING:
    pass

if TYPE_CHECKING:
    from vqa_pipe.pipeline.encoders.embedder import Embedder
    from vqa_pipe.pipeline.encoders.lanes import Lanes

_RECORDED_VERSIONS = ("vqa-pipe", "torch", "torchvision", "timm", "av", "pillow", "zarr")


@dataclass(frozen=True)
class SharedFiles:
    """Files that a worker must see as the command does."""

    video: str
    store: Files
    proof: str  # a file in the store, which a worker with a disk of its own would not find

    def check(self) -> None:
        if not os.path.exists(self.video):
            raise InputError(f"it cannot see {self.video}: --root must be on a file system that the workers share")
        try:
            self.store.read(self.proof)
        except OSError:
            raise InputError(
                f"it cannot read {self.store.url}: --out must be shared, and its credentials set"
            ) from None


@dataclass(frozen=True)
class EngineSetup:
    """An executor's `Setup`. Only paths travel to a worker: no weights, and no features."""

    streams: dict[str, tuple[FrameSettings, Path]]  # each with its weights
    device: str
    cores: int | None
    clips: int  # no more decoders than this are started
    shared: SharedFiles | None = None

    def __call__(self) -> AbstractContextManager["Engine"]:
        if self.shared:
            self.shared.check()
        for settings, weights in self.streams.values():
            if not weights.is_file() or sha256(weights) != settings.weights_sha256:
                raise InputError(f"it does not have the same {weights}: give --weights on a shared file system")
        return closing(Engine(self))


class Engine:
    def __init__(self, setup: EngineSetup) -> None:
        self.cores = setup.cores or task_context().cores or usable_cores()
        self._side = max(settings.preprocess.crop for settings, _ in setup.streams.values() if settings.preprocess)
        self._pools = [DecoderPool(self.cores, self._side, started=setup.clips)]  # they start while the models load
        self._idle_pools = self._pools.copy()
        try:
            self.lanes, self.embedders = _load_models(setup, self.cores)
        except BaseException:
            self._pools[0].close()
            raise
        self.versions = {name: version(name) for name in _RECORDED_VERSIONS}
        self.started, self.closed = time.monotonic(), False

    @contextmanager
    def decoders(self) -> Iterator[DecoderPool]:
        """A pool that no other task is using."""
        try:
            pool = self._idle_pools.pop()
        except IndexError:
            self._pools.append(pool := DecoderPool(self.cores, self._side))
        try:
            yield pool
        finally:
            self._idle_pools.append(pool)

    def close(self) -> None:
        """Free the device and end the decoders. A task that is running writes its finished clips and stops."""
        self.closed = True
        for pool in self._pools:
            pool.close()
        self.embedders = {}
        self.lanes.close()


def _load_models(setup: EngineSetup, cores: int) -> tuple["Lanes", dict[str, "Embedder"]]:
    """Streams that differ only in their sampling share one embedder, and all embedders share the lanes."""
    from vqa_pipe.pipeline.encoders.embedder import Embedder
    from vqa_pipe.pipeline.encoders.lanes import Lanes
    from vqa_pipe.pipeline.encoders.precision import fallback_modes

    _keep_freed_memory()
    device = choose_device(setup.device)
    keys = {name: (each.backbone, weights, each.precision) for name, (each, weights) in setup.streams.items()}
    backbones = {key: load_backbone(*key[:2]) for key in dict.fromkeys(keys.values())}
    lanes = Lanes(device, cores)
    shared = {key: Embedder(each, fallback_modes(each, device, key[2]), lanes) for key, each in backbones.items()}
    return lanes, {name: shared[key] for name, key in keys.items()}


def _keep_freed_memory() -> None:
    """Have glibc reuse the memory of one layer's output for the next. Dask's settings make it return that each time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 * 2**20)
        ctypes.CDLL(None).mallopt(trim_threshold, 256 * 2**20)
