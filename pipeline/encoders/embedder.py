"""Crops to features, in the fastest arithmetic that is seen to agree with fp32."""

import copy
import ctypes
import logging
import platform
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from vqa_pipe.pipeline.core.devices import is_out_of_memory, start_thread, true_fp32
from vqa_pipe.pipeline.core.errors import cause
from vqa_pipe.pipeline.encoders.backbone import Backbone
from vqa_pipe.pipeline.encoders.precision import FP32, PLAIN_FP32, PrecisionMode
from vqa_pipe.pipeline.encoders.resnet.folded import FoldedResNet
from vqa_pipe.pipeline.encoders.resnet.folding import is_plain_resnet
from vqa_pipe.pipeline.encoders.resnet.int8 import calibration_pictures

log = logging.getLogger(__name__)

CHECKED_FRAMES = 8
_CHECKED_FP32_FRAMES = 2  # only a faulty operator makes fp32 differ, and that shows on any frame
_CPU_BATCH, _GPU_BATCH = 4, 128
_GPU_LANES = 2  # one copies while the other computes


def _cpu_batch(cores: int) -> int:
    """Small batches spread a short job over the cores.

    But a batch of any size holds Python's lock for some milliseconds, so many lanes need larger ones.
    """
    return _CPU_BATCH * min(4, -(-cores // 16))


def _keep_freed_memory() -> None:
    """Have glibc reuse the activations' memory, not fault it in anew for every layer, as Dask's settings make it do."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 * 2**20)
        ctypes.CDLL(None).mallopt(trim_threshold, 256 * 2**20)


def _start_lane(device: torch.device) -> None:
    torch.set_num_threads(1)
    start_thread(device)


class Embedder:
    """Runs batches on lanes: threads that share the weights.

    On a CPU each lane has one core to itself, so no core waits for another, or for one that a decoder is using.
    On a GPU each lane has its own stream and pinned buffer.
    """

    def __init__(
        self, backbone: Backbone, device: torch.device, arithmetics: Sequence[PrecisionMode], cores: int
    ) -> None:
        self._reference = PLAIN_FP32 if is_plain_resnet(backbone.network) else FP32  # others are never rebuilt
        self.device, self._arithmetics = device, list(dict.fromkeys([*arithmetics, self._reference]))
        self._source, self._side = backbone.network, backbone.preprocess.crop
        self._on_gpu = device.type == "cuda"
        self.device_name = torch.cuda.get_device_name(device) if self._on_gpu else "cpu"
        self.batch_size, self.lanes = (_GPU_BATCH, _GPU_LANES) if self._on_gpu else (_cpu_batch(cores), cores)
        self.used: set[str] = set()  # the arithmetics of the features returned so far
        preprocess = backbone.preprocess
        self._shift, self._scale = (
            255 * torch.tensor(values, device=device) for values in (preprocess.mean, preprocess.std)
        )
        self._unchecked, self._checks_running = self._frames_to_check(), 0
        self._networks: dict[PrecisionMode, Callable[[Tensor], Tensor]] = {}
        self._verdict, self._building, self._lane = threading.Condition(), threading.Lock(), threading.local()
        self._undo = ExitStack()
        self._undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # oneDNN packs weights for the number of threads in force
        if self._on_gpu:
            self._undo.callback(torch.cuda.empty_cache)
            self._undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = True
            self._undo.enter_context(true_fp32())
        _keep_freed_memory()
        self._pool = ThreadPoolExecutor(self.lanes, "embed", _start_lane, (device,))
        self._pool.submit(self._network, arithmetics[0])  # while the decoders start; the first batch meets any error

    def submit(self, crops: Sequence[np.ndarray]) -> Future[np.ndarray]:
        """uint8 [side, side, 3] crops to float32 [crops, width]."""
        return self._pool.submit(self._embed, crops)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._networks.clear()
        self._undo.close()

    def _frames_to_check(self) -> int:
        arithmetic = self._arithmetics[0]
        return 0 if arithmetic == self._reference else _CHECKED_FP32_FRAMES if arithmetic == FP32 else CHECKED_FRAMES

    def _embed(self, crops: Sequence[np.ndarray]) -> np.ndarray:
        """The first frames are computed by the plain network too, and no lane gives out features until they agree."""
        while True:
            with self._verdict:
                arithmetic = self._arithmetics[0]
                checked = min(self._unchecked, len(crops))
                self._unchecked -= checked
                self._checks_running += bool(checked)
            try:
                features = self._attempt(arithmetic, crops, checked)
            finally:
                with self._verdict:
                    self._checks_running -= bool(checked)
                    self._verdict.notify_all()
            with self._verdict:
                self._verdict.wait_for(lambda: not self._checks_running)
                if features is not None and arithmetic == self._arithmetics[0]:  # no lane has found it wanting
                    self.used.add(str(arithmetic))
                    if checked and not self._unchecked:
                        self._release_reference()
                    return features

    def _release_reference(self) -> None:
        """Once fp32 has passed its check, nothing falls back further, and the plain weights' memory is freed."""
        if self._arithmetics[0] == FP32:
            self._reference, self._arithmetics, self._source = FP32, [FP32], torch.nn.Identity()
        self._networks.pop(PLAIN_FP32 if self._arithmetics[0] == FP32 else self._reference, None)

    def _attempt(self, arithmetic: PrecisionMode, crops: Sequence[np.ndarray], checked: int) -> np.ndarray | None:
        """None if the arithmetic falls short, which drops it."""
        if arithmetic == self._reference:
            return self._run(arithmetic, crops)
        try:
            features = self._run(arithmetic, crops)
            accuracy_error = None if np.isfinite(features).all() else "features that are not finite"
            if checked and not accuracy_error:
                accuracy_error = arithmetic.accuracy_error(
                    features[:checked], self._run(self._reference, crops[:checked], checked)
                )
        except RuntimeError as error:
            if is_out_of_memory(error):  # the safer arithmetics need more
                raise
            accuracy_error = f"an error ({cause(error)})"  # not every operator has every number type on every device
        if not accuracy_error:
            return features
        with self._verdict:
            if arithmetic == self._arithmetics[0]:
                self._networks.pop(self._arithmetics.pop(0), None)
                self._unchecked = self._frames_to_check()
                log.warning("%s gave %s; going on in %s", arithmetic, accuracy_error, self._arithmetics[0])
        return None

    def _run(self, arithmetic: PrecisionMode, crops: Sequence[np.ndarray], most: int = _GPU_BATCH) -> np.ndarray:
        done: list[np.ndarray] = []
        while crops:
            size = min(self.batch_size, most)
            try:
                done.append(self._run_batch(self._network(arithmetic), crops[:size], size))
                crops = crops[size:]
            except RuntimeError as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                self.batch_size = min(self.batch_size, size // 2)
                log.warning("the device ran out of memory; going on with batches of %d", self.batch_size)
        return np.concatenate(done)

    @torch.inference_mode()
    def _run_batch(self, network: Callable[[Tensor], Tensor], crops: Sequence[np.ndarray], size: int) -> np.ndarray:
        """A short batch is padded, because every new shape costs a new choice of kernels."""
        lane = self._lane
        if not hasattr(lane, "buffer"):
            lane.buffer = torch.zeros(
                (max(size, self.batch_size), *crops[0].shape), dtype=torch.uint8, pin_memory=self._on_gpu
            )
            lane.stream = torch.cuda.Stream(self.device) if self._on_gpu else None
        np.stack(crops, out=lane.buffer.numpy()[: len(crops)])
        with torch.cuda.stream(lane.stream) if self._on_gpu else ExitStack():
            pixels = lane.buffer[:size].to(self.device, non_blocking=True)
            return network(self._normalised(pixels))[: len(crops)].float().cpu().numpy()

    def _normalised(self, pixels: Tensor) -> Tensor:
        return (pixels - self._shift).div_(self._scale).permute(0, 3, 1, 2)

    def _network(self, arithmetic: PrecisionMode) -> Callable[[Tensor], Tensor]:
        if network := self._networks.get(arithmetic):
            return network
        with self._building:
            if arithmetic not in self._arithmetics:
                raise RuntimeError("another lane has dropped it")
            if (network := self._networks.get(arithmetic)) is None:
                network = self._build(arithmetic)
                if self._on_gpu:
                    torch.cuda.synchronize(self.device)  # the lanes' streams must find the weights in place
                self._networks[arithmetic] = network
            return network

    def _build(self, arithmetic: PrecisionMode) -> Callable[[Tensor], Tensor]:
        network, side = self._source, self._side
        if arithmetic.plain and not self._on_gpu:
            return network
        if is_plain_resnet(network) and not arithmetic.plain:
            pixels = np.stack(calibration_pictures(side))
            example = self._normalised(torch.from_numpy(pixels).to(self.device))
            return FoldedResNet(network, example, self.batch_size, arithmetic.dtype, arithmetic.fp32_blocks, self.lanes)
        moved = copy.deepcopy(network).to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return lambda x: _autocast(moved, x, arithmetic)


def _autocast(network: Callable[[Tensor], Tensor], x: Tensor, arithmetic: PrecisionMode) -> Tensor:
    if arithmetic.dtype == torch.float32:
        return network(x)
    with torch.autocast(x.device.type, arithmetic.dtype):
        return network(x)
