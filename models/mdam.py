"""MDAM: Kim, Choi, Kim and Zhang, "Multimodal Dual Attention Memory for Video Story Question
Answering", ECCV 2018. Equation numbers are the paper's; docs/models.md has our readings.

What does not depend on the question is computed once per story. Our additions are the `blind`
variant, `frame_width` and `match_options`; the paper's recipe uses none of them.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vqa_pipe.models.batch import MATCH_FLAGS, OWN_FLAGS, Batch, Output, Sentences, SequenceLayout
from vqa_pipe.models.layers import Standardize, WordVectors, masked_softmax
from vqa_pipe.models.spec import (
    AnswerKind,
    Depth,
    Fraction,
    LearningRate,
    ModelSpec,
    Phase,
    Published,
    Recipe,
    Shapes,
    Size,
    described,
)

# The inputs of each variant.
VARIANTS = {
    "full": ("frames", "captions"),
    "mul-fusion": ("frames", "captions"),
    "frame-only": ("frames",),
    "caption-only": ("captions",),
    "early-fusion": ("frames", "captions"),
    "no-self-attn": ("frames", "captions"),
    "blind": (),
}
WINDOWS = (1, 2, 3, 4)
_OVERLAP_GAIN = 100  # three weights must move far, at a learning rate that suits millions of others


@dataclass(frozen=True)
class MDAMConfig:
    features: int = 2048
    variant: str = "full"
    width: int = 512
    frame_width: int = 0  # project frames to this width first; 0 leaves them as they are
    heads: int = 8  # h; each has width / heads dimensions
    attention_layers: int = 2  # L_attn
    fusion_layers: int = 1  # L_m
    positions: int = 100  # M
    dropout: float = 0.0
    match_options: bool = False


class Convolutions(nn.Module):
    """Eq. 2-4 and 9-10: filters of 1 to 4 rows that start at every row, then ReLU and max."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.filters = nn.ModuleList(nn.Linear(size * channels, width // len(WINDOWS)) for size in WINDOWS)

    def responses(self, x: Tensor, layout: SequenceLayout) -> Tensor:
        windows = layout.windows(x, max(WINDOWS))
        pairs = zip(WINDOWS, self.filters, strict=True)
        return torch.cat([linear(windows[:, :size].flatten(1)) for size, linear in pairs], 1)

    def last_channels(self, count: int) -> Tensor:
        """[4 * count, width]: what a window's last `count` channels add to the responses."""
        weights = [
            F.pad(weight.unflatten(1, (size, -1))[..., -count:], (0, 0, 0, max(WINDOWS) - size))
            for size, weight in zip(WINDOWS, list(self.parameters())[::2], strict=True)
        ]
        return torch.cat(weights).flatten(1).T

    def forward(self, x: Tensor, layout: SequenceLayout) -> Tensor:
        return layout.max_relu(self.responses(x, layout))


class SentenceEncoder(nn.Module):
    """Section 3.1: one vector for each caption, question and option."""

    def __init__(self, words: WordVectors, config: MDAMConfig) -> None:
        super().__init__()
        self.words = words
        self.positions = nn.Parameter(torch.empty(config.positions, words.width))
        self.convolutions = Convolutions(words.width + OWN_FLAGS + MATCH_FLAGS, config.width)
        self.dropout = nn.Dropout(config.dropout)

    def embed(self, sentences: Sentences, flags: Tensor) -> Tensor:
        position = sentences.words.position.clamp(max=len(self.positions) - 1)
        vectors = self.words(sentences.ids) + self.positions.index_select(0, position)  # Eq. 1
        return torch.cat([self.dropout(vectors), flags.to(vectors.dtype)], 1)

    def forward(self, sentences: Sentences, matched: bool = True) -> Tensor:
        flags = sentences.flags
        if not matched:
            flags = F.pad(flags[:, :OWN_FLAGS], (0, MATCH_FLAGS))
        return self.convolutions(self.embed(sentences, flags), sentences.words)

    def captions(self, captions: Sentences, matches: Tensor, slots: Tensor) -> Tensor:
        """Eq. 2 for the captions of `slots`. A convolution is linear, so the words go through it
        once, and only the match flags once for each question."""
        shared = self.convolutions.responses(self.embed(captions, captions.flags), captions.words)
        words, rows = captions.words.select(slots)
        flags = words.windows(matches.to(shared.dtype), max(WINDOWS)).flatten(1)
        weights = self.convolutions.last_channels(MATCH_FLAGS).to(shared.dtype)
        return words.max_relu(shared.index_select(0, words.send(rows)).addmm_(flags, weights))


def _widened(x: Tensor) -> Tensor:
    """At the paper's learning rate, attention scores can pass fp16's largest number."""
    return x.float() if x.dtype == torch.float16 else x


