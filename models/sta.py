"""STA: Gao, Zeng, Song, Li, Liu, Mei and Shen, "Structured Two-stream Attention Network for Video
Question Answering", AAAI 2019. Equation numbers are the paper's; docs/models.md has our readings.

Each [question, option] is scored on its own. A clip is encoded once, a question once, and each
option continues from its question's state. The `blind` variant is our addition.
"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from vqa_pipe.models.batch import Batch, Output, SequenceLayout
from vqa_pipe.models.layers import PackedLSTM, Standardize, WordVectors, masked_softmax
from vqa_pipe.models.spec import Depth, ModelSpec, Published, Recipe, Shapes, described, one_phase

# The inputs of each variant.
VARIANTS = {"full": ("frames",), "visual-only": ("frames",), "blind": ()}


@dataclass(frozen=True)
class STAConfig:
    features: int = 2048
    variant: str = "full"
    decoder: str = "choice"  # choice (Eq. 18), count (Eq. 19) or word (Eq. 20)
    classes: int = 0  # of the word decoder
    width: int = 512  # D
    segments: int = 4  # N
    dropout: float = 0.0


@dataclass(frozen=True)
class TextStates:
    """E of Eq. 5 and 8, with the question's part held once for all its options."""

    states: Tensor  # [words, width]: all the questions' words, then all the options'
    questions: SequenceLayout
    options: SequenceLayout | None
    choices: SequenceLayout

    def arrange(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[words, d] -> [questions, words, d] and [questions, options, words, d]."""
        asked, offered = x.split([self.questions.rows, len(x) - self.questions.rows])
        if self.options is None:
            return self.questions.pad(asked), x.new_zeros(len(self.questions), 1, 0, x.shape[1])
        return self.questions.pad(asked), self.choices.pad(self.options.pad(offered))

    def mask(self) -> Tensor:
        """[questions, options, words]: true for the real words of each [question, option]."""
        asked = self.questions.mask[:, None]
        if self.options is None:
            return asked
        offered = self.choices.pad(self.options.mask)
        return torch.cat([asked.expand(-1, offered.shape[1], -1), offered], 2)


class STA(nn.Module):
    """Scores options or classes, or gives an unrounded count.

    The attention maps are `frames`, [questions, options, slots], which sums to 1 in each segment,
    and `words`, [questions, options, slots, words], over the question's words (padded to the
    batch's longest) and then the option's. An open question counts as having one option.
    """

    def __init__(self, config: STAConfig, words: WordVectors) -> None:
        super().__init__()
        self.config, self.inputs, width = config, VARIANTS[config.variant], config.width
        self.words = words
        self.text_lstm = PackedLSTM(words.width, width)
        self.fuse_text = weight_norm(nn.Linear(width, width))
        if self.inputs:
            self.standardize = Standardize(config.features)
            self.video_lstm = PackedLSTM(config.features, width)
            self.project_video = weight_norm(nn.Linear(width, width, bias=False))
            self.project_text = weight_norm(nn.Linear(width, width, bias=False))
            self.fuse_video = weight_norm(nn.Linear(width, width))
        outputs = config.classes if config.decoder == "word" else 1
        self.decoder = weight_norm(nn.Linear(width, outputs, bias=config.decoder != "choice"))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, batch: Batch) -> Output:
        text, summary = self._encode_text(batch)
        attention: dict[str, Tensor] = {}
        gate: Tensor | float = 1.0
        if self.inputs:
            states, _ = self.video_lstm.run(self.standardize(batch.frames), batch.slots)  # Eq. 2
            story = batch.slots.send(batch.story)
            video = batch.slots.pad(states).index_select(0, story)
            shown, words = batch.slots.mask[story], text.mask()[:, :, None]
            affinity = self._affinity(video, text)

            relevance = affinity.masked_fill(~words, -torch.inf).amax(3)
            attention["frames"] = self._softmax_by_segment(relevance, shown)  # Eq. 11
            attended = attention["frames"] @ video  # Eq. 12 and 15
            gate = self.fuse_video(self._drop(attended)).relu()

            if self.config.variant == "full":
                attention["words"] = masked_softmax(affinity, words & shown[:, None, :, None], 3)
                summary = self._attend_text(attention["words"], text)  # Eq. 13-14 and 16

        joint = gate * self.fuse_text(self._drop(summary)).relu()  # Eq. 17
        scores = self.decoder(self._drop(joint)).flatten(1)  # Eq. 18-20
        if self.config.decoder == "choice":
            scores = scores.masked_fill(~batch.choices.mask, -torch.inf)
        return Output(scores, {name: weights.detach() for name, weights in attention.items()})

    def _drop(self, x: Tensor) -> Tensor:
        """Dropout with one mask for all of a question's options, so that it is not what tells them apart."""
        return x * self.dropout(torch.ones_like(x[:, :1]))

    def _encode_text(self, batch: Batch) -> tuple[TextStates, Tensor]:
        """Eq. 4-8: every word's state, and the last one, [questions, options, width]."""
        asked, offered = batch.questions, batch.options
        states, (last, cell) = self.text_lstm.run(self.dropout(self.words(asked.ids)), asked.words)
        if self.config.decoder != "choice":
            return TextStates(states, asked.words, None, batch.choices), last[:, None]
        assert offered is not None
        owner = batch.choices.owner
        start = (last.index_select(0, owner), cell.index_select(0, owner))
        vectors = self.dropout(self.words(offered.ids))
        more, (last, _) = self.text_lstm.run(vectors, offered.words, start)
        text = TextStates(torch.cat([states, more]), asked.words, offered.words, batch.choices)
        return text, batch.choices.pad(last)

    def _affinity(self, video: Tensor, text: TextStates) -> Tensor:
        """Eq. 10, [questions, options, slots, words]. Its two projections are multiplied out into
        the W_s of Eq. 9, which then meets the words alone: they are fewer than the frames."""
        w_s = self.project_video.weight.T @ self.project_text.weight
        asked, offered = text.arrange(F.linear(text.states, w_s))
        by_question = torch.einsum("qtd,qmd->qtm", video, asked)[:, None]
        by_option = torch.einsum("qtd,qomd->qotm", video, offered)
        return torch.cat([by_question.expand(-1, offered.shape[1], -1, -1), by_option], 3)

    def _softmax_by_segment(self, relevance: Tensor, shown: Tensor) -> Tensor:
        """Eq. 3: slot t of T belongs to segment floor(t N / T), which is N or more for padding."""
        count, device = self.config.segments, shown.device
        segment = torch.arange(shown.shape[1], device=device) * count // shown.sum(1, keepdim=True)
        member = segment[:, None] == torch.arange(count, device=device)[:, None]
        return masked_softmax(relevance[:, :, None], member[:, None], 3).sum(2)

    def _attend_text(self, weights: Tensor, text: TextStates) -> Tensor:
        asked, offered = text.arrange(text.states)
        on_asked, on_offered = weights.sum(2).split([asked.shape[1], offered.shape[2]], 2)
        return on_asked @ asked + (on_offered[:, :, None] @ offered)[:, :, 0]


class STARecipe(Recipe, frozen=True, kw_only=True, tag="sta"):
    segments: Annotated[Depth, described("STA: N, the segments.")]


def _build(recipe: STARecipe, shapes: Shapes, words: WordVectors) -> STA:
    sizes = shapes.classes, recipe.width, recipe.segments
    return STA(STAConfig(shapes.features, recipe.variant, shapes.answer_kind, *sizes, recipe.dropout), words)


def _attention(maps: dict[str, Tensor], option: int) -> dict[str, Tensor]:
    """The attention for the chosen option. That to its words is averaged over the slots."""
    return {
        name: weights[0, option].mean(0) if name == "words" else weights[0, option] for name, weights in maps.items()
    }


# Table 2: each task and variant with 1 to 4 segments. The scores of `count` are mean squared errors.
_TGIF_QA_SCORES = {
    ("action", "full"): (0.7194, 0.7216, 0.7238, 0.7234),
    ("action", "visual-only"): (0.7102, 0.7146, 0.7168, 0.7124),
    ("transition", "full"): (0.7867, 0.7884, 0.7896, 0.7903),
    ("transition", "visual-only"): (0.7724, 0.7747, 0.7731, 0.7757),
    ("frameqa", "full"): (0.5601, 0.5592, 0.5652, 0.5664),
    ("frameqa", "visual-only"): (0.5489, 0.5505, 0.555, 0.5547),
    ("count", "full"): (4.26, 4.25, 4.27, 4.25),
    ("count", "visual-only"): (4.32, 4.37, 4.34, 4.33),
}
SPEC = ModelSpec(
    recipe=STARecipe,
    paper={
        **{"width": 512, "word_width": 300, "segments": 4, "story": "all", "story_length": 36},
        **{"optimizer": "adamax", "batch_size": 128, "epochs": 30},
        # The paper does not give the rest.
        **{"learning_rate": 0.002, "clip": 0.25, "dropout": 0.2, "group_size": 1, "schedule": "constant"},
        "standardize": False,
    },
    default={"learning_rate": 0.005, "schedule": "cosine", "group_size": 4, "standardize": True, "patience": 8},
    variants=VARIANTS,
    answer_kinds=("choice", "count", "word"),
    build=_build,
    phases=partial(one_phase, choice_loss="pairwise-hinge"),
    attention=_attention,
    ablations={
        f"{variant}-n{segments}": {"variant": variant, "segments": segments}
        for variant in ("full", "visual-only")
        for segments in (1, 2, 3, 4)
    }
    | {"blind": {"variant": "blind"}},
    published={
        "tgif-qa": Published(
            {"backbone": "resnet152", "sampling": "uniform", "frames": 36},
            "glove.840B",
            "on the published test questions",
            [
                ({"task": task, "variant": variant, "segments": segments}, score)
                for (task, variant), scores in _TGIF_QA_SCORES.items()
                for segments, score in enumerate(scores, 1)
            ],
        )
    },
    architecture=("width", "segments", "story_length"),
    preference=1,
)
