"""Our own small transformer, in which frames and cues lie on one timeline. docs/models.md gives the reasons for it.

A story is encoded once. Each [question, option] then attends to it on its own, so no option can see another.
"""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vqa_pipe.models.batch import Batch, Output, Sentences
from vqa_pipe.models.layers import Standardize, WordVectors, masked_softmax
from vqa_pipe.models.similarity import similarity_scores
from vqa_pipe.models.spec import Depth, ModelSpec, Recipe, Shapes, described

VARIANTS = {"full": ("frames", "cues"), "frame-only": ("frames",), "caption-only": ("cues",), "blind": ()}
_WAVES = 16  # the cosines that say where in its story a frame or a cue is
_MOMENTS, _COMPONENTS = 24, 128  # the probe sees a story at this many times, in this many directions
_FITTED_FRAMES = 16384
_DRIFT = 0.13  # changes that take longer than about this share of a story are left to the attention
_CLOCK_WAVES, _CLOCK_ROUNDS, _CLOCK_GAIN, _CLOCK_RIDGE = 12, 8, 300, 0.1
_PROBE_GAIN, _GATE_GAIN = 0.1, 0.3  # the probe learns this much more slowly than the rest
_SCENE_NOISE, _CHANGE_NOISE, _PROBE_NOISE = 0.09, 0.045, 0.27
_OVERLAPS = 4  # two for the question's words, and two for the option's


class TransformerRecipe(Recipe, frozen=True, kw_only=True, tag="transformer"):
    heads: Annotated[Depth, described("Attention heads.")]
    layers: Annotated[Depth, described("Transformer: the layers that encode a story.")]

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"--width {self.width} must be a multiple of --heads {self.heads}")


class Timeline(NamedTuple):
    """Each story's frames, and then its cues."""

    tokens: Tensor
    mask: Tensor
    shares: Tensor  # how far through its story each token is, from 0 to 1
    changes: Tensor | None  # each frame's difference from its story's mean


class Reader(nn.Module):
    """A sentence to a vector: a convolution over its words, and its sentence vectors where the store has some."""

    def __init__(self, words: WordVectors, sentences: int, width: int, dropout: float) -> None:
        super().__init__()
        self.words, self.dropout = words, nn.Dropout(dropout)
        self.convolution, self.norm = nn.Linear(3 * words.width, width), nn.LayerNorm(width)
        self.project = nn.Linear(sentences, width) if sentences else None

    def forward(self, sentences: Sentences) -> Tensor:
        windows = sentences.words.windows(self.dropout(self.words(sentences.ids)), 3)
        read = sentences.words.max_relu(self.convolution(windows.flatten(1))).float()
        if self.project and sentences.vectors is not None:
            vectors = sentences.vectors.float()
            read = read + self.project(self.dropout(F.layer_norm(vectors, vectors.shape[1:])))
        return self.norm(read)


