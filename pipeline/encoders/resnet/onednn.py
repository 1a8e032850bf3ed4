"""oneDNN's convolutions and linear layers. These operators are private to torch, so no other file uses them."""

import platform
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from vqa_pipe.pipeline.encoders.resnet.folding import Folded

_TYPICAL_ROWS = 1024


def _holds(probe: Callable[[], object]) -> bool:
    """Any release of torch may rename a private operator or change its arguments."""
    try:
        return bool(probe())
    except Exception:
        return False


@cache
def available(dtype: torch.dtype = torch.float32) -> bool:
    """Whether the operators for this number type run here, and give what a plain convolution does."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return is_x86 and torch.backends.mkldnn.is_available() and _holds(lambda: _matches_plain(dtype))


def _matches_plain(dtype: torch.dtype) -> bool:
    generator, conv = torch.Generator().manual_seed(0), nn.Conv2d(8, 8, 3, padding=1, device="meta")
    weight, bias = (torch.rand(shape, generator=generator) - 0.5 for shape in ((8, 8, 3, 3), (8,)))
    x = torch.randint(64, (1, 8, 6, 6), generator=generator).float().to(memory_format=torch.channels_last)
    plain = torch.conv2d(x, weight, bias, padding=1)
    if dtype == torch.int8:
        quantised, levels = QuantisedConv(Folded(conv, weight, bias, [*x.shape]), x, 1, 2), x.to(torch.uint8)
        found = 2 * torch.stack([quantised(levels), quantised(levels, levels.clone())]).float()
    else:
        fused, values = FusedConv(conv, weight.to(dtype), bias.to(dtype), [*x.shape]), x.to(dtype)
        found = torch.stack([fused(values), fused(values, residual=values.clone())]).float()
    return torch.allclose(found, torch.stack([plain, plain + x]).relu(), atol=0.01 if dtype == torch.float32 else 6)


@cache
def has_linear(dtype: torch.dtype) -> bool:
    """Whether `PackedLinear` runs here, and gives what a plain layer does."""

    def matches() -> bool:
        x, weight = torch.rand(2, 8, 8, generator=torch.Generator().manual_seed(0))
        return torch.allclose(PackedLinear(weight, x[0], dtype)(x), x @ weight.T + x[0], atol=0.1)

    return available() and (dtype == torch.float32 or (dtype == torch.bfloat16 and has_bf16())) and _holds(matches)


def has_bf16() -> bool:
    """Whether the processor multiplies bf16 itself. Plain AVX-512 only emulates it, more slowly than fp32."""
    native = _holds(lambda: torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
    return native and _holds(lambda: torch.ops.mkldnn._is_mkldnn_bf16_supported())


def has_vnni() -> bool:
    return _holds(lambda: torch.cpu._is_vnni_supported())


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer whose weights may change between calls. It has no gradient."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class PackedLinear:
    """A linear layer that takes and gives fp32, and multiplies in `dtype`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self._dtype, self._bias = dtype, None if bias is None else bias.to(dtype)
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), _TYPICAL_ROWS)

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x.to(self._dtype).contiguous(), self._weight, self._bias).float()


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
