"""ResNet-152's layers under torchvision's names, with their plain forward pass. `FoldedResNet` is the fast one.

torchvision itself would add more than a second to every start, because it imports torch's compiler.
"""

from torch import Tensor, nn

_STAGES = ((3, 64), (8, 128), (36, 256), (3, 512))  # blocks, and their inner width


class Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _layer(channels, width, 1)
        self.conv2, self.bn2 = _layer(width, width, 3, stride)
        self.conv3, self.bn3 = _layer(width, 4 * width, 1)
        self.downsample = None if channels == 4 * width else nn.Sequential(*_layer(channels, 4 * width, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).relu_()
        return self.bn3(self.conv3(y)).add_(self.downsample(x) if self.downsample else x).relu_()


class ResNet(nn.Module):
    def __init__(self, pooled: bool) -> None:
        super().__init__()
        self._pooled, channels = pooled, 64
        self.conv1, self.bn1 = _layer(3, channels, 7, 2)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        for stage, (count, width) in enumerate(_STAGES, 1):
            first = Bottleneck(channels, width, 1 if stage == 1 else 2)
            channels = 4 * width
            rest = (Bottleneck(channels, width, 1) for _ in range(count - 1))
            self.add_module(f"layer{stage}", nn.Sequential(first, *rest))

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.bn1(self.conv1(x)).relu_())
        for stage in range(1, len(_STAGES) + 1):
            x = self.get_submodule(f"layer{stage}")(x)
        return x.mean((2, 3)) if self._pooled else x


def _layer(channels_in: int, channels_out: int, size: int, stride: int = 1) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    conv = nn.Conv2d(channels_in, channels_out, size, stride, size // 2, bias=False, device="meta")
    return conv, nn.BatchNorm2d(channels_out, device="meta")
