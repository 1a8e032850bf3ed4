"""Layers that are not particular to either paper."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from vqa_pipe.models.batch import SequenceLayout

State = tuple[Tensor, Tensor]  # an LSTM's hidden state and cell, each [sequences, width]


class WordVectors(nn.Module):
    """Id 0 is any unknown word; the learned words follow, and then the frozen pretrained ones."""

    pretrained: Tensor

    def __init__(self, learned: int, pretrained: Tensor) -> None:
        super().__init__()
        self.width = pretrained.shape[1]
        self.learned = nn.Parameter(torch.randn(1 + learned, self.width) * 0.3)  # GloVe's scale
        self.learned.data[0] = 0
        self.register_buffer("pretrained", pretrained)

    def forward(self, ids: Tensor) -> Tensor:
        count = len(self.learned)
        vectors = self.learned.index_select(0, ids.clamp(max=count - 1))
        if not len(self.pretrained):
            return vectors
        frozen = self.pretrained.index_select(0, (ids - count).clamp(min=0))
        return torch.where((ids < count)[:, None], vectors, frozen)


class Standardize(nn.Module):
    """Centres and scales frame features by fixed statistics; the identity until `fit`."""

    mean: Tensor
    scale: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("scale", torch.ones(()))
        self._widths = [features]

    def divide(self, widths: Sequence[int]) -> None:
        """Give each of several joined streams a scale of its own, so that the largest does not drown the others."""
        self._widths, self.scale = list(widths), torch.ones(sum(widths))

    def fit(self, stories: Sequence[Tensor]) -> None:
        frames = torch.cat(list(stories))
        # A stream has one scale for all its features, since a scale for each would blow up those that rarely fire.
        self.mean.copy_(frames.float().mean(0))
        variances = frames.float().var(0, correction=0).split(self._widths)
        for scale, variance in zip(
            self.scale.view(-1).split(self._widths if self.scale.ndim else 1), variances, strict=True
        ):
            spread = float(variance.mean().sqrt())
            scale.fill_(1 / spread if spread > 1e-6 else 1.0)

    def forward(self, frames: Tensor) -> Tensor:
        return frames.to(self.mean.dtype, copy=True).sub_(self.mean).mul_(self.scale)


class PackedLSTM(nn.LSTM):
    """A one-layer LSTM over sequences that lie end to end, none of them empty."""

    def run(self, x: Tensor, layout: SequenceLayout, start: State | None = None) -> tuple[Tensor, State]:
        """[rows, d] -> the hidden states [rows, width], and each sequence's last state."""
        rows, alive, order = layout.by_time()
        if start is not None:
            start = (start[0].index_select(0, order), start[1].index_select(0, order))
        recur = self._fused if x.is_cuda else self._unrolled
        states, cell = recur(x.index_select(0, rows), alive, start)
        states = states.index_select(0, rows.argsort())
        last = states.index_select(0, layout.send(layout.starts + layout.lengths - 1))
        return states, (last, cell.index_select(0, order.argsort()))

    def _fused(self, x: Tensor, alive: Tensor, start: State | None) -> tuple[Tensor, Tensor]:
        state = None if start is None else (start[0][None].to(x), start[1][None].to(x))
        states, (_, cell) = self(PackedSequence(x, alive), state)
        return states.data, cell[0]

    def _unrolled(self, x: Tensor, alive: Tensor, start: State | None) -> tuple[Tensor, Tensor]:
        """On a CPU this beats torch's kernels, which compute on padding, or take the gradient
        of the input whether or not it is wanted."""
        input_weight, hidden_weight, input_bias, hidden_bias = self.parameters()
        steps = F.linear(x, input_weight, input_bias + hidden_bias).split(alive.tolist())
        hidden, cell = start or (None, x.new_zeros(len(steps[0]), self.hidden_size))
        states, finished = [], []
        for gates in steps:
            if len(gates) < len(cell):
                cell, ended = cell.split([len(gates), len(cell) - len(gates)])
                finished.append(ended)
            if hidden is not None:
                gates = gates + F.linear(hidden[: len(gates)], hidden_weight)
            input_gate, forget_gate, cell_gate, output_gate = gates.to(cell.dtype).chunk(4, 1)
            cell = torch.addcmul(forget_gate.sigmoid() * cell, input_gate.sigmoid(), cell_gate.tanh())
            hidden = output_gate.sigmoid() * cell.tanh()
            states.append(hidden)
        return torch.cat(states), torch.cat([cell, *reversed(finished)])


def masked_softmax(scores: Tensor, mask: Tensor, dim: int) -> Tensor:
    """A softmax over the places where `mask` holds; all zeros where it holds nowhere."""
    return scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(dim) * mask
