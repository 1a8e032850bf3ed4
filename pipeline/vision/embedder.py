"""Crops to features, in the fastest arithmetic that is seen to agree with fp32."""

import copy
import ctypes
import logging
import platform
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vqa_pipe.pipeline.errors import InputError, cause
from vqa_pipe.pipeline.records import Precision
from vqa_pipe.pipeline.vision import onednn
from vqa_pipe.pipeline.vision.backbone import Backbone
from vqa_pipe.pipeline.vision.resnet import FoldedResNet, is_plain_resnet

log = logging.getLogger(__name__)

CHECKED_FRAMES = 8
CHECK_COSINE = 0.9997  # the promise is 0.9995, and frames that are not checked need a margin
_CPU_BATCH, _GPU_BATCH = 8, 128  # on a CPU, small batches stay in the cache
_GPU_LANES = 2  # one copies while the other computes


class Arithmetic(NamedTuple):
    dtype: torch.dtype
    fp32_blocks: int = 0  # most of bf16's error arises in a ResNet's first blocks

    def __str__(self) -> str:
        name = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}[self.dtype]
        return f"{name} after {self.fp32_blocks} blocks in fp32" if self.fp32_blocks else name


FP32 = Arithmetic(torch.float32)


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (index or "0").isdecimal()):
        raise InputError(f"--device {name} is not auto, cpu, cuda or cuda:N")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"--device {name}: torch sees {torch.cuda.device_count()} GPUs; use --device cpu or auto")
    return torch.device(kind, int(index or torch.cuda.current_device())) if kind == "cuda" else torch.device("cpu")


def ladder(backbone: Backbone, device: torch.device, precision: Precision) -> list[Arithmetic]:
    """The arithmetics worth trying, fastest first."""
    if precision == "auto" and device.type == "cuda":
        return [Arithmetic(torch.float16), FP32]
    if precision == "auto" and onednn.has_bf16():
        depths = (4, 11) if is_plain_resnet(backbone.network) else (0,)
        return [*(Arithmetic(torch.bfloat16, depth) for depth in depths), FP32]
    return [FP32]


