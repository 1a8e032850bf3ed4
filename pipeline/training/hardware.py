"""Where a model runs, in what arithmetic, and how much it keeps in memory."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch

from vqa_pipe.models.own import OwnRecipe, WrongScores
from vqa_pipe.models.spec import Recipe
from vqa_pipe.pipeline.core.devices import choose_device, is_out_of_memory, true_fp32
from vqa_pipe.pipeline.core.errors import InputError, Stopped
from vqa_pipe.pipeline.core.memory import keeping_large_blocks
from vqa_pipe.pipeline.encoders.resnet.onednn import has_bf16, has_linear
from vqa_pipe.pipeline.training.products import LargeProducts

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_WIDE = 256
_HOST_CACHE_GB = 2  # past this, the operating system's own cache serves nearly as well


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    cache_bytes: int

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto", cache_gb: float | None = None) -> "Hardware":
        chosen = choose_device(device)
        on_gpu = chosen.type == "cuda"
        if precision == "auto":
            # Under autocast cuDNN's LSTM runs in fp16, so a GPU needs loss scaling whatever the rest uses.
            precision = "fp16" if on_gpu else "bf16" if has_bf16() else "fp32"
        if cache_gb is None:
            torch.cuda.empty_cache()  # what an earlier run held is free again
            cache_gb = torch.cuda.mem_get_info(chosen)[0] / 2e9 if on_gpu else _HOST_CACHE_GB
        return cls(chosen, precision, int(cache_gb * 1e9))

    def autocast(self) -> torch.autocast:
        mixed = self.precision != "fp32"
        return torch.autocast(self.device.type, _DTYPES[self.precision] if mixed else None, enabled=mixed)

    def quick_fp32(self, recipe: Recipe) -> AbstractContextManager[object]:
        """The context in which our own models compute fastest in fp32. In a narrow one, no product is worth moving."""
        pays = self.device.type == "cpu" and recipe.width >= _WIDE and not isinstance(recipe, OwnRecipe)
        return LargeProducts() if pays and has_linear(torch.float32) else nullcontext()

    def scaler(self) -> torch.GradScaler:
        needed = self.precision == "fp16" or (self.device.type == "cuda" and self.precision != "fp32")
        return torch.GradScaler(self.device.type, enabled=needed)

    @contextmanager
    def running(self, mend: str = "free some, or give another --device") -> Iterator[None]:
        """Repeatable arithmetic (on a CPU ours already is), and a plain message when memory runs out."""
        try:
            with _repeatable(self.device) if self.device.type == "cuda" else keeping_large_blocks():
                yield
        except WrongScores as error:
            raise InputError(str(error)) from None
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise Stopped(f"{self.device} is out of memory: {mend}") from None


@contextmanager
def _repeatable(gpu: torch.device) -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with torch.cuda.device(gpu), true_fp32():
            yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])