class AttentionLayer(nn.Module):
    """Fig. 3 and Eq. 5-8. The projected keys serve as the values."""

    def __init__(self, pivot_width: int, key_width: int, config: MDAMConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.scale = (config.width // config.heads) ** -0.5
        self.pivot = nn.Linear(pivot_width, config.width, bias=False)
        self.key = nn.Linear(key_width, config.width, bias=False)
        self.output = nn.Linear(config.width, key_width, bias=False)
        self.attention_norm = nn.LayerNorm(key_width)
        self.inner = nn.Linear(key_width, 2 * key_width)
        self.outer = nn.Linear(2 * key_width, key_width)
        self.forward_norm = nn.LayerNorm(key_width)
        self.dropout = nn.Dropout(config.dropout)

    def split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1))

    def update(self, x: Tensor, heads: Tensor) -> Tensor:
        x = self.attention_norm(x + self.dropout(self.output(heads.flatten(1))))  # Eq. 7
        return self.forward_norm(x + self.dropout(self.outer(self.inner(x).relu_())))  # Eq. 8


class SelfAttention(AttentionLayer):
    """Section 3.2: every slot is a pivot."""

    def forward(self, x: Tensor, slots: SequenceLayout) -> tuple[Tensor, Tensor]:
        pivots, keys = self.split(slots.pad(self.pivot(x))), self.split(slots.pad(self.key(x)))
        with torch.autocast(x.device.type, enabled=False):
            scores = torch.einsum("bphd,bkhd->bhpk", _widened(pivots) * self.scale, _widened(keys))
        weights = masked_softmax(scores, slots.mask[:, None, None], -1)
        heads = slots.unpad(torch.einsum("bhpk,bkhd->bphd", weights, keys))
        return self.update(x, heads), weights * slots.mask[:, None, :, None]


