"""Real stores from given features, for tests that need no video and no backbone."""

from msgspec.structs import replace

from vqa_pipe.pipeline.core.hashing import fingerprint
from vqa_pipe.pipeline.core.records import Dataset, FrameSettings, Preprocess, Slots
from vqa_pipe.pipeline.datasets.manifest import load_manifest
from vqa_pipe.pipeline.extraction.text import plan_text
from vqa_pipe.pipeline.store.files import files_at
from vqa_pipe.pipeline.store.format import StoreMetadata
from vqa_pipe.pipeline.store.reader import open_store
from vqa_pipe.pipeline.store.text import write_text
from vqa_pipe.pipeline.store.writer import Computed, PartWriter, prepare_store


def computed(clip_id, features, captions=()):
    rows = range(len(features))
    slots = Slots((clip_id,), (0,) * len(rows), tuple(rows), tuple(row / 10 for row in rows))
    return Computed(features, slots, tuple(captions), plan="", stamp="", content=fingerprint(features.tobytes()))


def build_store(path, features, questions=(), captions=None, *, dataset="folder", word_vectors="none", training=None):
    """`features` maps clip ids to [slots, width] arrays. With `captions` for each, the sampling is `midpoints`."""
    sampling = "midpoints" if captions else "uniform"
    slots, width = next(iter(features.values())).shape
    settings = FrameSettings(
        sampling=sampling,
        frames=None if captions else slots,
        backbone="stand-in",
        weights_sha256="0" * 64,
        weights_file=None,
        preprocess=Preprocess(256, 224, "bilinear", (0.5,) * 3, (0.5,) * 3),
        precision="auto",
        width=width,
    )
    manifest = load_manifest(str(dataset), sampling=sampling, word_vectors=str(word_vectors))
    manifest = manifest if training is None else replace(manifest, training=training)
    root = StoreMetadata(dataset=manifest.name, settings=settings, parts=f"parts-{fingerprint(settings)}")
    writer = PartWriter.after(prepare_store(files_at(path), root))
    ids = list(features)
    for start in range(0, len(ids), 500):
        writer.write({c: computed(c, features[c], captions[c] if captions else ()) for c in ids[start : start + 500]})
    store = open_store(path)
    work = plan_text(manifest, Dataset(questions=list(questions)), store, store.entries, {}, None)
    write_text(store.files, work.compute(), work.old)
    return open_store(path)
