"""One vector for each distinct sentence, found by a hash of its text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash


def sentence_hashes(sentences: Sequence[str]) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(each.encode()) for each in sentences), np.uint64, len(sentences))


@dataclass(frozen=True)
class SentenceVectors:
    """Its rows are in the order of the corpus's sentences."""

    hashes: np.ndarray  # uint64 [sentences]
    vectors: np.ndarray  # [sentences, width]

    @cached_property
    def _order(self) -> np.ndarray:
        return self.hashes.argsort()

    def rows(self, hashes: np.ndarray) -> np.ndarray:
        """The row of each hash, or -1 where there is none."""
        if not len(self.hashes):
            return np.full(len(hashes), -1)
        rows = self._order.take(np.searchsorted(self.hashes, hashes, sorter=self._order), mode="clip")
        return np.where(self.hashes[rows] == hashes, rows, -1)

    def take(self, rows: np.ndarray) -> "SentenceVectors":
        return SentenceVectors(self.hashes[rows], self.vectors[rows])
