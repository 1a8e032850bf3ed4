"""The models that there are, and a run's recipe: the values of its model's settings."""

from collections.abc import Iterator, Mapping
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any, Literal, get_args, get_type_hints

import msgspec

from vqa_pipe.models.spec import ModelSpec, Recipe
from vqa_pipe.pipeline.core.errors import InputError, flag
from vqa_pipe.pipeline.core.plugins import defined_in_modules

MODELS: dict[str, ModelSpec[Any]] = {spec.name: spec for spec in defined_in_modules("vqa_pipe.models", "SPEC")}
OWN = "own"  # the spec of every model of a user's own
NAMED_MODELS = [name for name in MODELS if name != OWN]
_Layer = Literal["paper", "default"]
_LAYERS: dict[str, tuple[_Layer, ...]] = {"paper": ("paper",), "default": ("paper", "default")}

if TYPE_CHECKING:
    AnyRecipe = Recipe
else:
    AnyRecipe = reduce(or_, (spec.recipe for spec in MODELS.values()))  # msgspec tells them apart by `model`


def model_spec(name: str) -> ModelSpec[Any]:
    if not isinstance(name, str) or name not in MODELS:
        raise InputError(f"there is no model {name!r}: choose from {', '.join(NAMED_MODELS)}, or give FILE.py:CLASS")
    return MODELS[name]


def inputs_of(recipe: Recipe) -> tuple[str, ...]:
    """What its variant reads of a story."""
    variants = MODELS[recipe.model].variants
    if recipe.variant not in variants:
        raise InputError(f"{recipe.model.upper()} has no variant {recipe.variant!r}: choose from {', '.join(variants)}")
    return recipe.reads(variants[recipe.variant])


def reads_dialogue(recipe: Recipe) -> bool:
    return not {"captions", "cues"}.isdisjoint(inputs_of(recipe))


def settings() -> Iterator[tuple[str, Any, str]]:
    """For each value that an option can override: its name, its type or a tuple of its choices, and its meaning."""
    hints = reduce(or_, (get_type_hints(spec.recipe, include_extras=True) for spec in MODELS.values()))
    for name, hint in hints.items():
        if meaning := getattr((get_args(hint) or [None])[-1], "description", None):
            kind = get_args(hint)[0]
            yield name, get_args(kind) or kind, meaning


def resolve_recipe(training: Mapping[str, Any], model: str, name: str, overrides: Mapping[str, Any]) -> Recipe:
    """The paper's values, then the default recipe's changes, then `overrides`.

    `training` is a manifest's table, which may change either recipe.
    """
    spec = model_spec(model)
    if name not in _LAYERS:
        raise InputError(f"there is no recipe {name!r}: choose from {', '.join(_LAYERS)}")
    for setting in overrides.keys() - set(spec.recipe.__struct_fields__):
        raise InputError(f"{flag(setting)} is not a setting of {model.upper()}")
    values: dict[str, Any] = {"spans": training.get("spans", True)}
    try:
        changes = msgspec.convert(training.get(model, {}), dict[_Layer, dict])
        for layer in _LAYERS[name]:
            values |= {**getattr(spec, layer), **changes.get(layer, {})}
        return msgspec.convert(values | dict(overrides), spec.recipe)
    except msgspec.ValidationError as error:
        problem, _, setting = str(error).rstrip("`").partition(" - at `$.")
        if setting in overrides:
            raise InputError(f"{flag(setting)} {overrides[setting]}: {problem}") from None
        where = "" if problem.startswith("--") else f"the manifest's [training.{model}]: "
        raise InputError(f"{where}{error}") from None
