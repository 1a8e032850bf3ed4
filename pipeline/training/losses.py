"""The losses that a model's phases can name."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]


def _margins(scores: Tensor, targets: Tensor) -> Tensor:
    """max(0, 1 + wrong - right) for each wrong option, and 0 for the right one."""
    right = targets[:, None]
    return (1 + scores - scores.gather(1, right)).relu().scatter(1, right, 0.0)


LOSSES: dict[str, Loss] = {
    "cross-entropy": F.cross_entropy,
    "categorical-hinge": lambda scores, targets: _margins(scores, targets).amax(1).mean(),
    "pairwise-hinge": lambda scores, targets: _margins(scores, targets).sum(1).mean(),
    "squared-error": lambda scores, targets: torch.mean((scores[:, 0] - targets) ** 2),
}
