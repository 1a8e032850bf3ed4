"""The text of a store: a group of tokens and flags, one of word vectors, and one for each sentence encoder."""

import os
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.hashing import fingerprint
from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.store.arrays import decode_group, encode_group
from vqa_pipe.pipeline.store.files import METADATA, Files
from vqa_pipe.pipeline.store.format import (
    TEXT,
    TEXT_GROUP_NAME,
    SentenceGroup,
    TextMetadata,
    TextSummary,
    group_metadata,
)
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.store.stream import Damaged
from vqa_pipe.pipeline.store.writer import writing
from vqa_pipe.pipeline.text.corpus import Corpus
from vqa_pipe.pipeline.text.ragged import Ragged
from vqa_pipe.pipeline.text.sentences import SentenceVectors, sentence_hashes

_RAGGED = ("sentences", "question_sentences", "clip_sentences", "match_flags")
_JSON = {"vocabulary": list[str], "questions": list[Question], "clips": dict[str, str]}
_SILENT = fingerprint(("",))
_BITS = np.unpackbits(np.arange(32, dtype=np.uint8)[:, None], axis=1, count=5, bitorder="little")


class Tokens(NamedTuple):
    ids: np.ndarray  # int32 [words], into the vocabulary
    flags: np.ndarray  # uint8 [words, 5]: capital, numeric, pronoun, unigram match, bigram match


@dataclass
class Text:
    """Whole sentences, never cut to a length."""

    corpus: Corpus
    vectors: np.ndarray | None  # float32 [vocabulary, width], NaN where a word has none
    metadata: TextMetadata
    files: Files
    encoded: dict[str, SentenceVectors] = field(default_factory=dict)  # by encoder; each is read when first needed

    def __post_init__(self) -> None:
        self.vocabulary, self.questions = self.corpus.vocabulary, self.corpus.questions
        self.fingerprint = self.metadata.vectors.removeprefix("vectors-")
        self.word_vectors: str = self.metadata.summary["word_vectors"]
        self.found = np.zeros(len(self.vocabulary), bool) if self.vectors is None else ~np.isnan(self.vectors[:, 0])
        self._question_numbers = {question.id: number for number, question in enumerate(self.questions)}
        self._clip_numbers = {clip: number for number, clip in enumerate(self.corpus.clips)}

    def question(self, question: Question) -> Tokens:
        """Its words, matched against the captions of its story."""
        return self._own(question)[0]

    def options(self, question: Question) -> list[Tokens]:
        return self._own(question)[1:]

    def story(self, question: Question) -> list[Tokens]:
        """The caption of each slot of its clips, matched against the question."""
        sentences = [sentence for clip in question.clips for sentence in self.caption_rows(clip)]
        words = sum(len(self.corpus.sentences[sentence]) for sentence in sentences)
        matches = self.corpus.match_flags[self._question_numbers[question.id]]
        return self._tokens(sentences, matches[len(matches) - words :])

    def captions(self, clip_id: str) -> list[Tokens]:
        """The caption of each slot, with no match flags."""
        return self._tokens(self.caption_rows(clip_id), None)

    def vector(self, sentence: str, encoder: str | None = None) -> np.ndarray:
        """The vector of a question, an option or a cue. `encoder` names a text encoder or an image-text stream."""
        found = self.sentence_vectors(encoder)
        (row,) = found.rows(sentence_hashes([sentence]))
        if row < 0:
            raise KeyError(f"{self.files.url} has no question, option or cue {sentence!r}")
        return found.vectors[row].copy()

    def sentence_vectors(self, encoder: str | None = None) -> SentenceVectors:
        """All of one encoder's vectors. It need not be named if it is the only one."""
        groups = self.metadata.sentences
        wanted = (encoder.partition("@")[0], os.path.abspath(encoder)) if encoder else groups
        if len(names := [name for name in groups if name in wanted]) != 1:
            others = f"name one of {', '.join(groups)}" if groups else "extract it with --text-encoder"
            what = f"no sentence vectors of {encoder}" if encoder else f"{len(groups)} sentence encoders"
            raise InputError(f"{self.files.url} has {what}: {others}")
        if names[0] not in self.encoded:
            self.encoded[names[0]] = read_sentences(self.files, groups[names[0]])
        return self.encoded[names[0]]

    def question_rows(self, question: Question) -> np.ndarray:
        """The rows of the question and its options, in the `sentence_vectors` of any encoder."""
        return self.corpus.question_sentences[self._question_numbers[question.id]]

    def caption_rows(self, clip_id: str) -> list[int]:
        return self.corpus.clip_sentences[self._clip_numbers[clip_id]].tolist() if clip_id in self._clip_numbers else []

    def has_captions(self, clip_id: str, captions: tuple[str, ...]) -> bool:
        """Whether these are the captions that were tokenised. No caption and one empty caption count as the same."""
        return self.corpus.clips.get(clip_id, _SILENT) == (fingerprint(captions) if captions else _SILENT)

    def caption_count(self, clip_id: str) -> int:
        return len(self.caption_rows(clip_id))

    def without(self, clips: Collection[str]) -> "Text":
        """The text without these clips' captions and questions, and without the words that only they use."""
        corpus, words, sentences = self.corpus.without(clips)
        vectors = None if self.vectors is None or not len(words) else self.vectors[words]
        old, content = self.metadata, fingerprint(corpus.questions, corpus.clips)

        def renamed(group: str) -> str:
            return f"{group.partition('-')[0]}-{fingerprint(group, content)}"

        groups = {name: replace(each, group=renamed(each.group)) for name, each in old.sentences.items()}
        summary = summarise(corpus, vectors, old.summary["tokenizer"], self.word_vectors, groups)
        metadata = TextMetadata(renamed(old.tokens), renamed(old.vectors), summary, old.training, groups)
        encoded = {name: self.sentence_vectors(name).take(sentences) for name in groups}
        return Text(corpus, vectors, metadata, self.files, encoded)

    def _own(self, question: Question) -> list[Tokens]:
        number = self._question_numbers[question.id]
        return self._tokens(self.corpus.question_sentences[number].tolist(), self.corpus.match_flags[number])

    def _tokens(self, sentences: list[int], matches: np.ndarray | None) -> list[Tokens]:
        tokens, start = [], 0
        for sentence in sentences:
            ids = self.corpus.sentences[sentence]
            bits = self.corpus.word_flags.take(ids)  # several times quicker than indexing, on so few
            bits = bits if matches is None else bits | matches[start : start + len(ids)]
            tokens.append(Tokens(ids, _BITS.take(bits, 0)))
            start += len(ids)
        return tokens


