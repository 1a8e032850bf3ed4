"""torchvision's video models, with their Kinetics-400 weights, at the layer before the classifier."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from vqa_pipe.pipeline.core.records import Preprocess
from vqa_pipe.pipeline.encoders.encoder import Encoder
from vqa_pipe.pipeline.encoders.weights import load_weights, read_weights, torchvision_weights

if TYPE_CHECKING:
    from torch import Tensor, nn


class _Layout(NamedTuple):
    window: int
    stride: int  # torchvision states a frame rate, and Kinetics has 30 frames a second
    width: int
    classifier: str
    last_map: str


_LAYOUTS = {
    **dict.fromkeys(("r2plus1d_18", "r3d_18", "mc3_18"), _Layout(16, 2, 512, "fc", "layer4")),
    "s3d": _Layout(128, 2, 1024, "classifier", "features"),
    **dict.fromkeys(("mvit_v1_b", "mvit_v2_s"), _Layout(16, 4, 768, "head", "norm")),
    **dict.fromkeys(("swin3d_t", "swin3d_s"), _Layout(32, 2, 768, "head", "norm")),
    "swin3d_b": _Layout(32, 2, 1024, "head", "norm"),
}
_TOKEN_SIDE = 7  # of MViT's last map


class KineticsModel(Encoder):
    def __init__(self, name: str, pooled: bool = True) -> None:
        from torchvision.models import get_model_weights

        self._name, self._pooled, self._layout = name, pooled, _LAYOUTS[name]
        self.window, self.window_stride, self.width = self._layout[:3]
        self._published = get_model_weights(name)["KINETICS400_V1"]
        steps = self._published.transforms()
        height, *width = steps.resize_size
        self.preprocess = Preprocess(
            height,
            steps.crop_size[0],
            steps.interpolation.value,
            tuple(steps.mean),
            tuple(steps.std),
            squash=bool(width),
            squash_width=next(iter(width), None),
            resizer="aliased",
        )

    def published_weights(self) -> Path:
        return torchvision_weights(self._published.url)

    def network(self, weights: Path) -> "nn.Module":
        from torch import nn
        from torchvision.models import get_model

        from vqa_pipe.pipeline.encoders.layers import LayerOutput, Readout

        network, classifier = get_model(self._name), self._layout.classifier
        setattr(network, classifier, nn.Identity())
        load_weights(network, read_weights(weights), [classifier], f"{weights} does not hold weights of {self._name}")
        return network if self._pooled else Readout(LayerOutput(network, self._layout.last_map), self._map_over_time)

    def _map_over_time(self, model: Any, pixels: "Tensor") -> "Tensor":
        from vqa_pipe.pipeline.encoders.layers import token_map

        found = model(pixels)
        if found.ndim == 3:
            return token_map(found, _TOKEN_SIDE)
        return (found if found.shape[1] == self.width else found.movedim(-1, 1)).mean(2)

    def spatial(self) -> "KineticsModel":
        return KineticsModel(self._name, pooled=False)


def find(name: str) -> KineticsModel | None:
    return KineticsModel(name) if name in _LAYOUTS else None
