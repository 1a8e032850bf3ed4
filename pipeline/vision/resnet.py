"""A ResNet rebuilt for inference: batch norm folded away, channels last, and a choice of arithmetic for each block."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

from vqa_pipe.pipeline.vision import onednn, winograd

_PLAIN_MODULES = {
    *("ResNet", "Sequential", "BasicBlock", "Bottleneck", "Conv2d", "BatchNorm2d", "ReLU", "MaxPool2d"),
    *("Identity", "AdaptiveAvgPool2d", "SelectAdaptivePool2d", "Flatten"),
}


def is_plain_resnet(network: Any) -> bool:
    """torchvision's ResNets, and those of timm's that are built in the same way."""
    return (
        type(network).__name__ == "ResNet"
        and all(type(module).__name__ in _PLAIN_MODULES for module in network.modules())
        and isinstance(network.conv1, nn.Conv2d)
        and isinstance(network.maxpool, nn.MaxPool2d)
        and all(block.downsample is None or len(block.downsample) == 2 for block in _blocks(network))
    )


def _blocks(network: Any) -> list[Any]:
    return [*network.layer1, *network.layer2, *network.layer3, *network.layer4]


class PortableConv:
    """What `onednn.FusedConv` does, on any device."""

    def __init__(self, conv: nn.Conv2d, weight: Tensor, bias: Tensor, input_shape: list[int]) -> None:
        weight = weight.contiguous(memory_format=torch.channels_last)
        self._arguments: Any = (weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)

    def __call__(self, x: Tensor, relu: bool = True, residual: Tensor | None = None) -> Tensor:
        y = functional.conv2d(x, *self._arguments)
        y = y if residual is None else y.add_(residual)
        return y.relu_() if relu else y


def _kernel(conv: nn.Conv2d, side: int, device: torch.device, dtype: torch.dtype) -> Callable[..., Any]:
    if device.type != "cpu" or not onednn.available():
        return PortableConv
    if dtype == torch.float32:
        return winograd.WinogradConv if winograd.pays() and winograd.suits(conv, side) else onednn.FusedConv
    return onednn.FusedConv if dtype == torch.bfloat16 and onednn.has_bf16() else PortableConv


class FoldedResNet:
    """The stem and the first `fp32_blocks` blocks compute in fp32, and the rest in `dtype`."""

    def __init__(
        self, network: Any, batch: int, side: int, device: torch.device, dtype: torch.dtype, fp32_blocks: int
    ) -> None:
        def fold(conv: nn.Conv2d, norm: Any, side: int, dtype: torch.dtype) -> Callable[..., Tensor]:
            statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
            weight, bias = (
                part.data.to(device, dtype) for part in fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
            )
            return _kernel(conv, side, device, dtype)(conv, weight, bias, [batch, conv.in_channels, side, side])

        self._stem_dtype = torch.float32 if fp32_blocks else dtype
        self._stem, self._pool = fold(network.conv1, network.bn1, side, self._stem_dtype), network.maxpool
        self._blocks = []
        side = -(-side // 4)
        for number, block in enumerate(_blocks(network)):
            block_dtype = torch.float32 if number < fp32_blocks else dtype
            shortcut = block.downsample and fold(block.downsample[0], block.downsample[1], side, block_dtype)
            convs = []
            for depth in (1, 2, 3):
                if conv := getattr(block, f"conv{depth}", None):
                    convs.append(fold(conv, getattr(block, f"bn{depth}"), side, block_dtype))
                    side = -(-side // conv.stride[0])
            self._blocks.append((block_dtype, shortcut, convs))

    def __call__(self, x: Tensor) -> Tensor:
        x = self._pool(self._stem(x.to(self._stem_dtype)))
        for dtype, shortcut, (*convs, last) in self._blocks:
            x = y = x.to(dtype)
            for conv in convs:
                y = conv(y)
            x = last(y, residual=shortcut(x, relu=False) if shortcut else x)
        return x.mean((2, 3), dtype=torch.float32)
