"""A store's questions, by task and split."""

from collections import Counter
from dataclasses import dataclass

import xxhash

from vqa_pipe.models.spec import AnswerKind, Recipe
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.hashing import fingerprint
from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.store.format import SentenceGroup
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.training.answers import kind_of
from vqa_pipe.pipeline.training.recipe import MODELS, inputs_of, reads_dialogue
from vqa_pipe.pipeline.training.vocabulary import words_in_use

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Task:
    name: str
    kind: AnswerKind | None  # None if its questions are open and none has a label
    questions: dict[str, list[Question]]  # by split: those whose clips are all in the store
    missing: Counter[str]  # by split: how many others there are
    held_out: bool  # the store has no validation questions, so these were taken from training

    def labelled(self, split: str) -> list[Question]:
        return [question for question in self.questions[split] if question.answer is not None]

    def needed(self, split: str, labelled: bool) -> list[Question]:
        """The split's questions, of which there must be some."""
        if split not in SPLITS:
            raise InputError(f"there is no split {split!r}: choose from {', '.join(SPLITS)}")
        questions = self.labelled(split) if labelled else self.questions[split]
        if not questions:
            missing = f" ({self.missing[split]} lack their clips)" if self.missing[split] else ""
            raise InputError(f"task {self.name} has no {'labelled ' * labelled}{split} questions{missing}")
        return questions


def task_names(store: Store) -> list[str]:
    store.check_complete()
    store.text()
    names = sorted({question.task for question in store.questions(include_missing=True)})
    if not names:
        raise InputError(f"{store.url} holds no questions: put a questions.csv beside the videos, and extract again")
    return names


def load_task(store: Store, name: str | None = None) -> Task:
    """The task of this name, or the store's only one."""
    names = task_names(store)
    if name is None and len(names) == 1:
        name = names[0]
    if name is None or name not in names:
        raise InputError(f"{store.url} has no task {name!r}: choose from {', '.join(names)}")
    present = [question for question in store.questions() if question.task == name]
    everything = [question for question in store.questions(include_missing=True) if question.task == name]
    kinds = {kind for question in everything if (kind := kind_of(question))}
    if len(kinds) > 1 or ("choice" in kinds and not all(question.options for question in everything)):
        raise InputError(f"{store.url}: task {name} mixes kinds of answer; give each kind a task of its own")

    splits = {split: [question for question in present if question.split == split] for split in SPLITS}
    held_out = all(question.answer is None for question in splits["val"])
    if held_out:
        stories = sorted({q.clips for q in splits["train"] if q.answer is not None}, key=fingerprint)
        chosen = {videos_of(store, clips) for clips in stories[: -(-len(stories) // 10)] if len(stories) > 1}
        training, splits["train"] = splits["train"], []
        for question in training:  # the copies of a video go with it
            splits["val" if videos_of(store, question.clips) in chosen else "train"].append(question)
    missing = Counter[str](q.split for q in everything) - Counter[str](q.split for q in present)
    return Task(name, next(iter(kinds), None), splits, missing, held_out)


def videos_of(store: Store, clips: tuple[str, ...]) -> tuple[str, ...]:
    """Names for the clips that are equal for copies of one video."""
    return tuple(store.content(clip) or clip for clip in clips)


def on_training_videos(store: Store, task: Task, split: str) -> list[bool]:
    """For each labelled question of a later split, whether training has one of its videos too."""
    training = task.labelled("train") if split != "train" else []
    trained = {video for question in training for video in videos_of(store, question.clips)}
    return [not trained.isdisjoint(videos_of(store, question.clips)) for question in task.labelled(split)]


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
