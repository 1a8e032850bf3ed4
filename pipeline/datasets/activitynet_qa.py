"""ActivityNet-QA. Questions and answers lie in separate files, joined by `question_id`."""

from pathlib import Path

from vqa_pipe.pipeline.core.records import Dataset, Question
from vqa_pipe.pipeline.datasets.context import ScanContext
from vqa_pipe.pipeline.datasets.layout import require, split_files, under
from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.datasets.tables import UniqueIds, read_json
from vqa_pipe.pipeline.datasets.videos import clips_by_stem

_TYPES = ("motion", "spatial", "temporal", "yes/no", "colour", "object", "location", "number", "other")
TYPE_GROUPS = dict.fromkeys(_TYPES[3:], "free")


def read(root: Path, manifest: Manifest, context: ScanContext) -> Dataset:
    questions, unique, answered = [], UniqueIds(), UniqueIds()
    for split, path in split_files(root, manifest.layout.questions, "{}_q.json"):
        name = under(manifest.layout.questions, f"{split}_a.json")
        labelled = split != "test" or (root / name).exists()
        rows = read_json(require(root, name), manifest.encodings) if labelled else ()
        answers = {answered(row, row.text("question_id")): row for row in rows}
        for row in read_json(path, manifest.encodings):
            question_id = unique(row, row.text("question_id"))
            answer = answers.get(question_id)
            if labelled and answer is None:
                raise row.error(f"{name} has no answer for {question_id}")
            questions.append(
                Question(
                    id=question_id,
                    clips=(row.text("video_name"),),
                    text=row.text("question"),
                    answer=answer.text("answer") if answer else None,
                    split=split,
                    task="activitynet-qa",
                    type=_TYPES[answer.integer("type", below=len(_TYPES))] if answer else None,
                    origin=f"{split}_q.json",
                )
            )
    stems = {clip: (f"v_{clip}", clip) for (clip,) in (question.clips for question in questions)}
    return Dataset(clips_by_stem(root, manifest.layout.videos, stems), questions)
