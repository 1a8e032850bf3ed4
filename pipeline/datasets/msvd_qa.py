"""MSVD-QA and MSRVTT-QA, whose annotations have one format."""

from pathlib import Path

from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Dataset, Question
from vqa_pipe.pipeline.core.text_files import read_text_file
from vqa_pipe.pipeline.datasets.context import ScanContext
from vqa_pipe.pipeline.datasets.layout import split_files
from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.datasets.tables import UniqueIds, read_json
from vqa_pipe.pipeline.datasets.videos import clips_by_stem

_TYPES = ("what", "who", "how", "when", "where")  # results are reported by the question's first word


def read(root: Path, manifest: Manifest, context: ScanContext) -> Dataset:
    prefix = "vid" if manifest.reader == "msvd-qa" else "video"
    questions, unique = [], UniqueIds()
    for split, path in split_files(root, manifest.layout.questions, "{}_qa.json"):
        for row in read_json(path, manifest.encodings):
            text = row.text("question")
            questions.append(
                Question(
                    id=unique(row, row.text("id")),
                    clips=(f"{prefix}{row.integer('video_id')}",),
                    text=text,
                    answer=row.text("answer"),
                    split=split,
                    task=manifest.reader,
                    type=next((kind for kind in _TYPES if text.lower().startswith(kind)), "other"),
                    origin=f"{split}_qa.json",
                )
            )
    original = _original_names(root / manifest.layout.questions / "youtube_mapping.txt", manifest)
    stems = {clip: (clip, *original.get(clip, ())) for (clip,) in (question.clips for question in questions)}
    return Dataset(clips_by_stem(root, manifest.layout.videos, stems), questions)


def _original_names(path: Path, manifest: Manifest) -> dict[str, tuple[str]]:
    """MSVD's videos need not be renamed."""
    names = {}
    for number, line in enumerate(read_text_file(path, manifest.encodings).split("\n") if path.exists() else (), 1):
        if fields := line.split():
            if len(fields) != 2 or fields[1] in names:
                raise InputError(f"{path}, line {number}: expected a clip's name and a vid<number> of its own")
            names[fields[1]] = (fields[0],)
    return names
