"""MDAM's five flags for each word, as bits: three of the word itself, and two for matches with the question."""

from collections.abc import Sequence

import numpy as np

from vqa_pipe.pipeline.text.ragged import Ragged

CAPITAL, NUMERIC, PRONOUN, UNIGRAM, BIGRAM = (1 << bit for bit in range(5))
PRONOUNS = frozenset({"i", "me", "you", "he", "him", "she", "her", "it", "we", "us", "they", "them"})
_PUNCTUATION = -1
NUMBER_WORDS = {
    word: number
    for number, word in enumerate("zero one two three four five six seven eight nine ten eleven twelve".split())
}


def word_flags(vocabulary: Sequence[str]) -> np.ndarray:
    """uint8 [vocabulary]: the flags that a word has wherever it stands."""
    return np.array(
        [
            CAPITAL * any(map(str.isupper, word))
            + NUMERIC * any(map(str.isdigit, word))
            + PRONOUN * (word.lower() in PRONOUNS)
            for word in vocabulary
        ],
        np.uint8,
    )


def match_keys(vocabulary: Sequence[str]) -> np.ndarray:
    """int64 [vocabulary]: equal for words that match each other, and negative for punctuation."""
    keys: dict[str, int] = {}
    return np.array(
        [
            keys.setdefault(word.lower(), len(keys)) if any(map(str.isalnum, word)) else _PUNCTUATION
            for word in vocabulary
        ],
        np.int64,
    )


def match_flags(keys: np.ndarray, sentences: Ragged, probes: Ragged, targets: Ragged) -> Ragged:
    """For each row, the match flags of the words of its `probes` sentences against its `targets` sentences."""
    words, pairs = _grams(keys, sentences, probes)
    target_words, target_pairs = _grams(keys, sentences, targets)
    starts_pair = np.isin(pairs, target_pairs[target_pairs >= 0])
    in_pair = starts_pair | np.roll(starts_pair, 1)
    flags = UNIGRAM * np.isin(words, target_words[target_words >= 0]) + BIGRAM * in_pair
    return Ragged(flags.astype(np.uint8), sentences.join(probes).offsets)


def _grams(keys: np.ndarray, sentences: Ragged, groups: Ragged) -> tuple[np.ndarray, np.ndarray]:
    """A number for each word, and for the pair that it starts, which differs between groups; -1 where there is none."""
    tokens = sentences.take(groups.values)
    key, sentence = keys[tokens.values], tokens.rows
    words = np.where(key >= 0, groups.rows[sentence] * len(keys) + key, -1)
    pairs = np.full(len(key), -1)
    adjacent = (key[:-1] >= 0) & (key[1:] >= 0) & (sentence[:-1] == sentence[1:])
    pairs[:-1] = np.where(adjacent, words[:-1] * len(keys) + key[1:], -1)
    return words, pairs