class QuestionAttention(AttentionLayer):
    """Section 3.3: the question is the one pivot, and the weighted keys are not summed."""

    def forward(self, x: Tensor, slots: SequenceLayout, question: Tensor, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        keys = self.key(x)
        if rows is not None:
            x, keys = x.index_select(0, rows), keys.index_select(0, rows)
        keys = self.split(slots.pad(keys))
        scores = (keys * self.split(_widened(self.pivot(question)) * self.scale)[:, None]).sum(-1)
        weights = masked_softmax(scores, slots.mask[..., None], 1)
        return self.update(x, slots.unpad(weights[..., None] * keys)), weights.transpose(1, 2)


class Branch(nn.Module):
    """Both attentions and the aggregation, over one modality."""

    def __init__(self, width: int, config: MDAMConfig) -> None:
        super().__init__()
        depth = config.attention_layers
        self.self_attention = nn.ModuleList(
            SelfAttention(width, width, config) for _ in range(0 if config.variant == "no-self-attn" else depth)
        )
        self.question_attention = nn.ModuleList(QuestionAttention(config.width, width, config) for _ in range(depth))
        self.aggregate = Convolutions(width, config.width)

    def forward(
        self, x: Tensor, slots: SequenceLayout, question: Tensor, story: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`x` holds a sequence for each question, or, given `story`, one for each story."""
        among_slots, by_question, rows = [], [], None
        for layer in self.self_attention:
            x, weights = layer(x, slots)
            among_slots.append(weights if story is None else weights[slots.send(story)])
        if story is not None:
            slots, rows = slots.select(story)
            rows = slots.send(rows)
        for layer in self.question_attention:
            x, weights = layer(x, slots, question, rows)
            by_question.append(weights)
            rows = None
        maps = {"": by_question, "_self": among_slots}
        stacked = {name: torch.stack(layers, 1).detach() for name, layers in maps.items() if layers}
        return self.aggregate(x, slots), stacked  # Eq. 9-10


class ResidualBlock(nn.Module):
    """One step of Eq. 12: H W_q + F(H, x), with F as in Eq. 13."""

    def __init__(self, x_width: int, width: int) -> None:
        super().__init__()
        self.shortcut = nn.Linear(width, width, bias=False)
        self.gate = nn.Linear(width, width, bias=False)
        self.first = nn.Linear(x_width, width, bias=False)
        self.second = nn.Linear(width, width, bias=False)

    def forward(self, h: Tensor, x: Tensor) -> Tensor:
        return self.shortcut(h) + self.gate(h).tanh() * self.second(self.first(x).tanh()).tanh()


class ResidualFusion(nn.ModuleList):
    """Eq. 12: H(q, x) after L_m blocks."""

    def __init__(self, x_width: int, config: MDAMConfig) -> None:
        super().__init__(ResidualBlock(x_width, config.width) for _ in range(config.fusion_layers))

    def forward(self, h: Tensor, x: Tensor) -> Tensor:
        for block in self:
            h = block(h, x)
        return h


class OptionMatch(nn.Module):
    """Our addition to an option's score: how much of it a caption repeats, and how its words go with the captions'."""

    def __init__(self, word_width: int) -> None:
        super().__init__()
        self.overlap = nn.Parameter(torch.zeros(3))
        self.relation = nn.Parameter(torch.zeros(word_width, word_width))

    def forward(self, batch: Batch, words: WordVectors) -> Tensor:
        assert batch.cues is not None and batch.options is not None
        cues, options = batch.cues.text, batch.options
        said = batch.cues.stories.mean(cues.words.mean(words(cues.ids))) @ self.relation
        offered = batch.choices.pad(options.words.mean(words(options.ids)))
        related = (offered * said[batch.slots.send(batch.story), None]).sum(2)
        asked, repeated = batch.cues.overlaps[:, :1], batch.cues.overlaps[:, 1:]
        both = asked[..., :1] * repeated[..., 1:]  # in a caption that has the question's rare words too
        scores = related + _OVERLAP_GAIN * (torch.cat([repeated, both], 3).amax(2) * self.overlap).sum(2)
        # Half of the training questions go without it, or the rest of the model would lean on it and stop learning.
        return scores * (torch.rand_like(scores[:, :1]) < 0.5) if self.training else scores


class MDAM(nn.Module):
    """Scores each option of each question.

    The attention maps are named for their input: `frames`, `captions`, or `fused` under early
    fusion. `frames` is [questions, layers, heads, slots], the attention by the question, and
    `frames_self` is [questions, layers, heads, slots, slots].
    """

    def __init__(self, config: MDAMConfig, words: WordVectors) -> None:
        super().__init__()
        self.config, self.variant, self.inputs = config, config.variant, VARIANTS[config.variant]
        width, frame_width = config.width, config.frame_width or config.features
        self.sentences = SentenceEncoder(words, config)
        if "frames" in self.inputs:
            self.standardize = Standardize(config.features)
            self.narrow = nn.Linear(config.features, frame_width) if config.frame_width else nn.Identity()
        if self.variant == "early-fusion":
            self.early_fusion = ResidualFusion(frame_width, config)
            self.streams = nn.ModuleDict({"fused": Branch(width, config)})
        else:
            widths = {"frames": frame_width, "captions": width}
            self.streams = nn.ModuleDict({s: Branch(widths[s], config) for s in self.inputs})
            if self.variant != "mul-fusion":
                self.fusion = nn.ModuleDict({s: ResidualFusion(width, config) for s in self.inputs})
            self.output = nn.Linear(width * max(1, len(self.inputs)), width, bias=False)
        self.score = nn.Linear(2 * width, 1)
        self.dropout = nn.Dropout(config.dropout)
        self._xavier()
        self.match = OptionMatch(words.width) if config.match_options and "captions" in self.inputs else None

    def _xavier(self) -> None:
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2 and parameter is not self.sentences.words.learned:  # those stand in for GloVe
                nn.init.xavier_uniform_(parameter)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, batch: Batch) -> Output:
        assert batch.options is not None
        question = self.sentences(batch.questions, matched="captions" in self.inputs)  # Eq. 3
        options = self.sentences(batch.options)  # Eq. 4

        summaries: dict[str, Tensor] = {}
        attention: dict[str, Tensor] = {}
        for name, (x, slots, story) in self._memories(batch).items():
            summaries[name], maps = self.streams[name](x, slots, question, story)
            attention |= {name + kind: weights for kind, weights in maps.items()}

        o = self._fuse(question, summaries).index_select(0, batch.choices.owner)
        scores = self.score(torch.cat([o * options, o + options], 1))  # Eq. 14-15
        scores = batch.choices.pad(scores[:, 0], -torch.inf)
        if self.match and batch.cues:
            scores = scores + self.match(batch, self.sentences.words)
        return Output(scores, attention)

    def _memories(self, batch: Batch) -> dict[str, tuple[Tensor, SequenceLayout, Tensor | None]]:
        """Each branch's input: frames for each story, captions for each question."""
        memories: dict[str, tuple[Tensor, SequenceLayout, Tensor | None]] = {}
        if "frames" in self.inputs:
            frames = self.narrow(self.standardize(batch.frames))
            memories["frames"] = (frames, batch.slots, batch.story)
        if "captions" in self.inputs:
            assert batch.captions is not None and batch.matches is not None
            slots, rows = batch.slots.select(batch.story)
            captions = self.sentences.captions(batch.captions, batch.matches, rows)
            if self.variant == "early-fusion":
                fused = self.early_fusion(captions, frames.index_select(0, slots.send(rows)))
                return {"fused": (fused, slots, None)}
            memories["captions"] = (captions, slots, None)
        return memories

    def _fuse(self, question: Tensor, summaries: dict[str, Tensor]) -> Tensor:
        """Eq. 11."""
        if self.variant == "early-fusion":
            return summaries["fused"]
        if self.variant == "mul-fusion":
            joint = [question * x for x in summaries.values()]
        else:
            joint = [self.fusion[name](question, x) for name, x in summaries.items()]
        return self.output(self.dropout(torch.cat(joint or [question], 1))).tanh()


class MDAMRecipe(Recipe, frozen=True, kw_only=True, tag="mdam"):
    hinge_share: Annotated[Fraction, described("MDAM: the share of the epochs in the second phase.")]
    hinge_learning_rate: Annotated[LearningRate, described("MDAM: the second phase's rate.")]
    heads: Annotated[Depth, described("Attention heads.")]
    attention_layers: Annotated[Depth, described("MDAM: L_attn.")]
    fusion_layers: Annotated[Depth, described("MDAM: L_m.")]
    positions: Annotated[Size, described("MDAM: M, the word positions.")]
    frame_width: Annotated[
        int, msgspec.Meta(ge=0, le=16_384), described("MDAM: project frames to this width; 0 does not.")
    ] = 0
    match_options: Annotated[bool, described("MDAM: also score how much of an option a caption repeats.")] = False

    def reads(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        return (*inputs, "cues") if self.match_options and "captions" in inputs else inputs

    def __post_init__(self) -> None:
        if self.width % 4 or self.width % self.heads:
            raise ValueError(f"--width {self.width} must be a multiple of 4 and of --heads {self.heads}")


def _build(recipe: MDAMRecipe, shapes: Shapes, words: WordVectors) -> MDAM:
    return MDAM(msgspec.convert(msgspec.structs.asdict(recipe) | {"features": shapes.features}, MDAMConfig), words)


def _phases(recipe: MDAMRecipe, kind: AnswerKind) -> list[Phase]:
    end = recipe.epochs + 1
    switch = end - math.floor(recipe.epochs * recipe.hinge_share)
    return [
        Phase("cross-entropy", recipe.learning_rate, range(1, switch)),
        Phase("categorical-hinge", recipe.hinge_learning_rate, range(switch, end)),
    ]


def _attention(maps: dict[str, Tensor], option: int) -> dict[str, Tensor]:
    """The last layer's attention by the question, averaged over its heads."""
    return {name: weights[0, -1].mean(0) for name, weights in maps.items() if not name.endswith("_self")}


_PAPER_FRAMES = {"backbone": "resnet152", "sampling": "midpoints"}
SPEC = ModelSpec(
    recipe=MDAMRecipe,
    paper={
        **{"width": 512, "word_width": 300, "heads": 8, "attention_layers": 2, "fusion_layers": 1},
        **{"story_length": 20, "positions": 100, "optimizer": "adam", "batch_size": 16, "epochs": 160},
        **{"learning_rate": 0.01, "hinge_learning_rate": 0.0001},
        # The paper does not give the rest.
        **{"hinge_share": 0.5, "dropout": 0.1, "story": "merge", "group_size": 1, "schedule": "constant"},
        **{"clip": 0, "standardize": False},
    },
    default={
        **{"epochs": 20, "learning_rate": 0.0001, "hinge_learning_rate": 0.00001, "hinge_share": 0.25},
        **{"schedule": "cosine", "group_size": 8, "standardize": True, "patience": 5, "match_options": True},
    },
    variants=VARIANTS,
    answer_kinds=("choice",),
    build=_build,
    phases=_phases,
    attention=_attention,
    # Section 4.2 and Fig. 5.
    ablations={variant: {"variant": variant} for variant in VARIANTS}
    | {
        f"full-attn{attention}-fusion{fusion}": {"attention_layers": attention, "fusion_layers": fusion}
        for attention in (1, 2, 3)
        for fusion in (1, 2, 3)
        if (attention, fusion) != (2, 1)
    },
    published={
        "pororoqa": Published(
            _PAPER_FRAMES,
            "glove.6B",
            "on test episodes of its own choice, which it does not list",
            [({}, 0.489), ({"variant": "no-self-attn"}, 0.473), ({"variant": "early-fusion"}, 0.461)],
        ),
        "movieqa": Published(
            _PAPER_FRAMES,
            "glove.6B",
            "on the benchmark's hidden test labels; the paper trains an ensemble of 20",
            [({}, 0.4141)],
        ),
    },
    architecture=(
        "width",
        "frame_width",
        "match_options",
        "heads",
        "attention_layers",
        "fusion_layers",
        "story_length",
    ),
    preference=2,
)
