"""A store's questions as a PyTorch dataset."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from vqa_pipe.models.batch import MATCH_FLAGS, OWN_FLAGS, Batch, Sentences, SequenceLayout
from vqa_pipe.models.spec import StoryMode
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.store.text import Tokens
from vqa_pipe.pipeline.training.alignment import Alignment, samples_at_cues
from vqa_pipe.pipeline.training.tasks import SPLITS, load_task
from vqa_pipe.pipeline.training.vocabulary import Vocabulary

_NO_WORDS = Tokens(np.empty(0, np.int32), np.empty((0, OWN_FLAGS + MATCH_FLAGS), np.uint8))


class Words(NamedTuple):
    """Sentences, end to end."""

    ids: np.ndarray  # int64 [words], in the dataset's `vocabulary`
    flags: np.ndarray  # uint8 [words, 5]
    lengths: list[int]


@dataclass(frozen=True)
class Story:
    slots: int
    frames: torch.Tensor | None  # [slots, width]
    captions: Words | None  # with zeros for match flags


@dataclass(frozen=True)
class Example:
    question: Question
    text: Words
    options: Words
    matches: np.ndarray  # uint8 [caption words, 2]: the story's match flags for this question
    story: Story


def story_spans(slots: int, mode: StoryMode, length: int) -> list[slice]:
    """For each slot that a model sees, the stored slots that make it."""
    if mode == "all" or slots <= length:
        kept: Sequence[int] = range(slots)
    elif mode == "merge":
        return [slice(*ends) for ends in pairwise(k * slots // length for k in range(length + 1))]
    else:
        kept = range(length) if mode == "first" else [(2 * k + 1) * slots // (2 * length) for k in range(length)]
    return [slice(slot, slot + 1) for slot in kept]


class QuestionDataset(Dataset[Example]):
    """Questions with their stories; `collate` makes a batch of them.

    >>> dataset = QuestionDataset(open_store("stores/pororoqa.zarr"), "train", story="merge", story_length=20)
    >>> for batch, questions in DataLoader(dataset, batch_size=16, shuffle=True, collate_fn=collate): ...

    Args:
        questions: A split of `task` (which a store of one task need not name), or the questions themselves.
        vocabulary: By default, that of the task's training split.
        streams: Those whose rows are joined into each slot's features. By default, `frames` or the only one.
        inputs: What to load of a story, from `frames` and `captions`. With captions, the cues set the slots.
            By default, captions are loaded if the first stream is sampled at their midpoints.
        cache_bytes: Frames are kept on `device` up to this size; the rest are read each time.
    """

    def __init__(
        self,
        store: Store,
        questions: str | Sequence[Question] = "train",
        *,
        task: str | None = None,
        vocabulary: Vocabulary | None = None,
        streams: Sequence[str] | None = None,
        inputs: Collection[str] | None = None,
        story: StoryMode = "all",
        story_length: int = 40,
        cache_bytes: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        store = store.select(streams) if streams else store
        if inputs is None:
            inputs = ("frames", "captions") if samples_at_cues(store) else ("frames",)
        if isinstance(questions, str):
            if questions not in SPLITS:
                raise InputError(f"there is no split {questions!r}: choose from {', '.join(SPLITS)}")
            questions = load_task(store, task).questions[questions]
        self.store, self.text, self.questions = store, store.text(), list(questions)
        self.frames = "frames" in inputs
        self.captions = "captions" in inputs
        self.alignment = Alignment(store, by_cues=self.captions)
        if inputs:
            self.alignment.check({clip for question in self.questions for clip in question.clips}, self.frames)
        if vocabulary is None:
            training = load_task(store, self.questions[0].task if self.questions else task).questions["train"]
            vocabulary = Vocabulary.of(store, training, self.captions)
        self.vocabulary, self._ids = vocabulary, vocabulary.ids(self.text.vocabulary)
        self.story_mode, self.story_length = story, story_length
        self.device, self._free_bytes = torch.device(device), cache_bytes
        self._stories: dict[tuple[str, ...], Story] = {}
        self._texts: dict[int, tuple[Words, Words, np.ndarray]] = {}

    def __len__(self) -> int:
        return len(self.questions)

    def __getitem__(self, index: int) -> Example:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Example]:
        questions = [self.questions[index] for index in indices]
        stories = {clips: self.story(clips) for clips in dict.fromkeys(question.clips for question in questions)}
        return [Example(q, *self._text(index), stories[q.clips]) for index, q in zip(indices, questions, strict=True)]

    def spans(self, clips: tuple[str, ...]) -> list[slice]:
        """Which slots of the joined clips make each slot of the story."""
        return story_spans(sum(map(self.alignment.slots, clips)), self.story_mode, self.story_length)

    def story(self, clips: tuple[str, ...]) -> Story:
        if clips in self._stories:
            return self._stories[clips]
        spans = self.spans(clips) if self.frames or self.captions else []
        frames = self._frames(clips, spans) if self.frames else None
        captions = None
        if self.captions:
            captions = self._captions(clips, [tokens for clip in clips for tokens in self.text.captions(clip)], spans)
        story, size = Story(len(spans), frames, captions), 0 if frames is None else frames.nbytes
        # Nothing is evicted, because a shuffled epoch needs every story equally often.
        if size <= self._free_bytes:
            self._free_bytes -= size
            self._stories[clips] = story
        return story

    def _frames(self, clips: tuple[str, ...], spans: list[slice]) -> torch.Tensor:
        parts = [self.alignment.features(clip) for clip in clips]
        frames = torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts))
        if len(spans) < len(frames):
            frames = torch.stack([frames[span].mean(0) for span in spans])
        elif parts[0].base is not None and parts[0].base.nbytes > parts[0].nbytes:
            frames = frames.clone()  # a view would keep its neighbours' rows in the cache too
        return frames if self.device.type != "cuda" else frames.pin_memory().to(self.device, non_blocking=True)

    def _text(self, index: int) -> tuple[Words, Words, np.ndarray]:
        if index not in self._texts:
            question = self.questions[index]
            story = self._words([])
            if self.captions:
                story = self._captions(question.clips, self.text.story(question), self.spans(question.clips))
            own = self._never_empty([self.text.question(question)]), self._never_empty(self.text.options(question))
            self._texts[index] = (*own, story.flags[:, OWN_FLAGS:].copy())
        return self._texts[index]

    def _words(self, sentences: Sequence[Tokens]) -> Words:
        ids, flags = map(np.concatenate, zip(_NO_WORDS, *sentences, strict=True))
        return Words(self._ids[ids], flags, [len(tokens.ids) for tokens in sentences])

    def _captions(self, clips: tuple[str, ...], sentences: list[Tokens], spans: list[slice]) -> Words:
        """`sentences` are the clips' captions. A clip that has no cues gets an empty caption for each of its slots."""
        captions, start = [], 0
        for clip in clips:
            own = sentences[start : (start := start + self.text.caption_count(clip))]
            captions += own if self.alignment.dialogue(clip) else [_NO_WORDS] * self.alignment.slots(clip)
        words = self._words([tokens for span in spans for tokens in captions[span]])
        return words._replace(lengths=[sum(len(tokens.ids) for tokens in captions[span]) for span in spans])

    def _never_empty(self, sentences: list[Tokens]) -> Words:
        """A blank question or option reads as one unknown word."""
        ids, flags, lengths = words = self._words(sentences)
        if all(lengths):
            return words
        blanks = np.cumsum(lengths)[np.equal(lengths, 0)]
        return Words(np.insert(ids, blanks, 0), np.insert(flags, blanks, 0, 0), [max(1, n) for n in lengths])


