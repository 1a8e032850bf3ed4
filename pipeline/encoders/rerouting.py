"""Running any network's linear layers and convolutions through oneDNN, without changing the network.

torch gives fp32 matrix products to MKL, which reaches half of an AMD processor's peak, and packs the weights each time.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from vqa_pipe.pipeline.encoders.resnet import onednn

_GELU_SLOPE, _GELU_CUBIC = torch.tensor(math.sqrt(8 / math.pi)), 0.044715 * math.sqrt(8 / math.pi)


class ThroughOneDNN(TorchFunctionMode):
    """Inside it, those layers multiply in `dtype`. All else stays in fp32, which loses less than autocast does.

    One instance serves any number of threads, and keeps the packed weights.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype, self._layers = dtype, dict[tuple[int, int], onednn.PackedLinear]()
        self._routes: dict[Any, Callable[..., Any]] = {
            functional.linear: self._linear,
            torch.conv2d: self._convolution,
            torch.conv3d: self._convolution,
            functional.gelu: self._gelu,
            functional.multi_head_attention_forward: self._attention,
        }

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        route = self._routes.get(function)
        return route(function, *args, **kwargs or {}) if route else function(*args, **kwargs or {})

    def _linear(self, usual: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not isinstance(weight, nn.Parameter) or not isinstance(bias, nn.Parameter | None):  # made anew at each call
            return usual(input, weight, bias)
        if (key := (id(weight), id(bias))) not in self._layers:
            self._layers[key] = onednn.PackedLinear(weight, bias, self._dtype)
        return self._layers[key](input)

    def _convolution(
        self, usual: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None, *geometry: Any, **named: Any
    ) -> Tensor:
        if named or len(geometry) < 4 or not all(isinstance(each, tuple) for each in geometry[:3]):
            return usual(x, weight, bias, *geometry, **named)
        stride, padding, dilation, groups = geometry
        dtype = self._dtype if x.shape[1] > 3 else x.dtype  # bf16 cannot hold a picture's 256 levels
        bias = None if bias is None else bias.to(dtype)
        return torch.mkldnn_convolution(x.to(dtype), weight.to(dtype), bias, padding, stride, dilation, groups).float()

    def _gelu(self, usual: Any, input: Tensor, approximate: str = "none") -> Tensor:
        """The same function by way of the sigmoid, which torch computes several times faster than tanh."""
        if approximate != "tanh":
            return usual(input)
        return torch.addcmul(_GELU_SLOPE, input, input, value=_GELU_CUBIC).mul_(input).sigmoid_().mul_(input)

    def _attention(self, usual: Any, *args: Any, **named: Any) -> Any:
        """Given transposed inputs, `nn.MultiheadAttention` copies its weights once for every token."""
        whole = {id(each): each.contiguous() for each in args[:3]}
        return usual(*(whole[id(each)] for each in args[:3]), *args[3:], **named)
