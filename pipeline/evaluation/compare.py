"""`compare`: whether one model is better than another on the same questions."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from vqa_pipe.models.spec import OwnModels
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.datasets.conventions import reported_types
from vqa_pipe.pipeline.datasets.manifest import AnswerFormat
from vqa_pipe.pipeline.evaluation.intervals import paired_test
from vqa_pipe.pipeline.evaluation.replies import plain_word
from vqa_pipe.pipeline.evaluation.scores import Scored
from vqa_pipe.pipeline.evaluation.subjects import score_all
from vqa_pipe.pipeline.store.reader import Store, StoreLike
from vqa_pipe.pipeline.training.answers import Metric
from vqa_pipe.pipeline.training.tasks import videos_of


class Difference(TypedDict):
    questions: int
    videos: int  # groups of questions that share no video with another group
    score_a: float
    score_b: float
    difference: float  # A minus B
    interval: list[float] | None  # 95%; None where there are too few videos for one
    p_value: float


class Disagreement(TypedDict):
    """Options are given by their text. None stands for no single answer."""

    id: str
    question: str
    answer: int | str | None
    a: int | str | None
    b: int | str | None
    better: str | None  # `a` or `b`; None if neither is


class Comparison(Difference):
    a: str
    b: str
    task: str
    split: str
    metric: Metric
    unpaired: int  # questions that count for only one of the two, and are left out
    without_answer: dict[str, int]  # for `a` and `b`, the questions that a file gives no single answer to
    by_type: dict[str, Difference]
    disagreements: list[Disagreement]


class Comparisons(TypedDict):
    runs: list[Comparison]  # one for each task


def compare(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    split: str | None = None,
    store: StoreLike = None,
    model: OwnModels = None,
    answers: AnswerFormat | None = None,
    device: str = "auto",
) -> Comparison | Comparisons:
    """The paired difference of two runs or files of predictions, with an interval and a p-value.

    Both allow for questions that share a video. They do not allow for the luck of a training seed.
    The keywords are those of `evaluate`.
    """
    sides = []
    for path, results in zip((a, b), score_all([a, b], split, store, device, model, answers), strict=True):
        sides.append(by_task := {scored.result["task"]: scored for scored in results})
        if len(by_task) < len(results):
            raise InputError(f"{path} holds several runs of one task: name one, such as {results[0].result['run']}")
    if not (tasks := sorted(sides[0].keys() & sides[1].keys())):
        raise InputError(f"{a} and {b} answer different tasks: {', '.join(sides[0])} and {', '.join(sides[1])}")
    compared = [comparison(sides[0][task], sides[1][task]) for task in tasks]
    return compared[0] if len(compared) == 1 else Comparisons(runs=compared)


def comparison(a: Scored, b: Scored) -> Comparison:
    def key(question: Question) -> tuple[object, ...]:  # the two may have been scored on different stores
        return question.id, question.clips, question.text, question.options, question.answer

    rows_b = {key(question): row for row, question in enumerate(b.each.questions)}
    pairs = [(row, rows_b[key(q)]) for row, q in enumerate(a.each.questions) if key(q) in rows_b]
    if not pairs:
        where = " and ".join(f"{each.result['run']} ({each.result['split']})" for each in (a, b))
        raise InputError(f"{where} were scored on different questions: give one --store and one --split")
    questions = [a.each.questions[row] for row, _ in pairs]
    scores = np.array([(a.each.scores[row], b.each.scores[other]) for row, other in pairs])
    groups = _video_groups(a.store, questions)

    def difference(rows: Sequence[int]) -> Difference:
        own, (videos, numbers) = scores[rows], np.unique(groups[rows], return_inverse=True)
        ends, p_value = paired_test(own[:, 0] - own[:, 1], numbers)
        score_a, score_b = own.mean(0).tolist()
        return Difference(
            questions=len(rows),
            videos=len(videos),
            score_a=score_a,
            score_b=score_b,
            difference=score_a - score_b,
            interval=ends,
            p_value=p_value,
        )

    types, disagreements = defaultdict(list), []
    for row, (question, (row_a, row_b)) in enumerate(zip(questions, pairs, strict=True)):
        for name in reported_types(question):
            types[name].append(row)
        right, by_a, by_b = (_spelled(question, x) for x in (question.answer, a.each.given[row_a], b.each.given[row_b]))
        if by_a != by_b and (question.options or plain_word(str(by_a)) != plain_word(str(by_b))):
            cost_a, cost_b = map(a.each.answers.cost, scores[row])
            better = None if cost_a == cost_b else "a" if cost_a < cost_b else "b"
            disagreements.append(
                Disagreement(id=question.id, question=question.text, answer=right, a=by_a, b=by_b, better=better)
            )
    return {
        "a": a.result["run"],
        "b": b.result["run"],
        "task": a.result["task"],
        "split": a.result["split"],
        "metric": a.result["metric"],
        **difference(range(len(questions))),
        "unpaired": len(a.each.questions) + len(b.each.questions) - 2 * len(pairs),
        "without_answer": {"a": a.each.given.count(None), "b": b.each.given.count(None)},
        "by_type": {name: difference(types[name]) for name in sorted(types)},
        "disagreements": disagreements,
    }


def _spelled(question: Question, answer: int | str | None) -> int | str | None:
    return question.options[answer] if question.options and isinstance(answer, int) else answer


def _video_groups(store: Store, questions: Sequence[Question]) -> np.ndarray:
    """A number for each question, equal for those that are linked by shared videos or by copies of one."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    numbers: dict[str, int] = {}
    videos = [[numbers.setdefault(video, len(numbers)) for video in videos_of(store, q.clips)] for q in questions]
    links = np.array([(own[0], video) for own in videos for video in own]).T
    _, groups = connected_components(coo_array((np.ones(links.shape[1]), links), (len(numbers),) * 2), directed=False)
    return groups[[own[0] for own in videos]]
