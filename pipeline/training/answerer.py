"""A model with its recipe, vocabulary and frame settings, as a checkpoint holds it."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, starmap
from pathlib import Path

import msgspec
import numpy as np
import torch
import torch.nn.functional as F

from vqa_pipe.models.layers import Standardize, WordVectors
from vqa_pipe.models.own import OwnRecipe
from vqa_pipe.models.spec import OwnModels, Recipe, Shapes
from vqa_pipe.pipeline.core.errors import InputError, cause
from vqa_pipe.pipeline.core.records import SPEECH, FrameSettings, Question
from vqa_pipe.pipeline.store.format import SentenceGroup
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.training.alignment import Alignment
from vqa_pipe.pipeline.training.answers import AnswerSpace
from vqa_pipe.pipeline.training.batches import load, story_batches
from vqa_pipe.pipeline.training.dataset import QuestionDataset
from vqa_pipe.pipeline.training.files import Versioned, read_tensors, write_tensors
from vqa_pipe.pipeline.training.hardware import Hardware
from vqa_pipe.pipeline.training.inputs import sentence_encoders
from vqa_pipe.pipeline.training.own_models import class_for
from vqa_pipe.pipeline.training.recipe import MODELS, AnyRecipe, inputs_of, reads_dialogue
from vqa_pipe.pipeline.training.tasks import Task
from vqa_pipe.pipeline.training.vocabulary import Vocabulary

_STANDARDIZE_STORIES = 512


class CheckpointMetadata(Versioned, frozen=True, kw_only=True):
    """A checkpoint's description of itself."""

    recipe: AnyRecipe
    answers: AnswerSpace
    vocabulary: Vocabulary
    word_vectors: str
    frames: FrameSettings | None  # of the first of the recipe's streams; None if the store held text alone
    joined: tuple[FrameSettings, ...] = ()  # of its other streams
    transcribe: str | None = None  # the model that made cues for the store's clips without subtitles
    sentences: dict[str, SentenceGroup] = msgspec.field(default_factory=dict)  # the encoders whose vectors it is given

    @property
    def streams(self) -> dict[str, FrameSettings]:
        return dict(zip(self.recipe.streams, (self.frames, *self.joined), strict=True)) if self.frames else {}

    def shapes(self, network: type | None) -> Shapes:
        widths = {name: settings.width for name, settings in self.streams.items()}
        slot, sentence = _columns(widths), _columns({name: each.width for name, each in self.sentences.items()})
        return Shapes(
            sum(widths.values()),
            self.answers.kind,
            len(self.answers.classes),
            tuple(widths.values()),
            self.frames.frames if self.frames else None,
            sum(each.width for each in self.sentences.values()),
            tuple((slot[name], sentence[name]) for name, each in self.sentences.items() if each.of_stream),
            network,
        )


def _columns(widths: dict[str, int]) -> dict[str, slice]:
    return dict(zip(widths, starmap(slice, pairwise(accumulate(widths.values(), initial=0))), strict=True))


def check_inputs(store: Store, recipe: Recipe, questions: Sequence[Question]) -> None:
    """Raise unless the store has what this variant reads for these questions."""
    inputs = inputs_of(recipe)
    if not inputs:
        return
    _ = store.selected[0].settings  # a store of text alone has none
    if ("captions" in inputs or inputs == ("cues",)) and not store.text().corpus.clips:
        others = [name for name, own in MODELS[recipe.model].variants.items() if own == ("frames",)]
        raise InputError(
            f"{store.url} has no captions, which {recipe.model.upper()} {recipe.variant} reads: extract it with "
            f"subtitles or --transcribe, or train {f'--variant {others[0]} or ' if others else ''}"
            "a --model that reads frames alone"
        )
    if not MODELS[recipe.model].learns and not any(
        each.of_stream for each in sentence_encoders(store, recipe).values()
    ):
        raise InputError(
            f"{recipe.model} needs an image-text stream with its sentence vectors, and {','.join(recipe.streams)} in "
            f"{store.url} is none: extract one with a --backbone such as google/siglip-base-patch16-224"
        )
    clips = dict.fromkeys(clip for question in questions for clip in question.clips)
    alignment = Alignment(store, "captions" in inputs)
    alignment.check(clips, "frames" in inputs)
    if "cues" in inputs:
        Alignment(store, by_cues=True).check(clips, needs_rows=False)
    for clip in {clip for question in questions if recipe.spans and question.span for clip in question.clips}:
        alignment.cut_times(clip)


