"""Scoring a file of anyone's predictions."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.datasets.manifest import AnswerFormat
from vqa_pipe.pipeline.datasets.predictions import Predicted, read_predictions
from vqa_pipe.pipeline.evaluation.baselines import baselines
from vqa_pipe.pipeline.evaluation.replies import count_in, options_in, word_in
from vqa_pipe.pipeline.evaluation.scores import PerQuestion, Scored, lost_questions
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.training.answers import AnswerSpace
from vqa_pipe.pipeline.training.seen import HashedQuestion
from vqa_pipe.pipeline.training.tasks import SPLITS, Task, load_task, on_training_videos

_SHOWN_CHARACTERS = 200


def score_file(path: Path, split: str | None, store: Store, form: AnswerFormat | None) -> Iterator[Scored]:
    """A result for each task that the file has predictions for. By default, on the last split that it has some for."""
    predicted = read_predictions(path)
    known = {question.id: question for question in store.questions(include_missing=True)}
    if unknown := [key for key in predicted if key not in known]:
        example = f"its ids are like {next(iter(known))}" if known else "it has no questions"
        others = f", nor {len(unknown) - 1:,} more of the file's" * (len(unknown) > 1)
        raise predicted[unknown[0]].row.error(f"{store.url} has no question {unknown[0][:80]}{others}; {example}")
    for name in sorted({known[key].task for key in predicted}):
        task = load_task(store, name)
        lost = {each: lost_questions(store, task, each) for each in SPLITS}
        if any(question.id in predicted for each in lost.values() for question in each):
            # The file's model had videos that the store has not, so it must answer every question.
            task = dataclasses.replace(task, questions={each: task.questions[each] + lost[each] for each in SPLITS})
            lost = {each: [] for each in SPLITS}
        answered = [each for each in SPLITS if any(question.id in predicted for question in task.labelled(each))]
        if not answered or split not in (None, *answered):
            others = f"; it has some for {' and '.join(answered)}" if answered else ""
            raise InputError(
                f"{path} has no prediction for a labelled {f'{split} ' if split else ''}question of {name}{others}"
            )
        chosen = split or answered[-1]
        note = (
            f"the file also has predictions for {' and '.join(answered[:-1])}" if answered[1:] and not split else None
        )
        each = _per_question(store, task, chosen, lost[chosen], predicted, form)
        pairs = list(zip(each.questions, each.given, strict=True))
        result = each.evaluation(
            run=str(path),
            split=chosen,
            unanswered=[question.id for question, _ in pairs if question.id not in predicted],
            unreadable=[
                {"id": question.id, "prediction": predicted[question.id].text[:_SHOWN_CHARACTERS]}
                for question, given in pairs
                if given is None and question.id in predicted
            ],
            note=note,
        )
        yield Scored(result, store, each, None)


def _per_question(
    store: Store,
    task: Task,
    split: str,
    lost: list[Question],
    predicted: dict[str, Predicted],
    form: AnswerFormat | None,
) -> PerQuestion:
    assert task.kind is not None
    questions, training = task.labelled(split), task.labelled("train")
    answers, answered = AnswerSpace.of(task.kind, training or questions), [q for q in questions if q.id in predicted]
    replies = [predicted[question.id] for question in answered]
    if task.kind == "choice":
        read: Sequence[int | str | None] = options_in(replies, [question.options for question in answered], form)
    else:
        read = [(count_in if task.kind == "count" else word_in)(reply.text) for reply in replies]
    by_id = {question.id: answer for question, answer in zip(answered, read, strict=True)}
    given = [by_id.get(question.id) for question in questions]
    return PerQuestion(
        answers,
        questions,
        lost,
        given,
        np.array([_score(answers, question, answer) for question, answer in zip(questions, given, strict=True)], float),
        np.zeros(len(questions), bool),
        np.array(on_training_videos(store, task, split)),
        baselines(answers, list(map(HashedQuestion.of, training)), questions),
    )


def _score(answers: AnswerSpace, question: Question, given: int | str | None) -> float:
    """A count that is not given is as wrong as any in the usual range could be."""
    if answers.kind != "count":
        right = word_in(str(question.answer)) if answers.kind == "word" else question.answer
        return given is not None and given == right
    count = int(question.answer or 0)
    return (max(count, answers.highest_count - count) if given is None else int(given) - count) ** 2
