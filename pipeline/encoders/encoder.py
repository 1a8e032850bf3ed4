"""What extraction needs to know of a model that turns pictures into features. Importing this does not import torch."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.plugins import defined_in_modules
from vqa_pipe.pipeline.core.records import Preprocess

if TYPE_CHECKING:
    from torch import nn

DEFAULT_BACKBONE = "resnet152"


class Encoder(Protocol):
    """A module in `families/` adds encoders by defining `find(name: str) -> Encoder | None`."""

    @property
    def preprocess(self) -> Preprocess:
        """How a picture becomes its input."""

    @property
    def width(self) -> int:
        """The number of features for each picture."""

    @property
    def projected(self) -> bool:
        """Whether the features are an image-text model's, projected into the space that it shares with text."""

    def published_weights(self) -> Path:
        """The file of its authors' weights, downloaded if need be. A store records the file's hash."""

    def network(self, weights: Path) -> "nn.Module":
        """A network from normalised [batch, 3, crop, crop] to [batch, width], with the weights in this file."""


@dataclass(frozen=True)
class Backbone:
    """An encoder's network, ready to run."""

    network: "nn.Module"
    preprocess: Preprocess


def find_encoder(name: str) -> Encoder:
    for find in defined_in_modules("vqa_pipe.pipeline.encoders.families", "find"):
        if encoder := find(name):
            return encoder
    raise InputError(f"--backbone {name} is not {DEFAULT_BACKBONE} or a timm model's name, such as resnet50.a1_in1k")


def find_weights(name: str, weights: str | os.PathLike[str] | None = None) -> Path:
    """The user's file, or else the published weights. Nothing ever stands in for weights that cannot be had."""
    if weights is not None:
        if not os.path.isfile(weights):
            raise InputError(f"--weights {weights} is not a file")
        return Path(weights).absolute()
    encoder = find_encoder(name)
    try:
        return encoder.published_weights()
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot get the weights of {name} ({type(error).__name__}): "
            "give them as --weights FILE, or choose another --backbone"
        ) from None


def load_backbone(name: str, weights: Path) -> Backbone:
    encoder = find_encoder(name)
    return Backbone(encoder.network(weights).float().eval().requires_grad_(False), encoder.preprocess)
