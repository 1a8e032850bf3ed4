"""The papers' own figures, from a manifest's `[training.published]`."""

from typing import Any

import msgspec
from msgspec import Struct

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.training.recipe import Recipe, resolve_recipe

_GLOVE_WIDTH = 300
# The settings that make a model the paper's, however it was trained.
_SHAPE = ("width", "frame_width", "heads", "attention_layers", "fusion_layers", "segments", "story_length")


class Published(Struct, frozen=True, forbid_unknown_fields=True):
    frames: dict[str, Any]  # the frame settings that the paper used
    word_vectors: str
    note: str
    figures: list[dict[str, Any]]  # each a `score`, and the settings that it was reached with


def published(store: Store, recipe: Recipe) -> dict[str, Any] | None:
    """The paper's test figure, if features, word vectors and model are the paper's."""
    try:
        table = msgspec.convert(store.training.get("published"), Published | None)
    except msgspec.ValidationError as error:
        raise InputError(f"the manifest's [training.published]: {error}") from None
    frames = msgspec.to_builtins(store.root.settings)
    if table is None or frames is None or frames["weights_file"] or table.word_vectors not in store.text().word_vectors:
        return None
    vectors = store.text().vectors
    if not table.frames.items() <= frames.items() or vectors is None or vectors.shape[1] != _GLOVE_WIDTH:
        return None
    ours = msgspec.to_builtins(recipe)
    paper = msgspec.to_builtins(resolve_recipe(store.training, recipe.model, "paper", {"task": recipe.task}))
    for figure in table.figures:
        wanted = {name: paper[name] for name in (*_SHAPE, "variant") if name in paper} | figure
        score = wanted.pop("score", None)
        if wanted.items() <= ours.items():
            return {"score": score, "note": table.note}
    return None