def _ragged(lengths: Sequence[int]) -> SequenceLayout:
    return SequenceLayout(torch.tensor(lengths, dtype=torch.int64))


def _sentences(parts: Sequence[Words | None]) -> Sentences | None:
    given = [part for part in parts if part and part.lengths]
    if not given:
        return None
    ids, flags = np.concatenate([part.ids for part in given]), np.concatenate([part.flags for part in given])
    lengths = [length for part in given for length in part.lengths]
    return Sentences(torch.from_numpy(ids), torch.from_numpy(flags), _ragged(lengths))


def collate(examples: Sequence[Example]) -> tuple[Batch, list[Question]]:
    """The models' input, in which each story occurs once, and the questions, which hold the answers."""
    stories = {example.question.clips: example.story for example in examples}
    numbers = {clips: number for number, clips in enumerate(stories)}
    frames = [story.frames for story in stories.values() if story.frames is not None]
    questions = _sentences([example.text for example in examples])
    assert questions is not None
    batch = Batch(
        questions=questions,
        options=_sentences([example.options for example in examples]),
        choices=_ragged([len(example.options.lengths) for example in examples]),
        story=torch.tensor([numbers[example.question.clips] for example in examples]),
        slots=_ragged([story.slots for story in stories.values()]),
        frames=torch.cat(frames) if frames else None,
        captions=_sentences([story.captions for story in stories.values()]),
        matches=torch.from_numpy(np.concatenate([example.matches for example in examples])),
    )
    return batch, [example.question for example in examples]
