"""The three kinds of answer: how each is decided and scored."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from msgspec import Struct

from vqa_pipe.models.spec import AnswerKind
from vqa_pipe.pipeline.core.hashing import fingerprint
from vqa_pipe.pipeline.core.records import Question

if TYPE_CHECKING:
    from torch import Tensor

Metric = Literal["accuracy", "mse"]
_TIE = 1e-5  # equal options can differ by this share, because a matrix product rounds each row differently
_HIGHEST_COUNT = 10  # TGIF-QA's; a dataset that counts further raises it


def kind_of(question: Question) -> AnswerKind | None:
    """None for an open question with no label, which could be of either kind."""
    if question.options:
        return "choice"
    return None if question.answer is None else "word" if isinstance(question.answer, str) else "count"


def best_answers(probabilities: np.ndarray) -> np.ndarray:
    """bool [questions, answers]: those that tie for first place."""
    return probabilities >= probabilities.max(-1, keepdims=True) * (1 - _TIE)


class AnswerSpace(Struct, frozen=True):
    """What a model can answer. A prediction is the probability of each option or class, or an unrounded count."""

    kind: AnswerKind
    classes: tuple[str, ...] = ()
    highest_count: int = _HIGHEST_COUNT

    @classmethod
    def of(cls, kind: AnswerKind, training: Sequence[Question]) -> "AnswerSpace":
        labels = {question.answer for question in training}
        if kind == "word":
            return cls(kind, tuple(sorted(map(str, labels))))
        if kind == "count":
            return cls(kind, highest_count=max([_HIGHEST_COUNT, *(n for n in labels if isinstance(n, int))]))
        return cls(kind)

    @property
    def metric(self) -> Metric:
        return "mse" if self.kind == "count" else "accuracy"

    def targets(self, questions: Sequence[Question]) -> np.ndarray:
        """int64: options, counts or classes; -1 for a word that training never saw, which always counts as wrong."""
        if self.kind != "word":
            return np.array([question.answer for question in questions], np.int64)
        numbers: dict[object, int] = {word: number for number, word in enumerate(self.classes)}
        return np.array([numbers.get(question.answer, -1) for question in questions], np.int64)

    def predictions(self, scores: "Tensor") -> "Tensor":
        return scores if self.kind == "count" else scores.softmax(1)

    def counts(self, predictions: np.ndarray) -> np.ndarray:
        return predictions[:, 0].round().clip(0, self.highest_count).astype(np.int64)

    def decide(self, predictions: np.ndarray, questions: Sequence[Question]) -> np.ndarray:
        """One answer for each question. A hash of its id breaks a tie, so no place in the list is favoured."""
        if self.kind == "count":
            return self.counts(predictions)
        best, decided = best_answers(predictions), predictions.argmax(1)
        for row in np.flatnonzero(best.sum(1) > 1).tolist():
            tied = np.flatnonzero(best[row])
            decided[row] = tied[int(fingerprint(questions[row].id), 16) % len(tied)]
        return decided

    def per_question_scores(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Each question's squared error, or its chance of being right if a tie is broken at random."""
        if self.kind == "count":
            return (self.counts(predictions) - targets.astype(float)) ** 2
        best = best_answers(predictions)
        return (best[np.arange(len(targets)), targets] & (targets >= 0)) / best.sum(1)

    def metric_and_loss(self, predictions: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
        """The metric, and a smooth loss that breaks its ties: log loss, or the unrounded squared error."""
        if self.kind == "count":
            losses = (predictions[:, 0] - targets) ** 2
        else:
            given = np.where(targets >= 0, predictions[np.arange(len(targets)), targets], 0)
            losses = -np.log(given.clip(1e-9))
        return float(self.per_question_scores(predictions, targets).mean()), float(losses.mean())

    def cost(self, metric: float) -> float:
        """The metric, with its sign chosen so that less is better."""
        return metric if self.kind == "count" else -metric
