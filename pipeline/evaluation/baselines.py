"""Blind rules: what can be scored with no video and no model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np

from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.training.answers import AnswerSpace
from vqa_pipe.pipeline.training.seen import HashedQuestion

Rule = Callable[[HashedQuestion], float]  # its score on one question


def baselines(
    answers: AnswerSpace, training: Sequence[HashedQuestion], questions: Sequence[Question]
) -> dict[str, np.ndarray]:
    """Each rule's score on each question. Where a rule has a tie, that is its expected score."""
    hashed = list(map(HashedQuestion.of, questions))
    if answers.kind == "choice":
        scores = {
            "chance": [1 / len(question.options) for question in questions],
            "longest_option": [_chosen(question, list(map(len, question.options))) for question in questions],
            "shortest_option": [_chosen(question, [-len(text) for text in question.options]) for question in questions],
        }
    elif answers.kind == "word":
        scores = {"chance": ((answers.targets(questions) >= 0) / len(answers.classes)).tolist()}
    else:  # the expected squared error of a uniform guess is its squared bias plus its variance
        errors = answers.targets(questions) - answers.highest_count / 2
        scores = {"chance": (errors**2 + ((answers.highest_count + 1) ** 2 - 1) / 12).tolist()}
    rules = _learned_rules(answers, training) if training else {}
    scores |= {name: list(map(rule, hashed)) for name, rule in rules.items()}
    return {name: np.array(values) for name, values in scores.items()}


def _learned_rules(answers: AnswerSpace, training: Sequence[HashedQuestion]) -> dict[str, Rule]:
    groupings: dict[str, Callable[[HashedQuestion], tuple[Hashable, ...]]] = {"": lambda question: ("all",)}
    if any(question.type for question in training):
        groupings["_by_type"] = lambda question: (("type", question.type), "all")
    groupings["_by_question"] = lambda question: (question.text, ("type", question.type), "all")
    tallies: defaultdict[Hashable, Counter[Any]] = defaultdict(Counter)
    for question in training:
        for group in groupings["_by_question"](question):
            tallies[group][question.options[int(question.answer or 0)] if question.options else question.answer] += 1

    def commonest_option(question: HashedQuestion, groups: tuple[Hashable, ...]) -> float:
        counts = [tallies[group] for group in groups if group in tallies]
        return _chosen(question, [[count[option] for count in counts] for option in question.options])

    modes = {group: _modes(tally) for group, tally in tallies.items()}

    def commonest_open_answer(question: HashedQuestion, groups: tuple[Hashable, ...]) -> float:
        guesses = next(modes[group] for group in groups if group in modes)
        if answers.kind == "word":
            return (question.answer in guesses) / len(guesses)
        return fmean((guess - question.answer) ** 2 for guess in guesses)

    @cache
    def mean(group: Hashable) -> int:
        return round(fmean(tallies[group], list(tallies[group].values())))

    def mean_count(question: HashedQuestion, groups: tuple[Hashable, ...]) -> float:
        return (mean(next(group for group in groups if group in tallies)) - int(question.answer or 0)) ** 2

    kinds = {"commonest_answer": commonest_option if answers.kind == "choice" else commonest_open_answer}
    kinds |= {"mean_answer": mean_count} if answers.kind == "count" else {}
    rules: dict[str, Rule] = {
        name + suffix: lambda question, rule=rule, groups=groups: rule(question, groups(question))  # type: ignore[misc]
        for name, rule in kinds.items()
        for suffix, groups in groupings.items()
    }
    if answers.kind == "choice":
        right, places = tallies["all"], Counter(question.answer for question in training)
        offered = Counter(option for question in training for option in question.options)
        usual = len(training) / offered.total()  # an option starts from this rate, as if it had been offered once
        rules["most_often_right"] = lambda q: _chosen(q, [(right[o] + usual) / (offered[o] + 1) for o in q.options])
        rules["commonest_position"] = lambda q: _chosen(q, [places[place] for place in range(len(q.options))])
    return rules


def _modes(tally: Counter[Any]) -> set[Any]:
    most = max(tally.values())
    return {answer for answer, count in tally.items() if count == most}


def _chosen(question: Question | HashedQuestion, ranks: list[Any]) -> float:
    """The chance that the option that ranks highest is the right one."""
    best = max(ranks)
    return (ranks[int(question.answer or 0)] == best) / ranks.count(best)
