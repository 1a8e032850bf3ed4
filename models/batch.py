"""What the models take and give. Sequences lie end to end, so there is no padding to compute on."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

OWN_FLAGS = 3  # capital, numeric, pronoun
MATCH_FLAGS = 2  # unigram, bigram


class SequenceLayout:
    """How the rows of a tensor divide into consecutive sequences.

    The lengths stay on the host and only finished indices go to `device`, so that a GPU is
    never waited for.
    """

    def __init__(self, lengths: Tensor, device: torch.device | str = "cpu") -> None:
        self.lengths = lengths
        self.device = torch.device(device)
        self.starts = lengths.cumsum(0) - lengths
        self.longest = int(lengths.max()) if len(lengths) else 0
        self.rows = int(lengths.sum())

    def __len__(self) -> int:
        return len(self.lengths)

    def send(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)

    @cached_property
    def _owner(self) -> Tensor:
        return torch.repeat_interleave(self.lengths)

    @cached_property
    def _position(self) -> Tensor:
        return torch.arange(self.rows) - self.starts[self._owner]

    @cached_property
    def _padded_row(self) -> Tensor:
        return self.send(self._owner * self.longest + self._position)

    @cached_property
    def owner(self) -> Tensor:
        """[rows]: the sequence that each row belongs to."""
        return self.send(self._owner)

    @cached_property
    def position(self) -> Tensor:
        """[rows]: each row's place in its sequence."""
        return self.send(self._position)

    @cached_property
    def mask(self) -> Tensor:
        """[sequences, longest]: true where `pad` puts a real row."""
        return self.send(torch.arange(self.longest) < self.lengths[:, None])

    def pad(self, x: Tensor, fill: float = 0.0) -> Tensor:
        """[rows, ...] -> [sequences, longest, ...]."""
        size = len(self) * self.longest
        if size != self.rows:
            x = x.new_full((size, *x.shape[1:]), fill).index_copy_(0, self._padded_row, x)
        return x.unflatten(0, (len(self), self.longest))

    def unpad(self, x: Tensor) -> Tensor:
        """[sequences, longest, ...] -> [rows, ...]."""
        x = x.flatten(0, 1)
        return x if len(x) == self.rows else x.index_select(0, self._padded_row)

    def select(self, sequences: Tensor) -> tuple["SequenceLayout", Tensor]:
        """The layout of the given sequences, repeats allowed, and the rows that fill it."""
        chosen = SequenceLayout(self.lengths[sequences], self.device)
        return chosen, self.starts[sequences][chosen._owner] + chosen._position

    def windows(self, x: Tensor, size: int) -> Tensor:
        """[rows, d] -> [rows, size, d]: each row and the next, zeros past its sequence's end."""
        step = torch.arange(size)
        inside = self._position[:, None] + step < self.lengths[self._owner, None]
        index = torch.where(inside, torch.arange(self.rows)[:, None] + step, self.rows)
        x = torch.cat([x, x.new_zeros(1, x.shape[1])])
        return x.index_select(0, self.send(index.flatten())).unflatten(0, (self.rows, size))

    def max_relu(self, x: Tensor) -> Tensor:
        """[rows, d] -> [sequences, d]: the maximum of ReLU(x), zeros for an empty sequence."""
        owner = self.owner[:, None].expand_as(x)
        return x.new_zeros(len(self), x.shape[1]).scatter_reduce(0, owner, x, "amax")

    def mean(self, x: Tensor) -> Tensor:
        """[rows, d] -> [sequences, d], zeros for an empty sequence."""
        sums = x.new_zeros(len(self), x.shape[1]).index_add(0, self.owner, x)
        return sums / self.send(self.lengths.clamp(min=1))[:, None]

    def by_time(self) -> tuple[Tensor, Tensor, Tensor]:
        """A recurrent network's order: rows by step, sequences alive per step, longest first."""
        order = self.lengths.argsort(descending=True, stable=True)
        step = torch.arange(self.longest)[:, None]
        alive = step < self.lengths[order]
        return self.send((self.starts[order] + step)[alive]), alive.sum(1), self.send(order)

    def to(self, device: torch.device) -> "SequenceLayout":
        return SequenceLayout(self.lengths, device)


@dataclass(frozen=True)
class Sentences:
    ids: Tensor  # [words] int64
    flags: Tensor  # [words, 5] uint8: own flags, then match flags
    words: SequenceLayout  # words per sentence
    vectors: Tensor | None = None  # [sentences, width], from the store's sentence encoders

    def to(self, device: torch.device) -> "Sentences":
        words = self.words.to(device)
        return Sentences(words.send(self.ids), words.send(self.flags), words, _sent(self.vectors, words))


@dataclass(frozen=True)
class Cues:
    """The stories' dialogue at its own times, apart from their slots. A story may have none."""

    text: Sentences
    stories: SequenceLayout  # cues per story
    times: Tensor  # [cues]: the middle of each, in seconds
    # [questions, 1 + options, cues, 2]: how much of the question, and of each option, each cue of its story repeats.
    # The first number counts a word for less the more cues have it, and the second is the plain share of the words.
    overlaps: Tensor

    def to(self, device: torch.device) -> "Cues":
        stories = self.stories.to(device)
        return Cues(self.text.to(device), stories, stories.send(self.times), stories.send(self.overlaps))


def _sent(tensor: Tensor | None, layout: SequenceLayout) -> Tensor | None:
    return None if tensor is None else layout.send(tensor)


@dataclass(frozen=True)
class Batch:
    """Questions, and the stories that they are about, each story once.

    Questions and options have at least one word, and a story at least one slot. A caption may
    be empty. What a model does not read may be None.
    """

    questions: Sentences
    options: Sentences | None
    choices: SequenceLayout  # options per question
    story: Tensor  # [questions] int64, on the host: each question's story
    slots: SequenceLayout  # slots per story
    frames: Tensor | None  # [slots, features]
    captions: Sentences | None  # one per slot, with zeros for match flags
    matches: Tensor | None  # [words, 2] uint8: for each question in turn, its story's match flags
    times: Tensor | None = None  # [slots], in seconds from the start of the story's first clip
    cues: Cues | None = None

    def to(self, device: torch.device) -> "Batch":
        slots = self.slots.to(device)
        return replace(
            self,
            questions=self.questions.to(device),
            options=self.options and self.options.to(device),
            choices=self.choices.to(device),
            slots=slots,
            frames=_sent(self.frames, slots),
            captions=self.captions and self.captions.to(device),
            matches=_sent(self.matches, slots),
            times=_sent(self.times, slots),
            cues=self.cues and self.cues.to(device),
        )


class Output(NamedTuple):
    """`scores` is [questions, options] with -inf for an absent option, [questions, classes] for
    an open word, or [questions, 1] for a count. Each model lists its `attention` maps."""

    scores: Tensor
    attention: dict[str, Tensor]
