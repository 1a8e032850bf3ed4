"""What a run reads of a store, and a fingerprint of it."""

import xxhash

from vqa_pipe.models.spec import Recipe
from vqa_pipe.pipeline.core.hashing import fingerprint
from vqa_pipe.pipeline.store.format import SentenceGroup
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.training.recipe import MODELS, inputs_of, reads_dialogue
from vqa_pipe.pipeline.training.tasks import Task
from vqa_pipe.pipeline.training.vocabulary import words_in_use


def sentence_encoders(store: Store, recipe: Recipe) -> dict[str, SentenceGroup]:
    """Those whose vectors the model is given: the text encoder's, and those of its own image-text streams."""
    groups = store.stored_text.metadata.sentences if MODELS[recipe.model].reads_sentences else {}
    return {name: each for name, each in groups.items() if not each.of_stream or name in recipe.streams}


def data_fingerprint(store: Store, task: Task, recipe: Recipe) -> str:
    """It changes with anything that training or validation reads. Runs record it, so the way to compute it is fixed."""
    reads_captions, labelled = reads_dialogue(recipe), task.labelled("train") + task.labelled("val")
    spans = [q.span for q in labelled] if recipe.spans and inputs_of(recipe) and any(q.span for q in labelled) else None
    encoders = [each.model.identity for each in sentence_encoders(store, recipe).values()]
    splits = [[(q.clips, q.text, q.options, q.answer) for q in task.labelled(split)] for split in ("train", "val")]
    clips = sorted({clip for split in splits for story, *_ in split for clip in story}.intersection(store.clip_ids))
    text, words, vectors = store.text(), words_in_use(store, reads_captions), None
    if text.vectors is not None and words:
        vectors = text.vocabulary[:words], xxhash.xxh3_64_hexdigest(text.vectors[:words].tobytes())
    rows: list[object] = []
    for stream in (stream for stream in store.selected if stream.metadata):
        for entry in map(stream.entries.__getitem__, clips):
            if stream.settings.row_per_caption:
                rows.append((entry.checksum, entry.captions))
            else:
                rows.append((entry.checksum, (*entry.captions, *entry.cue_times) if reads_captions else ()))
    return fingerprint(splits, rows, vectors, *filter(None, (spans, encoders)))
