"""The default encoder: torchvision's ResNet-152 with its IMAGENET1K_V1 weights, at pool5."""

from pathlib import Path
from typing import TYPE_CHECKING

from vqa_pipe.pipeline.core.records import Preprocess
from vqa_pipe.pipeline.encoders.weights import load_weights, read_weights

if TYPE_CHECKING:
    from torch import nn

NAME = "resnet152"
URL = "https://download.pytorch.org/models/resnet152-394f9c45.pth"


class ResNet152:
    preprocess = Preprocess(256, 224, "bilinear", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    width = 2048
    projected = False

    def published_weights(self) -> Path:
        import torch.hub

        path = Path(torch.hub.get_dir(), "checkpoints", URL.rpartition("/")[2])
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(URL, str(path), hash_prefix=path.stem.rpartition("-")[2])
        return path

    def network(self, weights: Path) -> "nn.Module":
        from vqa_pipe.pipeline.encoders.resnet.plain import ResNet

        return load_weights(ResNet(), read_weights(weights), ["fc"], f"{weights} does not hold weights of {NAME}")


def find(name: str) -> ResNet152 | None:
    return ResNet152() if name == NAME else None
