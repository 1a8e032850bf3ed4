"""Figures with their uncertainty, and what can be scored without looking."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import NormalDist

import numpy as np

from vqa_pipe.pipeline.records import Question
from vqa_pipe.pipeline.training.answers import Answers

_Z = NormalDist().inv_cdf(0.975)


def interval(marks: np.ndarray, questions: Sequence[Question], metric: str) -> list[float] | None:
    """A 95% interval for the mean mark: Wilson's for an accuracy, the normal one for an MSE.

    Questions on one story rise and fall together, so they count for only as many as they vary like.
    """
    size, mean = len(marks), float(marks.mean())
    numbers: dict[tuple[str, ...], int] = {}
    by_story = np.bincount([numbers.setdefault(q.clips, len(numbers)) for q in questions], marks - mean)
    variance = max(float(marks.var()) / size, float(by_story @ by_story) / size**2)
    if metric == "mse":
        reach = _Z * math.sqrt(variance * size / max(1, size - 1))
        return [max(0.0, mean - reach), mean + reach] if size > 1 else None
    pull = _Z**2 / (mean * (1 - mean) / variance if variance else size)
    centre, reach = mean + pull / 2, math.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
    return [max(0.0, (centre - reach) / (1 + pull)), min(1.0, (centre + reach) / (1 + pull))]


def _by_rule(questions: Sequence[Question], merit: Callable[[str], int]) -> float:
    """The accuracy of picking the option of most merit, with ties broken at random."""
    hits = []
    for question in questions:
        merits = [merit(option) for option in question.options]
        hits.append((merits[int(question.answer or 0)] == max(merits)) / merits.count(max(merits)))
    return float(np.mean(hits))


def baselines(answers: Answers, training: Sequence[Question], questions: Sequence[Question]) -> dict[str, float]:
    """The metric for rules that see no story. Those that need training answers are left out without them."""
    if answers.kind == "choice":
        right = Counter(question.options[int(question.answer or 0)].lower() for question in training)
        rules = {"chance": lambda option: 0, "longest_option": len}
        rules |= {"commonest_answer": lambda option: right[option.lower()]} if training else {}
        return {name: _by_rule(questions, merit) for name, merit in rules.items()}

    targets, known = answers.targets(questions), answers.targets(training)

    def always(answer: float) -> float:
        return float(answers.marks(np.full(len(targets), answer), targets).mean())

    if answers.kind == "word":
        figures, known = {"chance": float((targets >= 0).mean()) / len(answers.classes)}, known[known >= 0]
    else:  # a uniform guess errs by its mean's error and its own variance
        figures = {"chance": always(answers.highest_count / 2) + ((answers.highest_count + 1) ** 2 - 1) / 12}
    if len(known):
        figures["commonest_answer"] = always(Counter(known.tolist()).most_common(1)[0][0])
        if answers.kind == "count":
            figures["mean_answer"] = always(known.mean().round())
    return figures