def summarise(
    corpus: Corpus, vectors: np.ndarray | None, tokenizer: str, word_vectors: str, sentences: dict[str, SentenceGroup]
) -> TextSummary:
    tasks: dict[str, dict[str, int]] = {}
    for (task, split), count in sorted(Counter((q.task, q.split) for q in corpus.questions).items()):
        tasks.setdefault(task, {})[split] = count
    summary = TextSummary(
        tokenizer=tokenizer,
        word_vectors=word_vectors,
        questions=len(corpus.questions),
        tasks=tasks,
        vocabulary=len(corpus.vocabulary),
    )
    if vectors is not None:
        found = ~np.isnan(vectors[:, 0])
        summary["vector_width"] = vectors.shape[1]
        summary["coverage"] = {
            "words": float(found.mean()),
            "tokens": float(np.average(found, weights=corpus.word_counts())),
        }
    if sentences:
        summary["sentences"] = len(corpus.sentences)
        summary["sentence_encoders"] = {name: each.width for name, each in sentences.items()}
    return summary


def read_text(store: Store, metadata: TextMetadata) -> Text:
    """The sentence vectors of a stream that has since been dropped or replaced are not served."""
    weights = {name: stream.settings.weights_sha256 for name, stream in store.stream_metadata.items()}
    current = {
        name: each
        for name, each in metadata.sentences.items()
        if not each.of_stream or weights.get(name) == each.model.weights_sha256
    }
    files = store.files
    return Text(
        read_corpus(files, metadata), read_vectors(files, metadata), replace(metadata, sentences=current), files
    )


def read_corpus(files: Files, metadata: TextMetadata) -> Corpus:
    arrays = _read_group(files, metadata.tokens)
    fields: dict[str, Any] = {name: Ragged(arrays[name], arrays[f"{name}_offsets"]) for name in _RAGGED}
    fields |= {name: msgspec.json.decode(arrays[name].tobytes(), type=kind) for name, kind in _JSON.items()}
    return Corpus(word_flags=arrays["word_flags"], **fields)


def read_vectors(files: Files, metadata: TextMetadata) -> np.ndarray | None:
    return _read_group(files, metadata.vectors).get("vectors")


def read_sentences(files: Files, sentences: SentenceGroup) -> SentenceVectors:
    return SentenceVectors(**_read_group(files, sentences.group))


def _read_group(files: Files, group: str) -> dict[str, np.ndarray]:
    try:
        return decode_group({name: files.read(f"{TEXT}/{group}/{name}") for name in files.sizes(f"{TEXT}/{group}")})
    except Exception as error:
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            raise
        raise Damaged(f"{files.url}: {TEXT}/{group} is damaged; `vqa-pipe extract` makes it again") from None


def write_text(files: Files, text: Text, old: TextMetadata | None) -> None:
    """Publish the groups that are missing or damaged, switch to them in one step, and drop those they replace."""
    corpus, metadata = text.corpus, text.metadata
    tokens = {name: np.frombuffer(msgspec.json.encode(getattr(corpus, name)), np.uint8) for name in _JSON}
    tokens["word_flags"] = corpus.word_flags
    for name in _RAGGED:
        tokens[name], tokens[f"{name}_offsets"] = getattr(corpus, name).values, getattr(corpus, name).offsets
    groups = {metadata.tokens: tokens, metadata.vectors: {} if text.vectors is None else {"vectors": text.vectors}}
    for name, each in metadata.sentences.items():
        groups[each.group] = {"hashes": text.encoded[name].hashes, "vectors": text.encoded[name].vectors}
    with writing(files):
        if METADATA not in files.sizes(TEXT):
            files.replace(f"{TEXT}/{METADATA}", group_metadata({}))
        for group, arrays in groups.items():
            present = bool(files.sizes(f"{TEXT}/{group}"))
            if present and _is_whole(files, group):
                continue
            if present:
                files.remove(f"{TEXT}/{group}")
            files.publish(f"{TEXT}/{group}", encode_group(arrays))
        files.replace(f"{TEXT}/{METADATA}", group_metadata(metadata))
        for group in old.groups - groups.keys() if old else ():
            files.remove(f"{TEXT}/{group}")


def drop_other_text(store: Store) -> None:
    """Remove the groups that a killed writer published and never switched to, or had not yet dropped."""
    current = store.text_metadata.groups if store.text_metadata else ()
    for group in filter(TEXT_GROUP_NAME.fullmatch, store.files.children(TEXT)):
        if group not in current:
            store.files.remove(f"{TEXT}/{group}")


def _is_whole(files: Files, group: str) -> bool:
    try:
        _read_group(files, group)
    except Damaged:
        return False
    return True
