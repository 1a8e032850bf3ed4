"""The sentence vectors that a store should hold. Only sentences that it lacks are encoded."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import numpy as np

from vqa_pipe.pipeline.core.cores import usable_cores
from vqa_pipe.pipeline.core.devices import choose_device
from vqa_pipe.pipeline.core.errors import InputError, Stopped, cause
from vqa_pipe.pipeline.core.hashing import fingerprint
from vqa_pipe.pipeline.core.hub import is_local, model_folder, revision_of
from vqa_pipe.pipeline.core.records import TextModel
from vqa_pipe.pipeline.encoders.weights import sha256
from vqa_pipe.pipeline.extraction.options import Options
from vqa_pipe.pipeline.extraction.progress import FrameProgress
from vqa_pipe.pipeline.store.files import Files
from vqa_pipe.pipeline.store.format import SentenceGroup, StreamMetadata, TextMetadata
from vqa_pipe.pipeline.store.stream import Damaged
from vqa_pipe.pipeline.store.text import read_sentences
from vqa_pipe.pipeline.text.sentences import SentenceVectors, sentence_hashes


def text_tower(stream: StreamMetadata) -> TextModel | None:
    settings = stream.settings
    return TextModel(stream.model, settings.weights_sha256, settings.precision) if settings.text_tower else None


def text_encoder(given: str, old: TextMetadata | None) -> tuple[str, TextModel]:
    """Its name and its model. One that the store has stays at its revision, and need not be at hand."""
    name = given if is_local(given) else given.partition("@")[0]
    stored = old.sentences[name].model if old and name in old.sentences else None
    if stored and given in (name, stored.source) and not os.path.isdir(given):
        return name, stored
    folder = model_folder(given)
    return name, TextModel(given if is_local(given) else f"{name}@{revision_of(folder)}", sha256(folder))


class SentencePlan:
    """One model's vectors of the wanted sentences. `content` is a fingerprint of those."""

    def __init__(self, model: TextModel, of_stream: bool, content: str, sentences: Callable[[], list[str]]) -> None:
        self._model, self._of_stream, self._sentences = model, of_stream, sentences
        self.group = f"sentences-{fingerprint(content, model.identity)}"
        self._known = SentenceVectors(np.empty(0, np.uint64), np.empty((0, 0)))
        self._is_complete = False

    def take_stored(self, files: Files, old: TextMetadata) -> None:
        for stored in (each for each in old.sentences.values() if each.model.identity == self._model.identity):
            with suppress(Damaged):
                self._known, self._is_complete = read_sentences(files, stored), stored.group == self.group
                return

    @cached_property
    def _hashes(self) -> np.ndarray:
        return sentence_hashes(self._sentences())

    @property
    def missing(self) -> np.ndarray:
        """The numbers of the sentences that are still to be encoded."""
        return np.empty(0, int) if self._is_complete else np.flatnonzero(self._known.rows(self._hashes) < 0)

    def described(self) -> SentenceGroup | None:
        """None until the vectors are there."""
        width = self._known.vectors.shape[1]
        return SentenceGroup(self.group, self._model, width, self._of_stream) if self._is_complete else None

    def complete(self, options: Options) -> SentenceVectors:
        if not self._is_complete:
            missing = np.flatnonzero((rows := self._known.rows(self._hashes)) < 0)
            new = self._encode(missing, options) if len(missing) else self._known.vectors[:0]
            vectors: np.ndarray = np.empty((len(rows), new.shape[1]), new.dtype)
            vectors[missing] = new
            if len(missing) < len(rows):
                found = np.flatnonzero(rows >= 0)  # as one nested expression, this takes mypy over a minute
                known_rows = rows[found]
                vectors[found] = self._known.vectors[known_rows]
            self._known, self._is_complete = SentenceVectors(self._hashes, vectors), True
        return self._known

    def _encode(self, numbers: np.ndarray, options: Options) -> np.ndarray:
        """This runs in the command's own process, also where the videos go to a cluster."""
        from vqa_pipe.pipeline.encoders.sentences import encode_sentences

        model, everything = self._model, self._sentences()
        if sha256(folder := model_folder(model.source)) != model.weights_sha256:
            raise InputError(f"{model.source} no longer holds the model that the store's vectors were made with")
        device = choose_device("auto" if options.names_a_cluster else options.device.partition(",")[0].strip())
        sentences, vectors = [everything[number] for number in numbers], np.empty((0, 0))
        batches = encode_sentences(folder, sentences, model.precision, device, options.cores or usable_cores())
        try:
            with FrameProgress(len(numbers), 0, options.progress, "sentences") as progress, np.errstate(over="ignore"):
                for rows, batch in batches:
                    if not len(vectors):
                        vectors = np.empty((len(numbers), batch.shape[1]), "f4" if model.precision == "fp32" else "f2")
                    vectors[rows] = batch
                    progress.advance(len(rows), 0)
        except RuntimeError as error:  # how torch reports a device's faults
            raise Stopped(f"the text encoder failed on {device}: {cause(error)}") from error
        if not np.isfinite(vectors).all():
            raise InputError(f"{model.source} gives sentence vectors that are not finite in {vectors.dtype}")
        return vectors
