"""One question's answer, with where the model looked for it."""

from dataclasses import dataclass
from itertools import repeat

import numpy as np
import torch

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.store.reader import Store, StoredClip
from vqa_pipe.pipeline.training.alignment import nearest
from vqa_pipe.pipeline.training.answerer import Answerer
from vqa_pipe.pipeline.training.dataset import QuestionDataset, collate
from vqa_pipe.pipeline.training.hardware import Hardware


@dataclass(frozen=True)
class Moment:
    """One slot as the model saw it. Where it merges several stored slots, the middle one stands for them."""

    clip: str
    row: int  # in the first stream
    frame_index: int
    seconds: float | None
    caption: str
    weights: dict[str, float]  # by the input attended to; each input's weights add up to 1 over the story


@dataclass(frozen=True)
class Explanation:
    question: Question
    decided: int
    predictions: np.ndarray
    moments: list[Moment]  # none for a blind model
    words: list[tuple[str, float]]  # the attention to the question and the chosen option


@torch.no_grad()
def explain(answerer: Answerer, store: Store, question: Question, hardware: Hardware) -> Explanation:
    store = store.select(answerer.recipe.streams)
    dataset = answerer.dataset(store, [question], hardware)
    answerer.model.to(hardware.device).eval()
    with hardware.running():
        scores, maps = answerer.model(collate([dataset[0]])[0].to(hardware.device))
    predictions = answerer.answers.predictions(scores.float()).cpu().numpy()
    decided = int(answerer.answers.decide(predictions, [question])[0])
    option = decided if question.options else 0
    weights = {name: each.float().cpu().numpy() for name, each in answerer.spec.attention(maps, option).items()}
    words = []
    if "words" in weights:
        text = store.stored_text
        ids = [*text.question(question).ids, *(text.options(question)[option].ids if question.options else ())]
        words = [(text.vocabulary[word], float(share)) for word, share in zip(ids, weights.pop("words"), strict=False)]
    return Explanation(
        question, decided, predictions[0], _moments(dataset, question, weights) if weights else [], words
    )


def _moments(dataset: QuestionDataset, question: Question, weights: dict[str, np.ndarray]) -> list[Moment]:
    alignment, slots = dataset.alignment, list[tuple[StoredClip, int, str]]()
    for clip_id in question.clips:
        clip, dialogue = dataset.store.clip(clip_id, dataset.store.selected[0].name), alignment.dialogue(clip_id)
        try:
            rows = alignment.rows(clip_id)[0]
        except InputError:
            return []  # the model reads captions alone, and the rows have no times by which to find their frames
        captions = dialogue.captions if dialogue else clip.captions or [""] * len(clip.features)
        slots += zip(repeat(clip), range(len(clip.features)) if rows is None else rows.tolist(), captions)
    moments, said = [], _cues_by_slot(dataset, question)
    for number, span in enumerate(dataset.spans(*dataset.story_key(question))):
        clip, row, _ = slots[(span.start + span.stop - 1) // 2]
        caption = " ".join(said[number] if said else (text for _, _, text in slots[span] if text))
        shares = {name: float(each[number] / each.sum()) for name, each in weights.items()}
        seconds = None if np.isnan(clip.times[row]) else float(clip.times[row])
        moments.append(Moment(clip.id, row, int(clip.frame_indices[row]), seconds, caption, shares))
    return moments


def _cues_by_slot(dataset: QuestionDataset, question: Question) -> list[list[str]]:
    """For a model that reads cues at their own times, the text of those that are nearest to each slot."""
    story = dataset.story(*dataset.story_key(question))
    if dataset.captions or story.cues is None or story.times is None:
        return []
    said: list[list[str]] = [[] for _ in story.times]
    for slot, text in zip(nearest(story.times, story.cues.times), story.cues.lines, strict=True):
        said[slot].append(text)
    return said
