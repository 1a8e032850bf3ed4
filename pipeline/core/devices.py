"""Choosing a device that works. Importing this module does not import torch."""

import logging
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from vqa_pipe.pipeline.core.errors import InputError, cause

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)
_thread = threading.local()
# Only torch's own allocator raises `OutOfMemoryError`. cuDNN finds no engine when none has room for its workspace.
_OUT_OF_MEMORY = (
    *("out of memory", "can't allocate memory", "_alloc_failed", "_allocation_failed"),
    *("unable to find an engine", "unable to find a valid cudnn algorithm"),
)


def choose_device(name: str) -> "torch.device":
    """The device that --device names, once it has run a kernel. Only `auto` may settle for the CPU."""
    import torch

    assigned = getattr(_thread, "gpu", None)
    if assigned is not None and name in ("auto", "cuda"):
        name = f"cuda:{assigned}"
    if name == "cpu" or (name == "auto" and not torch.cuda.device_count()):
        return torch.device("cpu")
    try:
        return _working_gpu(name)
    except InputError as error:
        if name != "auto":
            raise
        log.warning("%s. Going on with the CPU", error)
        return torch.device("cpu")


def _working_gpu(name: str) -> "torch.device":
    import torch

    index = None if name == "auto" else _gpu_index(name)
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's own are long, and say what the error below does
            device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
            torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        if is_out_of_memory(error):
            raise InputError(f"--device {name}: the GPU has no free memory; choose another") from None
        raise _unusable(name, cause(error)[:120]) from None
    return device


def _unusable(name: str, reason: str) -> InputError:
    import torch

    return InputError(
        f"--device {name}: torch {torch.__version__} sees a GPU but cannot use it ({reason}). Install a build of torch "
        "that suits the GPU and its driver; for a CUDA 12 driver or a V100, that is `pip install --force-reinstall "
        "torch torchvision --index-url https://download.pytorch.org/whl/cu126`"
    )


def _gpu_index(name: str) -> int | None:
    import torch

    kind, _, index = name.partition(":")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise InputError(f"--device {name} is not auto, cpu, cuda or cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"--device {name}: torch sees {torch.cuda.device_count()} GPUs; use --device cpu or auto")
    return int(index) if index else None


def local_devices(device: str) -> list[str]:
    """What --device names: a list with commas, or under `auto` every GPU if there are several.

    Each of several GPUs is tried by its own worker, since a kernel run from here would hold some of its memory.
    """
    import torch

    names = device.replace(" ", "").split(",")
    if device == "auto" and torch.cuda.device_count() > 1 and torch.cuda.is_available():
        names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if len(names) == 1:
        return [str(choose_device(names[0]))]
    for name in (name for name in names if name != "cpu"):
        _gpu_index(name)
        if not torch.cuda.is_available():
            raise _unusable(name, "CUDA does not start")
    return names


def worker_device(devices: Sequence[str]) -> str:
    """The --device for workers that each see only their own of these."""
    return "auto" if "cpu" in devices else "cuda"


@contextmanager
def assigned_gpu(rank: int) -> Iterator[None]:
    """For a cluster's worker: `auto` and `cuda` mean one GPU in this thread, which the CPU never stands in for."""
    import torch

    count = torch.cuda.device_count()
    _thread.gpu = rank % count if count else None
    try:
        yield
    finally:
        del _thread.gpu


def start_thread(device: "torch.device") -> None:
    """A new thread's GPU is number 0, on which streams and pinned memory would then take room."""
    import torch

    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)


@contextmanager
def true_fp32() -> Iterator[None]:
    """By default cuDNN computes fp32 convolutions and LSTMs in TF32, which has 10 bits of precision and not 23."""
    import torch

    cudnn: Any = torch.backends.cudnn
    with ExitStack() as undo:
        for operator in (cudnn.conv, cudnn.rnn):
            undo.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
            operator.fp32_precision = "ieee"
        yield


def is_out_of_memory(error: BaseException) -> bool:
    import torch

    message = str(error).lower()
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in message for sign in _OUT_OF_MEMORY)
