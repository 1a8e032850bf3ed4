"""`ask`: a trained run's answer on a new video, by way of a temporary store made as the training store was."""

import json
import logging
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from vqa_pipe.models.spec import OwnModels
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import FrameSettings
from vqa_pipe.pipeline.datasets.videos import SUBTITLE_SUFFIXES
from vqa_pipe.pipeline.encoders.weights import sha256
from vqa_pipe.pipeline.evaluation.attention import Explanation, explain
from vqa_pipe.pipeline.evaluation.predict import Prediction, prediction
from vqa_pipe.pipeline.evaluation.predictor import Predictor, finite
from vqa_pipe.pipeline.evaluation.untrained import is_untrained, predictors_at
from vqa_pipe.pipeline.extraction.extract import extract
from vqa_pipe.pipeline.media.names import VIDEO_SUFFIXES, is_animated
from vqa_pipe.pipeline.report.lines import columns
from vqa_pipe.pipeline.store.reader import Store, open_store
from vqa_pipe.pipeline.text import vectors
from vqa_pipe.pipeline.training.answerer import CheckpointMetadata
from vqa_pipe.pipeline.training.files import read_description
from vqa_pipe.pipeline.training.recipe import inputs_of, reads_dialogue

log = logging.getLogger(__name__)
_MOMENTS = 3
_SIMILARITY_BACKBONE, _SIMILARITY_STEPS = "google/siglip-base-patch16-224", 16
_STREAM_OPTIONS = ("sampling", "frames", "fps", "window_stride", "grid", "precision")
PathLike = str | os.PathLike[str]


class AttendedMoment(TypedDict):
    stream: str  # the input that the model attended to, such as `frames` or `captions`
    frame_index: int
    seconds: float | None
    caption: str
    attention: float


class Answer(Prediction):
    options: list[str]
    moments: list[AttendedMoment]


def ask(
    run: PathLike,
    video: PathLike,
    question: str,
    *,
    options: Sequence[str] = (),
    subtitles: PathLike | None = None,
    transcribe: PathLike | None = None,
    weights: PathLike | Sequence[PathLike] | None = None,
    word_vectors: PathLike | None = None,
    subtitle_language: str | None = None,
    frames_fps: float | None = None,
    start: float | None = None,
    end: float | None = None,
    model: OwnModels = None,
    backbone: PathLike | None = None,
    device: str = "auto",
) -> Answer:
    """Answer a question on a new video as `predict` would, and name the moments that the model attended to most.

    Args:
        run: A run's folder, or `similarity`, which needs no run and no store.
        options: Those of a multiple choice.
        subtitles: By default, those beside or inside the video.
        transcribe: The Whisper model for a video without subtitles. By default, that of the training store.
        weights: The files or folders that the run's store was made with, if not the published weights.
        word_vectors: The training store's, if they have moved.
        subtitle_language: Which subtitles to take where the video has several.
        frames_fps: The rate of a folder of numbered images.
        start: With `end`, the span that the question is about, in seconds.
        model: For a run of your own model, that model again.
        backbone: For `similarity`, the image-text model; by default SigLIP.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
    """
    if not all(text.strip() for text in (question, *options)):
        raise InputError("the question and its options must not be empty")
    if start is not None and end is not None and end < start:
        raise InputError(f"--end {end:g} is before --start {start:g}")
    has_span, predictor = start is not None or end is not None, None
    if is_untrained(run):
        _check_options("choice", run, options)
        sampling = {"fps": 1} if has_span else {"frames": _SIMILARITY_STEPS}  # equal steps could miss a short span
        calls: list[dict[str, Any]] = [{"backbone": backbone or _SIMILARITY_BACKBONE, **sampling}]
    else:
        predictor = _one_predictor(run, model, backbone, has_span)
        calls = _extractions(predictor, options, [weights] if isinstance(weights, str | os.PathLike) else weights or ())
        calls = [call | {"word_vectors": word_vectors or _vectors_at_hand(call["word_vectors"])} for call in calls]
    needs_cues = predictor is not None and any(map(reads_dialogue, predictor.recipes))
    at_midpoints = any(call.get("sampling") == "midpoints" for call in calls)
    transcribe = (transcribe or calls[0].get("transcribe")) if (needs_cues or at_midpoints) and not subtitles else None
    with tempfile.TemporaryDirectory(prefix="vqa-pipe-") as folder:
        root, out = Path(folder, "video"), Path(folder, "store")
        clip = _lay_out(root, Path(video).expanduser().absolute(), subtitles)
        record = {"video": clip, "question": question, "options": list(options), "split": "test"}
        (root / "questions.jsonl").write_text(json.dumps(record | {"start": start, "end": end}))
        given: dict[str, Any] = {
            "transcribe": transcribe,
            "subtitle_language": subtitle_language,
            "frames_fps": frames_fps,
        }
        for call in calls:
            result = extract("folder", root=root, out=out, device=device, **call | given)
            for problem in [*result.failed, *(result.without_cues if needs_cues else ())]:
                raise InputError(problem["reason"].replace(f"{root}/", ""))
        store = open_store(out)
        predictor = predictor or predictors_at(run, store, None)[0]
        expects_cues = at_midpoints or any("captions" in inputs_of(recipe) for recipe in predictor.recipes)
        if expects_cues and not store.clip(clip, store.streams[0]).cues:
            lacks, seen = "subtitles or speech" if transcribe else "subtitles", "one frame and " * at_midpoints
            log.warning("%s has no %s, so the model sees %sno caption: give --subtitles", video, lacks, seen)
        return _answer(predictor, store, device)


