"""timm's models, each with its published preprocessing and its pooled output."""

import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.hub import hub_file
from vqa_pipe.pipeline.core.records import Preprocess
from vqa_pipe.pipeline.encoders.encoder import Encoder
from vqa_pipe.pipeline.encoders.weights import load_weights, read_weights

if TYPE_CHECKING:
    from torch import Tensor, nn

# timm keeps an image-text model's projection where a classifier would be, and gives its width as the number of classes.
_PROJECTION_WIDTHS = {384, 512, 640, 768, 1024, 1152, 1280}
_TOKEN_OUTPUTS = ("", "soft", "merge")  # the values of `global_pool` that leave several tokens


class TimmModel(Encoder):
    def __init__(self, name: str, config: Any, pooled: bool = True) -> None:
        channels, height, width = config.input_size
        if channels != 3 or height != width or config.crop_mode not in ("center", "squash") or config.crop_pct > 1:
            raise InputError(f"--backbone {name} needs preprocessing other than a resize and a square crop")
        self._name, self._config, self._pooled = name, config, pooled
        self.projected = pooled and config.num_classes in _PROJECTION_WIDTHS
        self.preprocess = Preprocess(
            int(height / config.crop_pct),
            height,
            config.interpolation,
            tuple(map(float, config.mean)),
            tuple(map(float, config.std)),
            config.crop_mode == "squash",
        )

    @cached_property
    def width(self) -> int:  # type: ignore[override]
        import torch

        from vqa_pipe.pipeline.encoders.layers import output_shape

        if not self._pooled:
            return output_shape(lambda: _last_map(self._create()), self._config.input_size)[0]
        try:
            with torch.device("meta"):  # this makes no weights
                network = self._create()
        except (NotImplementedError, RuntimeError):  # some models compute with their tensors while they are built
            network = self._create()
        if getattr(network, "global_pool", None) in _TOKEN_OUTPUTS:
            raise InputError(
                f"--backbone {self._name} gives a sequence of tokens, not one vector for each picture: "
                "give --grid, or choose a model with a pooled output"
            )
        return network.num_classes or network.head_hidden_size

    def spatial(self) -> "TimmModel":
        return TimmModel(self._name, self._config, pooled=False)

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
        load_weights(network, state, classifiers, f"{weights} does not hold weights of {self._name}")
        return network if self._pooled else _last_map(network)

    def _create(self) -> Any:
        import timm

        name = self._name
        if "quickgelu" not in name and any("QuickGELU" in note for note in self._config.notes or ()):
            # These weights were trained with another activation, which timm has in a second architecture.
            name = name.replace("_clip_", "_clip_quickgelu_").partition(".")[0]
        return timm.create_model(name, num_classes=self._config.num_classes if self.projected else 0)


def _last_map(network: Any) -> "nn.Module":
    from vqa_pipe.pipeline.encoders.layers import Readout, token_map
    from vqa_pipe.pipeline.encoders.resnet.folding import is_plain_resnet

    def read(model: Any, pixels: "Tensor") -> "Tensor":
        found = model.forward_features(pixels)
        if found.ndim == 3:
            return token_map(found)
        return found if found.shape[1] == model.num_features else found.permute(0, 3, 1, 2)

    if is_plain_resnet(network):  # left as it is, it can be rebuilt for speed
        network.reset_classifier(0, global_pool="")
        return network
    return Readout(network, read)


def find(name: str) -> TimmModel | None:
    import timm

    name = name.removeprefix("timm/")  # as the Hub lists it
    with suppress(RuntimeError):  # timm knows the model but not its tag
        if ":" not in name and (config := timm.get_pretrained_cfg(name)):
            return TimmModel(name, config)
    return None
