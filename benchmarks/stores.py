"""Real stores from given features, for benchmarks and tests that need no video and no backbone."""

from contextlib import nullcontext
from importlib.util import find_spec
from unittest import mock

import numpy as np
from msgspec.structs import replace

from vqa_pipe.pipeline.core.hashing import fingerprint
from vqa_pipe.pipeline.core.records import FrameSettings, Preprocess, Slots
from vqa_pipe.pipeline.datasets.manifest import load_manifest
from vqa_pipe.pipeline.extraction.text import TextPlan
from vqa_pipe.pipeline.store.files import files_at
from vqa_pipe.pipeline.store.format import StoreMetadata, StreamMetadata
from vqa_pipe.pipeline.store.layout import prepare_store, prepare_stream
from vqa_pipe.pipeline.store.reader import open_store
from vqa_pipe.pipeline.store.writer import NewRows, PartWriter
from vqa_pipe.pipeline.text import corpus
from vqa_pipe.pipeline.text.ragged import Ragged
from vqa_pipe.pipeline.text.vectors import identify


def new_rows(clip_id, features, captions=()):
    rows = range(len(features))
    slots = Slots((clip_id,), (0,) * len(rows), tuple(rows), tuple(row / 10 for row in rows))
    new = NewRows.of(features.astype(np.float16), slots, plan="", stamp="", content=fingerprint(features.tobytes()))
    return NewRows(new.features, replace(new.entry, captions=tuple(captions)))


def _cut_at_spaces(sentences):
    """`make gpu-check` runs without spaCy, and its made-up text needs no more than this."""
    words = {}
    rows = [[words.setdefault(word, len(words)) for word in text.replace("?", " ?").split()] for text in sentences]
    return list(words), Ragged.from_rows(rows)


def build_store(path, features, questions=(), captions=None, *, dataset="folder", word_vectors="none", training=None):
    """`features` maps clip ids to [slots, width] arrays. With `captions` for each, the sampling is `midpoints`."""
    slots, width = next(iter(features.values())).shape
    settings = FrameSettings(
        sampling="midpoints" if captions else "uniform",
        frames=None if captions else slots,
        backbone="stand-in",
        weights_sha256="0" * 64,
        weights_file=None,
        preprocess=Preprocess(256, 224, "bilinear", (0.5,) * 3, (0.5,) * 3, False),
        precision="auto",
        width=width,
    )
    manifest, files = load_manifest(str(dataset), word_vectors=str(word_vectors)), files_at(path)
    manifest = manifest if training is None else replace(manifest, training=training)
    prepare_store(files, StoreMetadata(dataset=manifest.name))
    prepare_stream(files, "frames", StreamMetadata(settings=settings, parts=f"parts-{settings.fingerprint}"), None)
    writer, ids = PartWriter.after(open_store(path)), list(features)
    for start in range(0, len(ids), 500):
        writer.write({c: new_rows(c, features[c], captions[c] if captions else ()) for c in ids[start : start + 500]})
    texts = {clip: tuple(captions[clip]) for clip in sorted(features)} if captions else {}
    with nullcontext() if find_spec("spacy") else mock.patch.object(corpus, "tokenise", _cut_at_spaces):
        TextPlan(manifest, list(questions), texts, None, identify(manifest.word_vectors)).write(files)
    return open_store(path)
