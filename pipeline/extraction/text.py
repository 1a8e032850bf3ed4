"""The text stages: tokenise, flag, and look up word vectors. Their output depends on nothing but their input."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.hashing import fingerprint
from vqa_pipe.pipeline.core.records import Dataset, Question
from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.datasets.splits import with_copies_together
from vqa_pipe.pipeline.extraction.stages import stage_fingerprint
from vqa_pipe.pipeline.store.format import ClipEntry, TextMetadata
from vqa_pipe.pipeline.store.reader import Damaged, Store
from vqa_pipe.pipeline.store.text import Text, read_corpus, read_vectors
from vqa_pipe.pipeline.text import vectors as word_vectors
from vqa_pipe.pipeline.text.corpus import Corpus, build_corpus
from vqa_pipe.pipeline.text.flags import PRONOUNS
from vqa_pipe.pipeline.text.tokens import tokenizer_name


@dataclass
class TextWork:
    """The text that a store should hold, with whatever part of it the store holds already."""

    manifest: Manifest
    questions: list[Question]
    captions: dict[str, tuple[str, ...]]
    old: TextMetadata | None

    def __post_init__(self) -> None:
        self.settings = {
            "dataset": self.manifest.name,
            "tokenizer": tokenizer_name(),
            "sentences": fingerprint(self.questions, self.captions),
            "pronouns": sorted(PRONOUNS),
            "word_vectors": word_vectors.identify(self.manifest.word_vectors),
        }
        self.tokens_group = f"tokens-{stage_fingerprint('flag', self.settings)}"
        self.vectors_group = f"vectors-{stage_fingerprint('vectors', self.settings)}"
        self.corpus: Corpus | None = None
        self.vectors: np.ndarray | None = None
        self.has_vectors = False

    @property
    def is_current(self) -> bool:
        return bool(self.corpus and self.has_vectors and self.old and self.old.training == self.manifest.training)

    def compute(self) -> Text:
        corpus = self.corpus or build_corpus(self.questions, self.captions)
        vectors = (
            self.vectors if self.has_vectors else word_vectors.look_up(self.manifest.word_vectors, corpus.vocabulary)
        )
        summary = {key: self.settings[key] for key in ("tokenizer", "word_vectors")} | _counts(corpus, vectors)
        return Text(
            corpus, vectors, TextMetadata(self.tokens_group, self.vectors_group, summary, self.manifest.training)
        )


def stored_corpus(store: Store) -> Corpus | None:
    with suppress(Damaged):
        return read_corpus(store.files, store.text_metadata) if store.text_metadata else None
    return None


def check_no_table_gone(url: str, stored: list[Question], dataset: Dataset) -> None:
    """A table that is missing is more often an accident than a wish to drop its questions."""
    ids, origins = {q.id for q in dataset.questions}, {q.origin for q in dataset.questions}
    for origin, count in Counter(q.origin for q in stored if q.origin not in origins and q.id not in ids).items():
        raise InputError(
            f"{url} holds {count:,} questions from the table `{origin}`, which has gone: "
            "put it back, or give --overwrite to drop them"
        )


def plan_text(
    manifest: Manifest,
    dataset: Dataset,
    store: Store,
    entries: Mapping[str, ClipEntry],
    contents: Mapping[str, str],
    corpus: Corpus | None,
) -> TextWork:
    """`contents` gives the hashes of the clips' videos, and `corpus` is the store's.

    Captions come from `entries` where a clip is stored, so that they always belong to its rows.
    """
    old, captions = store.text_metadata, {}
    if manifest.sampling == "midpoints":
        captions = {clip.id: clip.captions for clip in dataset.clips if not clip.problem}
        captions = dict(sorted((captions | {clip: entry.captions for clip, entry in entries.items()}).items()))
    work = TextWork(manifest, with_copies_together(dataset, contents), captions, old)
    if old and old.tokens == work.tokens_group:
        work.corpus = corpus
    if old and old.vectors == work.vectors_group:
        with suppress(Damaged):
            work.vectors, work.has_vectors = read_vectors(store.files, old), True
    return work


def _counts(corpus: Corpus, vectors: np.ndarray | None) -> dict[str, Any]:
    tasks: dict[str, dict[str, int]] = {}
    for (task, split), count in sorted(Counter((q.task, q.split) for q in corpus.questions).items()):
        tasks.setdefault(task, {})[split] = count
    counts = {"questions": len(corpus.questions), "tasks": tasks, "vocabulary": len(corpus.vocabulary)}
    if vectors is None:
        return counts
    found = ~np.isnan(vectors[:, 0])
    coverage = {"words": float(found.mean()), "tokens": float(np.average(found, weights=corpus.word_counts()))}
    return counts | {"vector_width": vectors.shape[1], "coverage": coverage}
