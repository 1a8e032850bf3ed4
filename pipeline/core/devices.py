"""Choosing a device that works. Importing this module does not import torch."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from vqa_pipe.pipeline.core.context import task_context
from vqa_pipe.pipeline.core.errors import InputError, cause

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)
_fp32_lock = threading.Lock()
_fp32_users: list[ExitStack] = []
# Only torch's own allocator raises `OutOfMemoryError`. cuDNN finds no engine when none has room for its workspace.
_OUT_OF_MEMORY = (
    *("out of memory", "can't allocate memory", "_alloc_failed", "_allocation_failed"),
    *("unable to find an engine", "unable to find a valid cudnn algorithm"),
)


def choose_device(name: str) -> "torch.device":
    """The device that --device names, once it has run a kernel. Only `auto` may settle for the CPU."""
    import torch

    rank = task_context().worker_rank
    if rank is not None and name in ("auto", "cuda") and torch.cuda.device_count():
        name = f"cuda:{rank % torch.cuda.device_count()}"  # a worker that has a GPU never falls back to the CPU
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
        with warnings.catch_warnings(action="ignore"):  # torch's warnings are long, and repeat the error below
            device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
            torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        if is_out_of_memory(error):
            raise InputError(f"--device {name}: the GPU has no free memory; choose another") from None
        raise unusable(name, cause(error)[:120]) from None
    return device


def unusable(name: str, reason: str) -> InputError:
    import torch

    return InputError(
        f"--device {name}: there is a GPU, but torch {torch.__version__} cannot use it ({reason}). "
        "Install a build of torch that suits the GPU and its driver; for a CUDA 12 driver or a V100, that is "
        "`pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu126`"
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
    if device == "cpu":
        return [device]
    import torch

    names = device.replace(" ", "").split(",")
    if device == "auto" and torch.cuda.device_count() > 1 and torch.cuda.is_available():
        names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if len(names) == 1:
        return [str(choose_device(names[0]))]
    for name in (name for name in names if name != "cpu"):
        _gpu_index(name)
        if not torch.cuda.is_available():
            raise unusable(name, "CUDA does not start")
    return names


def start_thread(device: "torch.device") -> None:
    """Point a new thread at its GPU. It would otherwise take memory on GPU 0."""
    import torch

    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)


@contextmanager
def true_fp32() -> Iterator[None]:
    """Keep cuDNN from computing fp32 convolutions and LSTMs in TF32, which has 10 bits of precision and not 23.

    torch has one such setting for the whole process, so it is put back when the last thread leaves.
    """
    import torch

    cudnn: Any = torch.backends.cudnn
    with _fp32_lock:
        _fp32_users.append(undo := ExitStack())
        for operator in (cudnn.conv, cudnn.rnn):
            undo.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
            operator.fp32_precision = "ieee"
    try:
        yield
    finally:
        with _fp32_lock:
            _fp32_users.pop().close()  # the last thread to leave restores what the first one found


def is_out_of_memory(error: BaseException) -> bool:
    import torch

    message = str(error).lower()
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in message for sign in _OUT_OF_MEMORY)
