"""TVQA. A clip is a folder of frames, with a SubRip file or a line of the preprocessed subtitles."""

import math
from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Clip, Cue, Dataset, Question
from vqa_pipe.pipeline.datasets.captions import read_cues, usable_cues
from vqa_pipe.pipeline.datasets.context import ScanContext
from vqa_pipe.pipeline.datasets.layout import inside_root, require, split_files, under
from vqa_pipe.pipeline.datasets.manifest import Layout, Manifest
from vqa_pipe.pipeline.datasets.tables import Row, UniqueIds, read_json
from vqa_pipe.pipeline.text.subtitles import Subtitles, strip_markup

_OPTIONS = ("a0", "a1", "a2", "a3", "a4")
_SHOWS = ("castle", "friends", "grey", "house", "met")  # a name with none of these prefixes belongs to `bbt`
_PREPROCESSED = "tvqa_preprocessed_subtitles.jsonl"


def read(root: Path, manifest: Manifest, context: ScanContext) -> Dataset:
    dataset, unique, layout = Dataset(), UniqueIds(), _layout(root, manifest)
    for split, path in split_files(root, layout.questions, "tvqa_{}.jsonl", test="test_public"):
        for row in read_json(path, manifest.encodings):
            labelled = split != "test" or "answer_idx" in row.cells
            start, end = _span(row)
            dataset.questions.append(
                Question(
                    id=unique(row, row.text("qid")),
                    clips=(inside_root(row, row.name("vid_name")),),
                    text=row.text("q"),
                    options=tuple(map(row.text, _OPTIONS)),
                    answer=row.integer("answer_idx", below=len(_OPTIONS)) if labelled else None,
                    split=split,
                    task="tvqa",
                    type=row.text("show_name", required=False) or None,
                    origin=split,
                    start=start,
                    end=end,
                )
            )
    lines = None
    if (root / _PREPROCESSED).exists() and not (root / layout.subtitles).is_dir():
        lines = {row.text("vid_name"): row for row in read_json(root / _PREPROCESSED, manifest.encodings)}
    elif context.needs_subtitles:
        require(root, layout.subtitles)
    dataset.videos = layout.videos
    for name in sorted({question.clips[0] for question in dataset.questions}):
        show = name.partition("_")[0]
        sources = (under(layout.videos, f"{show if show in _SHOWS else 'bbt'}_frames/{name}"),)
        clip, file = Clip(name, sources, frames_fps=manifest.frames_fps), root / layout.subtitles / f"{name}.srt"
        if not (file.exists() if lines is None else name in lines):
            dataset.clips.append(replace(clip, subtitle_problem="its subtitles are missing", missing=True))
            continue
        try:
            cues = _listed_cues(lines[name], dataset.notes) if lines else read_cues(file, manifest, dataset.notes)
            dataset.clips.append(replace(clip, cues=cues))
        except InputError as error:
            dataset.clips.append(replace(clip, subtitle_problem=str(error)))
    return dataset


def _span(row: Row) -> tuple[float | None, float | None]:
    """`ts` is `start-end` in seconds. A few published rows have `NaN-NaN`, and so no span."""
    start, _, end = row.text("ts", required=False).partition("-")
    times = Row(row.path, row.unit, row.number, {"the start of ts": start, "the end of ts": end})
    first, last = map(times.seconds, times.cells)
    return (None, None) if first is None or last is None else (min(first, last), max(first, last))


def _layout(root: Path, manifest: Manifest) -> Layout:
    """The folders may still have the names under which the published archives unpack."""
    layout = manifest.layout
    if not any((root / layout.questions).glob("tvqa_[tv]*.jsonl")) and (root / "tvqa_qa_release").is_dir():
        layout = replace(layout, questions="tvqa_qa_release")
    for key, published in (("videos", "frames_hq"), ("subtitles", "tvqa_subtitles")):
        if not (root / getattr(layout, key)).exists() and (root / published).is_dir():
            layout = replace(layout, **{key: published})
    return layout


def _listed_cues(row: Row, notes: Counter[str]) -> tuple[Cue, ...]:
    try:
        cues = [Cue(float(cue["start"]), float(cue["end"]), strip_markup(cue["text"])) for cue in row.cells["sub"]]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise row.error("`sub` must be a list of objects with `start`, `end` and `text`") from None
    timed = sorted(
        (cue for cue in cues if -math.inf < cue.start_seconds <= cue.end_seconds < math.inf),
        key=lambda cue: cue.start_seconds,
    )
    return usable_cues(
        Subtitles(timed, [f"{row.place}: a cue with impossible times"] * (len(cues) - len(timed))), notes
    )
