"""`ask`: a trained run's answer on a new video, by way of a temporary store made as the training store was."""

import json
import logging
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import TypedDict

import numpy as np

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import FrameSettings
from vqa_pipe.pipeline.datasets.videos import SUBTITLE_SUFFIXES
from vqa_pipe.pipeline.encoders.weights import sha256
from vqa_pipe.pipeline.evaluation.attention import Explanation, explain
from vqa_pipe.pipeline.evaluation.evaluate import Prediction, prediction
from vqa_pipe.pipeline.evaluation.predictor import Predictor, finite
from vqa_pipe.pipeline.extraction.extract import extract
from vqa_pipe.pipeline.media.names import VIDEO_SUFFIXES, is_animated
from vqa_pipe.pipeline.report.lines import columns
from vqa_pipe.pipeline.store.reader import open_store
from vqa_pipe.pipeline.text import vectors
from vqa_pipe.pipeline.training.answerer import CheckpointMetadata
from vqa_pipe.pipeline.training.files import read_description
from vqa_pipe.pipeline.training.recipe import inputs_of

log = logging.getLogger(__name__)
_MOMENTS = 3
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
    device: str = "auto",
) -> Answer:
    """Answer a question on a new video as `predict` would, and name the moments that the model attended to most.

    Args:
        options: Those of a multiple choice.
        subtitles: By default, those beside or inside the video.
        transcribe: The Whisper model for a video without subtitles. By default, that of the training store.
        weights: The files or folders that the run's streams were made with, if not the published weights.
        word_vectors: The training store's, if they have moved.
        subtitle_language: Which subtitles to take where the video has several.
        frames_fps: The rate of a folder of numbered images.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
    """
    predictor, *others = Predictor.below(run)
    if others:
        raise InputError(f"{run} holds {1 + len(others)} runs: name one, such as {predictor.folder}")
    described = {member: read_description(member.checkpoint(), CheckpointMetadata) for member in predictor.runs}
    streams = {name: settings for member in predictor.runs for name, settings in described[member].streams.items()}
    metadata = described[predictor.runs[0]]
    _check(metadata, predictor.folder, question, options)
    files = _weights_by_stream(
        streams, predictor.folder, [weights] if isinstance(weights, str | os.PathLike) else weights or ()
    )
    reads_captions = any("captions" in inputs_of(recipe) for recipe in predictor.recipes)
    at_midpoints = any(settings.row_per_caption for settings in streams.values())
    transcribe = (transcribe or metadata.transcribe) if (reads_captions or at_midpoints) and not subtitles else None
    with tempfile.TemporaryDirectory(prefix="vqa-pipe-") as folder:
        root, out = Path(folder, "video"), Path(folder, "store")
        clip = _lay_out(root, Path(video).expanduser().absolute(), subtitles)
        record = {"video": clip, "question": question, "options": list(options), "split": "test"}
        (root / "questions.jsonl").write_text(json.dumps(record))
        vectors_source = word_vectors or _vectors_at_hand(metadata.word_vectors)
        for name, settings in streams.items():
            result = extract(
                "folder",
                root=root,
                out=out,
                stream=name,
                **{key: getattr(settings, key) for key in _STREAM_OPTIONS},
                backbone=settings.pinned_backbone,
                weights=files[name],
                word_vectors=vectors_source,
                transcribe=transcribe,
                subtitle_language=subtitle_language,
                frames_fps=frames_fps,
                device=device,
            )
            if result.failed:
                raise InputError(result.failed[0]["reason"].replace(f"{root}/", ""))
        store, explanations = open_store(out), []
        if reads_captions and result.without_cues:
            raise InputError(result.without_cues[0]["reason"].replace(f"{root}/", ""))
        if (reads_captions or at_midpoints) and not store.clip(clip, name).cues:
            seen = "one frame and no caption" if at_midpoints else "no caption"
            log.warning(
                "%s has no subtitles%s, so the model sees %s: give --subtitles",
                video,
                " or speech" * bool(transcribe),
                seen,
            )
        (asked,) = store.questions()
        for member, answerer in zip(predictor.runs, predictor.answerers(), strict=True):
            explanations.append(explain(answerer, store, asked, answerer.adopt(store, device)))
            finite(explanations[-1].predictions, member)
    mixed = np.average([each.predictions for each in explanations], 0, predictor.weights)
    answer = prediction(metadata.answers, asked, int(metadata.answers.decide(mixed[None], [asked])[0]), mixed)
    return {
        **answer,
        "options": list(options),
        "moments": _top_moments(explanations[int(np.argmax(predictor.weights))]),
    }


def _check(metadata: CheckpointMetadata, run: Path, question: str, options: Sequence[str]) -> None:
    if not all(text.strip() for text in (question, *options)):
        raise InputError("the question and its options must not be empty")
    if metadata.answers.kind == "choice" and len(options) < 2:
        raise InputError(f"{run} answers multiple choice: give --option two or more times")
    if metadata.answers.kind != "choice" and options:
        raise InputError(f"{run} answers with a {metadata.answers.kind}, and takes no --option")


def _weights_by_stream(
    streams: dict[str, FrameSettings], run: Path, given: Sequence[PathLike]
) -> dict[str, Path | None]:
    """Each file is matched to its stream by its hash. None stands for the published weights."""
    if not streams or any(settings.is_import for settings in streams.values()):
        raise InputError(f"{run} was not trained on frames that vqa-pipe extracted, so it cannot read a new video")
    files = {sha256(path): path for path in map(Path, given)}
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
    ranked = sorted(shares, key=lambda key: (key[0], -shares[key]))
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
