import random
from itertools import pairwise

import numpy as np
import pytest
import spacy

from benchmarks.stores import build_store
from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.text import corpus
from vqa_pipe.pipeline.text.tokens import tokenise

WORDS = "He he she I It the The red RED ball ball, Don't don't 3 R2D2 U.S. (see) ? ... e-mail $5 :) can't. 'em".split()


def question(text, options=(), clips=("a",), number=0):
    return Question(id=str(number), clips=clips, text=text, options=options, split="train", task="t")


def stored_text(path, questions, captions):
    return build_store(
        path, {clip: np.ones((len(lines), 2)) for clip, lines in captions.items()}, questions, captions
    ).text()


def spelled(text, tokens):
    return [(text.vocabulary[word], "".join(map(str, flags))) for word, flags in zip(*tokens, strict=True)]


def test_worked_example(tmp_path):
    asked = question("Did she hide the Red ball?", ("She hid 2, the red one", "ball?"))
    text = stored_text(tmp_path / "s", [asked], {"a": ["I saw the red", "ball, did she?"]})
    # capital, numeric, pronoun, unigram, bigram
    assert spelled(text, text.question(asked)) == [
        ("Did", "10011"), ("she", "00111"), ("hide", "00000"), ("the", "00011"), ("Red", "10011"),
        ("ball", "00010"),  # "red" and "ball" are in different captions
        ("?", "00000"),
    ]  # fmt: skip
    assert [spelled(text, option) for option in text.options(asked)] == [
        [
            ("She", "10110"),
            ("hid", "00000"),
            ("2", "01000"),
            (",", "00000"),
            ("the", "00011"),
            ("red", "00011"),
            ("one", "00000"),
        ],
        [("ball", "00010"), ("?", "00000")],
    ]
    assert [spelled(text, caption) for caption in text.story(asked)] == [
        [("I", "10100"), ("saw", "00000"), ("the", "00011"), ("red", "00011")],
        [("ball", "00010"), (",", "00000"), ("did", "00011"), ("she", "00111"), ("?", "00000")],
    ]
    assert spelled(text, text.captions("a")[0]) == [
        ("I", "10100"),
        ("saw", "00000"),
        ("the", "00000"),
        ("red", "00000"),
    ]


def literal_matches(words, others):
    def pairs(sentence):
        return [(a.lower(), b.lower()) for a, b in pairwise(sentence)]

    def is_word(token):
        return any(character.isalnum() for character in token)

    singles = {token.lower() for other in others for token in other if is_word(token)}
    doubles = {pair for other in others for pair in pairs(other) if all(map(is_word, pair))}
    return [
        [int(word.lower() in singles), int(any(pair in doubles for pair in pairs(words[max(0, i - 1) : i + 2])))]
        for i, word in enumerate(words)
    ]


@pytest.mark.parametrize("seed", range(3))
def test_tokens_and_matches_equal_a_literal_reading(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(corpus, "_WORDS_AT_ONCE", 200)
    draw, tokenizer = random.Random(seed), spacy.blank("en").tokenizer

    def sentence(least=1):
        return " ".join(draw.choices(WORDS, k=draw.randint(least, 8)))

    def split(text):
        return [token.text for token in tokenizer(text)]

    captions = {clip: [sentence(0) for _ in range(draw.randint(1, 4))] for clip in "abc"}
    questions = [
        question(
            sentence(),
            tuple(sentence() for _ in range(draw.choice([0, 2, 5]))),
            tuple(draw.sample("abc", draw.randint(1, 3))),
            n,
        )
        for n in range(40)
    ]
    text = stored_text(tmp_path / "s", questions, captions)
    for q in questions:
        story = [line for clip in q.clips for line in captions[clip]]
        pairings = [(q.text, story), *((line, [q.text]) for line in (*q.options, *story))]
        for (line, others), tokens in zip(pairings, [text.question(q), *text.options(q), *text.story(q)], strict=True):
            assert [text.vocabulary[word] for word in tokens.ids] == split(line)
            assert tokens.flags[:, 3:].tolist() == literal_matches(split(line), list(map(split, others)))


def test_nothing_is_cut_to_a_length():
    vocabulary, sentences = tokenise(["word " * 1999 + "end"])
    assert len(sentences[0]) == 2000
    assert vocabulary[sentences[0][-1]] == "end"
