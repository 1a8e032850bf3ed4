"""What a run trained and validated on, so that no score counts it as new."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec import Struct, field
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.store.stream import Stream
from vqa_pipe.pipeline.training.files import Versioned
from vqa_pipe.pipeline.training.tasks import SPLITS, Task


class HashedQuestion(Struct, frozen=True, gc=False, array_like=True):
    """A question with hashes for its text and options, so that sharing a run does not share them."""

    clips: tuple[str, ...]
    text: str
    options: tuple[str, ...]
    answer: int | str | None
    type: str | None

    @classmethod
    def of(cls, question: Question) -> "HashedQuestion":
        text, *options = (xxh3_64_hexdigest(words.casefold().encode()) for words in (question.text, *question.options))
        return cls(question.clips, text, tuple(options), question.answer, question.type)


@dataclass(frozen=True)
class Scorable:
    """A split's labelled questions, without those that a run has seen."""

    questions: list[Question]
    excluded: int
    overlapping: list[bool]  # for each question, whether the dataset's own splits put it on a training video


class Seen(Versioned, frozen=True, kw_only=True):
    dataset_id: str | None
    contents: dict[str, str | None]  # each clip's hash; None in a store of text alone
    train: list[HashedQuestion]
    val: list[HashedQuestion]
    # For each stream that was imported without a name, the hashes of its arrays. Format 1 has them in `contents`.
    arrays: dict[str, dict[str, str | None]] = field(default_factory=dict)

    @classmethod
    def of(cls, store: Store, task: Task) -> "Seen":
        train, val = (list(map(HashedQuestion.of, task.labelled(split))) for split in ("train", "val"))
        contents = {clip: store.content(clip) for question in (*train, *val) for clip in question.clips}
        arrays: dict[str, dict[str, str | None]] = {
            stream.name: {clip: stream.entries[clip].content for clip in contents}
            for stream in store.selected
            if stream.metadata and stream.settings.is_unnamed_import
        }
        return cls(dataset_id=store.metadata.dataset_id, contents=contents, train=train, val=val, arrays=arrays)

    def and_validated_on(self, store: Store, questions: Sequence[Question]) -> "Seen":
        """The record with these questions added to validation, because an ensemble's weights were chosen on them."""
        video, known = self._matcher(store), {_key(question, self._video) for question in self.val}
        hashed = (question for question in map(HashedQuestion.of, questions) if _key(question, video) not in known)
        return replace(self, val=self.val + [replace(q, clips=tuple(map(video, q.clips))) for q in hashed])

    def has_same_features(self, stream: Stream) -> bool:
        """Whether an imported stream shares arrays with the one trained on, and differs from it on no clip."""
        ours, theirs = self.arrays.get(stream.name, self.contents), {c: e.content for c, e in stream.entries.items()}
        same_names = all(theirs.get(clip, content) == content for clip, content in ours.items())
        return same_names and not set(ours.values()).isdisjoint(theirs.values())

    def scorable(self, store: Store, task: Task, split: str) -> Scorable:
        """Leave out the questions that were in an earlier split (train, then val) when the run was trained.

        Videos that the dataset itself puts in two splits still count, as in its published scores, but are marked.
        """
        questions, video, earlier = task.labelled(split), self._matcher(store), SPLITS[: SPLITS.index(split)]
        if not earlier:
            return Scorable(questions, 0, [False] * len(questions))
        now = [question for name in earlier for question in task.labelled(name)]
        moved = Counter(_key(q, self._video) for name in earlier for q in getattr(self, name))
        moved -= Counter(_key(HashedQuestion.of(question), video) for question in now)
        trained = {self._video(clip) for question in self.train for clip in question.clips}
        former = trained - {video(clip) for q in now if q.split == "train" for clip in q.clips}
        fresh = [
            question
            for question in questions
            if former.isdisjoint(map(video, question.clips)) and _key(HashedQuestion.of(question), video) not in moved
        ]
        overlapping = [not trained.isdisjoint(map(video, question.clips)) for question in fresh]
        return Scorable(fresh, len(questions) - len(fresh), overlapping)

    def _video(self, clip: str) -> str:
        return self.contents.get(clip) or clip

    def _matcher(self, store: Store) -> Callable[[str], str]:
        """A function that identifies a clip of the store in the way that `_video` identifies a recorded one.

        Clips are matched by content. In the same dataset they are also matched by name, since a video may have been
        encoded again.
        """
        hashes = set(self.contents.values())
        same_dataset = self.dataset_id in (None, store.metadata.dataset_id)

        def video(clip: str) -> str:
            content = store.content(clip)
            if content and content in hashes:
                return content
            by_name = clip in self.contents and (same_dataset or not content or not self.contents[clip])
            return self._video(clip) if by_name else content or clip

        return video


def _key(question: HashedQuestion, video: Callable[[str], str]) -> tuple[object, ...]:
    return tuple(map(video, question.clips)), question.text, frozenset(question.options)
