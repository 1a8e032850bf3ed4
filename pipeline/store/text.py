"""The text of a store: a group of tokens and flags, and a group of word vectors."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

from vqa_pipe.pipeline.core.hashing import fingerprint
from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.store.arrays import decode_group, encode_group
from vqa_pipe.pipeline.store.files import METADATA, Files
from vqa_pipe.pipeline.store.format import TEXT, TEXT_GROUP_NAME, TextMetadata, TextSummary, group_metadata
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.store.stream import Damaged
from vqa_pipe.pipeline.store.writer import writing
from vqa_pipe.pipeline.text.corpus import Corpus
from vqa_pipe.pipeline.text.ragged import Ragged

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
        sentences = [sentence for clip in question.clips for sentence in self._caption_sentences(clip)]
        words = sum(len(self.corpus.sentences[sentence]) for sentence in sentences)
        matches = self.corpus.match_flags[self._question_numbers[question.id]]
        return self._tokens(sentences, matches[len(matches) - words :])

    def captions(self, clip_id: str) -> list[Tokens]:
        """The caption of each slot, with no match flags."""
        return self._tokens(self._caption_sentences(clip_id), None)

    def has_captions(self, clip_id: str, captions: tuple[str, ...]) -> bool:
        """Whether these are the captions that were tokenised. No caption and one empty caption count as the same."""
        return self.corpus.clips.get(clip_id, _SILENT) == (fingerprint(captions) if captions else _SILENT)

    def caption_count(self, clip_id: str) -> int:
        return len(self._caption_sentences(clip_id))

    def without(self, clips: Collection[str]) -> "Text":
        """The text without these clips' captions and questions, and without the words that only they use."""
        corpus, words = self.corpus.without(clips)
        vectors = None if self.vectors is None or not len(words) else self.vectors[words]
        old, content = self.metadata, fingerprint(corpus.questions, corpus.clips)
        tokens, vectors_group = (
            f"{name.partition('-')[0]}-{fingerprint(name, content)}" for name in (old.tokens, old.vectors)
        )
        summary = summarise(corpus, vectors, old.summary["tokenizer"], self.word_vectors)
        return Text(corpus, vectors, TextMetadata(tokens, vectors_group, summary, old.training))

    def _own(self, question: Question) -> list[Tokens]:
        number = self._question_numbers[question.id]
        return self._tokens(self.corpus.question_sentences[number].tolist(), self.corpus.match_flags[number])

    def _caption_sentences(self, clip_id: str) -> list[int]:
        return self.corpus.clip_sentences[self._clip_numbers[clip_id]].tolist() if clip_id in self._clip_numbers else []

    def _tokens(self, sentences: list[int], matches: np.ndarray | None) -> list[Tokens]:
        tokens, start = [], 0
        for sentence in sentences:
            ids = self.corpus.sentences[sentence]
            bits = self.corpus.word_flags.take(ids)  # several times quicker than indexing, on so few
            bits = bits if matches is None else bits | matches[start : start + len(ids)]
            tokens.append(Tokens(ids, _BITS.take(bits, 0)))
            start += len(ids)
        return tokens


def summarise(corpus: Corpus, vectors: np.ndarray | None, tokenizer: str, word_vectors: str) -> TextSummary:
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
    return summary


def read_text(files: Files, metadata: TextMetadata) -> Text:
    return Text(read_corpus(files, metadata), read_vectors(files, metadata), metadata)


def read_corpus(files: Files, metadata: TextMetadata) -> Corpus:
    arrays = _read_group(files, metadata.tokens)
    fields: dict[str, Any] = {name: Ragged(arrays[name], arrays[f"{name}_offsets"]) for name in _RAGGED}
    fields |= {name: msgspec.json.decode(arrays[name].tobytes(), type=kind) for name, kind in _JSON.items()}
    return Corpus(word_flags=arrays["word_flags"], **fields)


def read_vectors(files: Files, metadata: TextMetadata) -> np.ndarray | None:
    return _read_group(files, metadata.vectors).get("vectors")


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
        for group in {old.tokens, old.vectors} - groups.keys() if old else ():
            files.remove(f"{TEXT}/{group}")


def drop_other_text(store: Store) -> None:
    """Remove the groups that a killed writer published and never switched to, or had not yet dropped."""
    current = (store.text_metadata.tokens, store.text_metadata.vectors) if store.text_metadata else ()
    for group in filter(TEXT_GROUP_NAME.fullmatch, store.files.children(TEXT)):
        if group not in current:
            store.files.remove(f"{TEXT}/{group}")


def _is_whole(files: Files, group: str) -> bool:
    try:
        _read_group(files, group)
    except Damaged:
        return False
    return True
