"""A model's own numbering of words, which outlives the store that it came from."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.store.text import Text
from vqa_pipe.pipeline.training.alignment import samples_at_cues


def words_in_use(store: Store, captions: bool) -> int:
    """How many of the store's words a run can meet. Cues that it never reads thus change nothing about it."""
    text = store.stored_text
    return len(text.vocabulary) if captions or samples_at_cues(store) else text.corpus.question_words()


class Vocabulary(Struct, frozen=True):
    """Id 0 is any unknown word. The learned words (in lower case) follow, then the pretrained ones (as written)."""

    learned: tuple[str, ...]
    pretrained: tuple[str, ...]

    @classmethod
    def of(cls, store: Store, training: Sequence[Question], captions: bool) -> "Vocabulary":
        """Every word that has a vector, and those others that training will see."""
        text = store.text()
        sentences = [tokens for question in training for tokens in (text.question(question), *text.options(question))]
        if captions:
            clips = {clip for question in training for clip in question.clips}
            sentences += [tokens for clip in clips for tokens in text.captions(clip)]
        seen = np.zeros(len(text.vocabulary), bool)
        for tokens in sentences:
            seen[tokens.ids] = True
        learned = {text.vocabulary[index].lower() for index in np.flatnonzero(seen & ~text.found)}
        pretrained = np.flatnonzero(text.found[: words_in_use(store, captions)])
        return cls(tuple(sorted(learned)), tuple(text.vocabulary[index] for index in pretrained))

    def ids(self, words: Sequence[str]) -> np.ndarray:
        learned = {word: number for number, word in enumerate(self.learned, 1)}
        pretrained = {word: number for number, word in enumerate(self.pretrained, 1 + len(learned))}
        return np.array(
            [pretrained.get(word) or learned.get(word.lower()) or pretrained.get(word.lower(), 0) for word in words],
            np.int64,
        )

    def extended(self, vectors: np.ndarray, text: Text) -> tuple["Vocabulary", np.ndarray]:
        """With the new words of another store, if its vectors agree with ours on the words that both have."""
        if text.vectors is None or text.vectors.shape[1] != vectors.shape[1]:
            return self, vectors
        rows = {word: row for row, word in enumerate(self.pretrained)}
        ours = np.array([rows.get(word, -1) for word in text.vocabulary], np.int64)
        both, new = text.found & (ours >= 0), text.found & (ours < 0)
        if not both.any() or not np.array_equal(text.vectors[both], vectors[ours[both]]):
            return self, vectors
        words = tuple(text.vocabulary[index] for index in np.flatnonzero(new))
        return Vocabulary(self.learned, self.pretrained + words), np.concatenate([vectors, text.vectors[new]])
