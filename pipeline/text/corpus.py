"""All of a dataset's text as tokens and flags."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from vqa_pipe.pipeline.core.hashing import fingerprint
from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.text.flags import match_flags, match_keys, word_flags
from vqa_pipe.pipeline.text.ragged import Ragged
from vqa_pipe.pipeline.text.tokens import tokenise

_WORDS_AT_ONCE = 500_000  # bounds the memory that matching takes


@dataclass(frozen=True)
class Corpus:
    vocabulary: list[str]
    word_flags: np.ndarray  # uint8 [vocabulary]
    sentences: Ragged  # the token ids of each distinct sentence
    questions: list[Question]
    question_sentences: Ragged  # for each question: its own sentence, then its options'
    clips: dict[str, str]  # the clips with captions, each with a fingerprint of them
    clip_sentences: Ragged  # for each of those clips: the sentence of each slot
    match_flags: Ragged  # for each question: the words of itself, its options and its story, end to end

    def word_counts(self) -> np.ndarray:
        """How often each word of the vocabulary occurs in questions, options and captions."""
        uses = np.bincount(
            np.concatenate([self.question_sentences.values, self.clip_sentences.values]), minlength=len(self.sentences)
        )
        return np.bincount(self.sentences.values, uses[self.sentences.rows], len(self.vocabulary))

    def question_words(self) -> int:
        """How many words the questions and options use. They come first in the vocabulary, before the captions' own."""
        return int(self.sentences.take(self.question_sentences.values).values.max(initial=-1)) + 1

    def without(self, clips: Collection[str]) -> tuple["Corpus", np.ndarray, np.ndarray]:
        """The corpus without these clips and their questions, and the former numbers of its words and sentences."""
        questions = np.flatnonzero([all(clip not in clips for clip in q.clips) for q in self.questions])
        own = self.question_sentences.take(questions)
        captions = self.clip_sentences.take(np.flatnonzero([clip not in clips for clip in self.clips]))
        used, numbers = _renumbered(np.concatenate([own.values, captions.values]))
        sentences = self.sentences.take(used)
        words, word_ids = _renumbered(sentences.values)
        corpus = Corpus(
            vocabulary=[self.vocabulary[word] for word in words],
            word_flags=self.word_flags[words],
            sentences=Ragged(word_ids, sentences.offsets),
            questions=[self.questions[number] for number in questions],
            question_sentences=Ragged(numbers[: len(own.values)], own.offsets),
            clips={clip: captions_hash for clip, captions_hash in self.clips.items() if clip not in clips},
            clip_sentences=Ragged(numbers[len(own.values) :], captions.offsets),
            match_flags=self.match_flags.take(questions),
        )
        return corpus, words, used


def _renumbered(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values in order of first use, and each value's place among them."""
    distinct, firsts, places = np.unique(values, return_index=True, return_inverse=True)
    order = firsts.argsort()
    return distinct[order], order.argsort()[places].astype(np.int32)


def distinct_sentences(questions: Sequence[Question], captions: Mapping[str, tuple[str, ...]]) -> list[str]:
    """In the order in which a corpus numbers them."""
    return list(
        dict.fromkeys(chain(*((question.text, *question.options) for question in questions), *captions.values()))
    )


def build_corpus(questions: Sequence[Question], captions: Mapping[str, tuple[str, ...]]) -> Corpus:
    numbers = {text: number for number, text in enumerate(distinct_sentences(questions, captions))}

    def numbered(texts: Iterable[str]) -> list[int]:
        return [numbers[text] for text in texts]

    own = Ragged.from_rows([numbered((question.text, *question.options)) for question in questions])
    clip_sentences = Ragged.from_rows([numbered(texts) for texts in captions.values()])
    vocabulary, sentences = tokenise(list(numbers))
    clip_numbers = {clip: number for number, clip in enumerate(captions)}
    stories = Ragged.from_rows([[clip_numbers[clip] for clip in q.clips if clip in clip_numbers] for q in questions])
    return Corpus(
        vocabulary=vocabulary,
        word_flags=word_flags(vocabulary),
        sentences=sentences,
        questions=list(questions),
        question_sentences=own,
        clips={clip: fingerprint(texts) for clip, texts in captions.items()},
        clip_sentences=clip_sentences,
        match_flags=_match_all(match_keys(vocabulary), sentences, own, clip_sentences, stories),
    )


def _match_all(keys: np.ndarray, sentences: Ragged, own: Ragged, clip_sentences: Ragged, stories: Ragged) -> Ragged:
    story_words = np.bincount(stories.rows, sentences.join(clip_sentences).lengths[stories.values], len(stories))
    words = sentences.join(own).lengths + story_words.astype(np.int64)
    blocks = np.cumsum(words + 1) // _WORDS_AT_ONCE
    flags = [np.empty(0, np.uint8)]
    for numbers in np.split(np.arange(len(own)), np.flatnonzero(np.diff(blocks)) + 1):
        texts, story = own.take(numbers), clip_sentences.join(stories.take(numbers))
        question = Ragged(texts.values[texts.offsets[:-1]], np.arange(len(numbers) + 1))
        options = Ragged.from_lengths(np.delete(texts.values, texts.offsets[:-1]), texts.lengths - 1)
        pairings = ((question, story), (options, question), (story, question))
        matched = [match_flags(keys, sentences, probes, targets) for probes, targets in pairings]
        by_question = np.argsort(np.concatenate([part.rows for part in matched]), kind="stable")
        flags.append(np.concatenate([part.values for part in matched])[by_question])
    return Ragged.from_lengths(np.concatenate(flags), words)
