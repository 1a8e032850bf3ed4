"""Tiny stores in which each kind of question can be answered from one input only."""

import random

import numpy as np

from benchmarks.stores import build_store
from vqa_pipe.pipeline.core.records import Question

COLOURS = ("red", "green", "blue", "black")
PLACES = ("garden", "attic", "cellar", "shed")
WIDTH = 12
SMALL = {"width": 16, "word_width": 16, "epochs": 2, "batch_size": 16, "precision": "fp32", "device": "cpu"}
TINY = {
    "mdam": SMALL | {"model": "mdam", "heads": 2, "task": "choice"},
    "sta": SMALL | {"model": "sta", "task": "choice"},
}


def world(clips=40, seed=0):
    """Features, questions and captions. One slot shows a colour, some are lit, and one caption names a place."""
    rng, noise = random.Random(seed), np.random.default_rng(seed)
    features, captions, questions = {}, {}, []
    for number in range(clips):
        clip, split = f"clip{number}", ("train", "train", "train", "val", "test")[number % 5]
        slots, colour, place, lit = rng.randint(3, 5), rng.choice(COLOURS), rng.choice(PLACES), rng.randint(0, 3)
        features[clip] = noise.normal(0, 0.05, (slots, WIDTH))
        features[clip][rng.randrange(slots), COLOURS.index(colour)] += 1
        features[clip][rng.sample(range(slots), lit), -1] += 1
        captions[clip] = rng.sample([f"the Key is in the {place}", "", *["well well"] * (slots - 2)], slots)
        asked = [
            {"task": "count", "text": "How many are lit?", "answer": lit},
            {"task": "word", "text": "What colour?", "answer": colour},
        ]
        for kind, text, right, among in (
            ("frames", "What colour?", colour, COLOURS),
            ("captions", "Where is the key?", place, PLACES),
        ):
            options = tuple(rng.sample(among, len(among)))
            asked.append(
                {"task": "choice", "type": kind, "text": text, "options": options, "answer": options.index(right)}
            )
        questions += [
            Question(id=f"{clip}:{k}", clips=(clip,), split=split, **fields) for k, fields in enumerate(asked)
        ]
    return features, questions, captions


def world_store(path, clips=40, edit=lambda questions: questions, **options):
    features, questions, captions = world(clips)
    return build_store(path, features, edit(questions), captions, **options)


def write_vectors(path, words, offset=0.0):
    """A GloVe file in which a word's vector follows from its letters."""
    vectors = {word: np.random.default_rng(list(word.encode())).normal(offset, 0.4, 6).round(3) for word in words}
    path.write_text("".join(f"{word} {' '.join(map(str, vector))}\n" for word, vector in vectors.items()))
    return vectors
