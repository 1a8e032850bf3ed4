"""A store's questions, by task and split."""

from collections import Counter
from dataclasses import dataclass

from vqa_pipe.models.spec import AnswerKind
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.hashing import fingerprint
from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.training.answers import kind_of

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
