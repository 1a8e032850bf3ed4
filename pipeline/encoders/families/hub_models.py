"""Image and video models of transformers, from the Hugging Face Hub or from a folder."""

from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.hub import model_folder, revision_of
from vqa_pipe.pipeline.core.records import Preprocess
from vqa_pipe.pipeline.encoders.encoder import Encoder
from vqa_pipe.pipeline.encoders.pretrained import is_image_text, load_model, loading, model_class, read_config, title

if TYPE_CHECKING:
    from torch import Tensor, nn

_STRIDES = {"videomae": 4, "vjepa2": 4}  # the video models that are known, with the stride of their Kinetics recipes
_UNUSED_LAYERS = ("pooler.", "embeddings.mask_token", "predictor.")


class HubModel(Encoder):
    """Its features are an image-text model's shared space, a video model's mean token, or else the pooled output."""

    def __init__(self, name: str, pooled: bool = True) -> None:
        self._name, self._pooled, self._folder = name, pooled, model_folder(name, weights=False)
        self._config = config = read_config(self._folder)
        self._class, self.revision = model_class(config), revision_of(self._folder)
        if config.model_type in _STRIDES:
            self.window = getattr(config, "num_frames", None) or config.frames_per_clip
            self.window_stride = _STRIDES[config.model_type]
        elif not is_image_text(self._class) and getattr(self._class, "main_input_name", None) != "pixel_values":
            raise self._refusal("is not a model of images or videos")
        elif hasattr(getattr(config, "vision_config", config), "num_frames"):
            raise self._refusal("is a video model, and of those only VideoMAE and V-JEPA 2 are known")
        elif getattr(config, "mask_ratio", 0):
            raise self._refusal("hides random parts of each picture")
        self.projected = self.text_tower = pooled and is_image_text(self._class)

    def _refusal(self, why: str) -> InputError:
        return InputError(f"--backbone {title(self._folder)} {why} (its type is {self._config.model_type})")

    @cached_property
    def preprocess(self) -> Preprocess:  # type: ignore[override]
        from vqa_pipe.pipeline.encoders.processors import learn_preprocess

        return learn_preprocess(self._folder, is_video=bool(self.window))

    @cached_property
    def width(self) -> int:  # type: ignore[override]
        from vqa_pipe.pipeline.encoders.layers import Readout, output_shape

        def build() -> "nn.Module":
            return Readout(self._class(self._config), partial(self._read, has_pooler=True))

        input_shape = (3, *([self.window] if self.window else []), self.preprocess.crop, self.preprocess.crop)
        with loading(self._folder):
            shape = output_shape(build, input_shape)
        if len(shape) != (1 if self._pooled else 3):
            raise self._refusal("has no pooled output" if self._pooled else "has no feature map")
        return shape[0]

    def published_weights(self) -> Path:
        return model_folder(self._name)

    def network(self, weights: Path) -> "nn.Module":
        from vqa_pipe.pipeline.encoders.layers import Readout

        if not weights.is_dir():
            raise InputError(f"--weights {weights} is a file, and for {self._name} it must be the model's whole folder")
        model, missing = load_model(weights, optional=_UNUSED_LAYERS)
        if is_image_text(model):
            model.text_model = None
        has_pooler = not any(key.startswith("pooler.") for key in missing)
        return Readout(model, partial(self._read, has_pooler=has_pooler))

    def spatial(self) -> "HubModel":
        return HubModel(self._name, pooled=False)

    def _read(self, model: Any, pixels: "Tensor", has_pooler: bool) -> "Tensor":
        from vqa_pipe.pipeline.encoders.layers import token_map

        if self.window:
            options = {"skip_predictor": True} if hasattr(model, "predictor") else {}
            tokens = model(pixels.transpose(1, 2), **options).last_hidden_state
            return tokens.mean(1) if self._pooled else token_map(tokens, pixels.shape[-1] // self._config.patch_size)
        output = model.get_image_features(pixel_values=pixels) if is_image_text(model) else model(pixel_values=pixels)
        last = output.last_hidden_state
        if not self._pooled:
            return token_map(last) if last.ndim == 3 else last
        if not has_pooler:  # a classifier is published without that layer, and reads the class token
            return last[:, 0]
        return last if getattr(output, "pooler_output", None) is None else output.pooler_output.flatten(1)


def find(name: str) -> HubModel | None:
    return HubModel(name) if "/" in name and not name.startswith("timm/") else None
