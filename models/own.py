"""A user's own `torch.nn.Module`, which takes plain padded tensors and gives scores."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vqa_pipe.models.batch import Batch, Output, Sentences
from vqa_pipe.models.layers import Standardize, WordVectors
from vqa_pipe.models.spec import ModelSpec, Recipe, Shapes


class OwnRecipe(Recipe, frozen=True, kw_only=True, tag="own"):
    """A run holds only the class's name and a hash of its file, so opening a run cannot make it import anything."""

    network: str
    code: str

    @property
    def title(self) -> str:
        return self.network


class OwnShapes(NamedTuple):
    features: int
    vocabulary: int
    outputs: int  # the classes; 1 for a count or a choice
    slots: int | None  # of a clip, if the first stream takes a fixed number of steps
    word_vectors: int
    sentence_vectors: int  # 0 if the store has none
    width: int  # --width and --dropout, for the model to use or not
    dropout: float


class PaddedBatch:
    """Each tensor is made when it is first read, and is None where there is nothing to put in it.

    Id 0 is padding, and id 1 is any word that training did not have. Padded vectors are zeros.
    """

    def __init__(self, batch: Batch, model: "OwnModel") -> None:
        self._batch, self._model, self._story = batch, model, batch.slots.send(batch.story)

    @cached_property
    def frames(self) -> Tensor:
        """[questions, slots, features]; all zeros in the variant `blind`."""
        if self._batch.frames is None:
            return torch.zeros(*self.frames_mask.shape, self._model.shapes.features, device=self._story.device)
        return self._batch.slots.pad(self._model.standardize(self._batch.frames))[self._story]

    @cached_property
    def frames_mask(self) -> Tensor:
        if self._batch.frames is None:
            return torch.ones(len(self._story), self._model.shapes.slots or 1, device=self._story.device).bool()
        return self._batch.slots.mask[self._story]

    @cached_property
    def frame_times(self) -> Tensor:
        times = self._batch.times
        return self.frames_mask * 0.0 if times is None else self._batch.slots.pad(times)[self._story]

    @cached_property
    def options_mask(self) -> Tensor | None:
        return self._batch.choices.mask if self._batch.options else None

    @cached_property
    def captions_mask(self) -> Tensor | None:
        return self._batch.cues.stories.mask[self._story] if self._batch.cues else None

    @cached_property
    def caption_times(self) -> Tensor | None:
        return self._for_each_question("caption", self._batch.cues.times) if self._batch.cues else None

    def __getattr__(self, name: str) -> Tensor | None:
        """`question`, `option` or `caption`, and then `_ids`, `_word_vectors` or `_sentence_vectors`."""
        text, _, form = name.partition("_")
        if text not in ("question", "option", "caption") or form not in ("ids", "word_vectors", "sentence_vectors"):
            raise AttributeError(f"a batch has no {name}")
        batch = self._batch
        texts = {"question": batch.questions, "option": batch.options, "caption": batch.cues and batch.cues.text}
        rows = self._rows(sentences, form) if (sentences := texts[text]) else None
        self.__dict__[name] = None if rows is None else self._for_each_question(text, rows)
        return self.__dict__[name]

    def _rows(self, sentences: Sentences, form: str) -> Tensor | None:
        if form == "sentence_vectors":
            return None if sentences.vectors is None else sentences.vectors.float()
        if form == "word_vectors":
            return sentences.words.pad(self._model.words(sentences.ids))
        ids = sentences.ids + 1  # another store may have brought words that the model has no row for
        return sentences.words.pad(ids.where(ids < self._model.shapes.vocabulary, 1))

    def _for_each_question(self, text: str, rows: Tensor) -> Tensor:
        if text == "caption" and self._batch.cues:
            return self._batch.cues.stories.pad(rows)[self._story]
        return self._batch.choices.pad(rows) if text == "option" else rows


class WrongScores(ValueError):
    """The user's model has returned something other than its scores."""


class OwnModel(nn.Module):
    def __init__(self, recipe: OwnRecipe, shapes: Shapes, words: WordVectors) -> None:
        super().__init__()
        sizes = shapes.features, 1 + len(words.learned) + len(words.pretrained), shapes.classes or 1
        self.shapes = OwnShapes(*sizes, shapes.slots, words.width, shapes.sentences, recipe.width, recipe.dropout)
        self.words, self.standardize = words, Standardize(shapes.features)
        self.network = shapes.network(self.shapes)

    def forward(self, batch: Batch) -> Output:
        scores = self.network(PaddedBatch(batch, self))
        wanted = [len(batch.story), batch.choices.longest if batch.options else self.shapes.outputs]
        if (found := list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__) != wanted:
            meaning = "[questions, options]" if batch.options else "[questions, shapes.outputs]"
            raise WrongScores(
                f"{type(self.network).__name__} returned {found}, and its scores must be {meaning}, here {wanted}"
            )
        return Output(scores.masked_fill(~batch.choices.mask, -torch.inf) if batch.options else scores, {})


SPEC = ModelSpec(
    recipe=OwnRecipe,
    paper={
        **{"epochs": 30, "batch_size": 32, "group_size": 1, "story": "all", "story_length": 64, "precision": "fp32"},
        **{"optimizer": "adam", "learning_rate": 0.001, "schedule": "cosine", "clip": 1.0, "dropout": 0.1},
        **{"width": 128, "word_width": 128, "standardize": False},
    },
    default={"patience": 8},
    variants={"full": ("frames", "cues"), "frame-only": ("frames",), "blind": ()},
    answer_kinds=("choice", "count", "word"),
    build=OwnModel,
    reads_sentences=True,
)
