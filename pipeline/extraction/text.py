"""The text that a store should hold: tokens, flags, and vectors of words and of sentences."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.hashing import fingerprint
from vqa_pipe.pipeline.core.records import Dataset, Question, Sampling, TextModel
from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.datasets.splits import with_copies_together
from vqa_pipe.pipeline.extraction.options import Options
from vqa_pipe.pipeline.extraction.request import Request
from vqa_pipe.pipeline.extraction.sentences import SentencePlan, text_encoder
from vqa_pipe.pipeline.store.files import Files
from vqa_pipe.pipeline.store.format import ClipEntry, SentenceGroup, TextMetadata
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.store.stream import Damaged
from vqa_pipe.pipeline.store.text import Text, read_corpus, read_vectors, summarise, write_text
from vqa_pipe.pipeline.text import vectors as word_vectors
from vqa_pipe.pipeline.text.corpus import Corpus, build_corpus, distinct_sentences
from vqa_pipe.pipeline.text.flags import PRONOUNS
from vqa_pipe.pipeline.text.sentences import SentenceVectors
from vqa_pipe.pipeline.text.tokens import tokenizer_name


@dataclass
class TextPlan:
    """The wanted text, with whatever part of it the store holds already."""

    manifest: Manifest
    questions: list[Question]
    captions: dict[str, tuple[str, ...]]
    old: TextMetadata | None
    vectors_identity: str
    towers: dict[str, TextModel] = field(default_factory=dict)  # by stream
    options: Options = field(default_factory=lambda: Options.checked({}))  # where to encode sentences

    def __post_init__(self) -> None:
        # A group is named for all that decides its content, so equal names mean that nothing needs to be redone.
        common = [self.manifest.name, tokenizer_name(), fingerprint(self.questions, self.captions)]
        self.tokens_group = f"tokens-{fingerprint('flag', [*common, sorted(PRONOUNS)])}"
        self.vectors_group = f"vectors-{fingerprint('vectors', [*common, self.vectors_identity])}"
        self.corpus: Corpus | None = None
        self.vectors: np.ndarray | None = None
        self.has_vectors = self.is_stored = False
        named = dict([text_encoder(self.manifest.text_encoder, self.old)] if self.manifest.text_encoder else [])
        sentences = cache(lambda: distinct_sentences(self.questions, self.captions))
        self.encoders = {
            name: SentencePlan(model, name in self.towers, common[-1], sentences)
            for name, model in (named | self.towers).items()
            if self.questions or self.captions
        }

    def take_stored(self, files: Files, corpus: Corpus | None) -> None:
        """Reuse the store's corpus and its vectors, where they are current and whole."""
        if self.old and self.old.tokens == self.tokens_group:
            self.corpus = corpus
        if self.old and self.old.vectors == self.vectors_group:
            with suppress(Damaged):
                self.vectors, self.has_vectors = read_vectors(files, self.old), True
        if self.old:
            for each in self.encoders.values():
                each.take_stored(files, self.old)
            is_same = (self.old.training, self.old.sentences) == (self.manifest.training, self._sentence_groups())
            is_whole = self.corpus is not None and self.has_vectors and len(self.old.sentences) == len(self.encoders)
            self.is_stored = is_same and is_whole

    def _sentence_groups(self) -> dict[str, SentenceGroup]:
        return {name: group for name, each in self.encoders.items() if (group := each.described())}

    @property
    def sentences(self) -> int:
        return sum(1 + len(q.options) for q in self.questions) + sum(map(len, self.captions.values()))

    def tokenise(self) -> Corpus:
        self.corpus = self.corpus or build_corpus(self.questions, self.captions)
        return self.corpus

    def look_up_vectors(self) -> np.ndarray | None:
        if not self.has_vectors:
            word_vectors.identify(self.manifest.word_vectors)  # the store may remember a file that has since gone
            self.vectors = word_vectors.look_up(self.manifest.word_vectors, self.tokenise().vocabulary)
            self.has_vectors = True
        return self.vectors

    def encode_sentences(self) -> dict[str, SentenceVectors]:
        return {name: each.complete(self.options) for name, each in self.encoders.items()}

    def write(self, files: Files) -> None:
        corpus, vectors, encoded = self.tokenise(), self.look_up_vectors(), self.encode_sentences()
        summary = summarise(corpus, vectors, tokenizer_name(), self.vectors_identity, groups := self._sentence_groups())
        metadata = TextMetadata(self.tokens_group, self.vectors_group, summary, self.manifest.training, groups)
        write_text(files, Text(corpus, vectors, metadata, files, encoded), self.old)
        self.is_stored = True


