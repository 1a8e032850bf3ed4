"""The frame settings that a command asks for, and whether a store was made with them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import FrameSettings, Precision
from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.encoders.weights import RESNET152, RESNET152_PREPROCESS, RESNET152_WIDTH, find_weights, sha256
from vqa_pipe.pipeline.extraction.stages import settings_of, stage_fingerprint
from vqa_pipe.pipeline.store.format import StoreMetadata

if TYPE_CHECKING:
    from vqa_pipe.pipeline.encoders.backbone import Backbone

_OPTION_NAMES = {"weights_sha256": "--weights of SHA-256", "preprocess": "preprocessing", "width": "feature width"}


def root_settings(root: StoreMetadata) -> dict[str, Any]:
    return {"dataset": root.dataset} | (asdict(root.settings) if root.settings else {})


def new_root(values: dict[str, Any], weights_file: str | None) -> StoreMetadata:
    settings = FrameSettings(**{name: values[name] for name in values if name != "dataset"}, weights_file=weights_file)
    return StoreMetadata(
        dataset=values["dataset"], settings=settings, parts=f"parts-{stage_fingerprint('write', values)}"
    )


@dataclass
class FrameRequest:
    """The costly settings are worked out only when asked for, so that a run with nothing to do loads no model."""

    manifest: Manifest
    backbone_name: str
    weights_file: Path | None
    precision: Precision

    @cached_property
    def weights(self) -> Path:
        return find_weights(self.backbone_name, self.weights_file)

    @cached_property
    def weights_sha256(self) -> str:
        return sha256(self.weights)

    @cached_property
    def backbone(self) -> "Backbone":
        from vqa_pipe.pipeline.encoders.backbone import load_backbone

        return load_backbone(self.backbone_name, self.weights)

    def take_backbone(self) -> "Backbone":
        """Hand the model over, so that its memory is freed once it has been rebuilt for inference."""
        backbone = self.backbone
        del self.backbone
        return backbone

    def known(self) -> dict[str, Any]:
        """The settings that need no download and no model."""
        return {
            "dataset": self.manifest.name,
            "sampling": self.manifest.sampling,
            "frames": self.manifest.frames if self.manifest.sampling == "uniform" else None,
            "backbone": self.backbone_name,
            "precision": self.precision,
        } | ({"weights_sha256": self.weights_sha256} if self.weights_file else {})

    def root(self) -> StoreMetadata:
        """A new store's description. This fetches the weights."""
        values: dict[str, Any] = self.known() | {"weights_sha256": self.weights_sha256}
        if self.backbone_name == RESNET152:  # a command whose workers are elsewhere then need not import torch
            values |= {"preprocess": RESNET152_PREPROCESS, "width": RESNET152_WIDTH}
        else:
            values |= {"preprocess": self.backbone.preprocess, "width": self.backbone.width}
        return new_root(values, self.weights_file.name if self.weights_file else None)


def differs(url: str, root: StoreMetadata, wanted: dict[str, Any], overwrite: bool) -> bool:
    """Whether the store was made with other settings, which is an error without `overwrite`."""
    stored = root_settings(root)
    for name in settings_of("write"):
        if name in stored and name in wanted and stored[name] != wanted[name]:
            if overwrite:
                return True
            old, new = (
                f"{value[:12]}..." if name == "weights_sha256" else value for value in (stored[name], wanted[name])
            )
            raise InputError(
                f"{url} was made with {_OPTION_NAMES.get(name, f'--{name}')} {old}, not {new}: "
                "give the same, another --out, or --overwrite to replace what it holds"
            )
    return False
