"""Words, questions and captions with the lengths of the published datasets', for timing without them."""

import random
import string

import numpy as np

from vqa_pipe.pipeline.core.records import Question


def made_up_words(draw: random.Random, count: int) -> list[str]:
    return ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 9))) for _ in range(count)]


class _Writer(random.Random):
    """Draws from 8,000 words by Zipf's law."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._words, self._weights = made_up_words(self, 8000), np.cumsum(1 / np.arange(1, 8001)).tolist()

    def sentence(self, least: int, most: int) -> str:
        return " ".join(self.choices(self._words, cum_weights=self._weights, k=self.randint(least, most)))


def made_up_questions(count: int, clips: int, seed: int) -> list[Question]:
    """Shaped like TGIF-QA's: half of the questions have five options."""
    draw = _Writer(seed)
    return [
        Question(
            id=str(number),
            clips=(f"g{number % clips}",),
            text=draw.sentence(6, 13).capitalize() + "?",
            options=tuple(draw.sentence(1, 4) for _ in range(5 * (number % 2))),
            answer=number % 5,
            split="val" if number % 7 == 0 else "train",
            task="action" if number % 2 else "count",
        )
        for number in range(count)
    ]


def made_up_episodes(count: int, seed: int) -> tuple[list[Question], dict[str, list[str]]]:
    """Shaped like PororoQA's: questions, and each episode's captions."""
    draw = _Writer(seed)
    captions = {f"e{n}": [draw.sentence(1, 8) for _ in range(draw.randint(32, 72))] for n in range(count)}
    questions = [
        Question(
            id=f"{episode}-{number}",
            clips=(episode,),
            text=draw.sentence(5, 12) + "?",
            options=tuple(draw.sentence(3, 11) for _ in range(5)),
            answer=number % 5,
            split="val" if place % 3 == 2 else "train",
            task="pororoqa",
        )
        for place, episode in enumerate(captions)
        for number in range(50)
    ]
    return questions, captions
