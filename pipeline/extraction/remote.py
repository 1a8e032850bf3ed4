"""What runs inside a Dask worker: its checks, its one copy of the model, and its tasks."""

import os
import threading
import time
import uuid
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import FrameSettings
from vqa_pipe.pipeline.encoders.weights import sha256
from vqa_pipe.pipeline.extraction.task import Engine, Outcome, Task
from vqa_pipe.pipeline.store.files import Files

_IDLE_SECONDS = 900  # after which a model is taken to belong to a command that was killed
_engines: dict[tuple[str, str], tuple[Engine, float]] = {}  # by run and worker, with the time of last use
_lock = threading.Lock()


@dataclass(frozen=True)
class Setup:
    """What a worker must share with the command. Only paths travel: no weights, and no features."""

    settings: FrameSettings
    weights: Path
    device: str
    cores: int | None
    source: str  # one of the videos
    files: Files
    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    version: str = field(default_factory=lambda: version("vqa-pipe"))


def prepare(setup: Setup, address: str, threads: int, proof: str) -> None:
    """`proof` names a file in the store, which a worker with a disk of its own would not find."""
    from vqa_pipe.pipeline.encoders.backbone import load_backbone

    if version("vqa-pipe") != setup.version:
        raise InputError(f"it has vqa-pipe {version('vqa-pipe')}, not {setup.version}: install the same everywhere")
    if not os.path.exists(setup.source):
        raise InputError(f"it cannot see {setup.source}: --root must be on a file system that the workers share")
    try:
        setup.files.read(proof)
    except OSError:
        raise InputError(f"it cannot read {setup.files.url}: --out must be shared, and its credentials set") from None
    if not setup.weights.is_file() or sha256(setup.weights) != setup.settings.weights_sha256:
        raise InputError(f"it does not have the same {setup.weights}: give --weights on a shared file system")
    with _lock:
        for key, (engine, used) in list(_engines.items()):
            if time.monotonic() - used > _IDLE_SECONDS and engine.is_idle:
                _engines.pop(key)[0].close()
        backbone = load_backbone(setup.settings.backbone, setup.weights)
        engine = Engine(backbone, setup.settings, setup.device, setup.cores or threads)
        _engines[setup.run, address] = engine, time.monotonic()


def extract_clips(run: str, address: str, task: Task) -> Outcome:
    engine, _ = _engines[run, address]
    _engines[run, address] = engine, time.monotonic()
    return engine.run(task)


def release(run: str) -> None:
    """Free the device and end the decoders. A task that is running writes its finished clips and stops."""
    for key in [key for key in _engines if key[0] == run]:
        if entry := _engines.pop(key, None):
            threading.Thread(target=entry[0].close).start()  # not in the worker's event loop, which calls this
