"""What extraction needs to know of a model that turns pictures into features. Importing this does not import torch."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.hub import model_folder
from vqa_pipe.pipeline.core.plugins import defined_in_modules
from vqa_pipe.pipeline.core.records import Preprocess

if TYPE_CHECKING:
    from torch import nn

DEFAULT_BACKBONE = "resnet152"


class Encoder(ABC):
    """A module in `families/` adds encoders by defining `find(name: str) -> Encoder | None`."""

    preprocess: Preprocess  # how a picture becomes its input
    width: int  # the number of features in a row
    projected = False  # the features are an image-text model's, in the space that it shares with text
    text_tower = False  # its folder of weights also has the model that puts sentences into that space
    window: int | None = None  # the number of frames that a video model takes
    window_stride: int | None = None  # the step between those, in the recipe that it was published with
    revision: str | None = None  # the commit, for a model on the Hugging Face Hub

    @abstractmethod
    def published_weights(self) -> Path:
        """The file or folder of its authors' weights, downloaded if need be. A store records its hash."""

    @abstractmethod
    def network(self, weights: Path) -> "nn.Module":
        """A network from normalised [batch, 3, crop, crop] to [batch, width], with these weights.

        A video model's takes [batch, 3, window, crop, crop].
        """

    def spatial(self) -> "Encoder | None":
        """For --grid: the encoder whose network gives this one's last feature map, [batch, width, rows, columns]."""
        return None


@dataclass(frozen=True)
class Backbone:
    """A network that is ready to run. Without `preprocess`, it takes a plain list of inputs, such as sentences."""

    network: "nn.Module"
    preprocess: Preprocess | None
    grid: int | None = None
    input_cost: float = 1  # how many pictures one input is worth, which sets the size of a batch


def find_encoder(name: str, weights: Path | None = None, grid: int | None = None) -> Encoder:
    """A folder of weights says itself which model it holds."""
    wanted = str(weights) if weights and weights.is_dir() else name
    found = (find(wanted) for find in defined_in_modules("vqa_pipe.pipeline.encoders.families", "find"))
    if (encoder := next(filter(None, found), None)) is None:
        raise InputError(
            f"--backbone {name} is not known: give {DEFAULT_BACKBONE}, a model of timm such as resnet50.a1_in1k, one "
            "of torchvision such as r2plus1d_18, one on the Hub such as facebook/dinov2-small, a folder, or none"
        )
    if grid and (encoder := encoder.spatial()) is None:
        raise InputError(f"--backbone {name} has no feature map, so it takes no --grid")
    return encoder


def find_weights(name: str, weights: str | os.PathLike[str] | None = None) -> Path:
    """The user's file or folder, or else the published weights. Nothing stands in for weights that cannot be had."""
    if weights is not None:
        if not (os.path.isfile(weights) or os.path.isdir(weights)):
            raise InputError(f"there is no model at {weights}: check --weights and --backbone")
        return model_folder(os.fspath(weights)) if os.path.isdir(weights) else Path(weights).absolute()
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


def load_backbone(name: str, weights: Path, grid: int | None = None) -> Backbone:
    encoder = find_encoder(name, weights, grid)
    network = encoder.network(weights).float().eval().requires_grad_(False)
    return Backbone(network, encoder.preprocess, grid, encoder.window or 1)
