"""A model together with all that it takes to use it: what a checkpoint holds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
import torch.nn.functional as F

from vqa_pipe.models import mdam, sta
from vqa_pipe.models.layers import WordVectors
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import FrameSettings, Question
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.training.answers import AnswerSpace
from vqa_pipe.pipeline.training.batches import load, story_batches
from vqa_pipe.pipeline.training.dataset import QuestionDataset
from vqa_pipe.pipeline.training.files import Versioned, read_tensors, reading, write_tensors
from vqa_pipe.pipeline.training.hardware import Hardware
from vqa_pipe.pipeline.training.recipe import MDAMRecipe, Recipe
from vqa_pipe.pipeline.training.tasks import Task
from vqa_pipe.pipeline.training.vocabulary import Vocabulary

VARIANTS = {"mdam": mdam.VARIANTS, "sta": sta.VARIANTS}
_STANDARDIZE_STORIES = 256


class CheckpointMetadata(Versioned, frozen=True, kw_only=True):
    """A checkpoint's description of itself."""

    recipe: Recipe
    answers: AnswerSpace
    vocabulary: Vocabulary
    word_vectors: str
    frames: FrameSettings | None  # None if the store held text alone
    frames_fingerprint: str


def inputs_of(recipe: Recipe) -> tuple[str, ...]:
    variants = VARIANTS[recipe.model]
    if recipe.variant not in variants:
        raise InputError(f"{recipe.model.upper()} has no variant {recipe.variant!r}: choose from {', '.join(variants)}")
    return variants[recipe.variant]


def check_inputs(store: Store, recipe: Recipe) -> None:
    """Raise unless the store has what this variant reads."""
    inputs = inputs_of(recipe)
    if inputs and store.settings.sampling != "midpoints" and "captions" in inputs:
        raise InputError(
            f"{store.url} has no captions, which MDAM {recipe.variant} reads: "
            "extract with --sampling midpoints, or train with --variant frame-only or --model sta"
        )


class Answerer:
    def __init__(self, metadata: CheckpointMetadata, pretrained: torch.Tensor) -> None:
        self.metadata, self.recipe, self.answers = metadata, metadata.recipe, metadata.answers
        self.words = WordVectors(len(metadata.vocabulary.learned), pretrained)
        settings = msgspec.structs.asdict(metadata.recipe) | {
            "features": metadata.frames.width if metadata.frames else 0
        }
        self.model: mdam.MDAM | sta.STA
        if isinstance(metadata.recipe, MDAMRecipe):
            self.config: mdam.MDAMConfig | sta.STAConfig = msgspec.convert(settings, mdam.MDAMConfig)
            self.model = mdam.MDAM(self.config, self.words)
        else:
            settings |= {"decoder": metadata.answers.kind, "classes": len(metadata.answers.classes)}
            self.config = msgspec.convert(settings, sta.STAConfig)
            self.model = sta.STA(self.config, self.words)

    @classmethod
    def create(cls, store: Store, task: Task, recipe: Recipe) -> "Answerer":
        """An untrained model, whose every choice comes from the training split and the seed."""
        assert task.kind is not None
        text, training = store.text(), task.labelled("train")
        metadata = CheckpointMetadata(
            recipe=recipe,
            answers=AnswerSpace.of(task.kind, training),
            vocabulary=Vocabulary.of(text, training, "captions" in inputs_of(recipe)),
            word_vectors=text.word_vectors,
            frames=store.root.settings,
            frames_fingerprint=store.fingerprint,
        )
        vectors = torch.empty(0, recipe.word_width) if text.vectors is None else torch.tensor(text.vectors[text.found])
        torch.manual_seed(recipe.seed)
        answerer = cls(metadata, vectors)
        if recipe.standardize and "frames" in answerer.model.inputs:
            dataset = answerer.dataset(store, training, Hardware.choose("cpu", cache_gb=0))
            stories = list(dict.fromkeys(question.clips for question in training))
            sample = [dataset.story(clips).frames for clips in stories[:: -(-len(stories) // _STANDARDIZE_STORIES)]]
            answerer.model.standardize.fit(torch.cat([frames for frames in sample if frames is not None]))
        return answerer

    @classmethod
    def load(cls, path: Path) -> "Answerer":
        metadata, tensors = read_tensors(path, CheckpointMetadata)
        with reading(path):
            with torch.random.fork_rng([]):  # quicker than the meta device, which imports torch's compiler
                answerer = cls(metadata, tensors[_pretrained_name(metadata)])
            answerer.model.eval().load_state_dict(tensors, assign=True)
        return answerer

    def save(self, path: Path) -> None:
        write_tensors(path, self.metadata, self.model.state_dict())

    def adopt(self, store: Store, device: str = "auto") -> Hardware:
        """Get ready to answer on a store that may not be the one trained on, or refuse it."""
        check_inputs(store, self.recipe)
        if "frames" in self.model.inputs and self.metadata.frames:
            ours, theirs = _comparable(self.metadata.frames), _comparable(store.settings)
            if differences := [
                f"{name} {theirs[name]}, not {ours[name]}" for name in ours if ours[name] != theirs[name]
            ]:
                raise InputError(
                    f"{store.url} was not made as the training store was ({'; '.join(differences[:2])}): "
                    "extract it with the same settings"
                )
        vocabulary, vectors = self.metadata.vocabulary.extended(self.words.pretrained.cpu().numpy(), store.text())
        self.metadata = msgspec.structs.replace(self.metadata, vocabulary=vocabulary)
        self.words.pretrained = torch.from_numpy(vectors).to(self.words.learned.device)
        return Hardware.choose(device, self.recipe.precision, cache_gb=0)

    def dataset(self, store: Store, questions: Sequence[Question], hardware: Hardware) -> QuestionDataset:
        return QuestionDataset(
            store,
            questions,
            vocabulary=self.metadata.vocabulary,
            inputs=self.model.inputs,
            story=self.recipe.story,
            story_length=self.recipe.story_length,
            cache_bytes=hardware.cache_bytes,
            device=hardware.device,
        )

    @torch.no_grad()
    def predictions(self, dataset: QuestionDataset, hardware: Hardware, first: int = 0) -> np.ndarray:
        """[questions, options or classes or 1] for the dataset's questions from `first` on; see `AnswerSpace`.

        They are computed in fp32, so that a score does not depend on the machine, and rounding makes no ties.
        """
        self.model.to(hardware.device).eval()
        questions = dataset.questions[first:]
        most_options = max(len(question.options) for question in questions)
        batches = story_batches(questions, self.recipe.batch_size)
        parts = []
        for batch, _ in load(dataset, [[first + index for index in batch] for batch in batches]):
            scores = self.model(batch).scores
            parts.append(F.pad(self.answers.predictions(scores), (0, max(0, most_options - scores.shape[1]))))
        return torch.cat(parts).cpu().numpy()[np.concatenate(batches).argsort()]


def _comparable(settings: FrameSettings) -> dict[str, Any]:
    """The name of a file of weights, or of a folder of features, says nothing of what is in it."""
    unnamed = {"backbone": "imported without --features-name"} if settings.is_unnamed_import else {}
    return msgspec.to_builtins(settings) | {"weights_file": None} | unnamed


def _pretrained_name(metadata: CheckpointMetadata) -> str:
    return "sentences.words.pretrained" if metadata.recipe.model == "mdam" else "words.pretrained"