def _keep_freed_memory() -> None:
    """Have glibc reuse the activations' memory, not fault it in anew for every layer, as Dask's settings make it do."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 * 2**20)
        ctypes.CDLL(None).mallopt(trim_threshold, 256 * 2**20)


class Embedder:
    """Runs batches on lanes: threads that share the weights.

    On a CPU each lane has one core to itself, so no core waits for another, or for one that a decoder is using.
    On a GPU each lane has its own stream and pinned buffer.
    """

    def __init__(self, backbone: Backbone, device: torch.device, arithmetics: Sequence[Arithmetic], cores: int) -> None:
        self.device, self._arithmetics = device, list(arithmetics)
        self._source, self._side = backbone.network, backbone.preprocess.crop
        self._on_gpu = device.type == "cuda"
        self.device_name = torch.cuda.get_device_name(device) if self._on_gpu else "cpu"
        self.batch_size, self.lanes = (_GPU_BATCH, _GPU_LANES) if self._on_gpu else (_CPU_BATCH, cores)
        self.used: set[str] = set()  # the arithmetics of the features returned so far
        preprocess = backbone.preprocess
        self._shift, self._scale = (
            255 * torch.tensor(values, device=device) for values in (preprocess.mean, preprocess.std)
        )
        self._unchecked = CHECKED_FRAMES
        self._networks: dict[Arithmetic, Callable[[Tensor], Tensor]] = {}
        self._lock, self._lane = threading.RLock(), threading.local()
        self._undo = ExitStack()
        self._undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # oneDNN packs weights for the number of threads in force
        if self._on_gpu:
            self._undo.callback(torch.cuda.empty_cache)
            self._set(torch.backends.cudnn, "benchmark", True)
            self._set(torch.backends.cudnn.conv, "fp32_precision", "ieee")  # type: ignore[attr-defined]
        else:
            _keep_freed_memory()
        self._pool = ThreadPoolExecutor(self.lanes, "embed", torch.set_num_threads, (1,))

    def submit(self, crops: Sequence[np.ndarray]) -> Future[np.ndarray]:
        """uint8 [side, side, 3] crops to float32 [crops, width]."""
        return self._pool.submit(self._embed, crops)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._networks.clear()
        self._undo.close()

    def _set(self, owner: object, name: str, value: object) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def _embed(self, crops: Sequence[np.ndarray]) -> np.ndarray:
        while True:
            arithmetic = self._arithmetics[0]
            try:
                features, shortfall = self._run(arithmetic, crops), None
            except RuntimeError as error:  # not every operator has every number type on every device
                if arithmetic == FP32 or isinstance(error, torch.OutOfMemoryError):
                    raise
                shortfall = f"an error ({cause(error)})"
            with self._lock:
                if arithmetic != self._arithmetics[0]:
                    continue  # another lane has found it wanting
                if shortfall is None and arithmetic != FP32:
                    shortfall = self._shortfall(crops, features)
                if shortfall is None:
                    self.used.add(str(arithmetic))
                    return features
                self._networks.pop(self._arithmetics.pop(0), None)
                self._unchecked = CHECKED_FRAMES
                log.warning("%s gave %s; going on in %s", arithmetic, shortfall, self._arithmetics[0])

    def _shortfall(self, crops: Sequence[np.ndarray], features: np.ndarray) -> str | None:
        if not np.isfinite(features).all():
            return "features that are not finite"
        if count := min(self._unchecked, len(crops)):
            fast, exact = features[:count].astype(float), self._run(FP32, crops[:count]).astype(float)
            norms = np.linalg.norm(fast, axis=1) * np.linalg.norm(exact, axis=1)
            products = (fast * exact).sum(1)
            if not (products >= CHECK_COSINE * norms).all():
                return f"cosine {(products / np.maximum(norms, 1e-30)).min():.5f} to fp32"
            self._unchecked -= count
        return None

    def _run(self, arithmetic: Arithmetic, crops: Sequence[np.ndarray]) -> np.ndarray:
        done: list[np.ndarray] = []
        while crops:
            size = self.batch_size
            try:
                done.append(self._run_batch(self._network(arithmetic), crops[:size], size))
                crops = crops[size:]
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
                self.batch_size = min(self.batch_size, size // 2)
                log.warning("the device ran out of memory; going on with batches of %d", self.batch_size)
        return np.concatenate(done)

    @torch.inference_mode()
    def _run_batch(self, network: Callable[[Tensor], Tensor], crops: Sequence[np.ndarray], size: int) -> np.ndarray:
        """A short batch is padded, because every new shape costs a new choice of kernels."""
        lane = self._lane
        if not hasattr(lane, "buffer"):
            lane.buffer = torch.zeros((size, *crops[0].shape), dtype=torch.uint8, pin_memory=self._on_gpu)
            lane.stream = torch.cuda.Stream(self.device) if self._on_gpu else None
        np.stack(crops, out=lane.buffer.numpy()[: len(crops)])
        with torch.cuda.stream(lane.stream) if self._on_gpu else ExitStack():
            pixels = lane.buffer[:size].to(self.device, non_blocking=True)
            normalised = (pixels - self._shift).div_(self._scale).permute(0, 3, 1, 2)
            return network(normalised)[: len(crops)].float().cpu().numpy()

    def _network(self, arithmetic: Arithmetic) -> Callable[[Tensor], Tensor]:
        with self._lock:
            if arithmetic not in self._networks:
                self._networks[arithmetic] = self._build(arithmetic)
                if self._on_gpu:
                    torch.cuda.synchronize(self.device)  # the lanes' streams must find the weights in place
            return self._networks[arithmetic]

    def _build(self, arithmetic: Arithmetic) -> Callable[[Tensor], Tensor]:
        network, side = self._source, self._side
        if self._arithmetics == [FP32]:
            del self._source  # nothing else will be built from it
        if is_plain_resnet(network):
            return FoldedResNet(network, self.batch_size, side, self.device, *arithmetic)
        moved = copy.deepcopy(network).to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return lambda x: _autocast(moved, x, arithmetic)


def _autocast(network: Callable[[Tensor], Tensor], x: Tensor, arithmetic: Arithmetic) -> Tensor:
    if arithmetic == FP32:
        return network(x)
    with torch.autocast(x.device.type, arithmetic.dtype):
        return network(x)
