"""A score's uncertainty."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from vqa_pipe.pipeline.core.records import Question

_Z = NormalDist().inv_cdf(0.975)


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
