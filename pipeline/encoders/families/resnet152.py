"""The default encoder: torchvision's ResNet-152 with its IMAGENET1K_V1 weights, at pool5."""

from pathlib import Path
from typing import TYPE_CHECKING

from vqa_pipe.pipeline.core.records import Preprocess
from vqa_pipe.pipeline.encoders.encoder import Encoder
from vqa_pipe.pipeline.encoders.weights import load_weights, read_weights, torchvision_weights

if TYPE_CHECKING:
    from torch import nn

NAME = "resnet152"
URL = "https://download.pytorch.org/models/resnet152-394f9c45.pth"


class ResNet152(Encoder):
    preprocess = Preprocess(256, 224, "bilinear", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), squash=False)
    width = 2048

    def __init__(self, pooled: bool = True) -> None:
        self._pooled = pooled

    def published_weights(self) -> Path:
        return torchvision_weights(URL)

    def network(self, weights: Path) -> "nn.Module":
        from vqa_pipe.pipeline.encoders.resnet.plain import ResNet

        complaint = f"{weights} does not hold weights of {NAME}"
        return load_weights(ResNet(self._pooled), read_weights(weights), ["fc"], complaint)

    def spatial(self) -> "ResNet152":
        return ResNet152(pooled=False)


def find(name: str) -> ResNet152 | None:
    return ResNet152() if name == NAME else None
