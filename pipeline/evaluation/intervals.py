"""A score's uncertainty."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from vqa_pipe.pipeline.core.records import Question

_Z = NormalDist().inv_cdf(0.975)


def interval(per_question_scores: np.ndarray, questions: Sequence[Question], metric: str) -> list[float] | None:
    """A 95% interval for the mean mark: Wilson's for an accuracy, the normal one for an MSE.

    Questions on one story rise and fall together, so they count for only as many as they vary like.
    """
    size, mean = len(per_question_scores), float(per_question_scores.mean())
    numbers: dict[tuple[str, ...], int] = {}
    by_story = np.bincount([numbers.setdefault(q.clips, len(numbers)) for q in questions], per_question_scores - mean)
    variance = max(float(per_question_scores.var()) / size, float(by_story @ by_story) / size**2)
    if metric == "mse":
        reach = _Z * math.sqrt(variance * size / max(1, size - 1))
        return [max(0.0, mean - reach), mean + reach] if size > 1 else None
    pull = _Z**2 / (mean * (1 - mean) / variance if variance else size)
    centre, reach = mean + pull / 2, math.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
    return [max(0.0, (centre - reach) / (1 + pull)), min(1.0, (centre + reach) / (1 + pull))]
