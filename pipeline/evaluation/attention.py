"""One question's answer, with where the model looked for it."""

from dataclasses import dataclass

import numpy as np
import torch

from vqa_pipe.pipeline.core.records import Question
from vqa_pipe.pipeline.store.reader import Store
from vqa_pipe.pipeline.training.answerer import Answerer
from vqa_pipe.pipeline.training.dataset import collate
from vqa_pipe.pipeline.training.hardware import Hardware


@dataclass(frozen=True)
class Moment:
    """One slot as the model saw it. Where it merges several stored slots, the middle one stands for them."""

    clip: str
    row: int
    frame_index: int
    seconds: float | None
    caption: str
    weights: dict[str, float]  # by stream; each stream's weights add up to 1 over the story


@dataclass(frozen=True)
class Explanation:
    question: Question
    decided: int
    predictions: np.ndarray
    moments: list[Moment]  # none for a blind model
    words: list[tuple[str, float]]  # STA's attention to the question and the chosen option


@torch.no_grad()
def explain(answerer: Answerer, store: Store, question: Question, hardware: Hardware) -> Explanation:
    """MDAM's weights are its last layer's, averaged over heads. STA's are those for the option that it chose."""
    dataset = answerer.dataset(store, [question], hardware)
    answerer.model.to(hardware.device).eval()
    with hardware.running():
        scores, maps = answerer.model(collate([dataset[0]])[0].to(hardware.device))
    predictions = answerer.answers.predictions(scores.float()).cpu().numpy()
    decided = int(answerer.answers.decide(predictions, [question])[0])
    option = decided if question.options else 0
    streams = {
        name: (weights[0, -1].mean(0) if answerer.recipe.model == "mdam" else weights[0, option]).float().cpu().numpy()
        for name, weights in maps.items()
        if name in ("frames", "captions", "fused")
    }
    words = []
    if "words" in maps:
        text = store.text()
        ids = [*text.question(question).ids, *(text.options(question)[option].ids if question.options else ())]
        shares = maps["words"][0, option].float().mean(0).tolist()
        words = [(text.vocabulary[word], share) for word, share in zip(ids, shares, strict=False)]
    moments = _moments(store, question, dataset.spans(question.clips), streams) if streams else []
    return Explanation(question, decided, predictions[0], moments, words)


def _moments(store: Store, question: Question, spans: list[slice], streams: dict[str, np.ndarray]) -> list[Moment]:
    rows = [(clip, row) for clip in map(store.clip, question.clips) for row in range(len(clip.features))]
    moments = []
    for slot, span in enumerate(spans):
        clip, row = rows[(span.start + span.stop - 1) // 2]
        caption = " ".join(each.captions[index] for each, index in rows[span] if each.captions)
        weights = {name: float(stream[slot] / stream.sum()) for name, stream in streams.items()}
        seconds = None if np.isnan(clip.times[row]) else float(clip.times[row])
        moments.append(Moment(clip.id, row, int(clip.frame_indices[row]), seconds, caption, weights))
    return moments
