"""oneDNN's fused convolutions. These operators are private to torch, so they are used in this file alone."""

import platform

import torch
from torch import Tensor, nn

from vqa_pipe.pipeline.vision.folding import Folded


def available() -> bool:
    return torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


def has_bf16() -> bool:
    """Whether the processor multiplies bf16 itself. Plain AVX-512 only emulates it, more slowly than fp32."""
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return available() and native and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def has_vnni() -> bool:
    return torch.cpu._is_vnni_supported()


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
            return torch.ops.mkldnn._convolution_pointwise.default(
                x, *self._arguments, "relu" if relu else "none", [], ""
            )
        return torch.ops.mkldnn._convolution_pointwise_.binary(
            residual, x, *self._arguments, "add", 1.0, "relu", [], ""
        )


class QuantisedConv:
    """`FusedConv` on uint8 activations, each a multiple of its tensor's scale. It sums exactly, in int32."""

    def __init__(self, folded: Folded, example: Tensor, scale_in: float, scale_out: float) -> None:
        """`example` is typical input in fp32. The bias makes up for what rounding the weights does to its mean."""
        conv, weight, bias, input_shape = folded
        geometry = (list(conv.stride), list(conv.padding), list(conv.dilation), conv.groups)
        # Without VNNI, pairs of products are added in 16 bits, which weights of 8 bits would overflow.
        scales = weight.abs().amax((1, 2, 3)).clamp_(min=1e-12) / (127 if has_vnni() else 63)
        whole = (weight / scales.view(-1, 1, 1, 1)).round_()
        lost = (weight - whole * scales.view(-1, 1, 1, 1)).sum((2, 3), keepdim=True)
        bias = bias + torch.conv2d(example.mean((0, 2, 3), keepdim=True), lost, groups=conv.groups).flatten()
        packed = torch.ops.onednn.qconv_prepack(whole.to(torch.int8), scales, scale_in, 0, *geometry, input_shape)
        self._before = (scale_in, 0, packed, scales, torch.zeros(len(scales), dtype=torch.int64))
        self._after = (bias, *geometry, scale_out, 0, None)

    def __call__(self, x: Tensor, residual: Tensor | None = None, residual_scale: float = 1) -> Tensor:
        """`residual` is overwritten."""
        if residual is None:
            return torch.ops.onednn.qconv_pointwise.default(x, *self._before, *self._after, "relu", [], "")
        return torch.ops.onednn.qconv2d_pointwise.binary(
            x, *self._before, residual, *self._after, residual_scale, 0, "sum", 1.0, "relu", [], ""
        )
