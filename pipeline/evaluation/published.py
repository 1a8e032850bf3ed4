"""The papers' own scores, for runs that can be compared with them."""

import msgspec

from vqa_pipe.models.spec import Recipe
from vqa_pipe.pipeline.evaluation.scores import PaperScore
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.training.recipe import MODELS, resolve_recipe

_GLOVE_WIDTH = 300


def published(store: Store, recipe: Recipe) -> PaperScore | None:
    """The paper's test score, if features, word vectors and model are the paper's."""
    spec, text, stream = MODELS[recipe.model], store.stored_text, store.stream(recipe.streams[0])
    table = spec.published.get(str(store.training.get("benchmark", store.dataset)))
    if table is None or len(recipe.streams) > 1 or not stream.metadata or stream.settings.weights_file:
        return None
    if table.word_vectors not in text.word_vectors or text.vectors is None or text.vectors.shape[1] != _GLOVE_WIDTH:
        return None
    if not table.frames.items() <= msgspec.to_builtins(stream.settings).items():
        return None
    paper = resolve_recipe(store.training, recipe.model, "paper", {"task": recipe.task})
    for changes, score in table.scores:
        wanted = {name: getattr(paper, name) for name in (*spec.architecture, "variant")} | dict(changes)
        if all(getattr(recipe, name) == value for name, value in wanted.items()):
            return {"score": score, "note": table.note}
    return None
