"""A run's settings: their meanings and limits. Their values are in the manifests."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, get_args, get_type_hints

import msgspec
from msgspec import Meta, Struct

from vqa_pipe.pipeline.core.errors import InputError

Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Size = Annotated[int, Meta(ge=1, le=16_384)]
Depth = Annotated[int, Meta(ge=1, le=64)]
Rate = Annotated[float, Meta(gt=0, le=1e30)]
Share = Annotated[float, Meta(ge=0, lt=1)]
StoryMode = Literal["merge", "even", "first", "all"]


def _help(text: str) -> Meta:
    return Meta(description=text)


class Common(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="model"):
    task: str
    variant: str = "full"
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    epochs: Annotated[Count, _help("Passes over the training questions.")]
    batch_size: Annotated[Count, _help("Questions in a step.")]
    group_size: Annotated[
        Count, _help("Questions of one story that share a batch, and its work; 1 is a plain shuffle.")
    ]
    optimizer: Annotated[Literal["adam", "adamax"], _help("The optimiser.")]
    learning_rate: Annotated[Rate, _help("The first phase's rate.")]
    schedule: Annotated[Literal["constant", "cosine"], _help("The rate within a phase; cosine warms up first.")]
    clip: Annotated[float, Meta(ge=0, le=1e30), _help("The largest gradient norm; 0 does not clip.")]
    dropout: Annotated[Share, _help("The share of activations dropped.")]
    width: Annotated[Size, _help("Hidden width.")]
    word_width: Annotated[Size, _help("Width of word vectors, where the store has none.")]
    standardize: Annotated[bool, _help("Centre and scale frame features by the training clips.")]
    story: Annotated[StoryMode, _help("How a long story is cut down to --story-length slots.")]
    story_length: Annotated[Count, _help("The most slots in a story.")]
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], _help("auto is mixed where that is faster.")] = "auto"

    @property
    def model(self) -> str:
        return str(self.__struct_config__.tag)


class MDAMRecipe(Common, frozen=True, kw_only=True, tag="mdam"):
    hinge_share: Annotated[Share, _help("MDAM: the share of the epochs in the second phase.")]
    hinge_learning_rate: Annotated[Rate, _help("MDAM: the second phase's rate.")]
    heads: Annotated[Depth, _help("MDAM: attention heads.")]
    attention_layers: Annotated[Depth, _help("MDAM: L_attn.")]
    fusion_layers: Annotated[Depth, _help("MDAM: L_m.")]
    positions: Annotated[Size, _help("MDAM: M, the word positions.")]
    frame_width: Annotated[int, Meta(ge=0, le=16_384), _help("MDAM: project frames to this width; 0 does not.")] = 0

    def __post_init__(self) -> None:
        if self.width % 4 or self.width % self.heads:
            raise ValueError(f"--width {self.width} must be a multiple of 4 and of --heads {self.heads}")


class STARecipe(Common, frozen=True, kw_only=True, tag="sta"):
    segments: Annotated[Depth, _help("STA: N, the segments.")]


Recipe = MDAMRecipe | STARecipe
RECIPES: dict[str, type[Recipe]] = {"mdam": MDAMRecipe, "sta": STARecipe}
# A model's whole recipe is in the manifest of its paper's dataset. Other manifests say only what differs.
_HOME_MANIFESTS = {"mdam": "pororoqa", "sta": "tgif-qa"}
_Layer = Literal["paper", "default"]
_LAYERS: dict[str, tuple[_Layer, ...]] = {"paper": ("paper",), "default": ("paper", "default")}


def settings() -> Iterator[tuple[str, Any, str]]:
    """For each value that a flag can override: its name, its type or a tuple of its choices, and its meaning."""
    hints = get_type_hints(MDAMRecipe, include_extras=True) | get_type_hints(STARecipe, include_extras=True)
    for name, hint in hints.items():
        if get_args(hint) and (meaning := get_args(hint)[-1].description):
            kind = get_args(hint)[0]
            yield name, get_args(kind) or kind, meaning


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def resolve_recipe(training: Mapping[str, Any], model: str, name: str, overrides: Mapping[str, Any]) -> Recipe:
    """The paper's values, then the default recipe's changes, then `overrides`. `training` is a manifest's table."""
    if name not in _LAYERS:
        raise InputError(f"there is no recipe {name!r}: choose from {', '.join(_LAYERS)}")
    for setting in overrides.keys() - set(RECIPES[model].__struct_fields__):
        raise InputError(f"{flag(setting)} is not a setting of {model.upper()}")
    from vqa_pipe.pipeline.datasets.manifest import load_manifest  # too slow for `--help`

    home = load_manifest(_HOME_MANIFESTS[model]).training
    values: dict[str, Any] = {}
    try:
        tables = [msgspec.convert(table.get(model, {}), dict[_Layer, dict]) for table in (home, training)]
        for layer in _LAYERS[name]:
            for table in tables:
                values |= table.get(layer, {})
        return msgspec.convert(values | dict(overrides), RECIPES[model])
    except msgspec.ValidationError as error:
        problem, _, setting = str(error).rstrip("`").partition(" - at `$.")
        if setting in overrides:
            raise InputError(f"{flag(setting)} {overrides[setting]}: {problem}") from None
        where = "" if problem.startswith("--") else f"the manifest's [training.{model}]: "
        raise InputError(f"{where}{error}") from None
