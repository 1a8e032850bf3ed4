"""A process's models and decoders, which serve any number of tasks, also at once."""

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING

from vqa_pipe.pipeline.core.context import task_context
from vqa_pipe.pipeline.core.cores import usable_cores
from vqa_pipe.pipeline.core.devices import choose_device
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import SPEECH, FrameSettings
from vqa_pipe.pipeline.encoders.encoder import load_backbone
from vqa_pipe.pipeline.encoders.weights import sha256
from vqa_pipe.pipeline.media.pool import DecoderPool
from vqa_pipe.pipeline.media.speech import PASSAGE_SAMPLES
from vqa_pipe.pipeline.store.files import Files

if TYPE_CHECKING:
    from vqa_pipe.pipeline.encoders.embedder import Embedder

_RECORDED_VERSIONS = ("vqa-pipe", "torch", "torchvision", "timm", "transformers", "av", "pillow", "zarr")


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

    streams: dict[str, tuple[FrameSettings, Path | None]]  # each with its weights, if it has a model
    device: str
    cores: int | None
    clips: int  # no more decoders than this are started
    shared: SharedFiles | None = None

    def __call__(self) -> AbstractContextManager["Engine"]:
        if self.shared:
            self.shared.check()
        for settings, weights in self.streams.values():
            is_there = weights and (weights.is_file() or weights.is_dir())
            if weights and (not is_there or sha256(weights) != settings.weights_sha256):
                raise InputError(f"it does not have the same {weights}: give --weights on a shared file system")
        return closing(Engine(self))

    @property
    def largest_array_bytes(self) -> int:
        """The size of the largest crop, window of crops or passage of speech that a decoder sends."""
        sizes = (
            (each.window or 1) * each.preprocess.crop**2 * 3 for each, _ in self.streams.values() if each.preprocess
        )
        return max(sizes, default=2 * PASSAGE_SAMPLES)


class Engine:
    """`embedders` has a model for each stream that needs one. If none does, torch is never imported."""

    def __init__(self, setup: EngineSetup) -> None:
        self.cores = setup.cores or task_context().cores or usable_cores()
        self._new_pool = partial(DecoderPool, self.cores, setup.largest_array_bytes)
        self._pools = [self._new_pool(started=setup.clips)]  # they start while the models load
        self._idle_pools, self.streams = self._pools.copy(), list(setup.streams)
        try:
            has_models = any(weights for _, weights in setup.streams.values())
            self.embedders = _load_models(setup, self.cores) if has_models else {}
        except BaseException:
            self._pools[0].close()
            raise
        self.device, self.started, self.closed = setup.device, time.monotonic(), False

    @contextmanager
    def decoders(self) -> Iterator[DecoderPool]:
        """A pool that no other task is using."""
        try:
            pool = self._idle_pools.pop()
        except IndexError:
            self._pools.append(pool := self._new_pool())
        try:
            yield pool
        finally:
            self._idle_pools.append(pool)

    def close(self) -> None:
        """Free the device and end the decoders. A task that is running writes its finished clips and stops."""
        self.closed = True
        for pool in self._pools:
            pool.close()
        for lanes in {embedder.lanes for embedder in self.embedders.values()}:
            self.embedders = {}
            lanes.close()


def made_with(embedder: "Embedder | None") -> dict[str, str]:
    """What a part records of how its rows were computed."""
    if embedder is None:
        return library_versions()
    return {"device": embedder.lanes.device_name, "arithmetic": "; ".join(sorted(embedder.used))} | library_versions()


@cache
def library_versions() -> dict[str, str]:
    return {name: found.version for name in _RECORDED_VERSIONS for found in list(distributions(name=name))[:1]}


def _load_models(setup: EngineSetup, cores: int) -> dict[str, "Embedder"]:
    """Streams that differ only in their sampling share one embedder, and all embedders share the lanes."""
    from vqa_pipe.pipeline.encoders.embedder import Embedder
    from vqa_pipe.pipeline.encoders.lanes import Lanes
    from vqa_pipe.pipeline.encoders.precision import fallback_modes

    device = choose_device(setup.device)
    if SPEECH in setup.streams and (folder := setup.streams[SPEECH][1]):
        from vqa_pipe.pipeline.encoders.whisper import Transcriber

        return {SPEECH: Transcriber(folder, Lanes(device, cores))}
    keys = {
        name: (each.backbone, weights, each.grid, each.precision)
        for name, (each, weights) in setup.streams.items()
        if weights
    }
    backbones = {key: load_backbone(*key[:3]) for key in dict.fromkeys(keys.values())}
    lanes = Lanes(device, cores)
    shared = {key: Embedder(each, fallback_modes(each, device, key[3]), lanes) for key, each in backbones.items()}
    return {name: shared[key] for name, key in keys.items()}