class Course(Standardize):
    """How a story's frames change over `_MOMENTS` moments, in the directions in which training frames change most.

    Where videos follow one script at their own pace, the frames tell how far along each is. A linear clock learns that
    from the training stories, with no labels, and each story is shifted and stretched until it agrees with the clock.
    A clock that can tell nothing hardly favours one shift over another, and so moves little.
    """

    directions: Tensor
    clock: Tensor
    warps: Tensor  # [warps, moments]: the shares of a story at which each would take the moments
    readings: Tensor  # [warps, moments, waves]: what the clock would read at even steps of such a story
    sharpen: Tensor  # [moments, moments]: it takes slow drift out

    def __init__(self, features: int) -> None:
        super().__init__(features)
        self.width, even = min(features, _COMPONENTS), torch.linspace(0, 1, _MOMENTS)
        self.register_buffer("directions", torch.eye(features, self.width))
        self.register_buffer("clock", torch.zeros(self.width, _CLOCK_WAVES))
        shift, stretch = torch.cartesian_prod(torch.linspace(-0.17, 0.17, 17), torch.linspace(0.8, 1.2, 5)).T[..., None]
        readings = _waves(((even - 0.5 - shift) / stretch + 0.5).clamp(0, 1))[..., :_CLOCK_WAVES]
        readings = F.normalize((readings - readings.mean(1, keepdim=True)).flatten(1)).view_as(readings)
        blur = (-0.5 * ((even - even[:, None]) / _DRIFT).square()).softmax(1)
        self.register_buffer("warps", (even - 0.5) * stretch + 0.5 + shift, persistent=False)
        self.register_buffer("readings", readings, persistent=False)
        self.register_buffer("sharpen", torch.eye(_MOMENTS) - blur, persistent=False)

    def fit(self, stories: Sequence[Tensor]) -> None:
        super().fit(stories)
        steps = torch.cat([self(frames).diff(dim=0) for frames in stories])[:_FITTED_FRAMES]
        if len(steps) <= self.width:
            return
        self.directions.copy_(torch.svd_lowrank(steps, self.width, 4)[2])
        changes = [(each := self(frames) @ self.directions) - each.mean(0) for frames in stories]
        courses = torch.cat([self._unmoved(each[None], torch.linspace(0, 1, len(each))[None]) for each in changes])
        rows, readings = courses.flatten(0, 1), self.readings[len(self.warps) // 2].expand(len(courses), -1, -1)
        ridge = rows.T @ rows + _CLOCK_RIDGE * len(rows) * torch.eye(self.width)
        for _ in range(_CLOCK_ROUNDS):
            self.clock.copy_(torch.linalg.solve(ridge, rows.T @ readings.flatten(0, 1)))
            readings = torch.einsum("sw,wmk->smk", self._likely_warps(courses), self.readings)

    def follow(self, changes: Tensor, shares: Tensor) -> Tensor:
        """From [stories, slots, features], at shares that are infinite for padding, to [stories, moments, width]."""
        components = changes @ self.directions
        moments = self._likely_warps(self._unmoved(components, shares)) @ self.warps
        return self._at(components, shares, moments.clamp(0, 1))

    def _unmoved(self, components: Tensor, shares: Tensor) -> Tensor:
        return self._at(components, shares, self.warps[len(self.warps) // 2][None])

    def _at(self, components: Tensor, shares: Tensor, moments: Tensor) -> Tensor:
        near = (1 - (_MOMENTS - 1) * (shares[:, None] - moments[..., None]).abs()).relu()
        course = self.sharpen @ (near / near.sum(2, keepdim=True).clamp(min=1)) @ components
        return course * (course.square().mean((1, 2), keepdim=True) + 1e-6).rsqrt()

    def _likely_warps(self, courses: Tensor) -> Tensor:
        return (_CLOCK_GAIN * torch.einsum("smk,wmk->sw", courses @ self.clock, self.readings)).softmax(1)


class Viewer(nn.Module):
    """Frames to tokens. A story's mean and each frame's difference from it have weights of their own."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.standardize = Course(features)
        self.scene, self.change = nn.Linear(features, width), nn.Linear(features, width, bias=False)
        self.motion = nn.Conv1d(width, width, 3, padding=1)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The tokens [stories, slots, width], and the differences [stories, slots, features]."""
        frames, shown = batch.slots.pad(self.standardize(batch.frames)), batch.slots.mask[:, :, None]
        counts = shown.sum(1, keepdim=True)
        mean = frames.sum(1, keepdim=True) / counts
        change = (frames - mean) * shown
        tokens = self.change(_noisy(change, _CHANGE_NOISE * self.training) * shown)
        scene = self.scene(_noisy(mean, _SCENE_NOISE * self.training))
        return scene + tokens + self.motion(F.gelu(tokens).mT).mT, change


class Probe(nn.Module):
    """A linear model of how the frames change, with weights for each moment. The question says which moments count."""

    def __init__(self, components: int, width: int, outputs: int) -> None:
        super().__init__()
        self.when = nn.Linear(width, _WAVES, bias=False)
        self.weigh = nn.Linear(_MOMENTS * components, width, bias=False)
        self.answer = nn.Linear(width, outputs, bias=False)
        nn.init.zeros_(self.when.weight)
        nn.init.zeros_(self.weigh.weight)

    def forward(self, course: Tensor, question: Tensor, option: Tensor | None) -> Tensor:
        moments = torch.linspace(0, 1, _MOMENTS, device=course.device)
        gates = 2 * (_GATE_GAIN * self.when(question) @ _waves(moments).T).sigmoid()
        course = _noisy(course, _PROBE_NOISE * self.training) * gates.mT
        found = _PROBE_GAIN * self.weigh(course.flatten(1))[:, None]
        return self.answer(found if option is None else found * option)


def _noisy(x: Tensor, share: float) -> Tensor:
    """Noise of this share of a standard row's length in every direction. It hides the faint marks of single clips."""
    return x + share * math.sqrt(x.shape[-1]) * torch.randn_like(x) if share else x


def _waves(shares: Tensor) -> Tensor:
    return torch.cos(math.pi * shares[..., None] * torch.arange(1, _WAVES + 1, device=shares.device))


class Transformer(nn.Module):
    """The attention maps `frames` and `captions` are [questions, options, slots]; a cue counts at its nearest slot."""

    def __init__(self, recipe: TransformerRecipe, shapes: Shapes, words: WordVectors) -> None:
        super().__init__()
        width, self.inputs = recipe.width, VARIANTS[recipe.variant]
        self.heads, self.shapes, self.dropout = recipe.heads, shapes, nn.Dropout(recipe.dropout)
        self.read = Reader(words, shapes.sentences, width, recipe.dropout)
        self.ask = nn.Sequential(nn.Linear(3 * width, width), nn.GELU(), nn.LayerNorm(width))
        if self.inputs:
            self.view = Viewer(shapes.features, width) if "frames" in self.inputs else None
            self.probe = Probe(min(shapes.features, _COMPONENTS), width, shapes.classes or 1) if self.view else None
            self.place, self.spoken = nn.Linear(_WAVES, width), nn.Parameter(torch.zeros(width))
            layer = nn.TransformerEncoderLayer(
                width, self.heads, 2 * width, recipe.dropout / 2, "gelu", batch_first=True, norm_first=True
            )
            self.encode = nn.TransformerEncoder(layer, recipe.layers, nn.LayerNorm(width), enable_nested_tensor=False)
            self.query, self.keys_and_values = nn.Linear(width, width), nn.Linear(width, 2 * width)
            self.prefer_overlap = nn.Parameter(torch.tensor([4.0, 2.0, 0, 0]).repeat(self.heads, 1))
            self.match = nn.Linear(self.heads * _OVERLAPS + 2, width)
            self.match_score = nn.Parameter(torch.tensor([0.0, 2.0]))
            self.fuse = nn.Linear(2 * width, width)
        self.think = nn.Sequential(nn.Linear(3 * width, 2 * width), nn.GELU(), self.dropout)
        self.answer = nn.Linear(2 * width, shapes.classes or 1)
        self.starts_similar = bool(shapes.shared) and shapes.answer_kind == "choice" and "frames" in self.inputs
        if self.starts_similar:  # so that the untrained model is `similarity`
            self.trust = nn.Parameter(torch.ones(()))
            for parameter in (self.answer.weight, self.match_score):
                nn.init.zeros_(parameter)

    def forward(self, batch: Batch) -> Output:
        question = self.read(batch.questions)[:, None]
        option = batch.choices.pad(self.read(batch.options)) if batch.options else torch.zeros_like(question)
        text = self.ask(torch.cat([question.expand_as(option), option, question * option], 2))
        seen, shortcuts, attention = torch.zeros_like(text), text.new_zeros(()), dict[str, Tensor]()
        if self.inputs:
            seen, shortcuts, attention = self._look(batch, timeline := self._timeline(batch), text)
            if self.probe:
                course = self._course(batch, timeline)
                shortcuts = shortcuts + self.probe(course, question, option if batch.options else None)
        hidden = self.think(torch.cat([text, seen, (text + option) * seen], 2) * self._kept(text))
        scores = (self.answer(hidden) + shortcuts).flatten(1)
        if self.starts_similar:
            scores = scores + self.trust * similarity_scores(batch, self.shapes).scores.nan_to_num(neginf=0)
        return Output(scores.masked_fill(~batch.choices.mask, -torch.inf) if batch.options else scores, attention)

    def _course(self, batch: Batch, timeline: Timeline) -> Tensor:
        assert self.view is not None and timeline.changes is not None
        shares = timeline.shares[:, : batch.slots.longest].masked_fill(~batch.slots.mask, torch.inf)
        with torch.autocast(shares.device.type, enabled=False):
            return self.view.standardize.follow(timeline.changes, shares)[batch.slots.send(batch.story)]

    def _kept(self, text: Tensor) -> Tensor:
        """Dropout with one mask for all of a question's options, so that it is not what tells them apart."""
        return self.dropout(text.new_ones(len(text), 1, 3 * text.shape[2]))

    def _timeline(self, batch: Batch) -> Timeline:
        assert batch.times is not None
        times, mask = batch.slots.pad(batch.times), batch.slots.mask
        first, last = times.masked_fill(~mask, torch.inf).amin(1, keepdim=True), times.amax(1, keepdim=True)
        tokens, changes = self.view(batch) if self.view else (times.new_zeros(*times.shape, len(self.spoken)), None)
        if cues := batch.cues:
            tokens = torch.cat([tokens, cues.stories.pad(self.read(cues.text) + self.spoken)], 1)
            times, mask = torch.cat([times, cues.stories.pad(cues.times)], 1), torch.cat([mask, cues.stories.mask], 1)
        shares = ((times - first) / (last - first).clamp(min=1e-6)).clamp(0, 1)
        tokens = self.encode(tokens + self.place(_waves(shares)), src_key_padding_mask=~mask)
        return Timeline(tokens, mask, shares, changes)

    def _look(self, batch: Batch, timeline: Timeline, text: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """What each [question, option] takes from its story, a score for the words that cues repeat, and maps."""
        tokens, mask, shares, _ = timeline
        story, slots = batch.slots.send(batch.story), batch.slots.longest
        keys, values = self.keys_and_values(tokens)[story].unflatten(2, (2, self.heads, -1)).unbind(2)
        overlaps = text.new_zeros(*text.shape[:2], tokens.shape[1], _OVERLAPS)
        if cues := batch.cues:
            overlaps[:, :, slots:, :2] = cues.overlaps[:, :1]
            overlaps[:, :, slots:, 2:] = cues.overlaps[:, 1:] if batch.options else 0
        queries = self.query(text).unflatten(2, (self.heads, -1)) / math.sqrt(keys.shape[3])
        logits = torch.einsum("qohd,qthd->qoht", queries, keys) + (overlaps @ self.prefer_overlap.T).mT
        shown = mask[story][:, None, None]
        weights = masked_softmax(logits, shown, 3)
        # A softmax says what was there. Gates that do not compete say how often, which a count needs.
        gates = logits.sigmoid() * shown / shown.sum(3, keepdim=True).sqrt()
        gathered = [torch.einsum("qoht,qthd->qohd", each, values).flatten(2) for each in (weights, gates)]
        best = overlaps[..., 2:].amax(2)
        seen = self.fuse(torch.cat(gathered, 2)) + self.match(torch.cat([(weights @ overlaps).flatten(2), best], 2))
        attention = {} if self.training else self._maps(weights.mean(2), shares[story], mask[story], slots)
        return seen, (best @ self.match_score)[:, :, None], attention

    def _maps(self, weights: Tensor, shares: Tensor, mask: Tensor, slots: int) -> dict[str, Tensor]:
        maps = {"frames": weights[:, :, :slots]} if self.view else {}
        if weights.shape[2] > slots:
            apart = (shares[:, slots:, None] - shares.masked_fill(~mask, torch.inf)[:, None, :slots]).abs()
            maps["captions"] = weights[:, :, slots:] @ torch.eye(slots, device=mask.device)[apart.argmin(2)]
        return maps


SPEC = ModelSpec(
    recipe=TransformerRecipe,
    paper={
        **{"width": 128, "word_width": 128, "heads": 4, "layers": 1, "dropout": 0.2, "standardize": True},
        **{"story": "merge", "story_length": 128, "epochs": 30, "batch_size": 32, "group_size": 4},
        **{"optimizer": "adam", "learning_rate": 0.001, "schedule": "cosine", "clip": 1.0},
    },
    default={"patience": 8},
    variants=VARIANTS,
    answer_kinds=("choice", "count", "word"),
    build=Transformer,
    attention=lambda maps, option: {name: weights[0, option] for name, weights in maps.items()},
    reads_sentences=True,
)
