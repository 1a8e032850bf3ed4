"""timm's models, each with its published preprocessing and its pooled output."""

import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.hub import hub_file
from vqa_pipe.pipeline.core.records import Preprocess
from vqa_pipe.pipeline.encoders.weights import load_weights, read_weights

if TYPE_CHECKING:
    from torch import nn


class TimmModel:
    def __init__(self, name: str, config: Any) -> None:
        channels, height, width = config.input_size
        if channels != 3 or height != width or config.crop_mode not in ("center", "squash") or config.crop_pct > 1:
            raise InputError(f"--backbone {name} needs preprocessing other than a resize and a square crop")
        self._name, self._config = name, config
        self.preprocess = Preprocess(
            int(height / config.crop_pct),
            height,
            config.interpolation,
            tuple(map(float, config.mean)),
            tuple(map(float, config.std)),
            config.crop_mode == "squash",
        )

    @cached_property
    def width(self) -> int:
        import torch

        with suppress(NotImplementedError, RuntimeError), torch.device("meta"):  # this makes no weights
            return self._create().head_hidden_size
        return self._create().head_hidden_size  # some models compute with their tensors while they are built

    def published_weights(self) -> Path:
        return Path(hub_file(self._config.hf_hub_id or "", "model.safetensors"))

    def network(self, weights: Path) -> "nn.Module":
        network, state, classifier = self._create(), read_weights(weights), self._config.classifier
        # Many of timm's model files can rename the weights that their authors published.
        rename = getattr(sys.modules[type(network).__module__], "checkpoint_filter_fn", None)
        if rename and state.keys() - network.state_dict().keys():
            with suppress(Exception):  # loading the weights then says what does not fit
                state = rename(dict(state), network)
        classifiers = [classifier] if isinstance(classifier, str) else classifier or []
        return load_weights(network, state, classifiers, f"{weights} does not hold weights of {self._name}")

    def _create(self) -> Any:
        import timm

        return timm.create_model(self._name, num_classes=0)


def find(name: str) -> TimmModel | None:
    import timm

    with suppress(RuntimeError):  # timm knows the model but not its tag
        if ":" not in name and (config := timm.get_pretrained_cfg(name)):
            return TimmModel(name, config)
    return None
