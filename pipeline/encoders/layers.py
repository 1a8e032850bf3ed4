"""Small pieces with which the families turn a library's model into a network that gives features."""

import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Readout(nn.Module):
    """A model, with the function that takes features from it."""

    def __init__(self, model: nn.Module, read: Callable[[Any, Any], Tensor]) -> None:
        super().__init__()
        self.model, self._read = model, read

    def forward(self, inputs: Any) -> Tensor:
        return self._read(self.model, inputs)


class LayerOutput(nn.Module):
    """A model that gives what one of its layers gave. torchvision's own tool for this changes MViT's results."""

    def __init__(self, model: nn.Module, layer: str) -> None:
        super().__init__()
        self.model, self._by_thread = model, dict[int, Tensor]()
        model.get_submodule(layer).register_forward_hook(self._keep)

    def _keep(self, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        self._by_thread[threading.get_ident()] = output

    def forward(self, inputs: Tensor) -> Tensor:
        self.model(inputs)
        return self._by_thread.pop(threading.get_ident())


def token_map(tokens: Tensor, side: int | None = None) -> Tensor:
    """[batch, tokens, width] to [batch, width, side, side], without the class and register tokens that come first.

    A video's tokens are averaged over time, and need the `side`.
    """
    side = side or math.isqrt(tokens.shape[1])
    return tokens[:, tokens.shape[1] % side**2 :].unflatten(1, (-1, side, side)).mean(1).permute(0, 3, 1, 2)


def output_shape(build: Callable[[], nn.Module], input_shape: tuple[int, ...]) -> tuple[int, ...]:
    """What the network gives for one input. It is first built without weights, which takes no time and no memory."""

    @torch.no_grad()
    def run(device: str) -> tuple[int, ...]:
        with torch.device(device):
            return tuple(build().eval()(torch.zeros(1, *input_shape)).shape[1:])

    try:
        return run("meta")
    except (NotImplementedError, RuntimeError):  # some models compute with their tensors' values
        return run("cpu")