def _one_predictor(run: PathLike, model: OwnModels, backbone: PathLike | None, has_span: bool) -> Predictor:
    predictor, *others = Predictor.below(run, model)
    if others:
        raise InputError(f"{run} holds {1 + len(others)} runs: name one, such as {predictor.folder}")
    if backbone:
        raise InputError("--backbone is for `similarity`; a run uses the backbones that it was trained on")
    if has_span and not all(recipe.spans for recipe in predictor.recipes):
        raise InputError(f"{run} was trained without --spans, so it takes no --start or --end")
    return predictor


def _extractions(predictor: Predictor, options: Sequence[str], weights: Sequence[PathLike]) -> list[dict[str, Any]]:
    """For each of the predictor's streams, the keywords with which `extract` makes it again."""
    described = [read_description(member.checkpoint(), CheckpointMetadata) for member in predictor.runs]
    _check_options(described[0].answers.kind, predictor.folder, options)
    streams = {name: settings for each in described for name, settings in each.streams.items()}
    encoder = next(
        (group.model for each in described for group in each.sentences.values() if not group.of_stream), None
    )
    files = {sha256(path): path for path in map(Path, weights)}
    shared = {
        "word_vectors": described[0].word_vectors,
        "transcribe": described[0].transcribe,
        "text_encoder": (files.pop(encoder.weights_sha256, None) or encoder.source) if encoder else None,
    }
    own = _weights_by_stream(streams, predictor.folder, files)
    return [
        {"stream": name, "backbone": settings.pinned_backbone, "weights": own[name], **shared}
        | {key: getattr(settings, key) for key in _STREAM_OPTIONS}
        for name, settings in streams.items()
    ]


def _answer(predictor: Predictor, store: Store, device: str) -> Answer:
    (asked,), explanations = store.questions(), []
    for answerer in predictor.answerers():
        explanations.append(explain(answerer, store, asked, answerer.adopt(store, device)))
    for explanation, member in zip(explanations, predictor.runs, strict=False):
        finite(explanation.predictions, member)
    mixed = np.average([each.predictions for each in explanations], 0, predictor.weights)
    return {
        **prediction(answerer.answers, asked, int(answerer.answers.decide(mixed[None], [asked])[0]), mixed),
        "options": list(asked.options),
        "moments": _top_moments(explanations[int(np.argmax(predictor.weights))]),
    }


def _check_options(kind: str, run: PathLike, options: Sequence[str]) -> None:
    if kind == "choice" and len(options) < 2:
        raise InputError(f"{run} answers multiple choice: give --option two or more times")
    if kind != "choice" and options:
        raise InputError(f"{run} answers with a {kind}, and takes no --option")


def _weights_by_stream(streams: dict[str, FrameSettings], run: Path, files: dict[str, Path]) -> dict[str, Path | None]:
    """Each file is matched to its stream by its hash. None stands for the published weights."""
    if not streams or any(settings.is_import for settings in streams.values()):
        raise InputError(f"{run} was not trained on frames that vqa-pipe extracted, so it cannot read a new video")
    for settings in streams.values():
        if settings.weights_file and settings.weights_sha256 not in files:
            raise InputError(
                f"{run} was trained on features made with --weights {settings.weights_file}: give that file"
            )
    for other in files.keys() - {settings.weights_sha256 for settings in streams.values()}:
        raise InputError(f"{run} was not trained on features made with --weights {files[other]}")
    return {name: files.get(settings.weights_sha256) for name, settings in streams.items()}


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


def _top_moments(explanation: Explanation) -> list[AttendedMoment]:
    """Those with the most attention on each input. A frame that fills several slots counts once, with their sum."""
    shares: defaultdict[tuple[str, int, float | None, str], float] = defaultdict(float)
    for moment in explanation.moments:
        for stream, weight in moment.weights.items():
            shares[stream, moment.frame_index, moment.seconds, moment.caption] += weight
    ranked = sorted(filter(shares.get, shares), key=lambda key: (key[0], -shares[key]))
    return [
        AttendedMoment(stream=key[0], frame_index=key[1], seconds=key[2], caption=key[3], attention=shares[key])
        for _, keys in groupby(ranked, lambda key: key[0])
        for key in islice(keys, _MOMENTS)
    ]


def answer_lines(result: Answer) -> Iterator[str]:
    sure = f" ({result['probability']:.0%})" if "probability" in result else ""
    yield f"answer: {result.get('text', result['prediction'])}{sure}"
    shares = zip(result.get("probabilities", ()), result["options"], strict=True)
    yield from (f"  {share:4.0%}  {option}" for share, option in shares)
    rows = [
        (
            f"  {moment['stream']}",
            f"{moment['attention']:4.0%}",
            f"frame {moment['frame_index']}",
            "" if moment["seconds"] is None else f"{moment['seconds']:.2f} s",
            moment["caption"],
        )
        for moment in result["moments"]
    ]
    yield from ("attended to:", *columns(rows)) if rows else ()