def stored_corpus(store: Store) -> Corpus | None:
    with suppress(Damaged):
        return read_corpus(store.files, store.text_metadata) if store.text_metadata else None
    return None


def _vectors_identity(source: str, old: TextMetadata | None) -> str:
    """Vectors that the store has already need not be at hand, for as long as the text stays the same."""
    try:
        return word_vectors.identify(source)
    except InputError:
        if old and word_vectors.source_of(old.summary["word_vectors"]) == source:
            return old.summary["word_vectors"]
        raise


def check_no_table_gone(url: str, stored: list[Question], dataset: Dataset) -> None:
    """A table that is missing is more often an accident than a wish to drop its questions."""
    ids, origins = {q.id for q in dataset.questions}, {q.origin for q in dataset.questions}
    for origin, count in Counter(q.origin for q in stored if q.origin not in origins and q.id not in ids).items():
        raise InputError(
            f"{url} holds {count:,} questions from the table `{origin}`, which has gone: "
            "put it back, or give --overwrite to drop them"
        )


def _wanted_captions(
    dataset: Dataset, streams: Sequence[Mapping[str, ClipEntry]], one_for_silence: bool
) -> dict[str, tuple[str, ...]]:
    """Each clip's captions: those of the first stream that has the clip, so that they belong to its rows.

    With `one_for_silence`, a clip with no dialogue has one empty caption, as it has under midpoint sampling.
    """
    captions = {
        clip.id: clip.captions
        for clip in dataset.clips
        if (one_for_silence or clip.cues or clip.scene_captions) and not (clip.problem or clip.subtitle_problem)
    }
    for entries in reversed(streams):
        captions |= {clip: entry.captions for clip, entry in entries.items() if entry.captions or clip in captions}
    return {clip: texts for clip, texts in sorted(captions.items()) if texts}


class StreamEntries(NamedTuple):
    name: str
    sampling: Sampling
    is_import: bool
    entries: Mapping[str, ClipEntry]
    tower: TextModel | None


def plan_text(
    dataset: Dataset, store: Store, request: Request, streams: list[StreamEntries], corpus: Corpus | None
) -> TextPlan:
    """`corpus` is the store's. Any command that sees the same streams plans the same text."""
    streams = sorted(streams, key=lambda stream: (stream.sampling != "midpoints", stream.is_import, stream.name))
    samplings = [stream.sampling for stream in streams] or [source.sampling for source in request.sources.values()]
    captions = _wanted_captions(dataset, [stream.entries for stream in streams], "midpoints" in samplings)
    contents: dict[str, str] = {}
    if dataset.split_by_us:
        # Hashes of videos and of imported arrays cannot be compared, so arrays count only where there are no videos.
        videos = [stream for stream in streams if not stream.is_import]
        entries = {clip: entry for stream in videos or streams[:1] for clip, entry in stream.entries.items()}
        contents = request.videos.identities(dataset.clips if videos or not streams else [], entries)
    identity = _vectors_identity(request.manifest.word_vectors, store.text_metadata)
    towers = {stream.name: stream.tower for stream in streams if stream.tower}
    questions = with_copies_together(dataset, contents)
    text = TextPlan(request.manifest, questions, captions, store.text_metadata, identity, towers, request.options)
    text.take_stored(store.files, corpus)
    return text