class Answerer:
    def __init__(self, metadata: CheckpointMetadata, pretrained: torch.Tensor, network: type | None = None) -> None:
        """`network` is the class of a user's own model."""
        self.metadata, self.recipe, self.answers = metadata, metadata.recipe, metadata.answers
        self.spec, self.inputs = MODELS[self.recipe.model], inputs_of(self.recipe)
        self.words = WordVectors(len(metadata.vocabulary.learned), pretrained)
        shapes, self.network = metadata.shapes(network), network
        widths = shapes.streams
        self.model = self.spec.build(self.recipe, shapes, self.words)
        self._standardizers = [module for module in self.model.modules() if isinstance(module, Standardize)]
        for standardizer in self._standardizers if len(widths) > 1 else ():
            standardizer.divide(widths)

    @classmethod
    def create(cls, store: Store, task: Task, recipe: Recipe, network: type | None = None) -> "Answerer":
        """An untrained model, whose every choice comes from the training split and the seed."""
        assert task.kind is not None
        store, training = store.select(recipe.streams), task.labelled("train")
        text, settings = store.text(), [stream.settings for stream in store.selected if stream.metadata]
        metadata = CheckpointMetadata(
            recipe=recipe,
            answers=AnswerSpace.of(task.kind, training),
            vocabulary=Vocabulary.of(store, training, reads_dialogue(recipe)),
            word_vectors=text.word_vectors,
            frames=next(iter(settings), None),
            joined=tuple(settings[1:]),
            transcribe=store.stream_metadata[SPEECH].model if SPEECH in store.stream_metadata else None,
            sentences=sentence_encoders(store, recipe),
        )
        vectors = torch.empty(0, recipe.word_width)
        if text.vectors is not None:
            vectors = torch.tensor(text.vectors[text.found][: len(metadata.vocabulary.pretrained)])
        torch.manual_seed(recipe.seed)
        answerer = cls(metadata, vectors, network)
        if recipe.standardize and "frames" in answerer.inputs:
            dataset = answerer.dataset(store, training, Hardware.choose("cpu", cache_gb=0))
            stories = list(dict.fromkeys(map(dataset.story_key, training)))
            sample = [dataset.story(*key).frames for key in stories[:: -(-len(stories) // _STANDARDIZE_STORIES)]]
            for standardizer in answerer._standardizers:
                standardizer.fit([frames for frames in sample if frames is not None])
        return answerer

    @classmethod
    def load(cls, path: Path, model: OwnModels = None) -> "Answerer":
        """For a run of a user's own model, `model` must name that."""
        metadata, tensors = read_tensors(path, CheckpointMetadata)
        network = class_for(metadata.recipe, model, path.parent) if isinstance(metadata.recipe, OwnRecipe) else None
        try:
            with torch.random.fork_rng([]):  # quicker than the meta device, which imports torch's compiler
                pretrained = (tensor for name, tensor in tensors.items() if name.endswith("words.pretrained"))
                answerer = cls(metadata, next(pretrained, torch.empty(0, metadata.recipe.word_width)), network)
            answerer.model.eval().load_state_dict(tensors, assign=True)
        except RuntimeError as error:
            problem = f"does not fit {network.__name__} as it is now" if network else "is damaged, or is not vqa-pipe's"
            raise InputError(f"{path} {problem}: {cause(error)}") from None
        return answerer

    def save(self, path: Path) -> None:
        write_tensors(path, self.metadata, self.model.state_dict())

    def adopt(self, store: Store, device: str = "auto") -> Hardware:
        """Get ready to answer on a store that may not be the one trained on, or refuse it."""
        store = store.select(self.recipe.streams)
        for name, ours in self.metadata.streams.items() if "frames" in self.inputs else ():
            if differences := _differences(ours, store.stream(name).settings):
                raise InputError(
                    f"{store.url} was not made as the training store was ({'; '.join(differences[:2])}): "
                    f"extract its stream {name} with the same settings"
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
            streams=self.recipe.streams,
            inputs=self.inputs,
            sentences=[_same_encoder(store, name, each) for name, each in self.metadata.sentences.items()],
            spans=self.recipe.spans,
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
            with hardware.quick_fp32(self.recipe):
                scores = self.model(batch).scores
            parts.append(F.pad(self.answers.predictions(scores), (0, max(0, most_options - scores.shape[1]))))
        return torch.cat(parts).cpu().numpy()[np.concatenate(batches).argsort()]


def _same_encoder(store: Store, name: str, ours: SentenceGroup) -> str:
    """The store's name for the sentence vectors of the model that made ours."""
    for found, each in store.stored_text.metadata.sentences.items():
        if each.model.identity == ours.model.identity:
            return found
    mend = "extract it again" if ours.of_stream else f"extract it with --text-encoder {ours.model.source}"
    raise InputError(f"{store.url} lacks the sentence vectors of {name}, which the run was trained with: {mend}")


def _differences(ours: FrameSettings, theirs: FrameSettings) -> list[str]:
    ignored = {"weights_file", "revision"}  # such names say nothing of the content, and nor does a folder's
    if ours.is_unnamed_import and theirs.is_unnamed_import:
        ignored.add("backbone")
    if ours.is_import and None in (ours.frames, theirs.frames):  # arrays that were imported at their own lengths
        ignored.add("frames")
    wanted, found = msgspec.to_builtins(ours), msgspec.to_builtins(theirs)
    different = (name for name in wanted if wanted[name] != found[name] and name not in ignored)
    return [f"{name} {found[name]}, not {wanted[name]}" for name in different]
