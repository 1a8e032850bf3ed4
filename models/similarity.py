"""A model that needs no training: each option's text against the frames, in an image-text model's shared space."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vqa_pipe.models.batch import Batch, Output
from vqa_pipe.models.layers import masked_softmax
from vqa_pipe.models.spec import ModelSpec, Recipe, Shapes

SCALE = 100  # from cosines to logits; CLIP and SigLIP both learn about this


def cosines(batch: Batch, shapes: Shapes) -> Tensor:
    """[questions, options, slots]: the cosine of each option to each frame, averaged over the image-text streams."""
    assert batch.frames is not None and batch.options is not None and batch.options.vectors is not None
    with torch.autocast(batch.frames.device.type, enabled=False):  # the options differ in the third decimal place
        frames, options = (
            torch.cat([F.normalize(rows[:, pair[side]].float()) for pair in shapes.shared], 1)
            for side, rows in enumerate((batch.frames, batch.options.vectors))
        )
        stories = batch.slots.pad(frames)[batch.slots.send(batch.story)]
        return batch.choices.pad(options) @ stories.mT / len(shapes.shared)


def similarity_scores(batch: Batch, shapes: Shapes) -> Output:
    """The mean over the frames. The attention map `frames` shows which of them are most like each option."""
    logits, shown = SCALE * cosines(batch, shapes), batch.slots.mask[batch.slots.send(batch.story)][:, None]
    scores = (logits.sum(2) / shown.sum(2)).masked_fill(~batch.choices.mask, -torch.inf)
    return Output(scores, {"frames": masked_softmax(logits, shown, 2)})


class Similarity(nn.Module):
    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self._shapes = shapes

    def forward(self, batch: Batch) -> Output:
        return similarity_scores(batch, self._shapes)


class SimilarityRecipe(Recipe, frozen=True, kw_only=True, tag="similarity"):
    """Only the settings that choose a story's slots have any effect."""


SPEC = ModelSpec(
    recipe=SimilarityRecipe,
    paper={
        **{"story": "all", "story_length": 64, "batch_size": 128, "epochs": 1, "group_size": 1, "precision": "fp32"},
        **{"optimizer": "adam", "learning_rate": 1.0, "schedule": "constant", "clip": 0, "dropout": 0},
        **{"width": 1, "word_width": 1, "standardize": False},
    },
    variants={"full": ("frames",)},
    answer_kinds=("choice",),
    build=lambda recipe, shapes, words: Similarity(shapes),
    attention=lambda maps, option: {"frames": maps["frames"][0, option]},
    reads_sentences=True,
    learns=False,
)
