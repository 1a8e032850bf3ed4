"""Lanes: the threads that run batches on a device. Any number of backbones can share them."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vqa_pipe.pipeline.core.devices import start_thread, true_fp32
from vqa_pipe.pipeline.core.memory import keep_freed_memory

_CPU_BATCH, _GPU_BATCH = 4, 128
_GPU_LANES = 2  # one copies while the other computes
_starting = threading.Lock()


def single_core_threads(count: int, name: str, device: torch.device) -> ThreadPoolExecutor:
    """A pool in whose threads torch uses one core each. The process's other threads keep their setting."""

    def in_new_thread(function: Callable[..., Any], *arguments: int) -> Any:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(function, *arguments).result()

    def start(_: int) -> None:
        all_started.wait()
        torch.get_num_threads()  # a thread's first call takes up the default, which would undo the next line
        torch.set_num_threads(1)
        start_thread(device)

    pool, all_started = ThreadPoolExecutor(count, name), threading.Barrier(count)
    with _starting:  # `set_num_threads` also sets the default for threads that start later, so that is put back
        default = in_new_thread(torch.get_num_threads)
        list(pool.map(start, range(count)))
        in_new_thread(torch.set_num_threads, default)
    return pool


class Lanes:
    """On a CPU each lane has one core to itself, so no core waits for another, or for one that a decoder is using.

    On a GPU each lane has its own CUDA stream and pinned memory.
    """

    def __init__(self, device: torch.device, cores: int) -> None:
        keep_freed_memory()
        self.device, self.on_gpu = device, device.type == "cuda"
        self.device_name = torch.cuda.get_device_name(device) if self.on_gpu else "cpu"
        self.place = self.device_name  # tells one machine's GPUs apart, also for workers that each see only their own
        if self.on_gpu:
            self.place += f" ({str(torch.cuda.get_device_properties(device).uuid)[:8]})"
        self.count = _GPU_LANES if self.on_gpu else cores
        # Small batches spread a short job over the cores. But every batch holds Python's lock for some
        # milliseconds, so many lanes need larger ones.
        self.batch_size = _GPU_BATCH if self.on_gpu else _CPU_BATCH * min(4, -(-cores // 16))
        self._pool, self._own = single_core_threads(self.count, "embed", device), threading.local()
        self.submit = self._pool.submit

    @torch.inference_mode()
    def run(self, compute: Callable[[], Tensor]) -> np.ndarray:
        """Compute one batch in the calling lane."""
        with ExitStack() as stack:
            if self.on_gpu:
                if not hasattr(self._own, "stream"):
                    self._own.stream = torch.cuda.Stream(self.device)
                stack.enter_context(torch.cuda.stream(self._own.stream))
                stack.enter_context(true_fp32())
            return compute().float().cpu().numpy()

    def stacked(self, crops: Sequence[np.ndarray], size: int) -> Tensor:
        """uint8 arrays as a batch on the device, padded to `size`, as each new shape makes torch choose kernels."""
        buffers, shape = self._own.__dict__.setdefault("buffers", {}), crops[0].shape
        if len(buffers.get(shape, ())) < size:
            buffers[shape] = torch.zeros((size, *shape), dtype=torch.uint8, pin_memory=self.on_gpu)
        # NumPy would give up Python's lock, and wait to get it back, once for each crop.
        torch.stack(
            [torch.from_numpy(np.require(crop, None, ["C", "W"])) for crop in crops], out=buffers[shape][: len(crops)]
        )
        return buffers[shape][:size].to(self.device, non_blocking=True)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        if self.on_gpu:
            torch.cuda.empty_cache()
