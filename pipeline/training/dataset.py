"""A store's questions as a PyTorch dataset."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch.utils.data import Dataset

from vqa_pipe.models.batch import MATCH_FLAGS, OWN_FLAGS
from vqa_pipe.models.spec import StoryMode
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.store.text import Tokens
from vqa_pipe.pipeline.text.flags import NUMBER_WORDS, match_keys
from vqa_pipe.pipeline.training.alignment import Alignment, inside, samples_at_cues
from vqa_pipe.pipeline.training.examples import Example, Story, StoryCues, StoryKey, Words
from vqa_pipe.pipeline.training.examples import collate as collate
from vqa_pipe.pipeline.training.tasks import SPLITS, load_task
from vqa_pipe.pipeline.training.vocabulary import Vocabulary

_NO_WORDS = Tokens(np.empty(0, np.int32), np.empty((0, OWN_FLAGS + MATCH_FLAGS), np.uint8))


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
            With `cues`, the dialogue is loaded at its own times instead, and the frames keep theirs.
        sentences: The encoders whose sentence vectors are loaded, side by side.
        spans: Cut each story to its question's start and end. By default, as the dataset's manifest says.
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
        sentences: Sequence[str] = (),
        spans: bool | None = None,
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
        self.dialogue = Alignment(store, by_cues=True) if "cues" in inputs and self.text.corpus.clips else None
        self._reads_story, self._cuts = bool(inputs), store.training.get("spans", True) if spans is None else spans
        if inputs:
            self.alignment.check({clip for question in self.questions for clip in question.clips}, self.frames)
        if vocabulary is None:
            training = load_task(store, self.questions[0].task if self.questions else task).questions["train"]
            vocabulary = Vocabulary.of(store, training, self.captions or "cues" in inputs)
        self._sentence_vectors = [self.text.sentence_vectors(name).vectors for name in sentences]
        self.vocabulary, self._ids = vocabulary, vocabulary.ids(self.text.vocabulary)
        self.story_mode, self.story_length = story, story_length
        self.device, self._free_bytes = torch.device(device), cache_bytes
        self._stories: dict[StoryKey, Story] = {}
        self._texts: dict[int, tuple[Words, Words, np.ndarray, np.ndarray | None]] = {}

    def __len__(self) -> int:
        return len(self.questions)

    def __getitem__(self, index: int) -> Example:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Example]:
        questions = [self.questions[index] for index in indices]
        keys = list(map(self.story_key, questions))
        stories, examples = {key: self.story(*key) for key in dict.fromkeys(keys)}, []
        for index, question, key in zip(indices, questions, keys, strict=True):
            text, options, matches, overlaps = self._text(index, stories[key])
            examples.append(Example(question, text, options, matches, stories[key], key, overlaps))
        return examples

    def story_key(self, question: Question) -> StoryKey:
        return question.clips, question.span if self._cuts and self._reads_story else None

    def spans(self, clips: tuple[str, ...], span: tuple[float, float] | None = None) -> list[slice]:
        """Which slots of the joined clips make each slot of the story. A span between two slots takes the nearer."""
        kept = range(sum(map(self.alignment.slots, clips)))
        if span:
            times = self._joined(clips, self.alignment.cut_times)
            closest = int(np.maximum(times[:, 0] - span[1], span[0] - times[:, 1]).argmin())
            kept = inside(times, span) or range(closest, closest + 1)
        return self._shortened(kept)

    def _shortened(self, kept: range) -> list[slice]:
        spans = story_spans(len(kept), self.story_mode, self.story_length)
        return [slice(kept.start + each.start, kept.start + each.stop) for each in spans]

    def _joined(self, clips: tuple[str, ...], times_of: Callable[[str], np.ndarray]) -> np.ndarray:
        """The clips' times, as they are when the clips are played in order."""
        starts = accumulate((self.alignment.seconds(clip) or 1 for clip in clips[:-1]), initial=0.0)
        return np.concatenate([times_of(clip) + start for clip, start in zip(clips, starts, strict=True)])

    def story(self, clips: tuple[str, ...], span: tuple[float, float] | None = None) -> Story:
        if (clips, span) in self._stories:
            return self._stories[clips, span]
        if not self._reads_story:
            return Story(0, None, None)
        spans = self.spans(clips, span)
        frames, captions = self._frames(clips, spans) if self.frames else None, None
        if self.captions:
            captions = self._captions(clips, [tokens for clip in clips for tokens in self.text.captions(clip)], spans)
        times = _middles(self._joined(clips, self.alignment.slot_times), spans)
        story = Story(len(spans), frames, captions, times, self._cues(clips, span))
        # Nothing is evicted, because a shuffled epoch needs every story equally often.
        if (size := 0 if frames is None else frames.nbytes) <= self._free_bytes:
            self._free_bytes -= size
            self._stories[clips, span] = story
        return story

    def _cues(self, clips: tuple[str, ...], span: tuple[float, float] | None) -> StoryCues | None:
        if (dialogue := self.dialogue) is None or not (spoken := list(filter(dialogue.dialogue, clips))):
            return None
        times_of = dialogue.cut_times if span else dialogue.slot_times
        times = self._joined(clips, lambda clip: times_of(clip) if clip in spoken else np.empty((0, 2)))
        if not (spans := self._shortened(inside(times, span) if span else range(len(times)))):
            return None
        sentences = [tokens for clip in spoken for tokens in self.text.captions(clip)]
        vectors = self._vectors([row for clip in spoken for row in self.text.caption_rows(clip)])
        text = self._merged(sentences, spans)
        if vectors is not None:
            text = text._replace(vectors=np.stack([vectors[each].mean(0) for each in spans]))
        ids = np.concatenate([tokens.ids for each in spans for tokens in sentences[each]])
        lines = [line for entry in map(dialogue.dialogue, spoken) if entry for line in entry.captions]
        return StoryCues(text, _middles(times, spans), self._keys[ids], [" ".join(lines[each]) for each in spans])

    @cached_property
    def _keys(self) -> np.ndarray:
        """A transcript may have 7 where an option has `seven`."""
        return match_keys([str(NUMBER_WORDS.get(word.lower(), word)) for word in self.text.vocabulary])

    def _vectors(self, rows: Sequence[int] | np.ndarray) -> np.ndarray | None:
        parts = [vectors[rows] for vectors in self._sentence_vectors]
        return np.concatenate(parts, 1) if parts else None

    def _frames(self, clips: tuple[str, ...], spans: list[slice]) -> torch.Tensor:
        parts = [self.alignment.features(clip) for clip in clips]
        frames = torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts))
        if len(spans) < len(frames) and all(span.stop - span.start == 1 for span in spans):
            frames = frames[[span.start for span in spans]]
        elif len(spans) < len(frames):
            frames = torch.stack([frames[span].mean(0) for span in spans])
        elif parts[0].base is not None and parts[0].base.nbytes > parts[0].nbytes:
            frames = frames.clone()  # a view would keep its neighbours' rows in the cache too
        return frames if self.device.type != "cuda" else frames.pin_memory().to(self.device, non_blocking=True)

    def _text(self, index: int, story: Story) -> tuple[Words, Words, np.ndarray, np.ndarray | None]:
        question = self.questions[index]
        if index not in self._texts:
            captions = self._words([])
            if self.captions:
                spans = self.spans(*self.story_key(question))
                captions = self._captions(question.clips, self.text.story(question), spans)
            own = [self.text.question(question), *self.text.options(question)]
            overlaps = story.cues and _overlaps([self._keys[tokens.ids] for tokens in own], story.cues)
            matches = captions.flags[:, OWN_FLAGS:].copy()
            self._texts[index] = self._never_empty(own[:1]), self._never_empty(own[1:]), matches, overlaps
        text, options, matches, overlaps = self._texts[index]
        if (vectors := self._vectors(self.text.question_rows(question))) is not None:
            text, options = text._replace(vectors=vectors[:1]), options._replace(vectors=vectors[1:])
        return text, options, matches, overlaps

    def _words(self, sentences: Sequence[Tokens]) -> Words:
        ids, flags = map(np.concatenate, zip(_NO_WORDS, *sentences, strict=True))
        return Words(self._ids[ids], flags, [len(tokens.ids) for tokens in sentences])

    def _captions(self, clips: tuple[str, ...], sentences: list[Tokens], spans: list[slice]) -> Words:
        """`sentences` are the clips' captions. A clip that has no cues gets an empty caption for each of its slots."""
        captions, start = [], 0
        for clip in clips:
            own = sentences[start : (start := start + self.text.caption_count(clip))]
            captions += own if self.alignment.dialogue(clip) else [_NO_WORDS] * self.alignment.slots(clip)
        return self._merged(captions, spans)

    def _merged(self, captions: list[Tokens], spans: list[slice]) -> Words:
        words = self._words([tokens for span in spans for tokens in captions[span]])
        return words._replace(lengths=[sum(len(tokens.ids) for tokens in captions[span]) for span in spans])

    def _never_empty(self, sentences: list[Tokens]) -> Words:
        """A blank question or option reads as one unknown word."""
        ids, flags, lengths, _ = words = self._words(sentences)
        if all(lengths):
            return words
        blanks = np.cumsum(lengths)[np.equal(lengths, 0)]
        return Words(np.insert(ids, blanks, 0), np.insert(flags, blanks, 0, 0), [max(1, n) for n in lengths])


def _middles(times: np.ndarray, spans: list[slice]) -> np.ndarray:
    firsts, lasts = [each.start for each in spans], [each.stop - 1 for each in spans]
    return ((times[firsts, 0] + times[lasts, 1]) / 2).astype(np.float32)


def _overlaps(sentences: list[np.ndarray], cues: StoryCues) -> np.ndarray:
    """[sentences, cues, 2], as `Cues.overlaps` describes them. The sentences are given by their words' keys."""
    owners = np.repeat(np.arange(len(cues.times)), cues.text.lengths)
    found = np.zeros((len(sentences), len(cues.times), 2), np.float16)
    for number, keys in enumerate(sentences):
        words = np.unique(keys[keys >= 0])
        has = np.zeros((len(words), len(cues.times)))
        rows, places = np.nonzero(words[:, None] == cues.keys)
        has[rows, owners[places]] = 1
        found[number, :, 0] = np.log1p((has / has.sum(1, keepdims=True).clip(1)).sum(0))
        found[number, :, 1] = has.sum(0) / max(1, len(words))
    return found
