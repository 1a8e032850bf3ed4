"""A plain ResNet as bare convolutions, with batch norm folded into them."""

from typing import Any, NamedTuple

from torch import Tensor, nn

_PLAIN_MODULES = {
    *("ResNet", "Sequential", "BasicBlock", "Bottleneck", "Conv2d", "BatchNorm2d", "ReLU", "MaxPool2d"),
    *("Identity", "AdaptiveAvgPool2d", "SelectAdaptivePool2d", "Flatten"),
}


class Folded(NamedTuple):
    conv: nn.Conv2d  # for its geometry
    weight: Tensor
    bias: Tensor
    input_shape: list[int]


def is_plain_resnet(network: Any) -> bool:
    """torchvision's ResNets, and those of timm's that are built in the same way."""
    return (
        type(network).__name__ == "ResNet"
        and all(type(module).__name__ in _PLAIN_MODULES for module in network.modules())
        and isinstance(network.conv1, nn.Conv2d)
        and isinstance(network.maxpool, nn.MaxPool2d)
        and all(block.downsample is None or len(block.downsample) == 2 for block, _ in blocks_of(network, 0))
    )


def blocks_of(network: Any, side: int) -> list[tuple[Any, int]]:
    """Each residual block with the side of its input, for pictures of this side."""
    blocks, side = [], -(-side // 4)
    for block in (*network.layer1, *network.layer2, *network.layer3, *network.layer4):
        blocks.append((block, side))
        side = -(-side // max(conv.stride[0] for conv, _ in _main_path(block)))
    return blocks


def _main_path(block: Any) -> list[tuple[nn.Conv2d, Any]]:
    return [(getattr(block, f"conv{n}"), getattr(block, f"bn{n}")) for n in "123" if hasattr(block, f"conv{n}")]


def fold(conv: nn.Conv2d, norm: Any, batch: int, side: int) -> Folded:
    statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
    weight, bias = nn.utils.fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
    return Folded(conv, weight.data, bias.data, [batch, conv.in_channels, side, side])


def fold_block(block: Any, batch: int, side: int) -> tuple[Folded | None, list[Folded]]:
    """The shortcut's convolution, if it has one, and those of the main path."""
    shortcut, path = block.downsample and fold(block.downsample[0], block.downsample[1], batch, side), []
    for conv, norm in _main_path(block):
        path.append(fold(conv, norm, batch, side))
        side = -(-side // conv.stride[0])
    return shortcut, path
