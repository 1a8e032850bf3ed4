"""The uncertainty of a score, and of a difference between two."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from vqa_pipe.pipeline.core.records import Question

_Z = NormalDist().inv_cdf(0.975)
_LEVEL, _FLIPS, _FLIPS_AT_ONCE = 0.05, 9999, 101


def interval(scores: np.ndarray, questions: Sequence[Question], metric: str) -> list[float] | None:
    """A 95% interval for the mean of the questions' scores: Wilson's for an accuracy, the normal one for an MSE.

    Standard errors are clustered by story, because the questions on one story are not independent.
    """
    size, mean = len(scores), float(scores.mean())
    numbers: dict[tuple[str, ...], int] = {}
    by_story = np.bincount([numbers.setdefault(q.clips, len(numbers)) for q in questions], scores - mean)
    variance = max(float(scores.var()) / size, float(by_story @ by_story) / size**2)
    if metric == "mse":
        margin = _Z * math.sqrt(variance * size / max(1, size - 1))
        return [max(0.0, mean - margin), mean + margin] if size > 1 else None
    correction = _Z**2 / (mean * (1 - mean) / variance if variance else size)
    centre, margin = mean + correction / 2, math.sqrt(correction * mean * (1 - mean) + correction**2 / 4)
    return [max(0.0, (centre - margin) / (1 + correction)), min(1.0, (centre + margin) / (1 + correction))]


def paired_test(differences: np.ndarray, groups: np.ndarray) -> tuple[list[float] | None, float]:
    """A 95% interval for the mean difference, and the two-sided p-value of there being none.

    It is a permutation test that swaps the two models on a random half of the groups, which are numbered from 0. A swap
    gives a difference as large as the one seen if the two halves' means lie on either side of zero. The interval has
    every value that the same test does not reject, so it holds zero exactly when the p-value is over 0.05.
    """
    totals = np.stack([np.bincount(groups, differences), np.bincount(groups)], 1)
    generator, size = np.random.default_rng(0), (_FLIPS_AT_ONCE, len(totals))
    halves = np.concatenate([generator.integers(2, size=size, dtype=bool) @ totals for _ in range(_FLIPS // size[0])])
    with np.errstate(invalid="ignore", divide="ignore"):
        means = np.stack([(sums / counts).round(12) for sums, counts in (halves.T, (totals.sum(0) - halves).T)])
    is_whole = ~np.isfinite(means).all(0)  # swapping all or none changes nothing
    lows, highs = np.sort(np.where(is_whole, [[-np.inf], [np.inf]], np.sort(means, 0)))
    p_value = (1 + int((lows <= 0).sum() - (highs < 0).sum())) / (1 + _FLIPS)
    rank = round(_LEVEL * (1 + _FLIPS))
    ends = [float(lows[rank - 1]), float(highs[-rank])]
    if p_value > _LEVEL:  # a kind of disagreement that no question shows may still occur in up to 3 of as many
        mean, margin = float(differences.mean()), 3 / len(differences)
        ends = [min(ends[0], mean - margin), max(ends[1], mean + margin)]
    return ends if np.isfinite(ends).all() else None, p_value
