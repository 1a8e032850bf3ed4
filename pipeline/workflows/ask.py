"""`ask`: a trained run's answer on a new video, by way of a temporary store made as the training store was."""

import json
import logging
import os
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.datasets.videos import SUBTITLE_SUFFIXES
from vqa_pipe.pipeline.evaluation.attention import Explanation, explain
from vqa_pipe.pipeline.evaluation.evaluate import prediction
from vqa_pipe.pipeline.evaluation.predictor import Predictor, checked_predictions
from vqa_pipe.pipeline.extraction.extract import extract
from vqa_pipe.pipeline.media.names import VIDEO_SUFFIXES, is_animated
from vqa_pipe.pipeline.store.reader import open_store
from vqa_pipe.pipeline.text import vectors
from vqa_pipe.pipeline.training.answerer import CheckpointMetadata

log = logging.getLogger(__name__)
_MOMENTS = 3
PathLike = str | os.PathLike[str]


def ask(
    run: PathLike,
    video: PathLike,
    question: str,
    *,
    options: Sequence[str] = (),
    subtitles: PathLike | None = None,
    weights: PathLike | None = None,
    word_vectors: PathLike | None = None,
    subtitle_language: str | None = None,
    frames_fps: float | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """The answer as `predict` gives it, and the `moments` that the model attended to most."""
    predictor, *others = Predictor.below(run)
    if others:
        raise InputError(f"{run} holds {1 + len(others)} runs: name one, such as {predictor.folder}")
    answerers = predictor.answerers()
    first = next(answerers)
    metadata = first.metadata
    _check(metadata, predictor.folder, question, options, weights)
    assert metadata.frames is not None
    with tempfile.TemporaryDirectory(prefix="vqa-pipe-") as folder:
        root = Path(folder, "video")
        name = _lay_out(root, Path(video).expanduser().absolute(), subtitles)
        record = {"video": name, "question": question, "options": list(options), "split": "test"}
        (root / "questions.jsonl").write_text(json.dumps(record))
        result = extract(
            "folder",
            root=root,
            out=Path(folder, "store"),
            **{
                setting: getattr(metadata.frames, setting)
                for setting in ("sampling", "frames", "backbone", "precision")
            },
            weights=weights,
            word_vectors=word_vectors or _vectors_at_hand(metadata.word_vectors),
            subtitle_language=subtitle_language,
            frames_fps=frames_fps,
            device=device,
        )
        if result.failed:
            raise InputError(result.failed[0]["reason"].replace(f"{root}/", ""))
        store, opinions, explanations = open_store(result.store), [], []
        if metadata.frames.sampling == "midpoints" and not any(store.clip(name).captions):
            log.warning("%s has no subtitles, so the model sees one frame and no caption: give --subtitles", video)
        for member, answerer in zip(predictor.runs, chain([first], answerers), strict=True):
            hardware = answerer.adopt(store, device)
            opinions.append(checked_predictions(member, answerer, store, store.questions(), hardware)[0])
            explanations.append(explain(answerer, store, store.questions()[0], hardware))
    predictions = np.average(opinions, 0, predictor.weights)
    asked = explanations[0].question
    answer = prediction(
        metadata.answers, asked, int(metadata.answers.decide(predictions[None], [asked])[0]), predictions
    )
    answer = {key: value for key, value in answer.items() if key not in ("id", "answer")}
    return answer | {"options": list(options), "moments": _top_moments(explanations[int(np.argmax(predictor.weights))])}


def _check(
    metadata: CheckpointMetadata, run: Path, question: str, options: Sequence[str], weights: PathLike | None
) -> None:
    if metadata.frames is None or metadata.frames.preprocess is None:
        raise InputError(f"{run} was not trained on frames that vqa-pipe extracted, so it cannot read a new video")
    if metadata.frames.weights_file and not weights:
        raise InputError(
            f"{run} was trained on features made with --weights {metadata.frames.weights_file}: give that file"
        )
    if not all(text.strip() for text in (question, *options)):
        raise InputError("the question and its options must not be empty")
    if metadata.answers.kind == "choice" and len(options) < 2:
        raise InputError(f"{run} answers multiple choice: give --option two or more times")
    if metadata.answers.kind != "choice" and options:
        raise InputError(f"{run} answers with a {metadata.answers.kind}, and takes no --option")


def _lay_out(root: Path, video: Path, subtitles: PathLike | None) -> str:
    """Link the video into a folder dataset, with the subtitles given or else those beside it. Returns its clip's id."""
    for path in filter(None, (video, subtitles)):
        if not os.path.exists(path):
            raise InputError(f"{path} is not there")
    name = video.name.lstrip(". ") + (
        "" if video.is_dir() or video.suffix.lower() in VIDEO_SUFFIXES or is_animated(video) else ".mp4"
    )
    root.mkdir()
    (root / name).symlink_to(video)
    if subtitles:
        (root / f"{name}.srt").symlink_to(Path(subtitles).absolute())  # its content tells its format
    else:
        for file in video.parent.iterdir():
            if file.name.lower().startswith(f"{video.stem.lower()}.") and file.suffix.lower() in SUBTITLE_SUFFIXES:
                (root / file.name).symlink_to(file)
    return name


def _vectors_at_hand(description: str) -> str:
    """The run holds the vectors of the words in its store. The source is needed only for other words."""
    source = vectors.at_hand(description)
    if source is None:
        log.info("give the vectors of %s as --word-vectors to use them for words that training never saw", description)
    return source or vectors.NONE


def _top_moments(explanation: Explanation) -> list[dict[str, Any]]:
    """By each stream's attention. A frame that fills several slots counts once, with their sum."""
    shares: defaultdict[tuple[str, int, float | None, str], float] = defaultdict(float)
    for moment in explanation.moments:
        for stream, weight in moment.weights.items():
            shares[stream, moment.frame_index, moment.seconds, moment.caption] += weight
    ranked = sorted(shares, key=lambda key: (key[0], -shares[key]))
    return [
        dict(zip(("stream", "frame_index", "seconds", "caption"), key, strict=True)) | {"attention": shares[key]}
        for _, keys in groupby(ranked, lambda key: key[0])
        for key in islice(keys, _MOMENTS)
    ]
