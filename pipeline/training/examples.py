"""A question with its story as the dataset gives it, and a batch of such examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from vqa_pipe.models.batch import Batch, Cues, Sentences, SequenceLayout
from vqa_pipe.pipeline.core.records import Question


class Words(NamedTuple):
    """Sentences, end to end."""

    ids: np.ndarray  # int64 [words], in the dataset's `vocabulary`
    flags: np.ndarray  # uint8 [words, 5]
    lengths: list[int]
    vectors: np.ndarray | None = None  # [sentences, width]


@dataclass(frozen=True)
class Story:
    slots: int
    frames: torch.Tensor | None  # [slots, width]
    captions: Words | None  # with zeros for match flags
    times: np.ndarray | None = None  # [slots]
    cues: "StoryCues | None" = None


class StoryCues(NamedTuple):
    text: Words
    times: np.ndarray
    keys: np.ndarray  # of each word, equal for words that match
    lines: list[str]


StoryKey = tuple[tuple[str, ...], tuple[float, float] | None]  # its clips, and the span that it is cut to


@dataclass(frozen=True)
class Example:
    question: Question
    text: Words
    options: Words
    matches: np.ndarray  # uint8 [caption words, 2]: the story's match flags for this question
    story: Story
    key: StoryKey
    overlaps: np.ndarray | None = None  # [1 + options, cues, 2]


def _ragged(lengths: Sequence[int]) -> SequenceLayout:
    return SequenceLayout(torch.tensor(lengths, dtype=torch.int64))


def _sentences(parts: Sequence[Words | None]) -> Sentences | None:
    given = [part for part in parts if part and part.lengths]
    if not given:
        return None
    ids, flags = np.concatenate([part.ids for part in given]), np.concatenate([part.flags for part in given])
    lengths = [length for part in given for length in part.lengths]
    vectors = _tensor([part.vectors for part in given])
    return Sentences(torch.from_numpy(ids), torch.from_numpy(flags), _ragged(lengths), vectors)


def _tensor(parts: Sequence[np.ndarray | None]) -> torch.Tensor | None:
    given = [part for part in parts if part is not None]
    return torch.from_numpy(np.concatenate(given)) if given else None


def _cues(stories: Sequence[Story], examples: Sequence[Example]) -> Cues | None:
    given = [story.cues for story in stories if story.cues]
    text, times = _sentences([cues.text for cues in given]), _tensor([cues.times for cues in given])
    if text is None or times is None:
        return None
    layout = _ragged([len(story.cues.times) if story.cues else 0 for story in stories])
    overlaps = np.zeros(
        (len(examples), 1 + max(len(each.options.lengths) for each in examples), layout.longest, 2), "f4"
    )
    for padded, own in zip(overlaps, (example.overlaps for example in examples), strict=True):
        if own is not None:
            padded[: own.shape[0], : own.shape[1]] = own
    return Cues(text, layout, times, torch.from_numpy(overlaps))


def collate(examples: Sequence[Example]) -> tuple[Batch, list[Question]]:
    """The models' input, in which each story occurs once, and the questions, which hold the answers."""
    stories = {example.key: example.story for example in examples}
    numbers = {key: number for number, key in enumerate(stories)}
    frames = [story.frames for story in stories.values() if story.frames is not None]
    questions = _sentences([example.text for example in examples])
    assert questions is not None
    batch = Batch(
        questions=questions,
        options=_sentences([example.options for example in examples]),
        choices=_ragged([len(example.options.lengths) for example in examples]),
        story=torch.tensor([numbers[example.key] for example in examples]),
        slots=_ragged([story.slots for story in stories.values()]),
        frames=torch.cat(frames) if frames else None,
        captions=_sentences([story.captions for story in stories.values()]),
        matches=torch.from_numpy(np.concatenate([example.matches for example in examples])),
        times=_tensor([story.times for story in stories.values()]),
        cues=_cues(list(stories.values()), examples),
    )
    return batch, [example.question for example in examples]
