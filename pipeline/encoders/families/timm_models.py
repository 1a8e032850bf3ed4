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

# timm keeps an image-text model's projection where a classifier would be, and gives its width as the number of classes.
_PROJECTION_WIDTHS = {384, 512, 640, 768, 1024, 1152, 1280}
_TOKEN_OUTPUTS = ("", "soft", "merge")  # the values of `global_pool` that leave several tokens


class TimmModel:
    def __init__(self, name: str, config: Any) -> None:
        channels, height, width = config.input_size
        if channels != 3 or height != width or config.crop_mode not in ("center", "squash") or config.crop_pct > 1:
            raise InputError(f"--backbone {name} needs preprocessing other than a resize and a square crop")
        self._name, self._config = name, config
        self.projected = config.num_classes in _PROJECTION_WIDTHS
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

        try:
            with torch.device("meta"):  # this makes no weights
                network = self._create()
        except (NotImplementedError, RuntimeError):  # some models compute with their tensors while they are built
            network = self._create()
        if getattr(network, "global_pool", None) in _TOKEN_OUTPUTS:
            raise InputError(
                f"--backbone {self._name} gives a sequence of tokens, not one vector for each picture: "
                "choose a model with a pooled output"
            )
        return network.num_classes or network.head_hidden_size

    def published_weights(self) -> Path:
        from huggingface_hub.errors import EntryNotFoundError

        if not (repository := self._config.hf_hub_id):
            where = f"download {self._config.url} and give it" if self._config.url else "give your own"
            raise InputError(f"the weights of {self._name} are not on the Hugging Face Hub: {where} as --weights FILE")
        try:
            return Path(hub_file(repository, "model.safetensors"))
        except EntryNotFoundError:
            return Path(hub_file(repository, "pytorch_model.bin"))

    def network(self, weights: Path) -> "nn.Module":
        network, state = self._create(), read_weights(weights)
        classifier = None if self.projected else self._config.classifier
        # Many of timm's model files can rename the weights that their authors published.
        rename = getattr(sys.modules[type(network).__module__], "checkpoint_filter_fn", None)
        if rename and state.keys() - network.state_dict().keys():
            with suppress(Exception):  # loading the weights then says what does not fit
                state = rename(dict(state), network)
        classifiers = [classifier] if isinstance(classifier, str) else classifier or []
        return load_weights(network, state, classifiers, f"{weights} does not hold weights of {self._name}")

    def _create(self) -> Any:
        import timm

        name = self._name
        if "quickgelu" not in name and any("QuickGELU" in note for note in self._config.notes or ()):
            # These weights were trained with another activation, which timm has in a second architecture.
            name = name.replace("_clip_", "_clip_quickgelu_").partition(".")[0]
        return timm.create_model(name, num_classes=self._config.num_classes if self.projected else 0)


def find(name: str) -> TimmModel | None:
    import timm

    with suppress(RuntimeError):  # timm knows the model but not its tag
        if ":" not in name and (config := timm.get_pretrained_cfg(name)):
            return TimmModel(name, config)
    return None
