"""What training, evaluation and the pages need to know of a model. Importing this does not import torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, NamedTuple, TypeVar

from msgspec import Meta, Struct

if TYPE_CHECKING:
    from torch import Tensor, nn

    from vqa_pipe.models.layers import WordVectors

AnswerKind = Literal["choice", "count", "word"]
OwnModel = str | type  # `file.py:Class`, `package.module:Class`, or the class of a `torch.nn.Module`
OwnModels = OwnModel | Sequence[OwnModel] | None
StoryMode = Literal["merge", "even", "first", "all"]
Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Size = Annotated[int, Meta(ge=1, le=16_384)]
Depth = Annotated[int, Meta(ge=1, le=64)]
LearningRate = Annotated[float, Meta(gt=0, le=1e30)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]


def described(text: str) -> Meta:
    """A recipe's setting with a description becomes an option of `train`, with this as its help."""
    return Meta(description=text)


class Recipe(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="model"):
    """The settings that every model has. A model's own subclass adds more, and its `tag` is the model's name."""

    task: str
    streams: tuple[str, ...] = ("frames",)
    variant: str = "full"
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    epochs: Annotated[Count, described("Passes over the training questions.")]
    batch_size: Annotated[Count, described("Questions in a step.")]
    group_size: Annotated[
        Count, described("Questions of one story that share a batch, and its work; 1 is a plain shuffle.")
    ]
    optimizer: Annotated[Literal["adam", "adamax"], described("The optimiser.")]
    learning_rate: Annotated[LearningRate, described("The first phase's rate.")]
    schedule: Annotated[Literal["constant", "cosine"], described("The rate within a phase; cosine warms up first.")]
    clip: Annotated[float, Meta(ge=0, le=1e30), described("The largest gradient norm; 0 does not clip.")]
    dropout: Annotated[Fraction, described("The share of activations dropped.")]
    width: Annotated[Size, described("Hidden width.")]
    word_width: Annotated[Size, described("Width of word vectors, where the store has none.")]
    standardize: Annotated[bool, described("Centre and scale frame features by the training clips.")]
    story: Annotated[StoryMode, described("How a long story is cut down to --story-length slots.")]
    story_length: Annotated[Count, described("The most slots in a story.")]
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], described("auto is mixed where that is faster.")] = (
        "auto"
    )
    patience: Annotated[
        int, Meta(ge=0, le=1_000_000), described("End a phase after this many epochs with no progress; 0 never does.")
    ] = 0
    spans: Annotated[bool, described("Cut a question's story to its start and end, where it has them.")] = False

    @property
    def model(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def title(self) -> str:
        """The name under which its scores are shown."""
        return self.model

    def reads(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        """What the model reads of a story, given the inputs of its variant."""
        return inputs


R = TypeVar("R", bound=Recipe)


class Shapes(NamedTuple):
    features: int  # of a slot, with all its streams joined
    answer_kind: AnswerKind
    classes: int  # the words that it can answer with; 0 for a choice or a count
    streams: tuple[int, ...] = ()  # the width of each stream in `features`
    slots: int | None = None  # of a clip, if the first stream takes a fixed number of steps
    sentences: int = 0  # the width of a sentence's vectors, with all their encoders joined
    shared: tuple[tuple[slice, slice], ...] = ()  # for each image-text stream, its columns in a slot and in a sentence
    network: Any = None  # the class of a user's own model


class Phase(NamedTuple):
    """Some epochs with one loss. A later phase starts from the best checkpoint so far, with a new optimiser."""

    loss: str  # a name in `training.losses.LOSSES`
    learning_rate: float
    epochs: range  # counted from 1


class Published(NamedTuple):
    """A paper's test scores on one benchmark."""

    frames: Mapping[str, Any]  # the frame settings that it used
    word_vectors: str
    note: str
    scores: Sequence[tuple[Mapping[str, Any], float]]  # each with its settings, where those are not the paper recipe's


def one_phase(recipe: Recipe, kind: AnswerKind, choice_loss: str = "cross-entropy") -> list[Phase]:
    loss = {"choice": choice_loss, "count": "squared-error", "word": "cross-entropy"}[kind]
    return [Phase(loss, recipe.learning_rate, range(1, recipe.epochs + 1))]


@dataclass(frozen=True, kw_only=True)
class ModelSpec(Generic[R]):
    recipe: type[R]
    paper: Mapping[str, Any]  # a value for every setting of the recipe
    default: Mapping[str, Any] = field(default_factory=dict)  # what the default recipe changes
    variants: Mapping[str, tuple[str, ...]]  # `full` is the default. `training.dataset` explains the inputs of each
    answer_kinds: tuple[AnswerKind, ...]
    build: Callable[[R, Shapes, "WordVectors"], "nn.Module"]  # a network from a `Batch` to an `Output`
    phases: Callable[[R, AnswerKind], list[Phase]] = one_phase
    # From the attention maps of a batch of one question, and the option that was chosen, to what the pages draw:
    # weights over the slots under any names, and under `words`, over the words of the question and the option.
    attention: Callable[[dict[str, "Tensor"], int], dict[str, "Tensor"]] = lambda maps, option: {}
    ablations: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # rows of `ablate`; by default, variants
    published: Mapping[str, Published] = field(default_factory=dict)  # by benchmark
    architecture: tuple[str, ...] = ()  # the settings that make it the paper's model, however it was trained
    reads_sentences: bool = False  # it is given the sentence vectors that the store has
    learns: bool = True
    preference: int = 0  # without --model, the suitable model with the highest is trained; 0 is never chosen

    @property
    def name(self) -> str:
        return str(self.recipe.__struct_config__.tag)
