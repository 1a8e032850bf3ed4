"""A plain ResNet as bare convolutions, with batch norm folded into them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_PLAIN_MODULES = {
    *("ResNet", "Sequential", "BasicBlock", "Bottleneck", "Conv2d", "BatchNorm2d", "ReLU", "MaxPool2d"),
    *("Identity", "AdaptiveAvgPool2d", "SelectAdaptivePool2d", "Flatten"),
}


class Folded(NamedTuple):
    conv: nn.Conv2d  # for its geometry
    weight: Tensor
    bias: Tensor
    input_shape: list[int]


FoldedBlock = tuple[Folded | None, list[Folded]]  # the shortcut's convolution, if it has one, and the main path's


class PortableConv:
    """What `onednn.FusedConv` does, on any device."""

    def __init__(self, conv: nn.Conv2d, weight: Tensor, bias: Tensor, input_shape: list[int]) -> None:
        weight = weight.contiguous(memory_format=torch.channels_last)
        self._arguments: Any = (weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)

    def __call__(self, x: Tensor, relu: bool = True, residual: Tensor | None = None) -> Tensor:
        y = functional.conv2d(x, *self._arguments)
        y = y if residual is None else y.add_(residual)
        return y.relu_() if relu else y


def is_plain_resnet(network: Any) -> bool:
    """Whether it is one of torchvision's ResNets, or one of timm's that is built in the same way."""
    return (
        type(network).__name__ == "ResNet"
        and all(type(module).__name__ in _PLAIN_MODULES for module in network.modules())
        and isinstance(network.conv1, nn.Conv2d)
        and isinstance(network.maxpool, nn.MaxPool2d)
        and all(block.downsample is None or len(block.downsample) == 2 for block in _blocks(network))
    )


def _blocks(network: Any) -> list[Any]:
    return [*network.layer1, *network.layer2, *network.layer3, *network.layer4]


def fold(conv: nn.Conv2d, norm: Any, batch: int, side: int) -> Folded:
    statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
    weight, bias = nn.utils.fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
    return Folded(conv, weight.data, bias.data, [batch, conv.in_channels, side, side])


def block_folders(network: Any, batch: int, side: int) -> list[Callable[[], FoldedBlock]]:
    """A call that folds each residual block, for pictures of this side. Folding takes time, so threads share it."""

    def fold_block(shortcut: Any, path: list[tuple[nn.Conv2d, Any, int, int]]) -> FoldedBlock:
        return shortcut and fold(shortcut[0], shortcut[1], *path[0][2:]), [fold(*layer) for layer in path]

    folders: list[Callable[[], FoldedBlock]] = []
    side = -(-side // 4)  # the stem halves it twice
    for block in _blocks(network):
        path = []
        for number in (number for number in "123" if hasattr(block, f"conv{number}")):
            path.append((conv := getattr(block, f"conv{number}"), getattr(block, f"bn{number}"), batch, side))
            side = -(-side // conv.stride[0])
        folders.append(partial(fold_block, block.downsample, path))
    return folders
