"""NExT-QA. A video's file is named for its number, in whichever of VidOR's folders it lies."""

from pathlib import Path

from vqa_pipe.pipeline.core.records import Dataset, Question
from vqa_pipe.pipeline.datasets.context import ScanContext
from vqa_pipe.pipeline.datasets.layout import split_files
from vqa_pipe.pipeline.datasets.manifest import Manifest
from vqa_pipe.pipeline.datasets.tables import UniqueIds, read_table
from vqa_pipe.pipeline.datasets.videos import clips_by_stem

_OPTIONS = ("a0", "a1", "a2", "a3", "a4")
TYPE_GROUPS = {kind: kind[0] for kind in "CW CH TN TC DC DL DO".split()}  # causal, temporal and descriptive


def read(root: Path, manifest: Manifest, context: ScanContext) -> Dataset:
    questions, unique = [], UniqueIds()
    for split, path in split_files(root, manifest.layout.questions, "{}.csv"):
        for row in read_table(path, ("video", "question", "answer", "qid", "type", *_OPTIONS), manifest.encodings):
            video, kind = str(row.integer("video")), row.text("type").upper()
            questions.append(
                Question(
                    id=unique(row, f"{video}_{row.integer('qid')}"),  # `qid` counts within a video
                    clips=(video,),
                    text=row.text("question"),
                    options=tuple(map(row.text, _OPTIONS)),
                    answer=row.integer("answer", below=len(_OPTIONS)),
                    split=split,
                    task="nextqa",
                    type="TN" if kind == "TP" else kind,  # the benchmark scores "previous" with "next"
                    origin=f"{split}.csv",
                )
            )
    return Dataset(clips_by_stem(root, manifest.layout.videos, {q.clips[0]: q.clips for q in questions}), questions)
