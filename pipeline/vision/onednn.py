"""oneDNN's fused convolutions. These operators are private to torch, so they are used in this file alone."""

import platform

import torch
from torch import Tensor, nn


def available() -> bool:
    return torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


def has_bf16() -> bool:
    """Whether the processor multiplies bf16 itself. Plain AVX-512 only emulates it, more slowly than fp32."""
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return available() and native and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


class FusedConv:
    """Convolution, bias, residual and ReLU in one pass over channels-last memory."""

    def __init__(self, conv: nn.Conv2d, weight: Tensor, bias: Tensor, input_shape: list[int]) -> None:
        geometry = (list(conv.padding), list(conv.stride), list(conv.dilation), conv.groups)
        # Weights packed for another shape of input would be packed again on every call.
        packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input_shape)
        self._arguments = (packed, bias, *geometry)

    def __call__(self, x: Tensor, relu: bool = True, residual: Tensor | None = None) -> Tensor:
        """`residual` is overwritten."""
        if residual is None:
            return torch.ops.mkldnn._convolution_pointwise(x, *self._arguments, "relu" if relu else "none", [], "")
        return torch.ops.mkldnn._convolution_pointwise_.binary(
            residual, x, *self._arguments, "add", 1.0, "relu", [], ""
        )
