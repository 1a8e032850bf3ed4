"""MovieQA. Subtitles are timed to the whole film, and each film's `.matidx` gives the time of its every frame."""

import io
import re
import warnings
from bisect import bisect_left
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from vqa_pipe.pipeline.core.errors import InputError, cause
from vqa_pipe.pipeline.core.records import Clip, Cue, Dataset, Question, Split
from vqa_pipe.pipeline.core.text_files import read_text_file
from vqa_pipe.pipeline.datasets.captions import read_cues
from vqa_pipe.pipeline.datasets.context import ScanContext
from vqa_pipe.pipeline.datasets.layout import require, under
from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.datasets.tables import Row, UniqueIds, read_json
from vqa_pipe.pipeline.media.sampling import TOLERANCE_SECONDS, frame_at

_CLIP_NAME = re.compile(r"(\w+)\.sf-([0-9]{1,9})\.ef-([0-9]{1,9})\.video\.mp4")


class _Span(NamedTuple):
    film: str
    first: int  # frame numbers in the film
    last: int
    name: str


def read(root: Path, manifest: Manifest, context: ScanContext) -> Dataset:
    dataset, unique, all_spans = Dataset(), UniqueIds(), set()
    for row in read_json(require(root, manifest.layout.questions), manifest.encodings):
        qid, options = unique(row, row.text("qid")), row.texts("answers")
        split = qid.partition(":")[0]
        if split not in get_args(Split) or len(options) < 2 or "video_clips" not in row.cells:
            raise row.error("expected a `qid` such as train:12, a list of `answers` and a list of `video_clips`")
        spans = sorted({_span(row, name) for name in row.texts("video_clips")})
        if not spans:
            dataset.notes["questions on the text alone, left out"] += 1
            continue
        all_spans.update(spans)
        labelled = split != "test" or row.text("correct_index", required=False)
        dataset.questions.append(
            Question(
                id=qid,
                clips=tuple(span.name for span in spans),
                text=row.text("question"),
                options=options,
                answer=row.integer("correct_index", below=len(options)) if labelled else None,
                split=split,  # type: ignore[arg-type]
                task="movieqa",
                origin=manifest.layout.questions,
            )
        )
    if not dataset.questions:
        raise InputError(f"{root / manifest.layout.questions} holds no questions on video clips")
    for film, film_spans in groupby(sorted(all_spans), key=lambda span: span.film):
        dataset.clips += _film_clips(root, film, list(film_spans), manifest, dataset.notes)
    return dataset


def _span(row: Row, name: str) -> _Span:
    match = _CLIP_NAME.fullmatch(name)
    if match is None or int(match[2]) > int(match[3]):
        raise row.error(f"{name!r} is not a clip's name, such as tt0000001.sf-000100.ef-000250.video.mp4")
    return _Span(match[1], int(match[2]), int(match[3]), name)


def _film_clips(root: Path, film: str, spans: list[_Span], manifest: Manifest, notes: Counter[str]) -> list[Clip]:
    layout = manifest.layout
    sources = {span: (under(layout.videos, f"{film}/{span.name}"),) for span in spans}
    subtitles, table = root / layout.subtitles / f"{film}.srt", root / layout.frame_times / f"{film}.matidx"
    try:
        cues = read_cues(subtitles, manifest, notes, whole_milliseconds=True)
        times = _frame_times(table, manifest)
    except InputError as error:
        missing = not (subtitles.exists() and table.exists())
        return [Clip(span.name, sources[span], subtitle_problem=str(error), missing=missing) for span in spans]
    by_midpoint = sorted(enumerate(cues), key=lambda numbered: numbered[1].midpoint_seconds)
    midpoints = [cue.midpoint_seconds + TOLERANCE_SECONDS for _, cue in by_midpoint]
    clips = []
    for span in spans:
        if span.last >= len(times) - 1:
            problem = f"{table} ends at frame {len(times) - 2}, before the clip does"
            clips.append(Clip(span.name, sources[span], subtitle_problem=problem))
            continue
        start, end = float(times[span.first]), float(times[span.last + 1])
        held = sorted(by_midpoint[bisect_left(midpoints, start) : bisect_left(midpoints, end)])
        own = tuple(
            Cue(
                cue.start_seconds - start,
                cue.end_seconds - start,
                cue.text,
                frame_at(times, cue.midpoint_seconds) - span.first,
            )
            for _, cue in held
        )
        clips.append(Clip(span.name, sources[span], own, frame_count=span.last - span.first + 1))
    return clips


def _frame_times(path: Path, manifest: Manifest) -> np.ndarray:
    """The time of each frame of a film, and then the film's end."""
    text = read_text_file(path, manifest.encodings)
    try:
        with warnings.catch_warnings(action="error"):
            frames, times = np.loadtxt(io.StringIO(text), ndmin=2, unpack=True)
    except (ValueError, UserWarning) as error:
        raise InputError(f"{path}: expected `<frame> <seconds>` on each line ({cause(error)})") from None
    wrong = np.flatnonzero((frames != np.arange(len(frames))) | ~(np.diff(times, prepend=-np.inf) >= 0))
    if len(wrong) or len(times) < 2:
        raise InputError(
            f"{path}, row {wrong[0] + 1 if len(wrong) else 1}: frames must count up from 0, and times must not fall"
        )
    return np.append(times, 2 * times[-1] - times[-2])
